"""The built-in environment `gymnasium`, written as a user's environment is."""

import json
import re
from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

_TAGGED = re.compile(r"<action>((?:(?!<action>).)*?)</action>", re.S)
_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"


class Gymnasium:
    """Plays `gymnasium.make(id, **options)`. The model sees what it renders, or without a `render_mode` its state."""

    def __init__(self, id: str, actions: Sequence[str] = (), invalid_reward: float = 0.0, **options: Any) -> None:
        if options.get("render_mode") not in (None, "rgb_array", "ansi"):
            raise ValueError("render_mode must be rgb_array or ansi, or absent")
        self._id, self._actions, self._invalid_reward, self._options = id, actions, invalid_reward, options
        self._env: Any = None

    def reset(self, seed: int, extra_info: dict[str, Any]) -> Any:
        self._env = gymnasium.make(self._id, **self._options)
        self._names = _names(self._env.action_space, self._actions)
        observation, _ = self._env.reset(seed=seed, options=extra_info.get("reset_options"))
        return self._shown(observation)

    def step(self, action: str) -> tuple[Any, float, bool, dict[str, Any]]:
        if (chosen := self._read(action)) is None:
            return f"That is not an action. Give {self._form()}.", self._invalid_reward, False, {}
        observation, reward, terminated, truncated, info = self._env.step(chosen)
        done = bool(terminated or truncated)
        # An entry that is None is ignored.
        success = {"correct": info.get("is_success", info.get("success"))}
        return None if done else self._shown(observation), float(reward), done, success | info

    def close(self) -> None:
        if self._env:
            self._env.close()

    def _shown(self, observation: Any) -> Any:
        shown = self._env.render() if self._env.render_mode else observation
        if isinstance(shown, dict):
            return [part for name, value in shown.items() for part in (f"{name}:", _part(value))]
        return _part(shown)

    def _read(self, text: str) -> Any:
        """The action in the last `<action>` tags, or else the last one after the reasoning. None if there is none."""
        text, space = text.rpartition("</think>")[2], self._env.action_space
        text = (_TAGGED.findall(text) or [text])[-1].strip()
        if isinstance(space, spaces.Text):
            return text if space.contains(text) else None
        if isinstance(space, spaces.Discrete):
            # Longest first, so that `turn left` is not read as `left`.
            names = "|".join(map(re.escape, sorted(self._names, key=len, reverse=True)))
            found = re.findall(rf"(?<![\w-])(?<!\d\.)(?:{names})(?!\w|\.\d)", text.lower())
            return int(space.start) + self._names.index(found[-1]) if found else None
        size = int(np.prod(space.shape))
        values = np.array(re.findall(_NUMBER, text)[-size:], float)
        if len(values) < size:
            return None
        with np.errstate(invalid="ignore", over="ignore"):
            action = values.astype(space.dtype).reshape(space.shape)
        return action if np.allclose(action.ravel(), values) and space.contains(action) else None

    def _form(self) -> str:
        space = self._env.action_space
        return f"one of: {', '.join(self._names)}" if self._names else f"a value in {space}"


def _names(space: Any, given: Sequence[str]) -> list[str]:
    """What the model calls each action of a Discrete space."""
    if not isinstance(space, spaces.Discrete):
        if not isinstance(space, spaces.Text | spaces.Box | spaces.MultiDiscrete | spaces.MultiBinary):
            raise ValueError(f"the action space {type(space).__name__} is not supported; wrap it in your own class")
        if given:
            raise ValueError(f"actions names the values of a Discrete space, but the action space is {space}")
        return []
    names = [str(name).strip().lower() for name in given or range(space.start, space.start + space.n)]
    if isinstance(given, str) or not all(names) or not len(names) == len(set(names)) == space.n:
        raise ValueError(f"actions must be a list of {space.n} different names, one for each action in order")
    return names


def _part(value: Any) -> Any:
    """Text or an image as it is. Numbers are rounded, since each digit costs a token."""
    if isinstance(value, np.ndarray) and value.dtype.kind == "f":
        return json.dumps(value.astype(float).round(4).tolist())
    return value
