"""Copies of the metrics for TensorBoard, Weights & Biases and SwanLab."""

import contextlib
import importlib.util
import os
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from mm_rl.config.settings.run import RunSettings
from mm_rl.errors import InputError
from mm_rl.reporting.terminal import is_finite

_PROJECT = "mm_rl"
# One failure should not cost a long run its curves, and a dead tracker should not warn for ever.
_FAILURES_IN_A_ROW = 3


@dataclass(frozen=True)
class _Run:
    folder: Path
    id: str
    recipe: dict[str, Any]
    resume_after: int | None


class _TensorBoard:
    """Writes events itself: the usual writers need torch, and meet a full disk in a thread of their own."""

    def __init__(self, run: _Run) -> None:
        from tensorboard.compat.proto.event_pb2 import SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        folder = run.folder / "tensorboard"
        folder.mkdir(parents=True, exist_ok=True)
        # TensorBoard reads files in the order of their names, and a restart may come within the second.
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        self._writer = RecordWriter((folder / f"events.out.tfevents.{seconds}.{nanoseconds:09d}").open("xb"))
        self._write(file_version="brain.Event:2")
        # A start event makes readers drop what earlier files hold from its step on.
        first = 0 if run.resume_after is None else run.resume_after + 1
        self._write(step=first, session_log=SessionLog(status=SessionLog.START))

    def log(self, iteration: int, values: dict[str, float]) -> None:
        scalars = [{"tag": f"train/{name}", "simple_value": value} for name, value in values.items()]
        self._write(step=iteration, summary={"value": scalars})

    def close(self, failed: bool) -> None:
        self._writer.close()

    def _write(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self._writer.write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._writer.flush()


class _WandB:
    def __init__(self, run: _Run) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        # Finishing otherwise waits until all is uploaded, which without a network is for ever.
        os.environ.setdefault("WANDB_FINISH_TIMEOUT", "60")
        import wandb

        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", _PROJECT),
            name=os.environ.get("WANDB_NAME", run.folder.name),
            id=run.id,
            resume="allow",
            dir=str(run.folder),
            config=run.recipe,
            # Capturing the console would fight the live display. The login time-out keeps its prompt from waiting.
            settings=wandb.Settings(console="off", quiet=True, login_timeout=30),
        )
        # W&B drops a step lower than one it has seen, as a resumed run's are, so the iteration is an axis instead.
        self._run.define_metric("*", step_metric="iteration")

    def log(self, iteration: int, values: dict[str, float]) -> None:
        self._run.log({"iteration": iteration, **values})

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


class _SwanLab:
    def __init__(self, run: _Run) -> None:
        import swanlab

        settings = swanlab.Settings(interactive=False, terminal={"proxy_type": "none"})
        self._run = swanlab.init(
            project=settings.project.name or _PROJECT,
            name=settings.experiment.name or run.folder.name,
            id=run.id,
            resume="allow",
            log_dir=str(run.folder / "swanlab"),
            config=run.recipe,
            settings=settings,
        )

    def log(self, iteration: int, values: dict[str, float]) -> None:
        self._run.log(values, step=iteration)

    def close(self, failed: bool) -> None:
        if self._run.alive:  # SwanLab finishes its run by itself on Ctrl-C.
            self._run.finish(**({"state": "crashed", "error": "The run stopped early."} if failed else {}))


_Tracker = _TensorBoard | _WandB | _SwanLab
# Each name is both the setting's and the package's.
_TRACKERS: dict[str, Callable[[_Run], _Tracker]] = {"tensorboard": _TensorBoard, "wandb": _WandB, "swanlab": _SwanLab}


def check_trackers(run: RunSettings) -> None:
    """Refuse a tracker whose package is missing, without importing any."""
    for name in filter(lambda name: getattr(run, name), _TRACKERS):
        spec = importlib.util.find_spec(name)
        # A folder of logs named `wandb` in the working directory is found too, as a package with no origin.
        if spec is None or spec.origin is None:
            key = RunSettings.key_of(name)
            raise InputError(f"{key} is on, but {name} is not installed. Run `pip install {name}`, or set {key}=false.")


class Trackers:
    """The enabled trackers. A failure in one is a warning, and touches neither the others nor the run."""

    def __init__(
        self,
        run: RunSettings,
        run_id: str,
        recipe: dict[str, Any],
        resume_after: int | None,
        warn: Callable[[str], None],
    ) -> None:
        self._run = _Run(Path(run.folder).absolute(), run_id, recipe, resume_after)
        self._failures = {name: 0 for name in _TRACKERS if getattr(run, name)}
        self._warn = warn
        self._open: dict[str, _Tracker] = {}

    def __enter__(self) -> Self:
        for name in self._failures:
            with self._guard(name, "could not start and is off for this run"):
                self._open[name] = _TRACKERS[name](self._run)
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        for name in list(self._open):
            self._close(name, failed=kind is not None)

    def log(self, metrics: Mapping[str, float]) -> None:
        iteration = int(metrics["iteration"])
        numbers = {name: float(value) for name, value in metrics.items() if name != "iteration" and value is not None}
        values = {name: value for name, value in numbers.items() if is_finite(value)}
        for name, tracker in list(self._open.items()):
            self._failures[name] += 1
            with self._guard(name, f"missed iteration {iteration}"):
                tracker.log(iteration, values)
                self._failures[name] = 0
            if self._failures[name] == _FAILURES_IN_A_ROW:
                self._warn(f"{name} failed {_FAILURES_IN_A_ROW} times in a row and is off for the rest of this run")
                self._close(name, failed=True)

    def _close(self, name: str, failed: bool) -> None:
        with self._guard(name, "could not finish"):
            self._open.pop(name).close(failed)

    @contextlib.contextmanager
    def _guard(self, name: str, outcome: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._warn(f"{name} {outcome}: {type(error).__name__}: {error}")
