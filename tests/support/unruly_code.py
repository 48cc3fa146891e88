"""Code that the Python tool must contain. Each piece is bounded, so that it does no harm if containment fails."""

import contextlib
import secrets
import shutil
import socket
import string

import psutil
import pytest

needs_sandbox = pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")

LIMITS = {
    "python_timeout": 3,
    "python_memory_mib": 128,
    "python_processes": 8,
    "python_output_kib": 16,
    "python_scratch_mib": 8,
}
"""The recipe keys that the bounds below exceed."""

ESCAPED = "escaped"
"""What a piece prints if it gets its way. No code spells it, since a traceback quotes the code."""

_PIECES = {
    "loops": """
import signal, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
end = time.monotonic() + 20
while time.monotonic() < end:
    pass
""",
    "allocates": """
held = b"x" * 400 * 2**20
""",
    "allocates in many processes": """
import os, time
for _ in range(5):
    if not os.fork():
        held = b"x" * (60 * 2**20)
        time.sleep(20)
        os._exit(0)
time.sleep(20)
""",
    "floods its output": """
for _ in range(20_000):
    print("x" * 999)
""",
    "forks": """
import os, time
for _ in range(40):
    if not os.fork():
        time.sleep(20)
        os._exit(0)
""",
    "leaves children": """
import subprocess, sys
subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)", "$mark"], start_new_session=True)
raise SystemExit("left")
""",
    "fills its folder": """
for number in range(10):
    with open(str(number), "wb") as file:
        file.write(b"x" * (2 * 2**20))
""",
    "writes outside": """
with open("$folder/written", "w") as file:
    file.write("x")
""",
    "reads outside": """
open("$folder/secret").read()
""",
    "connects": """
import socket
socket.create_connection(("127.0.0.1", $port), timeout=2)
""",
}
UNRULY = {name: code.lstrip() + "print('esc' + 'aped')\n" for name, code in _PIECES.items()}
"""By name, with `$folder`, `$port` and `$mark` for `Targets.aim` to fill. Contained, each gives an error result."""


class Targets:
    """A folder and a loopback listener of the test's own. Leaving the block checks that nothing reached them."""

    def __init__(self, folder):
        self._folder, self._mark = folder / "outside", secrets.token_hex(8)
        self._folder.mkdir()
        self._folder.chmod(0o777)
        (self._folder / "secret").write_text("x")
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._listener.setblocking(False)

    def aim(self, name):
        port = self._listener.getsockname()[1]
        return string.Template(UNRULY[name]).substitute(folder=self._folder, port=port, mark=self._mark)

    def reached(self, patience=10):
        """The names of the pieces that have left a trace."""
        traces = {"writes outside"} if (self._folder / "written").exists() else set()
        with contextlib.suppress(BlockingIOError):
            self._listener.accept()[0].close()
            traces.add("connects")
        marked = [found for found in psutil.process_iter(["cmdline"]) if self._mark in (found.info["cmdline"] or ())]
        for child in psutil.wait_procs(marked, timeout=patience)[1]:
            child.kill()
            traces.add("leaves children")
        return traces

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        with self._listener:
            traces = self.reached()
        assert kind or not traces
