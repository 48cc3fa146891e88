"""Lists and objects as Python and NumPy print them, which is how pandas writes them to CSV."""

import ast
import re
from typing import Any

_TOKEN = re.compile(
    r"""\s*(?:(?P<wrapper>(?:np\.|numpy\.)?(?:array|str_|int\d+|float\d+)\(|,\s*dtype=[\w'<|]+\)|\))"""
    r"""|(?P<value>b?'(?:[^'\\]|\\.)*+'|b?"(?:[^"\\]|\\.)*+"|-?\d+\.?\d*(?:e[-+]?\d+)?|None|True|False|nan)"""
    r"|(?P<mark>[][{}:,]))"
)
# `repr` writes no other escapes. Python would warn of one, or read `\alpha` as a bell.
_PRINTED_ESCAPES = re.compile(r"""(?:[^\\]++|\\[\\'"nrtxuU])*+""")


def read_printed(text: str) -> Any:
    """The value, or None if the text is not wholly one."""
    source, at, after_value = [], 0, False
    while token := _TOKEN.match(text, at):
        at = token.end()
        if word := token["value"] or token["mark"]:
            # NumPy prints no commas: ['1' '2'], which Python would read as ['12'].
            if after_value and (token["value"] or word in "[{"):
                source.append(",")
            source.append("None" if word == "nan" else word)
            after_value = bool(token["value"]) or word in "]}"
    if text[at:].strip() or not _PRINTED_ESCAPES.fullmatch(text):
        return None
    try:
        value = ast.literal_eval("".join(source))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return None
    return value if isinstance(value, list | dict) else None
