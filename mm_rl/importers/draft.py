"""The native recipe that an importer builds, with a comment for each line."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import yaml

from mm_rl.config.loading import as_literal, nest
from mm_rl.config.schema import SETTING_KEYS
from mm_rl.config.settings.declaration import CRITIC, DISTILLATION
from mm_rl.config.settings.validation import VALIDATION
from mm_rl.importers.foreign import Foreign

NEVER = 1_000_000
"""An interval that no run reaches; the last iteration is still saved and validated."""
_OWN_SECTIONS = (CRITIC, DISTILLATION, VALIDATION)
"""These repeat the names of other keys, so theirs are given in full."""
# `seed` alone is the run's; the other is `sampling_config.seed`.
_KEYS = {name.partition(".")[2]: name for name in SETTING_KEYS if "." in name and not name.startswith(_OWN_SECTIONS)}
_KEYS = {name.rpartition(".")[2]: key for name, key in _KEYS.items()} | _KEYS | {name: name for name in SETTING_KEYS}
_SECTIONS: tuple[str, ...] = ("megatron_training", "actor_config", "rl_config", "generate_config", "agent_config")
_SECTIONS += ("critic_config", "distillation_config", "stages")
_COMMENT_COLUMN = 44


@dataclass(frozen=True)
class Line:
    value: Any
    comment: str


@dataclass
class Draft:
    """The recipe's lines and notes. The methods name keys without their section."""

    lines: dict[str, Line] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    """What became of settings that have no equal, and where the run will differ."""
    _prefix: str = ""

    def stage(self, name: str) -> "Draft":
        return Draft(self.lines, self.notes, f"stages.{name}.")

    def set(self, name: str, value: Any, comment: str = "") -> None:
        if value is not None:
            self.lines[self._prefix + _KEYS[name]] = Line(value, comment)

    def value(self, name: str) -> Any:
        line = self.lines.get(self._prefix + _KEYS[name])
        return line.value if line else None

    def carry(self, name: str, source: Foreign, names: str, kind: Any, default: Any = None) -> Any:
        """Copy a foreign setting to the key `name`. `default` is the other framework's, where it differs from ours."""
        value, origin = source.get(names, kind, default), source.given(names)
        self.set(name, value, short(origin) if origin else f"the default of {short(names.split()[0])}")
        return value

    def text(self, heading: str) -> str:
        return "\n".join([f"# {heading}", *_written(nest(self.lines), "")]) + "\n"


def short(name: str) -> str:
    return name.removeprefix("actor_rollout_ref.")


def _written(tree: dict[str, Any], indent: str) -> Iterator[str]:
    def place(name: str) -> tuple[bool, int]:
        return isinstance(tree[name], dict), _SECTIONS.index(name) if name in _SECTIONS else 0

    for name in sorted(tree, key=place):
        if isinstance(entry := tree[name], dict):
            yield f"{indent}{name}:" if indent else f"\n{name}:"
            yield from _written(entry, indent + "  ")
        else:
            text = f"{indent}{name}: {_yaml(as_literal(entry.value))}"
            yield f"{text:<{_COMMENT_COLUMN}}  # {entry.comment}" if entry.comment else text


def _yaml(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_yaml, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_yaml(name)}: {_yaml(item)}" for name, item in value.items()) + "}"
    plain = not isinstance(value, str) or re.fullmatch(r"(?:[A-Za-z/]|\.+/|~/)[\w./@+-]*", value)
    style = None if plain else '"'
    return yaml.safe_dump(value, default_style=style, allow_unicode=True, width=2**30).partition("\n")[0]
