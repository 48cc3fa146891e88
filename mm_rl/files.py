"""Writing files and folders so that a crash leaves the old state or the new one."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

UNFINISHED = ".partial"


def write_atomically(path: Path, content: bytes) -> None:
    # The process id keeps a run and `mm-rl report` apart when both write the same file.
    partial = path.with_name(f".{path.name}.{os.getpid()}{UNFINISHED}")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def remove_partials(folder: Path, pattern: str) -> None:
    """Remove what killed writers left of the files whose names match the pattern."""
    for partial in folder.glob(f".{pattern}.*{UNFINISHED}"):
        partial.unlink(missing_ok=True)


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    write_atomically(path, text.encode())


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=1) + "\n")


def remove_folder(folder: Path) -> None:
    """Rename the folder and then delete it, so that a half-deleted folder is never taken for a whole one."""
    renamed = folder.with_name(f"{folder.name}.old{UNFINISHED}")
    shutil.rmtree(renamed, ignore_errors=True)
    folder.rename(renamed)
    shutil.rmtree(renamed)


@contextlib.contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Yields a draft that takes the place of `folder` when the block succeeds."""
    draft = folder.with_name(folder.name + UNFINISHED)
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
        for path in (*draft.rglob("*"), draft):
            flush(path)
        if folder.exists():
            remove_folder(folder)
        draft.rename(folder)
        flush(folder.parent)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
