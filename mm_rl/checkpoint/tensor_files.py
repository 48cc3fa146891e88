"""Safetensors files, with their failures as the errors that callers handle."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from mm_rl.errors import InputError
from mm_rl.files import flush


@contextlib.contextmanager
def open_tensors(path: Path) -> Iterator[Any]:
    """Open briefly: the pages read stay in this process's memory until the file and its tensors are let go."""
    try:
        with safe_open(path, "pt") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise InputError(f"{path} is missing or damaged ({error}). Restore the file.") from None


def write_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    try:
        save_file(tensors, path, metadata={"format": "pt"})
    except SafetensorError as error:
        raise OSError(f"{path}: {error}") from None
    # safetensors makes files that only their owner can read.
    path.chmod(path.parent.stat().st_mode & 0o666)
    flush(path)
