"""What the text formats share: the file is UTF-8 unless its byte-order mark says otherwise; rows are kept as JSON."""

import codecs
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from mm_rl.data.limits import MAX_ROW_BYTES, ROW_TOO_DEEP, ROW_TOO_LARGE
from mm_rl.data.readers.spool import Blob, Spool, refusal
from mm_rl.data.record import CellError, Cells
from mm_rl.errors import InputError, RowError

# Parts a warning from its row. UTF-8 never holds this byte.
_WARNING_END = b"\xff"
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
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
    cure = "Double each backslash." if "escape" in error.msg else "Correct it, or remove the row."
    return f"this is not valid JSON ({error.msg.removesuffix(' at')}, near {near!r}). {cure}"
