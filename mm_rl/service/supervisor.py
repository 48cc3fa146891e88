"""The parent process of one start of a run, and the files through which the service talks with it.

The files are all the service's state, so that it can restart while runs go on. The supervisor signals the run when they
ask for that, since a stored process id could be anyone's after a restart. Its arguments are the run's record folder,
the descriptor of its held lock, the seconds of grace after a cancel, and the command.
"""

import contextlib
import ctypes
import json
import math
import os
import re
import signal
import subprocess
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from mm_rl.errors import InputError
from mm_rl.files import write_atomically

FORMAT_VERSION = 1
REQUEST, ENDING, RECIPE, LOG, LOCK = "order.json", "ending.json", "recipe.yaml", "output.log", "running.lock"

Action = Literal["run", "pause", "cancel"]


@dataclass(frozen=True)
class RunRequest:
    """What the caller asked for. Only the service writes it."""

    created: str
    working_folder: str
    overrides: list[str]
    run_folder: str
    wish: Action


@dataclass(frozen=True)
class Ending:
    """How the latest start ended. Only its supervisor writes it."""

    exit_code: int
    """The exit code, or minus the signal that ended the run."""
    error: str | None


def write_record(path: Path, record: RunRequest | Ending) -> None:
    write_atomically(path, json.dumps({"format_version": FORMAT_VERSION, **asdict(record)}, indent=1).encode())


def read_request(folder: Path) -> RunRequest:
    return _read(folder / REQUEST, RunRequest)


def read_ending(folder: Path) -> Ending | None:
    return _read(folder / ENDING, Ending) if (folder / ENDING).exists() else None


def _read(path: Path, kind: type) -> Any:
    try:
        values = json.loads(path.read_bytes())
        if (version := values.pop("format_version")) != FORMAT_VERSION:
            raise InputError(f"{path} has format version {version}; this mm_rl reads {FORMAT_VERSION}. Upgrade it.")
        return kind(**values)
    except (ValueError, TypeError, KeyError, AttributeError):
        raise InputError(f"{path} is damaged. Restore it, or move its folder away.") from None


def log_tail(folder: Path, start: int = 0, limit: int = 1 << 20) -> str:
    """At most `limit` bytes from the end of the log, and none before `start`."""
    with (folder / LOG).open("rb") as log:
        log.seek(max(start, log.seek(0, 2) - limit))
        return log.read(limit).decode(errors="replace")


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
