"""A child process that loads users' code once, and forks a copy of itself for each use that needs a process."""

import asyncio
import contextlib
import gc
import json
import os
import pickle
import signal
import socket
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from mm_rl.runtime.process import ChildProcess, Send, describe_ending

INTERRUPT = signal.SIGUSR1
"""A fork's own handler decides what this signal does."""
_ANSWER_SECONDS = 60


class Fork:
    """The parent's end of a fork's socket, for use in an event loop."""

    def __init__(self, server: "ForkServer", pid: int, channel: socket.socket) -> None:
        self.server, self.pid, self._channel = server, pid, channel
        channel.setblocking(False)

    async def ask(self, request: Any) -> dict[str, Any]:
        """Sends a request and waits for its answer. Raises OSError if the process is gone."""
        loop, received = asyncio.get_running_loop(), bytearray()
        await loop.sock_sendall(self._channel, pickle.dumps(request))
        while not received.endswith(b"\n"):
            if not (data := await loop.sock_recv(self._channel, 1 << 16)):
                raise ConnectionError
            received += data
        return dict(json.loads(received))

    def is_idle(self) -> bool:
        """Whether the process is alive and has sent nothing."""
        try:
            self._channel.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def close(self) -> None:
        self._channel.close()


class ForkServer(ChildProcess):
    """Its module calls `serve_forks` after `load`. If it is gone, so are its forks, and ConnectionError is raised.

    It alone signals and reaps its forks, so a signal cannot reach another process that has got a fork's id.
    """

    def fork(self) -> Fork:
        ours, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as on_failure:
            on_failure.enter_context(ours)
            fork = Fork(self, self._ask("fork", 0, [theirs.fileno()])["pid"], ours)
            on_failure.pop_all()
        return fork

    def interrupt_fork(self, fork: Fork) -> None:
        self._ask("interrupt", fork.pid)

    def stop_fork(self, fork: Fork) -> str:
        """Kills the fork and whatever it started, and says how it ended."""
        return describe_ending(self._ask("stop", fork.pid)["code"])

    def _ask(self, command: str, pid: int, descriptors: Sequence[int] = ()) -> dict[str, Any]:
        socket.send_fds(self._channel, [f"{command} {pid}".encode()], descriptors)
        if "error" in (answer := self.receive(time.monotonic() + _ANSWER_SECONDS)):
            raise OSError(answer["error"])
        return answer


def serve_forks(descriptor: int, send: Send, main: Callable[[int, int], None]) -> None:
    """In the server: answers `ForkServer`. Each fork runs `main(descriptor, parent)`, which begins with `connect`."""
    channel, server, forks = socket.socket(fileno=os.dup(descriptor)), os.getpid(), set[int]()
    # A collection writes to every object, so each fork would copy all of the server's pages.
    gc.freeze()
    while (request := socket.recv_fds(channel, 64, 1))[0]:
        command, number = request[0].decode().split()
        pid, code = int(number), None
        if command == "fork":
            (theirs,) = request[1]
            try:
                pid = os.fork()
            except OSError as error:  # The forks that are running must outlive a lack of memory or processes.
                os.close(theirs)
                send({"error": str(error)})
                continue
            if not pid:
                os.close(descriptor)
                channel.close()
                _run(main, theirs, server)
            # Its own group, so that what it starts ends with it.
            os.setpgid(pid, pid)
            os.close(theirs)
            forks.add(pid)
        elif pid in forks and command == "interrupt":
            os.kill(pid, INTERRUPT)
        elif pid in forks:
            forks.remove(pid)
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(pid, signal.SIGKILL)
            os.kill(pid, signal.SIGKILL)  # in case it has left the group
            code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        send({"pid": pid, "code": code or 0})


def _run(main: Callable[[int, int], None], descriptor: int, server: int) -> None:
    """Never returns, since the stack below it is the server's."""
    try:
        main(descriptor, server)
    except (EOFError, ConnectionError):
        pass
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)
