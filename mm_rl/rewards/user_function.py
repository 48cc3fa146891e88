"""Turning `file.py:name` into a verifier. This runs the user's code, so only child processes call it."""

import asyncio
import difflib
import functools
import importlib.util
import inspect
import math
import reprlib
import sys
import traceback
import zlib
from collections.abc import Callable, Mapping
from dataclasses import fields
from numbers import Real
from pathlib import Path
from types import ModuleType
from typing import Any

from mm_rl.errors import InputError
from mm_rl.rewards.grade import Attempt
from mm_rl.rewards.verifier import Verdict, Verifier

_NATIVE = tuple(field.name for field in fields(Attempt))
_VERL = ("data_source", "solution_str", "ground_truth", "extra_info")
_DEFAULT_FUNCTION = "compute_score"


def split_name(name: str) -> tuple[Path, str] | None:
    """The file and function that a verifier's name gives; None if it names no Python file."""
    file, _, function = (name, "", _DEFAULT_FUNCTION) if name.endswith(".py") else name.rpartition(":")
    return (Path(file).expanduser(), function) if file.endswith(".py") else None


def find_function(path: Path, name: str) -> Callable[..., Any]:
    module = _import(path.resolve())
    function = getattr(module, name, None)
    if not callable(function):
        defined = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        nearest = difflib.get_close_matches(name, defined, n=3, cutoff=0)
        raise InputError(f"{path} has no function {name!r}. Name one that it defines: {', '.join(nearest) or 'none'}.")
    return function


def load_function(path: Path, name: str, kwargs: Mapping[str, Any]) -> Verifier:
    function = find_function(path, name)
    wrong_score = _as_float(getattr(function, "wrong_score", 0.0))
    if wrong_score is None:
        raise InputError(f"{path}: {name}.wrong_score must be a finite number.")
    call = _caller(functools.partial(function, **kwargs), f"{path}:{name}")
    return Verifier(lambda attempt: _verdict(call(attempt)), wrong_score)


def describe(error: BaseException) -> str:
    """An exception in one line, with the place in the user's code where there is one."""
    text = f"{type(error).__name__}: {error}".removesuffix(": ")[:500]
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in _user_files]
    return f"{text} ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else text


_user_files: set[str] = set()


@functools.cache
def _import(path: Path) -> ModuleType:
    # A name of its own, as a file called `math.py` must not replace that module.
    spec = importlib.util.spec_from_file_location(f"mm_rl_reward_{zlib.crc32(bytes(path)):08x}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))
    _user_files.add(str(path))
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise InputError(f"{path} fails when imported: {describe(error)}. Fix the file.") from None
    return module


def _caller(function: Callable[..., Any], label: str) -> Callable[[Attempt], Any]:
    signature = inspect.signature(function)
    names = set(signature.parameters)
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
    batched = "completions" in names
    offered = {*_NATIVE, *_VERL, *(["completions"] if batched else [])}
    passed = offered if takes_any else names & offered
    try:
        # In the batched form, any other parameter may be a column of the row.
        signature.bind(**dict.fromkeys(passed | (names if batched else set())))
        if passed.isdisjoint({"response", "raw_response", "solution_str", "completions"}):
            raise TypeError("no parameter receives the response")
    except TypeError as error:
        raise InputError(
            f"{label} cannot be called by keyword ({error}). "
            f"Name its parameters from {', '.join(_NATIVE)}; or verl's {', '.join(_VERL)}."
        ) from None

    def call(attempt: Attempt) -> Any:
        values = vars(attempt) | {"solution_str": attempt.response, "ground_truth": attempt.answer}
        values["raw_response"] = attempt.raw_response or attempt.response
        if "solution_str" in names:
            values["extra_info"] = {"num_turns": attempt.num_turns} | attempt.extra_info
        if batched:
            columns = attempt.extra_info | values | {"completions": attempt.response}
            result = function(**{key: [value] for key, value in columns.items() if takes_any or key in names})
        else:
            result = function(**{key: values[key] for key in passed})
        if inspect.isawaitable(result):
            result = event_loop().run_until_complete(result)
        return result[0] if batched and len(result) == 1 else result

    return call


@functools.cache
def event_loop() -> asyncio.AbstractEventLoop:
    # One loop for the life of the process, as async clients are bound to the loop that first used them.
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    return loop


def _verdict(result: Any) -> Verdict:
    values = result if isinstance(result, Mapping) else {"score": result}
    numbers = {str(key): number for key, value in values.items() if (number := _as_float(value)) is not None}
    if "score" not in numbers:
        raise ValueError(f"returned {reprlib.repr(result)}; return a finite number, or a dict with one as `score`")
    score = numbers.pop("score")
    return Verdict(score, numbers.pop("correct", numbers.get("acc", score)) > 0.5, numbers)


def _as_float(value: Any) -> float | None:
    if getattr(value, "ndim", None) == 0:  # a NumPy or torch scalar
        value = value.item()
    return float(value) if isinstance(value, Real) and math.isfinite(value) else None
