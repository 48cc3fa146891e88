"""CSV and TSV, as spreadsheets save them."""

import csv
import json
import re
from collections.abc import Collection, Iterator
from itertools import zip_longest
from pathlib import Path
from typing import TextIO

from mm_rl.data.limits import MAX_ROW_BYTES, ROW_TOO_LARGE
from mm_rl.data.readers.spool import Blob, Spool, refusal
from mm_rl.data.readers.text import TextRecords, open_text, row_blob
from mm_rl.data.record import plain_name
from mm_rl.errors import InputError

_DELIMITERS = ",\t;|"
_HEADER_WITHIN_LINES = 20
_COMMA_NUMBER = re.compile(r"[-\u2212]?\d[\d.\s]*,\d+")


def open_csv(path: Path, expected: Collection[str], answers: Collection[str]) -> TextRecords:
    """`expected` are column names by which the header is told from a title above it; `answers` may hold the label."""
    names = {plain_name(name) for column in expected for name in (column, column.partition(".")[0])}
    # The default of 128 KiB is less than one embedded image.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    with open_text(path) as file:
        skip, delimiter = _find_header(file, names)
    # Spreadsheets write semicolons where the comma is the decimal mark, and a grader would read 1,500 as 1500.
    numbers = sorted(map(plain_name, answers)) if delimiter == ";" else []
    return TextRecords(Spool(path, lambda: _blobs(path, skip, delimiter, numbers), f"{skip}{delimiter}{numbers}"))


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
    for line, cells in _filled_rows(path, skip, delimiter):
        if not header:
            header = cells
            if twice := next((name for name in header if name and header.count(name) > 1), None):
                raise InputError(f"{path}, line {line}: two columns are named {twice}. Rename one.")
        # Writers leave out empty cells at the end of a row, but one cell alone is a note or a broken line.
        elif any(cells[len(header) :]) or len(cells) == 1 < len(header):
            reason = f"it has {len(cells)} cell(s) but the header has {len(header)}."
            yield refusal(f"{reason} Give one per column, and quote those that hold {delimiter!r}.", line)
        elif cells != header:  # Joined files repeat their header.
            named = {name: cell for name, cell in zip_longest(header, cells, fillvalue="") if name}
            labels = (cell for name, cell in named.items() if numbers and plain_name(name) in numbers)
            if unclear := next(filter(_COMMA_NUMBER.fullmatch, labels), None):
                cure = "Write decimals with a point, thousands without a mark, and pairs with a space after the comma."
                yield refusal(f"the answer {unclear[:40]} is ambiguous in a file with semicolons. {cure}", line)
            else:
                yield row_blob(json.dumps(named, ensure_ascii=False), line)


def _filled_rows(path: Path, skip: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    line = skip + 1

    def lines(file: TextIO) -> Iterator[str]:
        while text := file.readline(MAX_ROW_BYTES + 1):
            if len(text) > MAX_ROW_BYTES:
                raise InputError(f"{path}, line {line}: {ROW_TOO_LARGE}")
            yield text

    with open_text(path) as file:
        for _ in range(skip):
            file.readline()
        # Strict, because a quote left open would otherwise swallow the rows after it.
        reader = csv.reader(lines(file), delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            for cells in reader:
                cells = [cell.strip() for cell in cells]
                if any(cells):
                    yield line, cells
                line = skip + reader.line_num + 1
        except csv.Error as error:
            raise InputError(
                f"{path}, line {line}: the quoting is broken ({error}). "
                'Put the whole cell in quotes, and double each " inside it.'
            ) from None
