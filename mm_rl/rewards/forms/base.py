"""What all forms share: what a function's signature and source ask for, and reading its scores."""

import ast
import contextlib
import functools
import inspect
import itertools
import math
import reprlib
import sys
import sysconfig
import textwrap
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from mm_rl.errors import InputError
from mm_rl.rewards.verifier import Failure, Result, RewardInput, Traits, VerifierResult
from mm_rl.runtime.functions import event_loop, find_function, import_file

# Parameters, and the field of `RewardInput` that fills each. `**kwargs` receives all of these.
ALWAYS = {
    name: name
    for name in (
        "response", "answer", "raw_response", "data_source", "extra_info", "image_sizes", "resized_image_sizes",
        "prompt", "num_turns",
    )
} | {"solution_str": "response", "ground_truth": "answer"}  # fmt: skip
# These are passed only to a function that asks for them.
ON_REQUEST = {name: name for name in ("token_ids", "response_length", "images", "step", "messages", "columns")}
TRL_ONLY = {"prompts", "completion_ids", "trainer_state", "log_metric", "log_extra"}

_INSTALLED = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))
_MOST_ITEMS = 100
"""Of a list or dict that a function refers to. It may be a table of other functions, or a whole data set."""


class UserFunction:
    """A function with its `reward_kwargs` bound, and what its signature and source show that it wants."""

    def __init__(self, path: Path, name: str, kwargs: Mapping[str, Any]) -> None:
        self.label, self.plain = f"{path}:{name}", find_function(path, name)
        self.module: ModuleType = import_file(path.resolve())
        self.signature = inspect.signature(self.plain)
        parameters = self.signature.parameters.values()
        self.takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
        named = {each.name: each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)}
        self.kwargs = {key: value for key, value in kwargs.items() if self.takes_any or key in named}
        self.parameters = {key: each for key, each in named.items() if key not in self.kwargs}
        self.required = [key for key, each in self.parameters.items() if each.default is each.empty]
        self.is_async = any(map(inspect.iscoroutinefunction, (self.plain, type(self.plain).__call__)))
        self.own_code, self.mentions = expressions(self.plain), mentions(self.plain)

    def asks_for(self, name: str) -> bool:
        """Whether the function requests a value. A default other than None marks its own setting, as `step=0.1`."""
        if parameter := self.parameters.get(name):
            return parameter.default is parameter.empty or parameter.default is None or name in TRL_ONLY
        return self.takes_any and name in self.mentions

    def check(self, *positional: None, named: Iterable[str] = (), gets_response: bool = True) -> None:
        try:
            self.signature.bind(*positional, **dict.fromkeys(named) | self.kwargs)
            if not gets_response:
                raise TypeError("no parameter receives the response")
        except TypeError as error:
            raise InputError(
                f"{self.label} cannot be called by keyword ({error}). Name its parameters from "
                f"{', '.join([*ALWAYS, *ON_REQUEST])}, or give values in reward_kwargs. "
                "TRL's form has `completions`, and EasyR1's `reward_inputs` or `reward_input`."
            ) from None

    async def __call__(self, *positional: Any, **named: Any) -> Any:
        """Suspends only if the function is `async`, so others may run an event loop of their own."""
        result = self.plain(*positional, **named | self.kwargs)
        if self.is_async:
            return await result
        return event_loop().run_until_complete(result) if inspect.isawaitable(result) else result


class Form(ABC):
    def __init__(self, function: UserFunction, needs: Iterable[str], grouped: bool, divisible: bool = False) -> None:
        wrong_score = _as_float(getattr(function.plain, "wrong_score", 0.0))
        if wrong_score is None:
            raise InputError(f"{function.label}.wrong_score must be a finite number.")
        self._function = function
        wanted = sorted(ON_REQUEST.keys() & set(needs))
        self.traits = Traits(wrong_score, function.is_async, grouped, divisible, wanted, list(function.kwargs))

    @abstractmethod
    async def score(self, samples: Sequence[RewardInput]) -> list[Result]:
        """One result for each sample. There is one sample unless the form is grouped."""


def lists_of(samples: Sequence[RewardInput], fields: Mapping[str, str]) -> dict[str, list[Any]]:
    """Each parameter's value for each sample. A group's images are decoded once."""
    lists = {name: [value_of(sample, field) for sample in samples] for name, field in fields.items()}
    if names := [name for name, field in fields.items() if field == "images"]:
        from mm_rl.data.images import decode_image

        decode = functools.cache(lambda source: decode_image(source, "The row"))
        for name in names:
            decoded = [list(map(decode, sources)) for sources in lists[name]]
            lists[name] = [next(iter(images), None) for images in decoded] if name == "image" else decoded
    return lists


def value_of(sample: RewardInput, field: str) -> Any:
    if field == "raw_response":
        return sample.raw_response or sample.response
    return sample.chat if field == "messages" else getattr(sample, field)


def as_list(returned: Any) -> list[Any]:
    returned = returned.tolist() if hasattr(returned, "tolist") else returned
    return list(returned) if isinstance(returned, Iterable) and not isinstance(returned, str | Mapping) else [returned]


def miscount(returned: Any, count: int) -> str:
    return f"returned {reprlib.repr(returned)} for {count} response(s); return a list with one score for each"


def read_score(returned: Any, keys: Sequence[str] = ("score", "overall"), logged: Mapping[str, Any] = {}) -> Result:
    values = returned if isinstance(returned, Mapping) else {keys[0]: returned}
    numbers, key = numbers_in(values), next((key for key in keys if key in values), keys[0])
    if key not in numbers:
        fix = f"return a finite number, or a dict with one as `{key}`"
        return Failure("error", f"returned {reprlib.repr(returned)}; {fix}")
    score = numbers.pop(key)
    correct = numbers.pop("correct", next((numbers[name] for name in ("acc", "accuracy") if name in numbers), score))
    pred = None if "pred" not in values else "" if values["pred"] is None else str(values["pred"])
    return VerifierResult(score, correct > 0.5, numbers_in(logged) | numbers, pred)


def numbers_in(values: Mapping[Any, Any]) -> dict[str, float]:
    return {str(key): number for key, value in values.items() if (number := _as_float(value)) is not None}


def _as_float(value: Any) -> float | None:
    if getattr(value, "ndim", None) == 0:  # a NumPy or torch scalar
        value = value.item()
    return float(value) if isinstance(value, Real) and math.isfinite(value) else None


def mentions(function: Any) -> set[str]:
    """The strings and parameter names in a function, and in whatever it refers to outside installed packages.

    They show what a function takes from its `**kwargs`.
    """
    found, seen, pending = set[str](), dict[int, Any](), [function]
    while pending:
        if id(item := pending.pop()) in seen:
            continue
        seen[id(item)] = item
        if isinstance(item, str):
            found.add(item)
        elif isinstance(item, tuple | list | frozenset | dict):
            pending += itertools.islice(item.items() if isinstance(item, dict) else item, _MOST_ITEMS)
        elif isinstance(item, functools.partial | MethodType):
            pending += [item.func, item.keywords] if isinstance(item, functools.partial) else [item.__self__]
        elif isinstance(item, FunctionType):
            closure = []
            for cell in item.__closure__ or ():
                with contextlib.suppress(ValueError):  # an empty cell
                    closure.append(cell.cell_contents)
            pending += closure
            if item is function or _is_users(item.__module__):
                pending += _references(item.__code__, item.__globals__)
        elif _is_users((kind := item if isinstance(item, type) else type(item)).__module__) or item is function:
            pending += [member for base in kind.__mro__[:-1] for member in vars(base).values()]
    return found


def _references(code: CodeType, scope: Mapping[str, Any]) -> list[Any]:
    named = [scope[name] for name in code.co_names if name in scope]
    modules = [vars(item) for item in named if isinstance(item, ModuleType) and _is_users(item.__name__)]
    named += [module[name] for module in modules for name in code.co_names if name in module]
    nested = [item for inner in code.co_consts if isinstance(inner, CodeType) for item in _references(inner, scope)]
    return [*code.co_consts, *code.co_varnames[: code.co_argcount + code.co_kwonlyargcount], *named, *nested]


def _is_users(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None)
    return bool(file) and not str(file).startswith(_INSTALLED)


def expressions(function: Any) -> set[str]:
    """Each subscript and call in a function's source, in normal form."""
    with contextlib.suppress(OSError, TypeError, SyntaxError):
        nodes = ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function))))
        return {ast.unparse(node) for node in nodes if isinstance(node, ast.Subscript | ast.Call)}
    return set()
