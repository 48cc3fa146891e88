"""On PYTHONPATH, this makes one write of a tensor file fail each time the file named by FULL_DISK_FLAG appears."""

import errno
import os
from pathlib import Path

_fsync = os.fsync


def fsync(descriptor):
    if Path(f"/proc/self/fd/{descriptor}").readlink().suffix == ".safetensors":
        try:
            Path(os.environ["FULL_DISK_FLAG"]).unlink()
        except FileNotFoundError:
            pass
        else:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    _fsync(descriptor)


os.fsync = fsync
