"""Folders saved by `datasets`, and data sets on the hub. That library maps their Arrow files into memory."""

from pathlib import Path
from typing import Any

import datasets

from mm_rl.data.readers.parquet import arrow_cells
from mm_rl.data.readers.splits import choose_split
from mm_rl.data.row import MAX_ROW_BYTES, ROW_TOO_LARGE
from mm_rl.errors import InputError, RowError


class DatasetRecords:
    def __init__(self, dataset: Any, name: str) -> None:
        # In Arrow form images stay undecoded.
        self._dataset = dataset.with_format("arrow")
        self._name = name

    def __len__(self) -> int:
        return len(self._dataset)

    def read(self, index: int) -> tuple[str, Any]:
        origin, row = f"{self._name}, row {index + 1}", self._dataset[index]
        if row.nbytes > MAX_ROW_BYTES:
            raise RowError(f"{origin}: {ROW_TOO_LARGE}")
        return origin, arrow_cells(row, origin)


def open_saved(folder: Path, split: str | None, validation: bool) -> DatasetRecords:
    try:
        saved = datasets.load_from_disk(str(folder), keep_in_memory=False)
    except Exception as error:  # JSON, Arrow and file errors, none with a common base.
        raise InputError(f"{folder} cannot be read as a saved data set ({error}). Save it again.") from None
    if isinstance(saved, datasets.DatasetDict):
        return _one_split(saved, str(folder), split, validation)
    if split:
        raise InputError(f"{folder} was saved without splits. Leave out @{split}.")
    return DatasetRecords(saved, str(folder))


def open_hub(name: str, split: str | None, validation: bool) -> DatasetRecords:
    repository, _, subset = name.partition(":")
    try:
        loaded = datasets.load_dataset(repository, subset or None)
    except Exception as error:  # The hub's client and each of its transports have their own.
        raise InputError(
            f"{name} is no file or folder here, and loading it from the hub failed ({error}). "
            "Check the path, or give a local copy; owner/name:subset chooses a subset."
        ) from None
    return _one_split(loaded, name, split, validation)


def _one_split(splits: Any, name: str, wanted: str | None, validation: bool) -> DatasetRecords:
    split = choose_split(list(splits), wanted, validation, name)
    return DatasetRecords(splits[split], f"{name}@{split}")
