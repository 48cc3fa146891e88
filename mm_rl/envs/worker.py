"""The program that loads a user's environment class, and of its forks, each of which plays one episode at a time."""

import asyncio
import difflib
import inspect
import math
import numbers
import pickle
import random
import signal
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from mm_rl.data.images import decode_image
from mm_rl.data.row import MAX_ROW_BYTES, Row
from mm_rl.errors import InputError
from mm_rl.runtime.forks import INTERRUPT, serve_forks
from mm_rl.runtime.functions import describe, event_loop, import_file, split_name
from mm_rl.runtime.process import connect, report_loaded, serving
from mm_rl.tools.results import as_png, as_text, shortened

_RESET_ARGUMENTS: dict[str, Callable[[Row, int], Any]] = {
    "seed": lambda row, seed: seed,
    "prompt": lambda row, _: row.question,
    "answer": lambda row, _: row.answer,
    "data_source": lambda row, _: row.data_source,
    "extra_info": lambda row, _: row.extra_info,
    "images": lambda row, _: [decode_image(source, row.origin) for source in row.images],
}
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


class Interrupted(BaseException):
    """Ends a `reset` or `step` that is out of time. It is no `Exception`, which the user's code may catch."""


class _Player:
    def __init__(self, kind: Any, keywords: dict[str, Any], wanted: list[str], longest_text: int) -> None:
        self._kind, self._keywords, self._wanted, self._longest_text = kind, keywords, wanted, longest_text
        self._instance: Any = None
        self._interrupted = self._playing = False

    def interrupt(self, *_: object) -> None:
        self._interrupted = True
        if self._playing:
            self._playing = False
            raise Interrupted

    def serve(self, descriptor: int, parent: int) -> None:
        requests, send = connect(descriptor, parent)
        while True:
            method, arguments = pickle.load(requests)
            try:
                reply = self.close() if method == "close" else self._play(method, arguments)
            except BaseException as error:  # a user's method may call `sys.exit` or be cancelled
                reply = {"error": describe(error)}
            send(reply)

    def reset(self, row: Row, seed: int) -> dict[str, Any]:
        # An environment that draws from these then gives a group the same start without being told to.
        random.seed(seed)
        np.random.seed(seed)
        self._instance = self._kind(**self._keywords)
        arguments = {name: _RESET_ARGUMENTS[name](row, seed) for name in self._wanted}
        observation = _awaited(self._instance.reset(**arguments))
        if isinstance(observation, tuple) and len(observation) == 2 and isinstance(observation[1], Mapping):
            raise TypeError("reset must return the observation alone, without an info dict")
        # The prompt's own limits apply to the first observation.
        return {"parts": _parts(observation, MAX_ROW_BYTES)}

    def step(self, action: str) -> dict[str, Any]:
        result = _awaited(self._instance.step(action))
        if not isinstance(result, tuple | list) or len(result) not in (3, 4):
            raise TypeError("step must return (observation, reward, done) or (observation, reward, done, info)")
        observation, reward, done = result[:3]
        info = result[3] if len(result) == 4 else {}
        if not _is_number(reward):
            raise TypeError(f"step returned the reward {reward!r:.40}, which is not a finite number")
        if not _is_number(done) or not isinstance(info, Mapping):
            raise TypeError(f"step returned {done!r:.40} as done and {info!r:.40} as info; give a bool and a dict")
        figures = {str(name): float(value) for name, value in info.items() if _is_number(value)}
        parts = _parts(observation, self._longest_text)
        return {"parts": parts, "reward": float(reward), "done": bool(done), "info": figures}

    def close(self) -> dict[str, Any]:
        instance, self._instance = self._instance, None
        if hasattr(instance, "close"):
            _awaited(instance.close())
        return {}

    def _play(self, method: str, arguments: tuple[Any, ...]) -> dict[str, Any]:
        try:
            self._playing = True
            # The signal may overtake the request.
            if self._interrupted:
                raise Interrupted
            return dict(getattr(self, method)(*arguments))
        finally:
            self._playing = False


def main(descriptor: int, parent: int) -> None:
    with serving(descriptor, parent) as (requests, send):
        name, keywords, longest_text = pickle.load(requests)
        kind = _find_class(name)
        player = _Player(kind, keywords, _check_form(kind, name, keywords), longest_text)
        signal.signal(INTERRUPT, player.interrupt)
        Image.preinit()  # once, and not in every fork
        report_loaded(send, {})
        serve_forks(descriptor, send, player.serve)


def _find_class(name: str) -> Any:
    if not (target := split_name(name)):
        try:
            from mm_rl.envs.gymnasium_adapter import Gymnasium
        except ModuleNotFoundError as error:
            raise InputError(f"This environment needs {error.name}. Run `pip install gymnasium`.") from None
        sys.path.append(str(Path.cwd()))  # for the module in an id such as `my_games:Snake-v0`
        return Gymnasium
    module = import_file(target[0].resolve())
    if not inspect.isclass(kind := getattr(module, target[1], None)):
        defined = [key for key, value in vars(module).items() if inspect.isclass(value) and hasattr(value, "step")]
        nearest = ", ".join(difflib.get_close_matches(target[1], defined, n=3, cutoff=0)) or "it has none"
        raise InputError(f"{target[0]} has no class {target[1]!r}. Name a class with `reset` and `step`: {nearest}.")
    return kind


def _check_form(kind: Any, name: str, keywords: dict[str, Any]) -> list[str]:
    """The arguments that `reset` asks for. Raises InputError unless the class can be called as an environment."""
    if missing := [method for method in ("reset", "step") if not callable(getattr(kind, method, None))]:
        raise InputError(f"{name} has no method {missing[0]}. An environment needs `reset` and `step`.")
    gymnasium = sys.modules.get("gymnasium")
    if gymnasium and issubclass(kind, gymnasium.Env):
        raise InputError(f"{name} is a Gymnasium environment. Register it, and set the environment to `gymnasium`.")
    try:
        inspect.signature(kind).bind(**keywords)
    except TypeError as error:
        raise InputError(f"agent_config.environment_kwargs does not suit {name}: {error}.") from None
    try:
        inspect.signature(kind.step).bind("self", "action")
    except TypeError:
        raise InputError(f"{name}: step must take the model's text alone, as `step(self, action)` does.") from None
    parameters = list(inspect.signature(kind.reset).parameters.values())[1:]
    for one in parameters:
        if one.name not in _RESET_ARGUMENTS and one.default is one.empty and one.kind not in _VARIADIC:
            raise InputError(f"{name}: reset asks for {one.name!r}. It can ask for {', '.join(_RESET_ARGUMENTS)}.")
    takes_all = any(one.kind is one.VAR_KEYWORD for one in parameters)
    return [name for name in _RESET_ARGUMENTS if takes_all or any(one.name == name for one in parameters)]


def _awaited(result: Any) -> Any:
    if not inspect.isawaitable(result):
        return result
    task = asyncio.ensure_future(result, loop=event_loop())
    try:
        return event_loop().run_until_complete(task)
    finally:
        # After an interruption, the method's own clean-up runs before `close`.
        if task.cancel():
            event_loop().run_until_complete(asyncio.wait([task]))


def _is_number(value: Any) -> bool:
    value = value.item() if getattr(value, "shape", None) == () else value  # NumPy's and torch's scalars
    return isinstance(value, numbers.Real) and math.isfinite(value)


def _as_image(value: Any) -> Image.Image | None:
    if isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.shape[2:] in ((3,), (4,)):
        return Image.fromarray(value)
    return value if isinstance(value, Image.Image) else None


def _parts(observation: Any, longest_text: int) -> list[tuple[str, str]]:
    """The observation's texts and images in order, each with its kind. Texts that follow each other are joined."""
    listed = isinstance(observation, list | tuple) and (
        any(map(_as_image, observation)) or all(isinstance(item, str) for item in observation)
    )
    parts: list[tuple[str, str]] = []
    for item in observation if listed else [observation]:
        if image := _as_image(item):
            parts.append(("image", as_png(image)))
        elif item is not None and (text := as_text(item, "the environment")):
            before = parts.pop()[1] + "\n" if parts and parts[-1][0] == "text" else ""
            # No tokenizer takes half a surrogate pair.
            parts.append(("text", shortened(before + text, longest_text).encode(errors="replace").decode()))
    if sum(len(content) for _, content in parts) > MAX_ROW_BYTES:
        raise ValueError(f"the observation is over the limit of {MAX_ROW_BYTES // 2**20} MiB")
    return parts
