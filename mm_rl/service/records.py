"""What the service stores of a run. The files are all its state, so that it can restart while runs go on."""

import json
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
