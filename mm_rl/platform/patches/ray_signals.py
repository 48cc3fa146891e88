"""ray_outlives_sigterm: schedulers send SIGTERM to every process of a job, and each of Ray's then exits.

The run needs them to save. The raylet, the GCS and the agents install handlers of their own, so they start with the
signal blocked, which their threads and children inherit. Ray stops them with that signal too, so they are stopped
in another way. In a worker, Python's multiprocessing lifts the block, so a worker also ignores the signal.
"""

import contextlib
import ctypes
import functools
import signal
import subprocess
import threading
from typing import Any

import psutil

from mm_rl.signals import blocked_sigterm

_LEAVE_SECONDS = 2


@functools.cache
def ray_outlives_sigterm() -> None:
    from ray._private import services, utils
    from ray._private.node import Node
    from ray.exceptions import RayError

    set_handler, kill_all = utils.set_sigterm_handler, Node.kill_all_processes

    def keep_handler(handler: Any) -> None:
        """Ray would replace the program's handler by one that exits."""
        if not callable(signal.getsignal(signal.SIGTERM)):
            set_handler(handler)

    def stop(node: Any, check_alive: bool = True, allow_graceful: bool = False, wait: bool = False) -> None:
        children = []
        for raylet in node.all_processes.get("raylet", ()):
            with contextlib.suppress(psutil.Error, RayError, subprocess.TimeoutExpired):
                if raylet.process.poll() is None:
                    children += psutil.Process(raylet.process.pid).children(recursive=True)
                    # The raylet then leaves as on SIGTERM: it signs off, and removes its spilled objects.
                    node.get_gcs_client().drain_nodes([bytes.fromhex(node.node_id)], timeout=_LEAVE_SECONDS)
                    raylet.process.wait(_LEAVE_SECONDS)
        kill_all(node, check_alive=False, allow_graceful=False, wait=wait)
        for child in children:
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()

    services.start_ray_process = blocked_sigterm()(services.start_ray_process)
    utils.set_sigterm_handler, Node.kill_all_processes = keep_handler, stop


def ignore_sigterm_in_worker() -> None:
    # Through the C library, since Python allows this only in the main thread.
    ctypes.CDLL(None).signal(signal.SIGTERM, ctypes.c_void_p(signal.SIG_IGN))


def reclaim_sigterm_in_driver() -> None:
    """After `ray.init`, whose C++ side puts a crash handler in the place of Python's."""
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM))
