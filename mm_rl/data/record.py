"""A row as its file stores it. Columns are found by name, however people spell them."""

import ast
import difflib
import functools
import json
import math
import re
from collections.abc import Callable, Iterable
from decimal import Decimal
from typing import Any, Protocol

from mm_rl.data.row import MAX_NESTING, ROW_TOO_DEEP

Warn = Callable[[str], None]

ABSENT: Any = object()
"""A column that the row lacks, as opposed to an empty cell."""

# JSON can spell these, as in an emoji that was cut in two, but no tokenizer takes them.
SURROGATE = re.compile("[\ud800-\udfff]")
_STRUCTURE = re.compile(r"\s*(?:array\()?[\[{]")
_PRINTED = re.compile(r"""\s*(?:array\(|[\[{][\[{\s]*(?:b?['"]|array\(|np\.))""")
_LONGEST_PRINTED = 2**22

_TOKEN = re.compile(
    r"""\s*(?:(?P<wrapper>(?:np\.|numpy\.)?(?:array|str_|int\d+|float\d+)\(|,\s*dtype=[\w'<|]+\)|\))"""
    r"""|(?P<value>b?'(?:[^'\\]|\\.)*+'|b?"(?:[^"\\]|\\.)*+"|-?\d+\.?\d*(?:e[-+]?\d+)?|None|True|False|nan)"""
    r"|(?P<mark>[][{}:,]))"
)
# `repr` writes no other escapes. Python would warn of one, or read `\alpha` as a bell.
_PRINTED_ESCAPES = re.compile(r"""(?:[^\\]++|\\[\\'"nrtxuU])*+""")


class CellError(Exception):
    """What is wrong with a row, and how to fix it. The caller adds the file and row."""


class Cells(dict[str, Any]):
    """A row's cells, with what their reader knows of them."""

    typed = True
    """False where the file holds only text, so that a missing value is a word too."""
    warning = ""


class Records(Protocol):
    def __len__(self) -> int: ...

    def read(self, index: int, /) -> tuple[str, Any]:
        """The row's origin and stored value. Raises `RowError`."""
        ...


@functools.lru_cache(4096)
def plain_name(name: str) -> str:
    """`Ground Truth`, `ground-truth` and `groundTruth` all name one column."""
    return re.sub(r"[\s_\-\ufeff]+", "", name).casefold()


def is_empty(value: Any) -> bool:
    if isinstance(value, float):
        return math.isnan(value)
    return value is None or value is ABSENT or (isinstance(value, str | bytes) and not value.strip())


def holds_nothing(value: Any) -> bool:
    """Empty, or a list or object of empty values."""
    value = structured(value)
    if isinstance(value, list | dict):
        return all(map(holds_nothing, value.values() if isinstance(value, dict) else value))
    return is_empty(value)


def structured(value: Any) -> Any:
    """The list or object that a text cell spells out, as CSV writers store them; any other value unchanged."""
    if not isinstance(value, str) or not _STRUCTURE.match(value):
        return value
    try:
        parsed = json.loads(value, strict=False)
    except (ValueError, RecursionError):
        if len(value) > _LONGEST_PRINTED or not _PRINTED.match(value) or (parsed := _read_printed(value)) is None:
            return value
    check_values(parsed)
    return parsed


def as_text(value: Any) -> str:
    """A cell as text. A whole number has no `.0`, which a column with empty cells gains on its way through pandas."""
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise CellError("a cell holds binary data where text is needed. Check the column map.") from None
    if isinstance(value, float) and math.isfinite(value):
        return format(Decimal(repr(value)).normalize(), "f")
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=as_text)
    return str(value)


def check_values(value: Any, depth: int = 0) -> None:
    """Refuse what would fail later and far from its cause: deep nesting, and text that no tokenizer takes."""
    if isinstance(value, str):
        if not value.isascii() and SURROGATE.search(value):
            raise CellError("the text is not valid UTF-8. Save the file as UTF-8.")
    elif isinstance(value, list | dict):
        if depth >= MAX_NESTING:
            raise CellError(ROW_TOO_DEEP)
        for item in value.values() if isinstance(value, dict) else value:
            check_values(item, depth + 1)


class Record:
    def __init__(self, cells: Any) -> None:
        if not isinstance(cells, dict):
            raise CellError('the row is not an object. Write it as {"prompt": ..., "answer": ...}.')
        check_values(cells)
        self.cells: dict[str, Any] = cells
        self.typed, self.warning = (cells.typed, cells.warning) if isinstance(cells, Cells) else (True, "")
        self._spellings: dict[str, list[str]] = {}
        for name in cells:
            self._spellings.setdefault(plain_name(str(name)), []).append(name)

    def get(self, name: str) -> Any:
        """The cell, or `ABSENT`. `a.b` is the column of that name, or else the entry `b` of column `a`."""
        if name in self.cells:
            return self.cells[name]
        if spellings := self._spellings.get(plain_name(name)):
            if len(spellings) > 1:
                raise CellError(f"the columns {' and '.join(spellings)} could both be {name}. Rename one.")
            return self.cells[spellings[0]]
        outer, dot, inner = name.partition(".")
        parent = structured(self.get(outer)) if dot else None
        return Record(parent).get(inner) if isinstance(parent, dict) else ABSENT

    def first_present(self, names: Iterable[str]) -> str | None:
        """The first of these columns that is filled, or else the first that exists."""
        present = [name for name in names if self.get(name) is not ABSENT]
        return next((name for name in present if not is_empty(self.get(name))), next(iter(present), None))

    def names(self) -> list[str]:
        names = []
        for name, value in self.cells.items():
            names += [f"{name}.{inner}" for inner in value] if isinstance(value, dict) and value else [name]
        return names

    def describe(self, wanted: str = "") -> str:
        """A sentence that lists the columns, and suggests the nearest to a misspelt one."""
        names = self.names()
        listed = ", ".join(name[:40] for name in names[:30]) or "none"
        nearest = difflib.get_close_matches(wanted, [*names, "prompt"], n=1) if wanted else []
        return f"The columns are: {listed}." + (f" Did you mean {nearest[0]}?" if nearest else "")


def _read_printed(text: str) -> Any:
    """The list or object as Python or NumPy prints it, which is how pandas writes CSV; None for other text."""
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
