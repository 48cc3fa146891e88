"""How large settings may be, and OmegaConf's `${...}` references resolved within that size."""

import contextlib
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import yaml
from omegaconf import OmegaConf, grammar_parser
from omegaconf.errors import GrammarParseError, OmegaConfBaseException
from omegaconf.resolvers import oc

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
        """Adds to the counts. References have their own limit, since OmegaConf's parser is slow."""
        self.references += references
        self.values += values
        self.characters += characters
        if depth > MOST_DEPTH:
            raise InputError(f"{self._what} is nested deeper than the limit of {MOST_DEPTH} levels. Flatten it.")
        counts = {"values": self.values, "characters": self.characters, "references": self.references}
        for (unit, count), limit in zip(counts.items(), (MOST_VALUES, MOST_CHARACTERS, MOST_REFERENCES), strict=True):
            if count > limit:
                raise InputError(
                    f"{self._what} expands past the limit of {limit:,} {unit}. "
                    "Shorten it, or remove the references that repeat each other."
                )

    def spend_tree(self, tree: Any, depth: int = 0) -> None:
        """Counts a nested value. A map's keys count as values."""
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


_RESOLVER = "mm_rl.counted"
# These two resolvers make references out of text, so forms of them that count those take their place.
_EVALUATES_TEXT = re.compile(r"\$\{\s*(oc)\.(?:decode|create)\s*:")
_counter: ContextVar[Callable[[Any], Any]] = ContextVar(_RESOLVER)


def _decode(text: Any, _parent_: Any, _node_: Any) -> Any:
    return oc.decode(_with_counters(_counter.get()(text)), _parent_, _node_)


def _create(value: Any, _parent_: Any) -> Any:
    if isinstance(value, str):
        Budget("The text of oc.create").spend_yaml(value)
        value = OmegaConf.to_container(OmegaConf.create(value))
    return oc.create(_with_counters(_counter.get()(value)), _parent_)


with warnings.catch_warnings(action="ignore"):  # OmegaConf 2.4 deprecates the only name that 2.3 has
    OmegaConf.register_new_resolver(_RESOLVER, lambda value: _counter.get()(value), replace=True)
    OmegaConf.register_new_resolver("mm_rl.oc.decode", _decode, replace=True)
    OmegaConf.register_new_resolver("mm_rl.oc.create", _create, replace=True)


@contextlib.contextmanager
def counted_references(tree: Any, what: str) -> Iterator[Any]:
    """Yields a copy of `tree` for OmegaConf to resolve inside the block. Each reference in it counts its result."""
    Budget(what).spend_tree(tree)
    budget, refusals = Budget(what), []

    def count(value: Any) -> Any:
        try:
            budget.spend(0, 0, references=1)
            # A list or map counts with all that its own references lead to, which OmegaConf may have cached.
            budget.spend_tree(OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value)
        except InputError as refusal:
            refusals.append(refusal)
            raise
        return value

    token = _counter.set(count)
    try:
        yield _with_counters(tree)
    except (OmegaConfBaseException, InputError):
        if refusals:  # OmegaConf has wrapped it
            raise refusals[0] from None
        raise
    except RecursionError:
        raise InputError(f"{what} has references that lead too deep. Write out their values.") from None
    finally:
        _counter.reset(token)


def _with_counters(value: Any) -> Any:
    """`${a}` becomes `${mm_rl.counted:${a}}`."""
    if isinstance(value, dict):
        return {name: _with_counters(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_counters(item) for item in value]
    if not isinstance(value, str) or "${" not in value:
        return value
    try:
        spans = list(_spans(grammar_parser.parse(value)))
    except GrammarParseError:
        return value  # OmegaConf reports it, with its key
    marks = [(start, f"${{{_RESOLVER}:") for start, _ in spans] + [(end, "}") for _, end in spans]
    marks += [(found.start(1), "mm_rl.") for start, _ in spans if (found := _EVALUATES_TEXT.match(value, start))]
    # At one position, a reference ends before the next begins.
    for position, mark in sorted(marks, key=lambda mark: (-mark[0], mark[1] == "}")):
        value = value[:position] + mark + value[position:]
    return value


def _spans(node: Any) -> Iterator[tuple[int, int]]:
    if type(node).__name__ == "InterpolationContext":
        yield node.start.start, node.stop.stop + 1
    for child in getattr(node, "children", None) or ():
        yield from _spans(child)
