"""Importing `file.py:name`. This runs the user's code, so only child processes call it."""

import asyncio
import difflib
import functools
import importlib.util
import inspect
import sys
import traceback
import zlib
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from mm_rl.errors import InputError

_user_files: set[str] = set()


def find_function(path: Path, name: str) -> Callable[..., Any]:
    module = import_file(path.resolve())
    function = getattr(module, name, None)
    if not callable(function):
        defined = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        nearest = difflib.get_close_matches(name, defined, n=3, cutoff=0)
        raise InputError(f"{path} has no function {name!r}. Name one that it defines: {', '.join(nearest) or 'none'}.")
    return function


def describe(error: BaseException) -> str:
    """An exception in one line, with the place in the user's code where there is one."""
    text = f"{type(error).__name__}: {error}".removesuffix(": ")[:500]
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in _user_files]
    return f"{text} ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else text


@functools.cache
def import_file(path: Path) -> ModuleType:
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


@functools.cache
def event_loop() -> asyncio.AbstractEventLoop:
    # One loop for the life of the process, as async clients are bound to the loop that first used them.
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    return loop
