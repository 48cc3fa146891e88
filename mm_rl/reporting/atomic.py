"""Replacing a file so that a reader, or a run that was killed, sees the old content or the new."""

import os
from pathlib import Path

_SUFFIX = ".partial"


def write_atomically(path: Path, content: bytes) -> None:
    # The process id keeps a run and `mm-rl report` apart when both write the same file.
    partial = path.with_name(f".{path.name}.{os.getpid()}{_SUFFIX}")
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
    for partial in folder.glob(f".{pattern}.*{_SUFFIX}"):
        partial.unlink(missing_ok=True)
