"""The program of a grading process. Pickles come in over a socket and JSON lines go back; see `process`."""

import contextlib
import ctypes
import json
import os
import pickle
import resource
import signal
import socket
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

from mm_rl.config.settings.reward import RewardSettings
from mm_rl.errors import InputError
from mm_rl.rewards.catalog import built_in
from mm_rl.rewards.user_function import describe, load_function, split_name
from mm_rl.rewards.verifier import Verifier

_MEMORY_ALLOWANCE = 2 << 30
"""Bytes that grading may take beyond what the loaded verifiers hold."""
_PR_SET_PDEATHSIG = 1


def main(descriptor: int, parent: int) -> None:
    requests, send = connect(descriptor, parent)
    with contextlib.suppress(EOFError, ConnectionError):
        try:
            names, settings = pickle.load(requests)
            verifiers = {name: _load(name, settings) for name in names}
        except InputError as error:
            send({"error": str(error)})
            return
        limit_memory()
        send({"wrong_scores": {name: verifier.wrong_score for name, verifier in verifiers.items()}})
        while True:
            for names, pickled in pickle.load(requests):
                for name in names:
                    send(_judge(verifiers[name], pickled))


def connect(descriptor: int, parent: int) -> tuple[BinaryIO, Callable[[dict[str, Any]], None]]:
    """The stream of the parent's requests, and the function that answers it."""
    _follow(parent)
    # A scheduler may signal every process of a job; the trainer decides when grading ends.
    # Unlike SIG_IGN, a handler is not inherited by programs that a user's function starts.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    channel = socket.socket(fileno=descriptor)
    channel.set_inheritable(False)
    requests = channel.makefile("rb")

    def send(message: dict[str, Any]) -> None:
        channel.sendall(json.dumps(message).encode() + b"\n")

    return requests, send


def _load(name: str, settings: RewardSettings) -> Verifier:
    if target := split_name(name):
        return load_function(*target, settings.function_kwargs)
    verifier = built_in(settings)[name]
    if verifier.symbolic:
        try:
            from mm_rl.rewards.symbolic import warm_up
        except ModuleNotFoundError as error:
            raise InputError(f"{name} needs {error.name}, which is not installed. Run `mm-rl setup`.") from None
        warm_up()
    return verifier


def _judge(verifier: Verifier, pickled: bytes) -> dict[str, Any]:
    try:
        # Unpickled per verifier, so that one that edits its arguments cannot affect the next.
        return vars(verifier.judge(pickle.loads(pickled)))
    except BaseException as error:  # a user's function may call `sys.exit` or be cancelled
        return {"error": describe(error)}


def _follow(parent: int) -> None:
    """Has the kernel kill this process with its parent: a watching thread could not run while C code holds the GIL."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        sys.exit()


def limit_memory() -> None:
    if sys.platform != "linux":
        return
    # Not the address space, of which device runtimes reserve terabytes.
    held = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    limit = held + _MEMORY_ALLOWANCE
    resource.setrlimit(resource.RLIMIT_DATA, (limit if soft == resource.RLIM_INFINITY else min(limit, soft), hard))
