"""What a user's code shows beyond its signature."""

import ast
import contextlib
import functools
import inspect
import itertools
import sys
import sysconfig
import textwrap
from collections.abc import Mapping
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

_INSTALLED = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))
_MOST_ITEMS = 100
"""Of a list or dict that a function refers to. It may be a table of other functions, or a whole data set."""


def mentions(function: Any) -> set[str]:
    """The strings and parameter names in a function, and in whatever it refers to outside installed packages.

    They show what a function takes from its `**kwargs`.
    """
    found, seen, pending = set[str](), dict[int, Any](), [function]
    while pending:
        if id(item := pending.pop()) in seen:
            continue
        seen[id(item)] = item
        if isinstance(item, str):
            found.add(item)
        elif isinstance(item, tuple | list | frozenset | dict):
            pending += itertools.islice(item.items() if isinstance(item, dict) else item, _MOST_ITEMS)
        elif isinstance(item, functools.partial | MethodType):
            pending += [item.func, item.keywords] if isinstance(item, functools.partial) else [item.__self__]
        elif isinstance(item, FunctionType):
            closure = []
            for cell in item.__closure__ or ():
                with contextlib.suppress(ValueError):  # an empty cell
                    closure.append(cell.cell_contents)
            pending += closure
            if item is function or _is_users(item.__module__):
                pending += _references(item.__code__, item.__globals__)
        elif _is_users((kind := item if isinstance(item, type) else type(item)).__module__) or item is function:
            pending += [member for base in kind.__mro__[:-1] for member in vars(base).values()]
    return found


def _references(code: CodeType, scope: Mapping[str, Any]) -> list[Any]:
    named = [scope[name] for name in code.co_names if name in scope]
    modules = [vars(item) for item in named if isinstance(item, ModuleType) and _is_users(item.__name__)]
    named += [module[name] for module in modules for name in code.co_names if name in module]
    nested = [item for inner in code.co_consts if isinstance(inner, CodeType) for item in _references(inner, scope)]
    return [*code.co_consts, *code.co_varnames[: code.co_argcount + code.co_kwonlyargcount], *named, *nested]


def _is_users(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None)
    return bool(file) and not str(file).startswith(_INSTALLED)


def expressions(function: Any) -> set[str]:
    """Each subscript and call in a function's source, in normal form."""
    with contextlib.suppress(OSError, TypeError, SyntaxError):
        nodes = ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function))))
        return {ast.unparse(node) for node in nodes if isinstance(node, ast.Subscript | ast.Call)}
    return set()
