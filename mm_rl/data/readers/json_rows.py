"""JSON and JSON Lines, told apart by content, since people give both either suffix. CSV rows are stored as JSON too."""

import codecs
import json
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import chain, count, islice
from pathlib import Path
from typing import Any, TextIO

from mm_rl.data.left_out import names_prompt_part
from mm_rl.data.readers.spool import Blob, Spool, refusal
from mm_rl.data.record import CellError, Cells, holds_nothing, plain_name
from mm_rl.data.row import MAX_ROW_BYTES, ROW_TOO_DEEP, ROW_TOO_LARGE
from mm_rl.errors import InputError, RowError

_CHUNK = 2**16
_WRAPPERS = ("data", "rows", "records", "examples")
_ARRAY = re.compile(r"\s*\[\s*[{\]]")
_INDENTED_OR_WRAPPED = re.compile(rf'\s*\{{(?:[ \t]*\n|\s*"(?:{"|".join(_WRAPPERS)})"\s*:\s*\[\s*\{{)')
_BETWEEN = re.compile(r"[\s,]*")

# Separates a warning from its row. UTF-8 never holds this byte.
_WARNING_END = b"\xff"
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def open_json(path: Path, expected: Collection[str]) -> "TextRecords":
    """Opens JSON or JSONL. `expected` are column names that tell a row from an object that wraps the rows."""
    names = {plain_name(column.partition(".")[0]) for column in expected}
    return TextRecords(Spool(path, lambda: _blobs(path, names), str(sorted(names))))


def _blobs(path: Path, names: set[str]) -> Iterator[Blob]:
    with open_text(path) as file:
        start = file.read(_CHUNK)
        file.seek(0)
        array = bool(_ARRAY.match(start))
        blobs: Iterator[Blob]
        if array or _is_document(start, path):
            blobs = (row_blob(text, line) for text, line in _values(file, path, array))
        else:
            blobs = _lines(file)
        first = list(islice(blobs, 2))
        only = _parsed(first[0].content) if len(first) == 1 and not array else None
        yield from _wrapped_rows(only, names, path) or chain(first, blobs)


def _is_document(start: str, path: Path) -> bool:
    """Whether a value may span lines. In a file of lines, a broken one spoils only itself."""
    if _INDENTED_OR_WRAPPED.match(start):
        return True
    line = start.lstrip().partition("\n")[0].rstrip()
    goes_on = line.endswith(tuple(",[{:")) and _parsed(line.removesuffix(",")) is None
    return path.suffix.lower() == ".json" and (not line.startswith("{") or goes_on)


def _parsed(text: str | bytes) -> Any:
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return None


def _wrapped_rows(value: Any, names: set[str], path: Path) -> list[Blob]:
    """The rows inside a file's only object, or none if that object is itself a row."""

    def known(row: Any) -> int:
        return len(names.intersection(map(plain_name, row))) if isinstance(row, dict) else 0

    if not isinstance(value, dict) or (known(value) > 1 and not isinstance(value.get("meta"), dict)):
        return []
    inner = {
        f"{outer}.{name}": item
        for outer, part in value.items()
        if isinstance(part, dict)
        for name, item in part.items()
    }
    lists = {name: item for name, item in (value | inner).items() if isinstance(item, list) and item}
    sets = [name for name, rows in lists.items() if known(rows[0]) > 1]
    usual = [name for name in _WRAPPERS if name in lists and (name in sets or not sets)]
    if known(value) > 1 and not sets:
        return []
    if len(sets) > 1 and not usual:
        raise InputError(f"{path} holds several lists of rows ({', '.join(sets[:6])}). Save each as a file of its own.")
    if not (chosen := next(iter(usual + sets), None)):
        return []
    others = [name for name in sets if name != chosen]
    others += [
        name for name in value if name not in sets and names_prompt_part(name) and not holds_nothing(value[name])
    ]
    warning = f"only the rows under {chosen} are read, so {', '.join(others[:6])} is left out." if others else ""
    return [row_blob(json.dumps(row), warning=warning) for row in lists[chosen]]


def _lines(file: TextIO) -> Iterator[Blob]:
    for number in count(1):
        line = file.readline(MAX_ROW_BYTES + 1)
        if not line:
            return
        if len(line) > MAX_ROW_BYTES:
            while line and not line.endswith("\n"):
                line = file.readline(_CHUNK)
            yield refusal(ROW_TOO_LARGE, number)
        # Files joined with `cat` have byte-order marks in the middle.
        elif text := line.lstrip("\ufeff").strip():
            yield row_blob(text.removesuffix(","), number)


def _values(file: TextIO, path: Path, array: bool) -> Iterator[tuple[str, int]]:
    """The text and line of each value, holding one at a time. After a syntax error no row's start is known."""
    decoder = json.JSONDecoder(strict=False)
    text, line, row, ended = file.read(_CHUNK), 1, 1, False
    at = text.index("[") + 1 if array else 0
    counted = 0
    while True:
        between = _BETWEEN.match(text, at)
        at = between.end() if between else at
        line, counted = line + text.count("\n", counted, at), at
        where = f"{path}, row {row} (line {line})"
        if array and text.startswith("]", at):
            if (text[at + 1 :] + file.read(_CHUNK)).strip():
                raise InputError(f"{where}: text follows the list of rows. Write one list, or one object per line.")
            return
        if ended and at == len(text):
            if array:
                raise InputError(f"{where}: the file ends before its closing ]. Copy or export it again.")
            return
        try:
            _, end = decoder.raw_decode(text, at)
        except RecursionError:
            raise InputError(f"{where}: {ROW_TOO_DEEP}") from None
        except ValueError as error:
            # A value that the buffer cuts off fails in an open string or within a token's length of the end.
            cut = isinstance(error, json.JSONDecodeError) and (
                "Unterminated" in error.msg or error.pos > len(text) - 16
            )
            if ended or not cut:
                raise InputError(f"{where}: {json_fault(error)}") from None
            if len(text) - at > MAX_ROW_BYTES:
                raise InputError(f"{where}: {ROW_TOO_LARGE} Many rows belong in a plain list.") from None
            more = file.read(max(_CHUNK, len(text) - at))
            text, at, counted, ended = text[at:] + more, 0, 0, not more
        else:
            yield text[at:end], line
            at, row = end, row + 1


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Opens a file as UTF-8, unless its byte-order mark says otherwise."""
    with path.open("rb") as binary:
        start = binary.read(4)
    encoding = next((name for mark, name in _MARKS.items() if start.startswith(mark)), "utf-8-sig")
    advice = f"{path} is not UTF-8 text, nor UTF-16 with a byte-order mark. Save it as UTF-8."
    if encoding == "utf-8-sig" and b"\0" in start:
        raise InputError(advice)
    try:
        # Stray bytes are kept as surrogates, so that they spoil their own row only.
        with path.open(encoding=encoding, errors="surrogateescape") as file:
            yield file
    except UnicodeError:
        raise InputError(advice) from None


def row_blob(text: str, line: int = 0, warning: str = "") -> Blob:
    content = text.encode(errors="surrogatepass")
    if len(content) > MAX_ROW_BYTES:
        return refusal(ROW_TOO_LARGE, line)
    return Blob(warning.encode(errors="replace") + _WARNING_END + content if warning else content, line=line)


class TextRecords:
    def __init__(self, spool: Spool, typed: bool = True) -> None:
        self._spool, self._typed = spool, typed

    def __len__(self) -> int:
        return len(self._spool)

    def read(self, index: int) -> tuple[str, Any]:
        origin, content, _ = self._spool.read(index)
        warning, _, content = content.rpartition(_WARNING_END)
        try:
            value = json.loads(content.decode(errors="surrogatepass"), strict=False, object_pairs_hook=_object)
        except RecursionError:
            raise RowError(f"{origin}: {ROW_TOO_DEEP}") from None
        except ValueError as error:
            raise RowError(f"{origin}: {json_fault(error)}") from None
        except CellError as error:
            raise RowError(f"{origin}: {error}") from None
        if isinstance(value, dict):
            value = Cells(value)
            value.typed, value.warning = self._typed, warning.decode()
        return origin, value


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries = dict(pairs)
    for name, value in pairs if len(entries) < len(pairs) else ():
        if value is not entries[name] and value != entries[name]:
            raise CellError(f"the key {name!r:.40} stands twice, with different values. Keep one, or give a list.")
    return entries


def json_fault(error: ValueError) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return "a number is too long. Put it in quotes."
    near = error.doc[max(0, error.pos - 20) : error.pos + 20]
    fix = "Double each backslash." if "escape" in error.msg else "Correct it, or remove the row."
    return f"this is not valid JSON ({error.msg.removesuffix(' at')}, near {near!r}). {fix}"
