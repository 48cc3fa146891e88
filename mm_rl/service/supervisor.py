"""The parent process of one start of a run. It signals the run when the service asks, and records how it ended.

Arguments: the run's record folder, the descriptor of its held lock, the seconds of grace after a cancel, the command.
The service never signals by a stored process id, which after a restart could be anyone's.
"""

import contextlib
import ctypes
import math
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

from mm_rl.errors import InputError
from mm_rl.service.records import ENDING, LOG, Action, Ending, log_tail, read_request, write_record

_POLL_SECONDS = 0.1
_REPEAT_SECONDS = 60
"""A library that is starting up may swallow a signal; the loop does not mind a second one."""
_PR_SET_PDEATHSIG = 1


def supervise(folder: Path, lock: int, grace: float, command: list[str]) -> None:
    received: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda number, _: received.append(number))
    start = (folder / LOG).stat().st_size
    run = subprocess.Popen(
        command,
        pass_fds=[lock],  # it still counts as running if this process is killed, and then saves and stops
        preexec_fn=lambda: ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),
        process_group=0,
    )
    wish: Action = "run"
    next_signal, kill_time = 0.0, math.inf
    # Not reaped yet, so that the id of its group stays its own.
    while not os.waitid(os.P_PID, run.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
        with contextlib.suppress(OSError, InputError):  # a failed read must not end the run
            wish = read_request(folder).wish
        now = time.monotonic()
        if wish == "cancel":
            kill_time = min(kill_time, now + grace)
        if now > kill_time:
            break
        if (received or wish != "run") and now >= next_signal:
            os.kill(run.pid, signal.SIGTERM)  # to it alone: Ray's workers must live to save
            next_signal = now + _REPEAT_SECONDS
        time.sleep(_POLL_SECONDS)
    # A run that ended while starting has not cleared up, and its workers may hold the devices.
    with contextlib.suppress(ProcessLookupError):
        os.killpg(run.pid, signal.SIGKILL)
    code = run.wait()
    message = re.search(r".*^error: (.*)", log_tail(folder, start, 1 << 14), re.MULTILINE | re.DOTALL)
    write_record(folder / ENDING, Ending(code, message[1].strip() if message else None))


if __name__ == "__main__":
    supervise(Path(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]), sys.argv[4:])
