"""Opening a data path as rows. Each reader's library is imported only for its own files."""

import difflib
import os
import re
from bisect import bisect_right
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Any

from mm_rl.config.settings.data import DataSettings
from mm_rl.data.readers.csv_rows import open_csv
from mm_rl.data.readers.indexed import IndexedRows, indexed_prefix
from mm_rl.data.readers.json_rows import open_json
from mm_rl.data.readers.splits import SUFFIXES, split_files
from mm_rl.data.record import CellError, Record, Records
from mm_rl.data.row import Row, Rows
from mm_rl.data.schemas import RECOGNISED, Schema
from mm_rl.errors import InputError, RowError

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(?::[\w.-]+)?")

_SAMPLE_ROWS = 32
_SAMPLE_CELL = 2**17


def open_rows(path: str, settings: DataSettings, *, validation: bool = False, tokenizer: Any = None) -> Rows:
    """The rows of a file, a folder, a hub data set or a `.bin/.idx` prefix, which needs `tokenizer`.

    Of several splits it takes `train`, with `validation` the validation or test split, or the one in `path@split`.
    What is wrong with the whole file raises `InputError` here; a bad row raises `RowError` when it is read.
    """
    try:
        return _open(os.path.expanduser(path), settings, validation, tokenizer)  # noqa: PTH111 (Path's can raise)
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}). Check its path and permissions.") from None


def _open(path: str, settings: DataSettings, validation: bool, tokenizer: Any) -> Rows:
    if Path(path).suffix.lower() not in SUFFIXES and (prefix := indexed_prefix(path)):
        return IndexedRows(prefix, settings, tokenizer)
    name, split = path, None
    if not Path(path).exists() and (marked := re.fullmatch(r"(.+)@([\w.-]+)", path)):
        name, split = marked.groups()
    place = Path(name)

    if place.is_file():
        if split:
            raise InputError(f"{name} is one file and has no splits. Leave out @{split}.")
        files, source = [place], place.stem
    elif (place / "state.json").is_file() or (place / "dataset_dict.json").is_file():
        from mm_rl.data.readers.hf_datasets import open_saved

        schema = Schema(settings, place.absolute(), place.resolve().name)
        return TableRows(path, [(open_saved(place, split, validation), schema)])
    elif name and place.is_dir():
        files, source = split_files(place, split, validation), place.resolve().name
    elif _is_hub_name(name):
        from mm_rl.data.readers.hf_datasets import open_hub

        schema = Schema(settings, Path.cwd(), name.partition(":")[0])
        return TableRows(path, [(open_hub(name, split, validation), schema)])
    else:
        raise InputError(_not_found(place))
    return TableRows(
        path, [(_open_file(file, settings), Schema(settings, file.absolute().parent, source)) for file in files]
    )


def _open_file(file: Path, settings: DataSettings) -> Records:
    if file.suffix.lower() not in SUFFIXES:
        raise InputError(
            f"{file} is not a kind of file that can be read. Save it as one of {', '.join(SUFFIXES)}, "
            "or give the prefix of MindSpeed's <prefix>_packed_input_ids_document.bin."
        )
    names = {part: [name for group in groups for name in group] for part, groups in RECOGNISED.items()}
    names |= {part: [name] for part, name in settings.columns.items()}
    return open_records(file, [name for part in names.values() for name in part], names["answer"])


def open_records(file: Path, expected: Collection[str], answers: Collection[str]) -> Records:
    """A file's rows as stored. `expected` are the columns that mark a row; `answers` may hold its answer."""
    if file.suffix.lower() == ".parquet":
        from mm_rl.data.readers.parquet import ParquetRecords

        return ParquetRecords(file)
    return open_csv(file, expected, answers) if file.suffix.lower() in (".csv", ".tsv") else open_json(file, expected)


def _is_hub_name(name: str) -> bool:
    """Whether this is a hub name and no mistyped path, which must fail at once and not after the hub's retries."""
    place = Path(name)
    return bool(_HUB_NAME.fullmatch(name)) and place.suffix.lower() not in SUFFIXES and not place.parent.exists()


def _not_found(place: Path) -> str:
    if place.name and place.exists():
        return f"{place} is not a regular file, and rows are read in any order. Save it to a file first."
    siblings = {entry.stem: entry for entry in sorted(place.parent.iterdir())} if place.parent.is_dir() else {}
    if nearest := difflib.get_close_matches(place.stem, siblings, n=1):
        return f"The data path {place} does not exist. Did you mean {siblings[nearest[0]]}?"
    return f"The data path {place.absolute()} does not exist. Give a file, a folder or a hub name (owner/name)."


class TableRows:
    """The records of one or more files, read through their schemas."""

    def __init__(self, name: str, shards: Sequence[tuple[Records, Schema]]) -> None:
        self._shards = shards
        self._starts = [0, *accumulate(len(records) for records, _ in shards)]
        if not len(self):
            raise InputError(f"{name} has no rows. Give a file with at least one.")
        try:
            if sample := self._sample():
                shards[0][1].check(sample)
        except CellError as error:
            raise InputError(f"{name}: {error}") from None

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Row:
        origin, cells, schema = self._read(range(len(self))[index])
        try:
            return schema.row(Record(cells), origin)
        except CellError as error:
            raise RowError(f"{origin}: {error}") from None

    def _read(self, index: int) -> tuple[str, object, Schema]:
        shard = bisect_right(self._starts, index) - 1
        records, schema = self._shards[shard]
        return *records.read(index - self._starts[shard]), schema

    def _sample(self) -> list[Record]:
        """Readable rows from all over the data, since its start may lack a column that only some rows have."""
        sample = []
        for index in sorted({step * (len(self) - 1) // _SAMPLE_ROWS for step in range(_SAMPLE_ROWS + 1)}):
            with suppress(RowError, CellError):
                sample.append(Record(_abridged(Record(self._read(index)[1]).cells)))
        return sample


def _abridged(value: object) -> object:
    """The shape of a row without its bulk, so that a sample of large rows stays small."""
    if isinstance(value, dict):
        return {name: _abridged(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_abridged(item) for item in value[:_SAMPLE_ROWS]]
    return value[:_SAMPLE_CELL] if isinstance(value, str | bytes) else value
