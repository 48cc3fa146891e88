"""A prompt template in Jinja, as EasyR1's `format_prompt` files are. It runs in a sandbox."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jinja2
from jinja2 import meta, nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from mm_rl.data.limits import MAX_TEMPLATE_CHARACTERS, MAX_TEMPLATE_LOOPS
from mm_rl.data.record import ABSENT, CellError, structured
from mm_rl.errors import InputError

_TOO_LONG = f"it makes a text or number over the limit of {MAX_TEMPLATE_CHARACTERS:,} characters"
# No template can spell this name.
_LOOPS = "loop count"


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's sandbox keeps a template from the program, but not from its memory."""

    intercepted_binops = frozenset(("*", "**", "+"))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        sizes = [value.bit_length() if isinstance(value, int) else _length(value) for value in (left, right)]
        size = sum(sizes)
        if operator == "**" and isinstance(right, int):
            size = sizes[0] * right
        elif operator == "*" and isinstance(left, int) != isinstance(right, int):
            size = left * sizes[1] if isinstance(left, int) else sizes[0] * right
        if size > MAX_TEMPLATE_CHARACTERS:
            raise OverflowError(_TOO_LONG)
        return super().call_binop(context, operator, left, right)


def _length(value: Any) -> int:
    return len(value) if isinstance(value, str | list | tuple) else 0


@jinja2.pass_context
def _counted(context: Context, items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        if next(context[_LOOPS]) >= MAX_TEMPLATE_LOOPS:
            raise OverflowError(f"its loops are over the limit of {MAX_TEMPLATE_LOOPS:,} steps")
        yield item


class JinjaTemplate:
    question_fields = ("prompt", "content")

    def __init__(self, text: str, name: str) -> None:
        self.name = name
        sandbox = _Sandbox(undefined=jinja2.StrictUndefined)
        sandbox.filters["counted"] = _counted
        try:
            tree = sandbox.parse(text)
            self._variables = sorted(meta.find_undeclared_variables(tree))
            for loop in list(tree.find_all(nodes.For)):
                loop.iter = nodes.Filter(loop.iter, "counted", [], [], None, None, lineno=loop.lineno)
            self._template = sandbox.from_string(tree.set_environment(sandbox))  # type: ignore[arg-type]
        except jinja2.TemplateSyntaxError as error:
            raise InputError(
                f"{name}, line {error.lineno}: this is not valid Jinja ({error.message}). "
                "Put text that only looks like Jinja between {% raw %} and {% endraw %}."
            ) from None
        except (RecursionError, SyntaxError):
            raise InputError(f"{name} nests too deeply. Simplify it.") from None
        entries = (_dotted(node) for node in tree.find_all((nodes.Getattr, nodes.Getitem)))
        self.fields = self._variables + [entry for entry in entries if entry.partition(".")[0] in self._variables]

    def fill(self, cell: Callable[[str], Any]) -> str:
        values = {
            name: value if name in self.question_fields else structured(value)
            for name in self._variables
            if (value := cell(name)) is not ABSENT
        }
        pieces, length = [], 0
        try:
            for piece in self._template.generate({**values, _LOOPS: itertools.count()}):
                pieces.append(piece)
                if (length := length + len(piece)) > MAX_TEMPLATE_CHARACTERS:
                    raise OverflowError(_TOO_LONG)
        except Exception as error:  # A template's expressions raise whatever Python's do.
            raise CellError(
                f"{self.name} cannot be filled ({error!s:.200}). It may use content, which is the row's own text, "
                "and the row's columns."
            ) from None
        return "".join(pieces)


def _dotted(node: nodes.Node) -> str:
    if isinstance(node, nodes.Getattr):
        return f"{_dotted(node.node)}.{node.attr}"
    if isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Const):
        return f"{_dotted(node.node)}.{node.arg.value}"
    return node.name if isinstance(node, nodes.Name) else ""
