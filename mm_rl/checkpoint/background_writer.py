"""Writing a rank's files of a checkpoint in a thread, while the rank goes on training."""

from concurrent import futures
from pathlib import Path

from torch import Tensor

from mm_rl.checkpoint.source import write_tensors


class BackgroundWriter:
    def __init__(self) -> None:
        self._thread = futures.ThreadPoolExecutor(1, "checkpoint")
        self._writes: list[futures.Future[None]] = []

    def start(self, tensors: dict[str, Tensor], path: Path) -> futures.Future[None]:
        """The tensors are on the host, and must not change until the write is done."""
        self._writes.append(write := self._thread.submit(_write, tensors, path))
        return write

    def wait(self) -> None:
        futures.wait(self._writes)

    def finish(self) -> None:
        """Waits for all files. Raises `OSError` if one of them could not be written."""
        self.wait()
        writes, self._writes = self._writes, []
        for write in writes:
            write.result()


def _write(tensors: dict[str, Tensor], path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_tensors(tensors, path)
    finally:
        # An error's traceback would keep them in memory.
        tensors.clear()
