"""Recognising a function's form, and calling all forms but TRL's."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mm_rl.rewards.forms.base import ALWAYS, ON_REQUEST, Form, UserFunction, as_list, lists_of, miscount, read_score
from mm_rl.rewards.forms.trl import TrlForm
from mm_rl.rewards.verifier import Result, RewardInput

# Parameters, and the field of `RewardInput` that fills each.
_EARLY_EASYR1 = {"predict": "response", "predict_str": "response"}
_LISTS = {
    "solution_strs": "response",
    "predicts": "response",
    "ground_truths": "answer",
    "data_sources": "data_source",
    "extra_infos": "extra_info",
}
_EASYR1_INPUT = {"response": "response", "response_length": "response_length", "ground_truth": "answer"}


def load_function(path: Path, name: str, kwargs: Mapping[str, Any]) -> Form:
    function = UserFunction(path, name, kwargs)
    if "completions" in function.parameters or "completion_ids" in function.required:
        return TrlForm(function)
    if (grouped := _is_easyr1_batch(function)) is not None:
        return _EasyR1(function, grouped)
    return _ByName(function, grouped=not {"solution_strs", "predicts"}.isdisjoint(function.required))


class _ByName(Form):
    """mm_rl's and verl's forms, and EasyR1's early ones. The batch forms take lists under plural names."""

    def __init__(self, function: UserFunction, grouped: bool) -> None:
        always = _LISTS if grouped else ALWAYS
        fields = {name: field for name, field in always.items() if function.takes_any or name in function.parameters}
        fields |= {name: field for name, field in ON_REQUEST.items() if function.asks_for(name)}
        fields |= {name: field for name, field in _EARLY_EASYR1.items() if name in function.required}
        received = {"response", "raw_response", "token_ids", "response_length"}.intersection(fields.values())
        function.check(named=fields, gets_response=bool(received))
        super().__init__(function, fields.values(), grouped)
        self._fields = fields

    async def score(self, samples: Sequence[RewardInput]) -> list[Result]:
        lists = lists_of(samples, self._fields)
        if not self._function.parameters.keys().isdisjoint({"solution_str", "solution_strs"}):
            for name in lists.keys() & {"extra_info", "extra_infos"}:
                lists[name] = [{"num_turns": sample.num_turns} | sample.extra_info for sample in samples]
        if self.traits.grouped:
            return [read_score(score) for score in _one_each(await self._function(**lists), len(samples))]
        return [read_score(await self._function(**{name: value for name, (value,) in lists.items()}))]


def _is_easyr1_batch(function: UserFunction) -> bool | None:
    """Whether the first parameter takes a list of EasyR1's inputs, or one; None if nothing shows that form."""
    if not function.required or (name := function.required[0]) in ALWAYS | ON_REQUEST | _EARLY_EASYR1 | _LISTS:
        return None
    if (declared := getattr(function.module, "REWARD_TYPE", None)) in ("batch", "sequential"):
        return bool(declared == "batch")
    if name in ("reward_inputs", "reward_input"):
        return name == "reward_inputs"
    if len(function.required) > 1 or not ("overall" in function.mentions or hasattr(function.module, "REWARD_NAME")):
        return None
    return not any(code.startswith((f"{name}['", f"{name}.get('")) for code in function.own_code)


class _EasyR1(Form):
    def __init__(self, function: UserFunction, grouped: bool) -> None:
        self._others = {name: field for name, field in ON_REQUEST.items() if name in function.required[1:]}
        function.check(None, named=self._others)
        super().__init__(function, [*self._others, *function.mentions & {"response_length"}], grouped)

    async def score(self, samples: Sequence[RewardInput]) -> list[Result]:
        inputs = [{key: getattr(sample, field) for key, field in _EASYR1_INPUT.items()} for sample in samples]
        others = lists_of(samples, self._others)
        if self.traits.grouped:
            scores = _one_each(await self._function(inputs, **others), len(samples))
        else:
            scores = [await self._function(inputs[0], **{name: value for name, (value,) in others.items()})]
        return [read_score(score, ("overall", "score")) for score in scores]


def _one_each(returned: Any, count: int) -> list[Any]:
    if len(scores := as_list(returned)) != count:
        raise ValueError(miscount(returned, count))
    return scores
