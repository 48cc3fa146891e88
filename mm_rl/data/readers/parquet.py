"""Parquet, decoded page by page whatever the size of its row groups."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from mm_rl.data.readers.spool import Blob, Spool, refusal
from mm_rl.data.row import MAX_ROW_BYTES, ROW_TOO_LARGE
from mm_rl.errors import InputError, RowError

_BLOB_BYTES = 2**16
_BATCH_BYTES = 2**22
_BATCH_ROWS = 64


class ParquetRecords:
    def __init__(self, path: Path) -> None:
        self._spool = Spool(path, lambda: _blobs(path))

    def __len__(self) -> int:
        return len(self._spool)

    def read(self, index: int) -> tuple[str, Any]:
        origin, content, place = self._spool.read(index)
        return origin, arrow_cells(pa.ipc.open_stream(content).read_next_batch().slice(place, 1), origin)


def arrow_cells(row: pa.RecordBatch | pa.Table, origin: str) -> dict[str, Any]:
    try:
        cells = row.to_pylist(maps_as_pydicts="strict")[0]
        if len(cells) < row.num_columns:
            raise ValueError("two columns have one name")
        return {field.name: _as_written(cells[field.name], field.type) for field in row.schema}
    except (pa.ArrowException, ValueError, KeyError, OverflowError) as error:
        raise RowError(f"{origin}: a cell cannot be read ({error}). Correct it, or remove the row.") from None


def _as_written(value: Any, kind: pa.DataType) -> Any:
    """The value with short floats in their shortest form. Widened, a 32-bit 0.1 becomes 0.10000000149011612."""
    if value is None:
        return None
    if pa.types.is_float32(kind) or pa.types.is_float16(kind):
        return float(str(np.dtype(f"float{kind.bit_width}").type(value)))
    if isinstance(kind, pa.BaseExtensionType):
        return _as_written(value, kind.storage_type)
    if pa.types.is_dictionary(kind):
        return _as_written(value, kind.value_type)
    if pa.types.is_struct(kind):
        return {field.name: _as_written(value[field.name], field.type) for field in kind}
    if pa.types.is_map(kind):
        return {key: _as_written(item, kind.item_type) for key, item in value.items()}
    if isinstance(value, list) and not pa.types.is_integer(item_type := kind.value_type):
        return [_as_written(item, item_type) for item in value]
    return value


def _blobs(path: Path) -> Iterator[Blob]:
    with path.open("rb") as handle:
        try:
            # Without these two settings a whole row group is read into memory first.
            file = pq.ParquetFile(handle, buffer_size=2**20, pre_buffer=False)
            for number in range(file.num_row_groups):
                group = file.metadata.row_group(number)
                row_bytes = group.total_byte_size // max(group.num_rows, 1) + 1
                if row_bytes > MAX_ROW_BYTES:
                    yield refusal(ROW_TOO_LARGE)._replace(rows=group.num_rows)
                    continue
                rows = min(_BATCH_ROWS, _BATCH_BYTES // row_bytes + 1)
                for batch in file.iter_batches(rows, row_groups=[number], use_threads=False):
                    yield from _split(_plain(batch))
        except (pa.ArrowException, OSError, UnicodeError) as error:
            raise InputError(
                f"{path} cannot be read as Parquet ({str(error).strip()}). Download or export it again; "
                "if it is a Git LFS pointer, run git lfs pull."
            ) from None
    pa.default_memory_pool().release_unused()


def _plain(batch: pa.RecordBatch) -> pa.RecordBatch:
    """The batch without what every slice would repeat: file metadata and the categorical columns' dictionaries."""
    columns = [
        column.dictionary_decode() if pa.types.is_dictionary(column.type) else column for column in batch.columns
    ]
    return pa.RecordBatch.from_arrays(columns, names=batch.schema.names)


def _split(batch: pa.RecordBatch) -> Iterator[Blob]:
    size, half = batch.nbytes, batch.num_rows // 2
    if half and size > _BLOB_BYTES:
        yield from _split(batch.slice(0, half))
        yield from _split(batch.slice(half))
    elif size > MAX_ROW_BYTES:
        yield refusal(ROW_TOO_LARGE)
    else:
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, batch.schema) as writer:
            writer.write_batch(batch)
        yield Blob(sink.getvalue().to_pybytes(), rows=batch.num_rows)
