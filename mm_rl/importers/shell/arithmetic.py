"""bash's integer arithmetic."""

import ast
import operator
from collections.abc import Callable
from typing import Any


def _quotient(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


_OPERATIONS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: _quotient,
    ast.Mod: lambda a, b: a - b * _quotient(a, b),
    ast.Pow: lambda a, b: pow(a, b, 2**64),
    ast.LShift: lambda a, b: a << b % 64,
    ast.RShift: operator.rshift,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


def evaluate(expression: str) -> int | None:
    """Of an expression in numbers alone; None where it has no value or an operator that is not read."""
    try:
        return _value(ast.parse(" ".join(expression.split()), mode="eval").body)
    except (SyntaxError, ValueError, KeyError, ZeroDivisionError, MemoryError):
        return None


def _value(node: ast.expr) -> int:
    match node:
        case ast.Constant(value=int(number)):
            return number
        case ast.UnaryOp(op=sign, operand=operand):
            return int(_OPERATIONS[type(sign)](_value(operand)))
        case ast.BinOp(left=left, op=op, right=right) | ast.Compare(left=left, ops=[op], comparators=[right]):
            return (int(_OPERATIONS[type(op)](_value(left), _value(right))) + 2**63) % 2**64 - 2**63
    raise ValueError
