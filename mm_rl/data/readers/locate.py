"""From what a user wrote as a data path to its reader. Each reader's library is imported only for its own files."""

import difflib
import os
import re
from pathlib import Path
from typing import Any

from mm_rl.config.settings.data import DataSettings
from mm_rl.data.readers.csv_rows import open_csv
from mm_rl.data.readers.indexed import IndexedRows, indexed_prefix
from mm_rl.data.readers.json_rows import open_json
from mm_rl.data.readers.splits import SUFFIXES, split_files
from mm_rl.data.readers.table import TableRows
from mm_rl.data.record import Records
from mm_rl.data.row import Rows
from mm_rl.data.schemas import RECOGNISED, Schema
from mm_rl.errors import InputError

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(?::[\w.-]+)?")


def open_rows(path: str, settings: DataSettings, *, validation: bool = False, tokenizer: Any = None) -> Rows:
    """The rows of a file, a folder, a hub data set or a `.bin/.idx` prefix, which needs `tokenizer`.

    Of several splits it takes `train`, with `held_out` the validation or test split, or the one in `path@split`.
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
    suffix = file.suffix.lower()
    if suffix == ".parquet":
        from mm_rl.data.readers.parquet import ParquetRecords

        return ParquetRecords(file)
    names = {part: [name for group in groups for name in group] for part, groups in RECOGNISED.items()}
    names |= {part: [name] for part, name in settings.columns.items()}
    expected = [name for part in names.values() for name in part]
    if suffix in (".csv", ".tsv"):
        return open_csv(file, expected, names["answer"])
    if suffix in SUFFIXES:
        return open_json(file, expected)
    raise InputError(
        f"{file} is not a kind of file that can be read. Save it as one of {', '.join(SUFFIXES)}, "
        "or give the prefix of MindSpeed's <prefix>_packed_input_ids_document.bin."
    )


def _is_hub_name(name: str) -> bool:
    """A mistyped path must fail at once, not after the hub's retries."""
    place = Path(name)
    return bool(_HUB_NAME.fullmatch(name)) and place.suffix.lower() not in SUFFIXES and not place.parent.exists()


def _not_found(place: Path) -> str:
    if place.name and place.exists():
        return f"{place} is not a regular file, and rows are read in any order. Save it to a file first."
    siblings = {entry.stem: entry for entry in sorted(place.parent.iterdir())} if place.parent.is_dir() else {}
    if nearest := difflib.get_close_matches(place.stem, siblings, n=1):
        return f"The data path {place} does not exist. Did you mean {siblings[nearest[0]]}?"
    return f"The data path {place.absolute()} does not exist. Give a file, a folder or a hub name (owner/name)."
