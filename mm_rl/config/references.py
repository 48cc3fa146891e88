"""OmegaConf's `${...}` references, resolved within the limits on size."""

import contextlib
import re
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from omegaconf import OmegaConf, grammar_parser
from omegaconf.errors import GrammarParseError, OmegaConfBaseException

from mm_rl.config.limits import Budget
from mm_rl.errors import InputError

_RESOLVER = "mm_rl.counted"
# These two make references out of text, and those would not be counted.
_EVALUATES_TEXT = re.compile(r"\$\{\s*(oc\.(?:decode|create))\s*:(?!\s*['\"]?\$\{oc\.env:[^$}]*\}['\"]?\s*\})")
_counter: ContextVar[Callable[[Any], Any]] = ContextVar(_RESOLVER)
with warnings.catch_warnings(action="ignore"):  # OmegaConf 2.4 deprecates the only name that 2.3 has
    OmegaConf.register_new_resolver(_RESOLVER, lambda value: _counter.get()(value), replace=True)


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
        yield _with_counters(tree, what)
    except (OmegaConfBaseException, InputError):
        if refusals:  # OmegaConf has wrapped it
            raise refusals[0] from None
        raise
    except RecursionError:
        raise InputError(f"{what} has references that lead too deep. Write out their values.") from None
    finally:
        _counter.reset(token)


def _with_counters(value: Any, what: str) -> Any:
    """`${a}` becomes `${mm_rl.counted:${a}}`."""
    if isinstance(value, dict):
        return {name: _with_counters(item, what) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_counters(item, what) for item in value]
    if not isinstance(value, str) or "${" not in value:
        return value
    try:
        spans = list(_spans(grammar_parser.parse(value)))
    except GrammarParseError:
        return value  # OmegaConf reports it, with its key
    for start, _ in spans:
        if found := _EVALUATES_TEXT.match(value, start):
            raise InputError(f"{what} uses {found[1]}, which may only read ${{oc.env:NAME}}. Write out its value.")
    marks = [(start, f"${{{_RESOLVER}:") for start, _ in spans] + [(end, "}") for _, end in spans]
    # At one position, a reference ends before the next begins.
    for position, mark in sorted(marks, key=lambda mark: (-mark[0], mark[1] == "}")):
        value = value[:position] + mark + value[position:]
    return value


def _spans(node: Any) -> Iterator[tuple[int, int]]:
    if type(node).__name__ == "InterpolationContext":
        yield node.start.start, node.stop.stop + 1
    for child in getattr(node, "children", None) or ():
        yield from _spans(child)
