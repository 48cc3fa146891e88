"""The bubblewrap command that shows code only the installed programs and a scratch folder, and its seccomp filter."""

import errno
import os
import platform
import shutil
import socket
import struct
import subprocess
import sys
import threading
from pathlib import Path

SCRATCH = "/tmp"
_FIRST_SPARE_USER = 0x70000000
"""Above the ranges that systemd and container runtimes hand out."""
_SYSTEM = ("/etc/ld.so.cache", "/etc/alternatives", "/etc/fonts", "/usr/share", "/usr/libexec")
# Per machine: the architecture as seccomp names it, and the column of `_NUMBERS`.
_MACHINES = {"x86_64": (0xC000003E, 0), "aarch64": (0xC00000B7, 1)}
_NUMBERS = {
    "socket": (41, 198),
    "clone": (56, 220),
    "clone3": (435, 435),
    "unshare": (272, 97),
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "shmget": (29, 194),
    "semget": (64, 190),
    "msgget": (68, 186),
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    "io_uring_setup": (425, 425),
    "bpf": (321, 280),
    "perf_event_open": (298, 241),
    "userfaultfd": (323, 282),
    "syslog": (103, 116),
}
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_CALL, _ARCHITECTURE, _FIRST_ARGUMENT = 0, 4, 16
_ALLOW, _FAIL_WITH = 0x7FFF0000, 0x00050000
_X32_CALLS, _NEW_USER_NAMESPACE = 0x40000000, 0x10000000


class NoIsolation(Exception):
    """The sandbox cannot be set up. The message says why."""


class Sandbox:
    def __init__(self, scratch_bytes: int) -> None:
        program, self.filter = shutil.which("bwrap"), seccomp_filter(platform.machine()) or b""
        if not program:
            raise NoIsolation("there is no `bwrap` on the PATH")
        if not self.filter:
            raise NoIsolation(f"{platform.machine()} machines are not supported")
        # The kernel holds the machine's own root to no process limit, so that one has to become another user.
        self._root = os.geteuid() == 0 and Path("/proc/self/uid_map").read_text().split()[:2] == ["0", "0"]
        options = subprocess.run([program, "--help"], capture_output=True, text=True).stdout.split()
        size = ["--size", str(scratch_bytes)] if "--size" in options else []
        self._command = [
            *[program, "--die-with-parent", "--unshare-pid", "--unshare-net", "--unshare-ipc", "--unshare-uts"],
            *["--as-pid-1", "--hostname", "sandbox", "--cap-drop", "ALL"],
            *(["--cap-add", "CAP_SETUID"] if self._root else ["--unshare-user"]),
            *["--proc", "/proc", *size, "--tmpfs", SCRATCH, "--chdir", SCRATCH],
            *_devices(),
            *_programs(),
            *["--remount-ro", "/"],
        ]

    def command(self, filter_descriptor: int) -> list[str]:
        return [*self._command, "--seccomp", str(filter_descriptor), "--"]

    def user(self) -> int | None:
        """The user id for the calling thread's code. Each call has its own, since the process limit is per user."""
        return _FIRST_SPARE_USER + threading.get_native_id() if self._root else None


def program_folders() -> list[Path]:
    """The folders that code may read: each installation's programs and libraries, never its top folder's files."""
    prefixes = ["/", "/usr", "/usr/local", sys.base_prefix, os.path.realpath(sys.base_prefix), sys.prefix]
    parts = ("bin", "sbin", "lib", "lib64", "pyvenv.cfg")
    paths = [*(Path(prefix, part) for prefix in prefixes for part in parts), *map(Path, _SYSTEM)]
    return [path for path in dict.fromkeys(paths) if path.exists()]


def _programs() -> list[str]:
    folders = program_folders()
    # Bubblewrap would give the parents that it makes to the owner alone.
    parents = sorted({parent for folder in folders for parent in folder.parents})
    options = [word for parent in parents for word in ("--dir", str(parent))]
    options += [word for folder in folders for word in ("--ro-bind", str(folder), str(folder))]
    # A virtual environment's interpreter may be reached through links that lie anywhere.
    step = Path(sys.executable)
    while step.is_symlink():
        step = Path(os.path.normpath(step.parent / step.readlink()))
        if not any(step.is_relative_to(folder) for folder in folders):
            return [*options, "--dir", str(step.parent), "--ro-bind", str(step), str(step)]
    return options


def _devices() -> list[str]:
    """The options for a minimal /dev. With `--dev`, /dev and /dev/shm would be writable without limit."""
    devices = [f"/dev/{name}" for name in ("null", "zero", "random", "urandom")]
    links = {"shm": SCRATCH, "fd": "/proc/self/fd", "stdout": "/proc/self/fd/1", "stderr": "/proc/self/fd/2"}
    return [
        *["--dir", "/dev"],
        *(word for device in devices for word in ("--dev-bind", device, device)),
        *(word for name, target in links.items() for word in ("--symlink", target, f"/dev/{name}")),
    ]


def seccomp_filter(machine: str) -> bytes | None:
    """The BPF program; None for a machine whose numbers are not listed.

    It refuses user namespaces (in which code could mount a folder without limit), memory that belongs to no process,
    the user's key rings, the kernel's log and tracing, and socket families that no network namespace confines.
    """
    if machine not in _MACHINES:
        return None
    architecture, column = _MACHINES[machine]
    numbers = {name: pair[column] for name, pair in _NUMBERS.items()}
    allow, refuse = (_RETURN, 0, 0, _ALLOW), (_RETURN, 0, 0, _FAIL_WITH | errno.EPERM)
    # An instruction is its code, how many to skip if true, how many if false, and its operand.
    program = [
        *[(_LOAD, 0, 0, _ARCHITECTURE), (_IF_EQUAL, 1, 0, architecture), refuse],
        *[(_LOAD, 0, 0, _CALL), (_IF_AT_LEAST, 0, 1, _X32_CALLS), refuse],
        # Its flags are out of a filter's sight. Told that it does not exist, libc uses `clone`.
        *[(_IF_EQUAL, 0, 1, numbers.pop("clone3")), (_RETURN, 0, 0, _FAIL_WITH | errno.ENOSYS)],
        *[(_IF_EQUAL, 0, 4, numbers.pop("clone")), (_LOAD, 0, 0, _FIRST_ARGUMENT)],
        *[(_IF_ANY_BIT, 0, 1, _NEW_USER_NAMESPACE), refuse, allow],
        *[(_IF_EQUAL, 0, 6, numbers.pop("socket")), (_LOAD, 0, 0, _FIRST_ARGUMENT)],
        *[(_IF_EQUAL, 3, 0, socket.AF_UNIX), (_IF_EQUAL, 2, 0, socket.AF_INET), (_IF_EQUAL, 1, 0, socket.AF_INET6)],
        *[refuse, allow],
        *[step for number in numbers.values() for step in ((_IF_EQUAL, 0, 1, number), refuse)],
        allow,
    ]
    return b"".join(struct.pack("HBBI", *step) for step in program)
