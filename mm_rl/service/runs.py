"""Starting, pausing, resuming, cancelling and reading runs. Each is a `mm-rl train` that outlives the service."""

import fcntl
import os
import secrets
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

from omegaconf import OmegaConf

from mm_rl.config.files import read_mapping, user_path
from mm_rl.config.loading import build_config
from mm_rl.errors import InputError
from mm_rl.files import write_atomically
from mm_rl.reporting.history import read_metrics
from mm_rl.service import supervisor
from mm_rl.service.guard import Refusal
from mm_rl.service.shapes import Run, State
from mm_rl.service.supervisor import Action, RunRequest, read_ending, read_request, write_record

TRAIN = (sys.executable, "-m", "mm_rl", "train")
_ACTIVE: dict[Action, State] = {"run": "running", "pause": "pausing", "cancel": "cancelling"}
_STOPPED_AS_ASKED = (130, -signal.SIGTERM, signal.SIGTERM)
"""The exit codes after SIGTERM: the loop's, which saves, and during start-up the default's or Ray's handler's."""


class Runs:
    def __init__(self, folder: Path, limit: int, command: Sequence[str] = TRAIN, cancel_grace: float = 120) -> None:
        self._folder, self._limit, self._command, self._grace = folder.absolute(), limit, command, cancel_grace
        self._changing = threading.RLock()

    def __enter__(self) -> Self:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._claim = (self._folder / "service.lock").open("a")
        except OSError as error:
            raise InputError(f"Cannot write to {self._folder}: {error.strerror}. Correct --folder.") from None
        try:
            fcntl.flock(self._claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self.active()  # a record that cannot be read stops the service now, and not each request
        except BaseException as error:
            self._claim.close()
            if isinstance(error, BlockingIOError):
                raise InputError(f"Another service is using {self._folder}. Stop it, or change --folder.") from None
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._claim.close()

    def start(self, recipe: str | dict[str, Any], overrides: list[str]) -> Run:
        name = secrets.token_hex(4)
        folder = self._folder / name
        mapping = read_mapping(recipe, "recipe") if isinstance(recipe, str) else recipe
        config = build_config(mapping, overrides, origin=recipe if isinstance(recipe, str) else "the recipe")
        run_folder = user_path(config.run.folder).absolute()
        if config.given.get(key := config.run.key_of("folder")) is None:
            # The default folder would make each new run resume the one before.
            run_folder = folder / "run"
            overrides = [*overrides, f"{key}={run_folder}"]
        with self._changing:
            self._check_room(run_folder)
            folder.mkdir()
            # A copy, so that a resume does not depend on what has become of the file.
            write_atomically(folder / supervisor.RECIPE, OmegaConf.to_yaml(mapping).encode())
            created = datetime.now(UTC).isoformat(timespec="milliseconds")
            self._launch(folder, RunRequest(created, str(Path.cwd()), overrides, str(run_folder), "run"))
            return self.describe(name)

    def pause(self, name: str) -> Run:
        return self._ask(name, "pause", "paused", "running", "pausing", "paused")

    def resume(self, name: str) -> Run:
        with self._changing:
            folder = self._in_state(name, "resumed", "running", "paused", "failed")
            if self._state(folder)[0] in ("paused", "failed"):
                request = read_request(folder)
                self._check_room(Path(request.run_folder))
                self._launch(folder, replace(request, wish="run"))
            return self.describe(name)

    def cancel(self, name: str) -> Run:
        return self._ask(name, "cancel", "cancelled", *_ACTIVE.values(), "paused", "failed", "cancelled")

    def _ask(self, name: str, action: Action, participle: str, *allowed: State) -> Run:
        """Record the action, which the run's supervisor then takes."""
        with self._changing:
            folder = self._in_state(name, participle, *allowed)
            write_record(folder / supervisor.REQUEST, replace(read_request(folder), wish=action))
            return self.describe(name)

    def describe(self, name: str) -> Run:
        folder = self._find(name)
        (state, error), request = self._state(folder), read_request(folder)
        iteration = next((line["iteration"] for line in reversed(self.metrics(name))), None)
        return Run(
            id=name, state=state, iteration=iteration, folder=request.run_folder, created=request.created, error=error
        )

    def describe_all(self) -> list[Run]:
        return sorted((self.describe(folder.name) for folder in self._folders()), key=lambda run: run.created)

    def active(self) -> list[str]:
        return [folder.name for folder in self._folders() if self._state(folder)[0] in _ACTIVE.values()]

    def metrics(self, name: str) -> list[dict[str, Any]]:
        try:
            return read_metrics(Path(read_request(self._find(name)).run_folder))
        except PermissionError:  # the run fails for the same reason, and says so
            return []

    def log(self, name: str, lines: int) -> list[str]:
        return supervisor.log_tail(self._find(name)).splitlines()[-lines:]

    def _folders(self) -> list[Path]:
        return [request.parent for request in self._folder.glob(f"*/{supervisor.REQUEST}")]

    def _find(self, name: str) -> Path:
        if (folder := self._folder / name) not in self._folders():
            raise Refusal(404, f"There is no run {name!r}. GET /v1/runs lists them.")
        return folder

    def _in_state(self, name: str, action: str, *allowed: State) -> Path:
        folder = self._find(name)
        if (state := self._state(folder)[0]) not in allowed:
            cure = " Wait until it is paused." if state == "pausing" else ""
            raise Refusal(409, f"The run {name} is {state}, so it cannot be {action}.{cure}")
        return folder

    def _state(self, folder: Path) -> tuple[State, str | None]:
        """A run's state, and the reason if it failed."""
        with self._changing, (folder / supervisor.LOCK).open("a") as lock:
            wish = read_request(folder).wish
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return _ACTIVE[wish], None
            # Closing would not release it while a process that another thread is starting shares the descriptor.
            fcntl.flock(lock, fcntl.LOCK_UN)
            ending = read_ending(folder)
        if ending and ending.exit_code == 0:
            return "finished", None
        if wish == "cancel":
            return "cancelled", None
        if not ending:
            return "failed", "The run ended without a record, as when its machine goes down. Resume it."
        if (code := ending.exit_code) in _STOPPED_AS_ASKED:
            return "paused", None
        how = f"was ended by signal {-code}" if code < 0 else f"exited with {code}"
        return "failed", ending.error or f"The run {how}. See its log."

    def _check_room(self, run_folder: Path) -> None:
        active = self.active()
        for name in active:
            if Path(read_request(self._folder / name).run_folder).resolve() == run_folder.resolve():
                raise Refusal(409, f"The run {name} is using {run_folder}. Set actor_config.save to another folder.")
        if len(active) >= self._limit:
            raise Refusal(409, f"The devices are taken by {', '.join(active)}. Pause a run, or raise --max-runs.")

    def _launch(self, folder: Path, request: RunRequest) -> None:
        with (folder / supervisor.LOCK).open("a") as lock, (folder / supervisor.LOG).open("ab") as log:
            # Taken here and passed on, so that the run is never seen stopped before it has begun.
            fcntl.flock(lock, fcntl.LOCK_EX)
            (folder / supervisor.ENDING).unlink(missing_ok=True)
            write_record(folder / supervisor.REQUEST, request)
            parent = [sys.executable, "-m", supervisor.__name__, str(folder), str(lock.fileno()), str(self._grace)]
            process = subprocess.Popen(
                [*parent, *self._command, str(folder / supervisor.RECIPE), *request.overrides],
                cwd=request.working_folder,
                env=os.environ | {"PYTHONUNBUFFERED": "1"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[lock.fileno()],
                start_new_session=True,
            )
        threading.Thread(target=process.wait, name="reaping", daemon=True).start()
