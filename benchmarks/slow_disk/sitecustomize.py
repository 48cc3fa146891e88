"""On PYTHONPATH, this makes flushing a rank's file take as long as writing it at SLOW_DISK_MB_PER_S would."""

import os
import time
from pathlib import Path

_fsync = os.fsync


def fsync(descriptor: int) -> None:
    # Only the worker that wrote the file has anything to flush.
    if "WORLD_SIZE" in os.environ and Path(f"/proc/self/fd/{descriptor}").readlink().name.startswith("rank_"):
        time.sleep(os.fstat(descriptor).st_size / 1e6 / float(os.environ["SLOW_DISK_MB_PER_S"]))
    _fsync(descriptor)


os.fsync = fsync
