"""A recipe's files as two sequences of rows: training and validation."""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mm_rl.config.settings.data import DataSettings
from mm_rl.data.readers import open_rows
from mm_rl.data.row import Row, Rows
from mm_rl.errors import InputError


@dataclass(frozen=True)
class _Part:
    name: str
    rows: Rows
    indices: range


class JoinedRows:
    def __init__(self, parts: Sequence[_Part]) -> None:
        self._parts = parts
        self.sizes = [len(part.indices) for part in parts]
        self._starts = [0, *itertools.accumulate(self.sizes)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Row:
        number = bisect.bisect_right(self._starts, index) - 1
        part = self._parts[number]
        return part.rows[part.indices[index - self._starts[number]]]

    def set_name(self, index: int) -> str:
        return self._parts[bisect.bisect_right(self._starts, index) - 1].name


@dataclass(frozen=True)
class Dataset:
    training: JoinedRows
    validation: JoinedRows

    def rows(self, validation: bool) -> JoinedRows:
        return self.validation if validation else self.training


def open_dataset(settings: DataSettings, tokenizer: Any) -> Dataset:
    training, validation = [], []
    for name, path in settings.validation_sets.items():
        rows = open_rows(path, settings, validation=True, tokenizer=tokenizer)
        if not len(rows):
            raise InputError(f"{path} has no rows. Correct megatron_training.val_data_path.")
        validation.append(_Part(name, rows, range(len(rows))[: settings.max_validation_rows]))
    training_fraction, validation_fraction = settings.split_shares
    for file in settings.files:
        rows = open_rows(file.path, settings, tokenizer=tokenizer)
        first_cut = round(len(rows) * training_fraction)
        second_cut = round(len(rows) * (training_fraction + validation_fraction))
        if not first_cut:
            raise InputError(f"{file.path} leaves no rows to train on. Check the file and megatron_training.split.")
        training.append(_Part(file.path, rows, range(first_cut)[: settings.max_rows]))
        validation.append(_Part("valid", rows, range(first_cut, second_cut)[: settings.max_validation_rows]))
    if validation_fraction and settings.files and not any(part.indices for part in validation[-len(settings.files) :]):
        raise InputError(
            f"megatron_training.split ({settings.split}) leaves no row for validation. Raise its second weight."
        )
    return Dataset(JoinedRows(training), JoinedRows(validation))
