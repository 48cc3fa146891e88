"""Keeping keys and passwords out of everything that an import writes or says."""

import re
from collections.abc import Iterable
from typing import Any

_NAME = re.compile(r"(?i:(api|access|private)[-_]?key|secret|passw(or)?d|credential|(auth|hf|hub)_token)|_(KEY|TOKEN)$")
# What names a column or a tokenizer's token.
_HARMLESS_NAME = re.compile(r"(PROMPT|IMAGE|VIDEO|ANSWER|RESPONSE|INPUT|LABEL|FN)_KEY$|(EOS|BOS|PAD)_TOKEN$")
_LOOK = r"\b(?:sk-[\w-]{16,}|hf_[A-Za-z0-9]{24,})|(?<=://)[^/\s@]+(?=@)"
_SHORTEST = 8
"""Local servers take any word for a key, such as `ollama`, which may also be their host's name."""


def names_a_secret(name: str) -> bool:
    return bool(_NAME.search(name)) and not _HARMLESS_NAME.search(name)


class Secrets:
    """The values of secret variables, and whatever has the look of a key."""

    def __init__(self) -> None:
        self._values: set[str] = set()

    def learn(self, variables: Iterable[tuple[str, Any]]) -> None:
        for name, value in variables:
            # A path to a key is none, and neither is a number such as MAX_TOKEN.
            if names_a_secret(name) and isinstance(value, str) and len(value) >= _SHORTEST and value[0] != "/":
                self._values |= set() if re.fullmatch(r"\d{,9}", value) else {value}

    def hide(self, text: str) -> str:
        known = map(re.escape, sorted(self._values, key=len, reverse=True))
        return re.sub("|".join([*known, _LOOK]), "***", text)
