"""Reading a row's answer as text."""

import math
import reprlib
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

_ANSWER_KEYS = ("answer", "answers", "ground_truth", "target", "text", "value", "label")


def references(answer: Any, *, allow_empty: bool = False) -> list[str]:
    """The accepted answers: a list holds alternatives, and an object holds them under a known key."""
    if hasattr(answer, "tolist"):
        answer = answer.tolist()
    if isinstance(answer, Mapping):
        for key in _ANSWER_KEYS:
            if answer.get(key) is not None:
                return references(answer[key], allow_empty=allow_empty)
        raise ValueError(f"the row's answer {reprlib.repr(answer)} needs one of the keys {', '.join(_ANSWER_KEYS)}")
    if isinstance(answer, list | tuple) and answer:
        return [text for item in answer for text in references(item, allow_empty=allow_empty)]
    if isinstance(answer, float) and math.isfinite(answer):
        return [format(Decimal(repr(answer)), "f").removesuffix(".0")]
    if isinstance(answer, str | int | Decimal) and (allow_empty or str(answer).strip()):
        return [str(answer)]
    raise ValueError(f"the row's answer is {reprlib.repr(answer)}; this verifier needs text or a number")
