"""TRL's form: keyword arguments that are lists over a group, and a list of scores in return.

mm_rl's first release called this form with text, the parsed answer and fewer names. A function that such a call can
satisfy gets text and the parsed answer first, so that it keeps its scores. Any other is called as TRL calls it.
"""

import contextlib
import copy
import re
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

from mm_rl.rewards.forms.base import (
    ALWAYS,
    ON_REQUEST,
    TRL_ONLY,
    Form,
    UserFunction,
    as_list,
    lists_of,
    miscount,
    numbers_in,
    read_score,
    value_of,
)
from mm_rl.rewards.verifier import Failure, Result, RewardInput, VerifierResult
from mm_rl.runtime.functions import describe

_ON_REQUEST = {"completion_ids": "token_ids", "image": "images"} | ON_REQUEST
_ANSWERS = ("answer", "ground_truth")
# What Python says when text is used as a list of messages, or the reverse.
_WRONG_SHAPE = re.compile(r"string ind|list indices|'(str|list)' object has no|(got|not) '?list|can only concatenate")
_READS_MESSAGE = re.compile(r"\w+\[(0|-1)\](\[|\.get\()'content'")


class _Shape(NamedTuple):
    """One way to present a group."""

    chat_prompts: bool
    chat_completions: bool
    stored_answer: bool = True
    """A column named `answer` or `ground_truth` is given as stored, not as the verifiers read it."""
    is_trial: bool = False
    """The scores count only if the function read a message. On a list, `"42" in completion` is false, not an error."""


class _Message(dict[str, str]):
    """A message that notes whether it was read."""

    was_read = False

    def __getitem__(self, key: str) -> str:
        self.was_read = True
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self.was_read = True
        return super().get(key, default)


class _NotRead(Exception):
    pass


class TrlForm(Form):
    def __init__(self, function: UserFunction) -> None:
        function.check(named=function.parameters)
        self._asked = {name: field for name, field in _ON_REQUEST.items() if function.asks_for(name)}
        needs = [*self._asked.values(), "messages", "columns", *["step"] * function.asks_for("trainer_state")]
        super().__init__(function, needs, grouped=True, divisible=TRL_ONLY.isdisjoint(function.required))
        self._may_read_messages = any(map(_READS_MESSAGE.match, function.own_code))
        self._fails_on_text = False

    async def score(self, samples: Sequence[RewardInput]) -> list[Result]:
        filled = {"completions", *ALWAYS, *samples[0].extra_info}
        text_first = filled.issuperset(self._function.required) and not self._fails_on_text
        errors: list[Exception] = []
        for shape in self._shapes(samples[0], text_first):
            if errors and not (text_first or shape.is_trial or any(map(_is_wrong_shape, errors))):
                continue
            try:
                results = await self._call(samples, shape)
            except _NotRead:
                continue
            except Exception as error:
                errors.append(error)
                continue
            self._fails_on_text |= shape.is_trial and "string indices" in str(errors[0])
            if self._may_read_messages and not shape.chat_completions and results.count(results[0]) == len(results):
                # It may have caught its own error on text, and given every response the same default.
                with contextlib.suppress(Exception):
                    return await self._call(samples, _Shape(True, True, shape.stored_answer, is_trial=True))
            return results
        cause = next((error for error in errors if not _is_wrong_shape(error)), errors[0])
        return [Failure("error", describe(cause), "apart" if text_first else None)] * len(samples)

    def _shapes(self, sample: RewardInput, text_first: bool) -> list[_Shape]:
        """The ways to present the group, in the order in which they are tried until a call raises no error."""
        text, trial = _Shape(sample.is_chat, False), _Shape(True, True, is_trial=True)
        if text_first:
            differs = any(sample.columns.get(name, sample.answer) != sample.answer for name in _ANSWERS)
            return [text._replace(stored_answer=False), trial, *[text] * differs]
        if sample.is_chat or self._fails_on_text:
            return list(dict.fromkeys([_Shape(True, True), text, _Shape(False, False)]))
        return [text, trial]

    async def _call(self, samples: Sequence[RewardInput], shape: _Shape) -> list[Result]:
        function, messages, logged = self._function, list[_Message](), [dict[str, Any]() for _ in samples]

        def log_extra(column: str, values: Sequence[Any]) -> None:
            for own, value in zip(logged, values, strict=False):
                own[column] = value

        hooks = {
            "trainer_state": SimpleNamespace(global_step=samples[0].step, max_steps=samples[0].max_steps),
            "log_extra": log_extra,
            "log_metric": lambda name, value: log_extra(name, [value] * len(logged)),
        }
        lists = self._lists(samples, shape)
        for name in lists.keys() & {"prompts", "completions"} if shape.is_trial else ():
            lists[name] = [list(map(_Message, chat)) for chat in lists[name]]
            messages += [message for chat in lists[name] for message in chat]
        returned = await function(**{name: hook for name, hook in hooks.items() if function.asks_for(name)} | lists)
        if shape.is_trial and not any(message.was_read for message in messages):
            raise _NotRead
        return _results(returned, logged)

    def _lists(self, samples: Sequence[RewardInput], shape: _Shape) -> dict[str, list[Any]]:
        # Copied, as a call that failed may have edited its arguments.
        function, samples, rows = self._function, copy.deepcopy(samples), []
        asked = lists_of(samples, self._asked)
        for index, sample in enumerate(samples):
            offered = {name: values[index] for name, values in asked.items()}
            # A column wins over what is offered under its name, except that a row's images are given decoded.
            decoded = {name: offered[name] for name in ("image", "images") if name in offered and sample.images}
            row = offered | sample.columns | sample.extra_info | decoded
            row |= {name: value_of(sample, field) for name, field in ALWAYS.items()}
            if shape.stored_answer:
                row |= {name: sample.columns[name] for name in _ANSWERS if name in sample.columns}
            reply = [{"role": "assistant", "content": sample.response}]
            row["prompts"] = sample.chat if shape.chat_prompts else sample.prompt
            rows.append(row | {"completions": reply if shape.chat_completions else sample.response})
        names = dict.fromkeys(name for row in rows for name in row if function.takes_any or name in function.parameters)
        return {name: [row.get(name) for row in rows] for name in names}


def _results(returned: Any, logged: list[dict[str, Any]]) -> list[Result]:
    scores = [] if returned is None else as_list(returned)
    if len(scores) == 1 < len(logged):
        return [Failure("error", "returned one score for a group", "always_apart")] * len(logged)
    if len(scores) != len(logged):
        return [Failure("error", miscount(returned, len(logged)), "apart")] * len(logged)
    return [
        VerifierResult(None, False, numbers_in(own)) if score is None else read_score(score, logged=own)
        for score, own in zip(scores, logged, strict=True)
    ]


def _is_wrong_shape(error: Exception) -> bool:
    return isinstance(error, TypeError | AttributeError | IndexError) and bool(_WRONG_SHAPE.search(str(error)))
