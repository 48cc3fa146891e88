"""Moving checkpoints to and from nodes that do not see the driver's run folder.

A checkpoint is always whole on the driver's node, so that it resumes on any nodes and in any layout.
"""

import contextlib
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from mm_rl.cluster.background_calls import BackgroundCalls
from mm_rl.cluster.process import WorkerProcess
from mm_rl.cluster.worker_group import WorkerGroup
from mm_rl.errors import InputError
from mm_rl.files import UNFINISHED

_CHUNK_BYTES = 64 * 2**20


def _sees(_: object, path: Path) -> bool:
    return path.exists()


def _list(_: object, folder: Path) -> dict[str, int]:
    return {path.name: path.stat().st_size for path in folder.glob("*")}


def _read(_: object, path: Path, offset: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(_CHUNK_BYTES)


def _append(_: object, path: Path, chunk: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        file.write(chunk)


def _remove(_: object, folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)


class Disks:
    def __init__(self, workers: WorkerGroup[WorkerProcess], run_folder: Path, allowed: bool) -> None:
        self._workers = BackgroundCalls(workers)
        token = run_folder / f".probe-{uuid.uuid4().hex}"
        token.touch()
        try:
            self._sees = workers.call(_sees, token).result()
        finally:
            token.unlink()
        # One rank reads and writes for each node.
        self._apart = sorted(
            {node: rank for rank, node in enumerate(workers.processes.node_of) if not self._sees[rank]}.values()
        )
        if self._apart and not allowed:
            raise InputError(
                f"The node of rank {self._apart[0]} does not see {run_folder}. Put the run on shared storage, or set "
                "megatron_training.no_shared_storage to true."
            )

    def collect(self, folder: Path) -> None:
        """Bring what the other nodes wrote into their `folder` into the driver's."""
        for rank in self._apart:
            (sizes,) = self._workers.call_on([rank], _list, folder).result()
            for name, size in sizes.items():
                with (folder / name).open("wb") as file:
                    for offset in range(0, size, _CHUNK_BYTES):
                        file.write(self._workers.call_on([rank], _read, folder / name, offset).result()[0])

    def discard(self, folder: Path) -> None:
        if self._apart:
            self._workers.call_on(self._apart, _remove, folder).result()

    @contextlib.contextmanager
    def distribute(self, checkpoint: Path) -> Iterator[list[Path]]:
        """Yields the folder in which each rank finds the checkpoint."""
        copy = checkpoint.with_name(f"iter_copy{UNFINISHED}")
        self.discard(copy)
        for path in checkpoint.iterdir() if self._apart else ():
            for offset in range(0, path.stat().st_size, _CHUNK_BYTES):
                self._workers.call_on(self._apart, _append, copy / path.name, _read(None, path, offset)).result()
        yield [checkpoint if sees else copy for sees in self._sees]
        self.discard(copy)
