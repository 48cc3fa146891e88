"""CSV and TSV, as spreadsheets save them."""

import csv
import json
import re
from collections.abc import Collection, Iterator
from itertools import zip_longest
from pathlib import Path
from typing import TextIO

from mm_rl.data.readers.json_rows import TextRecords, open_text, row_blob
from mm_rl.data.readers.spool import Blob, Spool, refusal
from mm_rl.data.record import plain_name
from mm_rl.data.row import MAX_ROW_BYTES, ROW_TOO_LARGE
from mm_rl.errors import InputError

_DELIMITERS = ",\t;|"
_HEADER_WITHIN_LINES = 20
_COMMA_NUMBER = re.compile(r"[-\u2212]?\d[\d.\s]*,\d+")
# A delimiter that is punctuation: before a space, among thousands, or in brackets.
_IN_PROSE = re.compile(r"[,;|] |\d,\d{3}\b|[(\[{][^()\[\]{}\n]*[,;|]")
_OPEN_QUOTE = 'a " at the start of a cell joins {} lines that each look like a row.'
_QUOTING = 'Put the whole cell in quotes, and double each " inside it.'


def open_csv(path: Path, expected: Collection[str], answers: Collection[str]) -> TextRecords:
    """`expected` are column names by which the header is told from a title above it; `answers` may hold the label."""
    names = {plain_name(name) for column in expected for name in (column, column.partition(".")[0])}
    # The default of 128 KiB is less than one embedded image.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    with open_text(path) as file:
        skip, delimiter = _find_header(file, names)
    # Spreadsheets write semicolons where the comma is the decimal mark, and a verifier would read 1,500 as 1500.
    numbers = sorted(map(plain_name, answers)) if delimiter == ";" else []
    spool = Spool(path, lambda: _blobs(path, skip, delimiter, numbers), f"{skip}{delimiter}{numbers}")
    return TextRecords(spool, typed=False)


def _find_header(file: TextIO, names: set[str]) -> tuple[int, str]:
    """The lines above the header, and the delimiter: the earliest reading that shows the most expected names."""
    readings = []
    for number, line in enumerate(file.read(2**16).split("\n")[:_HEADER_WITHIN_LINES]):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            filled = [plain_name(cell) for cell in cells if cell.strip()]
            known = min(2, len(names.intersection(filled))) if len(filled) > 1 else 0
            readings.append(((known, bool(filled), -number, len(filled)), number, delimiter))
    return max(readings, key=lambda reading: reading[0])[1:]


def _blobs(path: Path, skip: int, delimiter: str, numbers: list[str]) -> Iterator[Blob]:
    header: list[str] = []
    quoted = delimiter != "\t" or not _is_unquoted(path, skip)
    for line, cells, lines in _filled_rows(path, skip, delimiter, quoted):
        joined = _joins_rows(lines, delimiter, len(header))
        if not header:
            header = cells
            if twice := next((name for name in header if name and header.count(name) > 1), None):
                raise InputError(f"{path}, line {line}: two columns are named {twice}. Rename one.")
        # Text seldom holds a tab, so joined TSV lines are rows. It often holds commas, so CSV gets a warning.
        # A doubled quote may come from a writer that quotes correctly, so it gets only the warning.
        elif joined and delimiter == "\t" and not any('""' in text for text in lines):
            yield refusal(f"{_OPEN_QUOTE.format(len(lines))} {_QUOTING} If they are one row, save it as JSONL.", line)
        # Writers leave out empty cells at the end of a row, but one cell alone is a note or a broken line.
        elif any(cells[len(header) :]) or len(cells) == 1 < len(header):
            reason = f"it has {len(cells)} cell(s) but the header has {len(header)}."
            yield refusal(f"{reason} Give one per column, and quote those that hold {delimiter!r}.", line)
        elif cells != header:  # Joined files repeat their header.
            named = {name: cell for name, cell in zip_longest(header, cells, fillvalue="") if name}
            labels = (cell for name, cell in named.items() if numbers and plain_name(name) in numbers)
            if unclear := next(filter(_COMMA_NUMBER.fullmatch, labels), None):
                fix = "Write decimals with a point, thousands without a mark, and pairs with a space after the comma."
                yield refusal(f"the answer {unclear[:40]} is ambiguous in a file with semicolons. {fix}", line)
            else:
                warning = f"{_OPEN_QUOTE.format('several')} If they are rows: {_QUOTING}" if joined else ""
                yield row_blob(json.dumps(named, ensure_ascii=False), line, warning or _unnamed(header, cells))


def _unnamed(header: list[str], cells: list[str]) -> str:
    """A warning of a cell under no name, unless it is the index that pandas writes first."""
    for number, (name, cell) in enumerate(zip(header, cells, strict=False), 1):
        if cell and not name and not (number == 1 and cell.isdecimal()):
            return f"column {number} has no name, so it is left out. Name it in the header."
    return ""


def _joins_rows(lines: list[str], delimiter: str, width: int) -> bool:
    """Whether the lines of one record are as well whole rows, between two quotes that were meant as text."""
    rows = [line.split(delimiter) for line in lines if line.strip()]
    if (
        len(rows) < 2
        or '"""' in lines[0]  # Only a writer that quotes begins a cell so.
        or sum(len(row) - 1 for row in rows) < width
        or max(map(len, rows)) != width
        or not all(row[0].strip() and 1 < len(row) <= width for row in rows)
    ):
        return False
    return delimiter == "\t" or (all(len(row) == width for row in rows) and not _IN_PROSE.search("".join(lines)))


def _is_unquoted(path: Path, skip: int) -> bool:
    """Many TSV writers never quote. Such a file is told by quotes that are not valid, in lines that are whole rows."""
    try:
        for _ in _filled_rows(path, skip, "\t", quoted=True):
            pass
    except InputError:
        widths = (len(cells) for _, cells, _ in _filled_rows(path, skip, "\t", quoted=False))
        header = next(widths, 0)
        return header > 1 and all(width == header for width in widths)
    return False


def _filled_rows(path: Path, skip: int, delimiter: str, quoted: bool) -> Iterator[tuple[int, list[str], list[str]]]:
    """Each row's first line number, its cells, and its lines."""
    line, taken = skip + 1, list[str]()

    def lines(file: TextIO) -> Iterator[str]:
        while text := file.readline(MAX_ROW_BYTES + 1):
            if len(text) > MAX_ROW_BYTES:
                raise InputError(f"{path}, line {line}: {ROW_TOO_LARGE}")
            taken.append(text)
            yield text

    with open_text(path) as file:
        for _ in range(skip):
            file.readline()
        # Strict, because a quote left open would otherwise swallow the rows after it.
        quote = '"' if quoted else None
        reader = csv.reader(lines(file), delimiter=delimiter, quotechar=quote, skipinitialspace=True, strict=True)
        try:
            for cells in reader:
                # Stripped of its form feed, a spoiled \frac could no longer be found.
                cells = [cell if cell.startswith("\frac") else cell.strip() for cell in cells]
                if any(cells):
                    yield line, cells, taken
                line, taken = skip + reader.line_num + 1, []
        except csv.Error as error:
            raise InputError(f"{path}, line {line}: the quoting is broken ({error}). {_QUOTING}") from None
