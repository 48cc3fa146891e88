"""A copy of a data file in which any row is two small reads away.

Parquet can only be decoded from the start of a row group, and text from the start of the file, while training
reads in shuffled order. The copy is read with `pread`, which threads can share and which maps nothing into memory.
Layout: blobs, then an entry per row, then the number of rows.
"""

import fcntl
import hashlib
import os
import shutil
import struct
import tempfile
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO, NamedTuple

from mm_rl.errors import InputError, RowError

CACHE_VARIABLE = "MM_RL_CACHE"
CACHE_FROM_BYTES = 8 * 2**20
"""Smaller files are copied in a moment, so their copy is private and leaves nothing behind."""

_VERSION = 2
_ENTRY = struct.Struct("<qqqq?")
_COUNT = struct.Struct("<q")


class Blob(NamedTuple):
    content: bytes
    rows: int = 1
    line: int = 0
    """Where the row starts in a text file."""
    refused: bool = False
    """The content is then the reason."""


def refusal(reason: str, line: int = 0) -> Blob:
    return Blob(reason.encode(), line=line, refused=True)


class Spool:
    def __init__(self, path: Path, blobs: Callable[[], Iterable[Blob]], variant: str = "") -> None:
        """`variant` holds whatever besides the file decides what `blobs` yields."""
        self._path = path
        try:
            small = path.stat().st_size < CACHE_FROM_BYTES
            self._descriptor = _private_copy(blobs) if small else _shared_copy(path, blobs, variant)
        except OSError as error:
            raise InputError(
                f"{path} cannot be indexed ({error}). Check that it is readable, and that the temporary folder and "
                f"{_cache_folder()} are writable and have room for its rows; {CACHE_VARIABLE} moves the latter."
            ) from None
        weakref.finalize(self, os.close, self._descriptor)
        end = os.fstat(self._descriptor).st_size - _COUNT.size
        self._rows: int = _COUNT.unpack(os.pread(self._descriptor, _COUNT.size, end))[0]
        self._entries = end - self._rows * _ENTRY.size

    def __len__(self) -> int:
        return self._rows

    def read(self, index: int) -> tuple[str, bytes, int]:
        """The row's origin, its blob, and its place among that blob's rows."""
        entry = os.pread(self._descriptor, _ENTRY.size, self._entries + index * _ENTRY.size)
        start, size, place, line, refused = _ENTRY.unpack(entry)
        origin = f"{self._path}, row {index + 1}" + (f" (line {line})" if line not in (0, index + 1) else "")
        content = os.pread(self._descriptor, size, start)
        if refused:
            raise RowError(f"{origin}: {content.decode()}")
        return origin, content, place


def _cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "mm_rl"
    return Path(os.environ.get(CACHE_VARIABLE) or default).expanduser() / "rows"


def _write(blobs: Iterable[Blob], out: IO[bytes]) -> None:
    with tempfile.TemporaryFile() as entries:
        start = rows = 0
        for blob in blobs:
            size = out.write(blob.content)
            entries.writelines(_ENTRY.pack(start, size, place, blob.line, blob.refused) for place in range(blob.rows))
            start, rows = start + size, rows + blob.rows
        entries.seek(0)
        shutil.copyfileobj(entries, out)
    out.write(_COUNT.pack(rows))
    out.flush()


def _private_copy(blobs: Callable[[], Iterable[Blob]]) -> int:
    with tempfile.TemporaryFile() as out:
        _write(blobs(), out)
        return os.dup(out.fileno())


def _shared_copy(path: Path, blobs: Callable[[], Iterable[Blob]], variant: str) -> int:
    """Opens the file's cached copy. The first process builds it, replacing an older one, while the others wait."""
    status, folder = path.stat(), _cache_folder()
    folder.mkdir(parents=True, exist_ok=True)
    name = _digest(path.resolve(), variant)
    copy = folder / f"{name}-{_digest(_VERSION, status.st_size, status.st_mtime_ns, status.st_ctime_ns)}.rows"
    with (folder / f"{name}.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not copy.exists():
            for stale in folder.glob(f"{name}-*"):
                stale.unlink(missing_ok=True)
            partial = folder / f"{name}-{os.uname().nodename}-{os.getpid()}.partial"
            try:
                with partial.open("wb") as out:
                    _write(blobs(), out)
                    os.fsync(out.fileno())
                partial.replace(copy)
            finally:
                partial.unlink(missing_ok=True)
        return os.open(copy, os.O_RDONLY)


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]
