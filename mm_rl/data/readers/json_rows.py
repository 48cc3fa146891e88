"""JSON and JSON Lines. The content decides which, since people give both either suffix."""

import json
import re
from collections.abc import Iterator
from itertools import chain, count, islice
from pathlib import Path
from typing import Any, TextIO

from mm_rl.data.limits import MAX_ROW_BYTES, ROW_TOO_DEEP, ROW_TOO_LARGE
from mm_rl.data.readers.spool import Blob, Spool, refusal
from mm_rl.data.readers.text import TextRecords, json_fault, open_text, row_blob
from mm_rl.errors import InputError

_CHUNK = 2**16
_WRAPPERS = ("data", "rows", "records", "examples")
_ARRAY = re.compile(r"\s*\[\s*[{\]]")
_INDENTED_OR_WRAPPED = re.compile(rf'\s*\{{(?:[ \t]*\n|\s*"(?:{"|".join(_WRAPPERS)})"\s*:\s*\[\s*\{{)')
_BETWEEN = re.compile(r"[\s,]*")


def open_json(path: Path) -> TextRecords:
    return TextRecords(Spool(path, lambda: _blobs(path)))


def _blobs(path: Path) -> Iterator[Blob]:
    with open_text(path) as file:
        start = file.read(_CHUNK)
        file.seek(0)
        array = bool(_ARRAY.match(start))
        # A .json file that starts with anything else is one broken document, not many broken lines.
        by_line = path.suffix.lower() != ".json" or start.lstrip().startswith("{")
        if by_line and not array and not _INDENTED_OR_WRAPPED.match(start):
            yield from _lines(file)
            return
        values = _values(file, path, array)
        first = list(islice(values, 2))
        if not array and len(first) == 1 and (wrapped := _wrapped_rows(first[0][0])):
            yield from (row_blob(json.dumps(row)) for row in wrapped)
        else:
            yield from (row_blob(text, line) for _, text, line in chain(first, values))


def _wrapped_rows(value: Any) -> list[Any] | None:
    names = _WRAPPERS if isinstance(value, dict) else ()
    return next((value[name] for name in names if isinstance(value.get(name), list)), None)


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


def _values(file: TextIO, path: Path, array: bool) -> Iterator[tuple[Any, str, int]]:
    """Each value with its text and line, holding one at a time. After a syntax error no row's start is known."""
    decoder = json.JSONDecoder(strict=False)
    text, line, row, ended = file.read(_CHUNK), 1, 1, False
    at = text.index("[") + 1 if array else 0
    counted = 0
    while True:
        gap = _BETWEEN.match(text, at)
        at = gap.end() if gap else at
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
            value, end = decoder.raw_decode(text, at)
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
            yield value, text[at:end], line
            at, row = end, row + 1
