"""The records of one or more files, seen through a schema as rows."""

from bisect import bisect_right
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate

from mm_rl.data.record import CellError, Record, Records
from mm_rl.data.row import Row
from mm_rl.data.schemas import Schema
from mm_rl.errors import InputError, RowError

_SAMPLE_ROWS = 32
_SAMPLE_CELL = 2**17


class TableRows:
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
