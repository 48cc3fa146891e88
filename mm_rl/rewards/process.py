"""A process that runs users' code, seen from its parent; and the one that grades."""

import contextlib
import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mm_rl.config.settings.reward import RewardSettings
from mm_rl.errors import InputError, RunError
from mm_rl.rewards.verifier import Traits

_WARM_UP_SECONDS = 300
_SEND_SECONDS = 60
# A fresh interpreter: a fork would carry torch along, and multiprocessing's spawn runs the user's script again.
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[3:]; from {module} import main; "
    "descriptor, parent = map(int, sys.argv[1:3]); del sys.argv[1:]; main(descriptor, parent)"
)
_ENVIRONMENT = {"PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}


class ChildProcess:
    """The kernel kills the process when the thread that made it ends, so that thread must outlive its use."""

    def __init__(self, folder: Path, module: str) -> None:
        """Runs the module's `main(descriptor, parent)`, which begins with `worker.connect`."""
        program = _PROGRAM.format(module=module)
        self._channel, theirs = socket.socketpair()
        self._received = bytearray()
        with theirs:
            theirs.setblocking(True)
            self._process = subprocess.Popen(
                [sys.executable, "-c", program, str(theirs.fileno()), str(os.getpid()), *map(str, sys.path)],
                cwd=folder,
                env=os.environ | _ENVIRONMENT,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=2,  # what a user's function prints must stay out of a command's JSON
                start_new_session=True,  # out of reach of the terminal's Ctrl-C
            )

    def send(self, request: Any) -> None:
        self._channel.settimeout(_SEND_SECONDS)
        self._channel.sendall(pickle.dumps(request))

    def receive(self, deadline: float) -> dict[str, Any]:
        """The next message. Raises TimeoutError at the deadline, and ConnectionError if the process is gone."""
        while (end := self._received.find(b"\n")) < 0:
            # Never zero: an answer that came while this thread was held up still counts.
            self._channel.settimeout(min(max(deadline - time.monotonic(), 1e-3), 1e6))
            data = self._channel.recv(1 << 16)
            if not data:
                raise ConnectionError
            self._received += data
        message: dict[str, Any] = json.loads(self._received[:end])
        del self._received[: end + 1]
        return message

    def interrupt(self) -> None:
        """Makes a wait in another thread end with ConnectionError."""
        with contextlib.suppress(OSError):
            self._channel.shutdown(socket.SHUT_RDWR)

    def stop(self) -> str:
        """Kills the process and whatever it started, and says how it ended."""
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        code = self._process.wait()
        self._channel.close()
        return f"was ended by signal {-code}" if code < 0 else f"exited with code {code}"


class GradingProcess(ChildProcess):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder, "mm_rl.rewards.worker")

    def load(self, names: Sequence[str], settings: RewardSettings, width: int = 0) -> dict[str, Traits]:
        """Waits until the process has these verifiers ready. With a `width`, it runs that many calls at once."""
        deadline = time.monotonic() + _WARM_UP_SECONDS
        try:
            self.send((list(names), settings, width))
            message = self.receive(deadline)
        except TimeoutError:
            raise RunError(f"Loading the verifiers {', '.join(names)} took over {_WARM_UP_SECONDS} s.") from None
        except ConnectionError:
            raise RunError(f"A grading process {self.stop()} while loading {', '.join(names)}.") from None
        if "error" in message:
            raise InputError(message["error"])
        return {name: Traits(**traits) for name, traits in message["traits"].items()}
