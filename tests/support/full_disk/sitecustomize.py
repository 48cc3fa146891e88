"""On PYTHONPATH, this makes one write of a tensor file fail each time the file named by FULL_DISK_FLAG appears.

While the file named by SLOW_DISK_FLAG exists, such a write does not end.
"""

import errno
import os
import time
from pathlib import Path

_fsync = os.fsync


def fsync(descriptor):
    if Path(f"/proc/self/fd/{descriptor}").readlink().suffix == ".safetensors":
        while Path(os.environ["SLOW_DISK_FLAG"]).exists():
            time.sleep(0.05)
        try:
            Path(os.environ["FULL_DISK_FLAG"]).unlink()
        except FileNotFoundError:
            pass
        else:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    _fsync(descriptor)


os.fsync = fsync
