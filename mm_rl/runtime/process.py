"""A child process that runs users' code, and both ends of its socket: pickles go in, and JSON lines come back."""

import contextlib
import ctypes
import json
import os
import pickle
import resource
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from mm_rl.errors import InputError, RunError
from mm_rl.signals import blocked_sigterm

_LOAD_SECONDS = 300
_SEND_SECONDS = 60
# A fresh interpreter: a fork would carry torch along, and multiprocessing's spawn runs the user's script again.
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[3:]; from {module} import main; "
    "descriptor, parent = map(int, sys.argv[1:3]); del sys.argv[1:]; main(descriptor, parent)"
)
_ENVIRONMENT = {"PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}
_MEMORY_ALLOWANCE = 2 << 30
"""Bytes that calls may take beyond what the loaded functions hold."""
_PR_SET_PDEATHSIG = 1

Send = Callable[[dict[str, Any]], None]
_Process = TypeVar("_Process", bound="ChildProcess")


class ChildProcess:
    """The kernel kills the process when the thread that made it ends, so that thread must outlive its use."""

    def __init__(self, folder: Path, module: str) -> None:
        """Runs the module's `main(descriptor, parent)`, which begins with `connect` or `serving`."""
        program = _PROGRAM.format(module=module)
        self._channel, theirs = socket.socketpair()
        self._received = bytearray()
        with theirs, blocked_sigterm():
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

    def load(self, request: Any, what: str) -> dict[str, Any]:
        """Sends the first request, and returns what the child passes to `report_loaded`. `what` is for messages."""
        try:
            self.send(request)
            message = self.receive(time.monotonic() + _LOAD_SECONDS)
        except TimeoutError:
            raise RunError(f"Loading {what} took over {_LOAD_SECONDS} s.") from None
        except ConnectionError:
            raise RunError(f"A process {self.stop()} while loading {what}.") from None
        if "error" in message:
            raise InputError(message["error"])
        return dict(message["loaded"])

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
        return describe_ending(code)


def describe_ending(code: int) -> str:
    return f"was ended by signal {-code}" if code < 0 else f"exited with code {code}"


@contextlib.contextmanager
def trial(process: _Process) -> Iterator[_Process]:
    """For a check before the run: stops the process afterwards, and counts its hang or crash as bad input."""
    try:
        yield process
    except RunError as error:
        raise InputError(f"{error} Fix what the file does when imported.") from None
    finally:
        process.stop()


def connect(descriptor: int, parent: int) -> tuple[BinaryIO, Send]:
    """In the child: the stream of the parent's requests, and the function that answers it."""
    _die_with(parent)
    # A scheduler may signal every process of a job; the parent decides when this one ends.
    # Unlike SIG_IGN, a handler is not inherited by programs that a user's function starts.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
    channel = socket.socket(fileno=descriptor)
    channel.set_inheritable(False)
    requests = channel.makefile("rb")

    def send(message: dict[str, Any]) -> None:
        channel.sendall(json.dumps(message).encode() + b"\n")

    return requests, send


@contextlib.contextmanager
def serving(descriptor: int, parent: int) -> Iterator[tuple[BinaryIO, Send]]:
    """`connect` for a child that answers `ChildProcess.load`. An InputError in the body is raised in the parent."""
    requests, send = connect(descriptor, parent)
    with contextlib.suppress(EOFError, ConnectionError):
        try:
            yield requests, send
        except InputError as error:
            send({"error": str(error)})


def report_loaded(send: Send, description: dict[str, Any], extra_bytes: int = 0) -> None:
    """Limits the child's further memory, and answers `ChildProcess.load`."""
    if sys.platform == "linux":
        # Not the address space, of which device runtimes reserve terabytes.
        held = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
        soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
        limit = held + _MEMORY_ALLOWANCE + extra_bytes
        resource.setrlimit(resource.RLIMIT_DATA, (limit if soft == resource.RLIM_INFINITY else min(limit, soft), hard))
    send({"loaded": description})


def _die_with(parent: int) -> None:
    """Has the kernel kill this process with its parent: a watching thread could not run while C code holds the GIL."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        sys.exit()
