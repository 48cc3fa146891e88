"""Choosing a split by name, and finding its files in a folder."""

import re
from collections.abc import Collection
from pathlib import Path

from mm_rl.errors import InputError

# By precedence: a folder that holds a split in two formats holds the same rows twice.
SUFFIXES = (".parquet", ".jsonl", ".ndjson", ".json", ".csv", ".tsv")

_TRAINING = ("train", "training")
_VALIDATION = ("validation", "valid", "val", "dev", "eval", "test")
_SHARD = re.compile(r"[-_.]?\d+(?:-of-\d+)?(?:-[0-9a-f]+)?$")
_METADATA = ("dataset_info.json", "dataset_infos.json")


def choose_split(available: Collection[str], wanted: str | None, validation: bool, where: str) -> str:
    for name in [wanted] if wanted else _VALIDATION if validation else _TRAINING:
        if found := next((split for split in available if split.lower() == name.lower()), None):
            return found
    missing = wanted or ("validation or test" if validation else "train")
    raise InputError(
        f"{where} has no {missing} split, only {', '.join(sorted(available))}. Choose one with {where}@NAME."
    )


def split_files(folder: Path, wanted: str | None, validation: bool) -> list[Path]:
    """The files of one split. The folder may be a copy of a hub data set, with its files one level down."""
    files = _data_files(folder, "*")
    if not any(_named_split(file.stem, wanted) for file in files):
        below = _data_files(folder, "*/*")
        named = [file for file in below if _named_split(f"{file.parent.name} {file.stem}", wanted)]
        files = named or files or below
    if not files:
        raise InputError(f"{folder} holds no data file ({', '.join(SUFFIXES)}). Give the path of one.")

    splits: dict[str, list[Path]] = {}
    for file in files:
        name = _named_split(" ".join(file.relative_to(folder).with_suffix("").parts), wanted)
        splits.setdefault(name or _SHARD.sub("", file.stem), []).append(file)
    only = next(iter(splits))
    if len(splits) == 1 and not wanted and only not in _TRAINING + _VALIDATION:
        chosen = splits[only]
    else:
        chosen = splits[choose_split(splits, wanted, validation, str(folder))]

    suffix = min((file.suffix.lower() for file in chosen), key=SUFFIXES.index)
    chosen = [file for file in chosen if file.suffix.lower() == suffix]
    if len({(file.parent, _SHARD.sub("", file.stem)) for file in chosen}) > 1:
        listed = ", ".join(str(file.relative_to(folder)) for file in chosen[:6])
        raise InputError(f"{folder} has several sets for one split ({listed}). Give the file or subfolder you mean.")
    return chosen


def _data_files(folder: Path, pattern: str) -> list[Path]:
    return sorted(
        file
        for file in folder.glob(pattern)
        if file.suffix.lower() in SUFFIXES
        and file.name not in _METADATA
        and not any(part.startswith((".", "~$")) for part in file.relative_to(folder).parts)
    )


def _named_split(name: str, wanted: str | None) -> str | None:
    words = re.split(r"[\W_\d]+", name.lower())
    if wanted and _SHARD.sub("", name.rpartition(" ")[2]).lower() == wanted.lower():
        return wanted
    return next((word for word in reversed(words) if word in (*_TRAINING, *_VALIDATION, wanted)), None)
