"""How large settings may be, as written and once their aliases and references are expanded."""

from collections.abc import Sequence
from typing import Any

import yaml

from mm_rl.errors import InputError

MOST_BYTES = 1 << 20
MOST_VALUES, MOST_CHARACTERS, MOST_DEPTH = 10_000, 1_000_000, 32
MOST_REFERENCES = 1_000
MOST_OVERRIDES, MOST_OVERRIDE_BYTES = 1_000, 100_000
"""Overrides become a process's arguments, and Linux takes 128 KiB for one."""
MOST_STAGES = 64
_PARSER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class Budget:
    """Counts values and characters while they are made, and raises `InputError` at the limit."""

    def __init__(self, what: str) -> None:
        self._what = what
        self.values = self.characters = self.references = 0

    def spend(self, values: int, characters: int, references: int = 0, depth: int = 0) -> None:
        """References count apart, since OmegaConf's parser is slow."""
        self.references += references
        self.values += values
        self.characters += characters
        if depth > MOST_DEPTH:
            raise InputError(f"{self._what} is nested deeper than the limit of {MOST_DEPTH} levels. Flatten it.")
        for count, limit, unit in (
            (self.values, MOST_VALUES, "values"),
            (self.characters, MOST_CHARACTERS, "characters"),
            (self.references, MOST_REFERENCES, "references"),
        ):
            if count > limit:
                raise InputError(
                    f"{self._what} expands past the limit of {limit:,} {unit}. "
                    "Shorten it, or remove the references that repeat each other."
                )

    def spend_tree(self, tree: Any, depth: int = 0) -> None:
        """Keys count as values."""
        text = tree if isinstance(tree, str) else ""
        self.spend(1, len(text), text.count("${"), depth)
        if isinstance(tree, dict | list | tuple):
            for item in tree:
                self.spend_tree(item, depth + 1)
                if isinstance(tree, dict):
                    self.spend_tree(tree[item], depth + 1)

    def spend_yaml(self, text: str | bytes) -> None:
        """Reads the parser's events, so an alias is counted without being copied. Syntax is the loader's to report."""
        sizes: dict[str | None, tuple[int, int, int]] = {}
        opened: list[tuple[str | None, int, int, int]] = []
        try:
            for event in yaml.parse(text, _PARSER):
                if isinstance(event, yaml.AliasEvent):
                    self.spend(*sizes.get(event.anchor, (1, 0, 0)))
                elif isinstance(event, yaml.ScalarEvent):
                    sizes[event.anchor] = size = 1, len(event.value), event.value.count("${")
                    self.spend(*size)
                elif isinstance(event, yaml.CollectionStartEvent):
                    opened.append((event.anchor, self.values, self.characters, self.references))
                    self.spend(1, 0, depth=len(opened))
                elif isinstance(event, yaml.CollectionEndEvent):
                    anchor, values, characters, references = opened.pop()
                    sizes[anchor] = self.values - values, self.characters - characters, self.references - references
        except (yaml.YAMLError, UnicodeError):
            return


def check_overrides(overrides: Sequence[str]) -> None:
    if len(overrides) > MOST_OVERRIDES or len("".join(overrides).encode(errors="replace")) > MOST_OVERRIDE_BYTES:
        raise InputError(
            f"The overrides are past the limit of {MOST_OVERRIDES:,} settings or {MOST_OVERRIDE_BYTES:,} bytes. "
            "Write long values into the recipe."
        )
    budget = Budget("The list of overrides")
    for override in overrides:
        value = override.partition("=")[2]
        if value.lstrip().startswith(("[", "{")):
            budget.spend_yaml(value)
        else:  # it may be plain text, in which YAML's marks mean nothing
            budget.spend_tree(value)
