"""A user's `file.py:function`. Rewards and tools are imported in child processes only."""

import ast
import asyncio
import difflib
import functools
import importlib.util
import inspect
import sys
import threading
import traceback
import zlib
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from mm_rl.errors import InputError

_DEFAULT_FUNCTION = "compute_score"
_user_files: set[str] = set()
_Result = TypeVar("_Result")


def split_name(name: str) -> tuple[Path, str] | None:
    """The file and function that a verifier's or tool's name gives; None if it names no Python file."""
    file, _, function = (name, "", _DEFAULT_FUNCTION) if name.endswith(".py") else name.rpartition(":")
    return (Path(file).expanduser(), function) if file.endswith(".py") else None


def is_async(name: str) -> bool:
    """Whether the file defines the function with `async def`. The file is parsed, not run."""
    try:
        if not (target := split_name(name)) or not target[0].is_file():
            return False
        statements = ast.parse(target[0].read_bytes()).body
    except (OSError, SyntaxError, ValueError, RuntimeError):  # Loading the function reports these.
        return False
    return any(isinstance(node, ast.AsyncFunctionDef) and node.name == target[1] for node in statements)


def find_function(path: Path, name: str, source: str | None = None) -> Callable[..., Any]:
    """`source` is the file's text, for a process that may not have the file."""
    module = import_file(path.resolve()) if source is None else import_file(path.resolve(), source)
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
def import_file(path: Path, source: str | None = None) -> ModuleType:
    # A name of its own, as a file called `math.py` must not replace that module.
    spec = importlib.util.spec_from_file_location(f"mm_rl_reward_{zlib.crc32(bytes(path)):08x}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))
    _user_files.add(str(path))
    try:
        if source is None:
            spec.loader.exec_module(module)
        else:
            exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        raise InputError(f"{path} fails when imported: {describe(error)}. Fix the file.") from None
    return module


@functools.cache
def event_loop() -> asyncio.AbstractEventLoop:
    # One loop for the life of the process, as async clients are bound to the loop that first used them.
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    return loop


class BackgroundLoop:
    """An event loop in a thread of its own, for a caller that is not async."""

    def __init__(self, name: str) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name=name, daemon=True)
        self._thread.start()

    def start(self, work: Coroutine[Any, Any, _Result]) -> Future[_Result]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def close(self) -> None:
        """Waits for the tasks that are still running."""

        async def finish() -> None:
            await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)

        self.start(finish()).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
