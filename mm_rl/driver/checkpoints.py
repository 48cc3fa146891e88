"""Saving a run. The loop waits for the copy to the host, and a thread completes the checkpoint."""

import contextlib
import time
from collections.abc import Callable
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from pathlib import Path

from mm_rl.checkpoint.convert import copy_companions, record_training_settings
from mm_rl.checkpoint.run_folder import ASSETS, RunFolder
from mm_rl.checkpoint.run_format import ADAPTERS_VERSION, FORMAT_VERSION, MANIFEST, Manifest
from mm_rl.driver.preflight import RunContext
from mm_rl.driver.starting_point import StartingPoint
from mm_rl.driver.startup import Console, Workers
from mm_rl.files import new_folder, write_json
from mm_rl.metrics import Metrics, timed
from mm_rl.models.assets import Assets


@dataclass(frozen=True)
class _Save:
    iteration: int
    seconds: Future[float]
    earlier_best: tuple[int | None, float | None]
    """The best iteration and its accuracy, should this save fail."""


class Checkpoints:
    """One save runs at a time. A failure only warns: the older checkpoints remain, and the next save may succeed."""

    def __init__(
        self,
        context: RunContext,
        folder: RunFolder,
        start: StartingPoint,
        workers: Workers,
        console: Console,
        flush_metrics: Callable[[], None],
        thread: Executor,
    ) -> None:
        self._context, self._folder, self._progress, self._adapters = context, folder, start.progress, start.adapters
        self._workers, self._console, self._flush_metrics, self._thread = workers, console, flush_metrics, thread
        self._running: _Save | None = None
        self._timings = Metrics()

    def save_if_due(self, accuracy: float | None) -> None:
        settings, progress = self._context.config.run, self._progress
        best = progress.best_accuracy
        if settings.keep_best and accuracy is not None and (best is None or accuracy > best):
            self._start(best_accuracy=accuracy)
        elif progress.iteration % settings.save_interval == 0:
            self._start()

    def save(self) -> bool:
        """Whether the present iteration is on the disk, after saving it if necessary."""
        self._start()
        self.wait()
        return self._folder.checkpoint(self._progress.iteration).exists()

    def wait(self) -> None:
        """Waits for the running save. Raises `RunError` if it met a worker's fault."""
        if (save := self._running) is None:
            return
        self._running = None
        self._timings["timing/save"] = save.seconds.result()
        if not self._folder.checkpoint(save.iteration).exists():
            self._progress.best_iteration, self._progress.best_accuracy = save.earlier_best

    def take_timings(self) -> Metrics:
        """Since the last call: how long saves held the loop up, and the duration of the one that ended."""
        if self._running and self._running.seconds.done():
            self.wait()
        timings, self._timings = self._timings, Metrics()
        return timings

    def _start(self, best_accuracy: float | None = None) -> None:
        progress, target = self._progress, self._folder.checkpoint(self._progress.iteration)
        self._console.status("saving")
        with timed(self._timings, "save_wait"), contextlib.ExitStack() as stack:
            self.wait()
            if target.exists():
                return
            began = time.monotonic()
            try:
                self._flush_metrics()
                draft = stack.enter_context(new_folder(target))
            except OSError as error:
                self._warn(progress.iteration, error)
                return
            earlier_best = progress.best_iteration, progress.best_accuracy
            if best_accuracy is not None:
                progress.best_iteration, progress.best_accuracy = progress.iteration, best_accuracy
            manifest = self._start_ranks(draft)
            seconds = self._thread.submit(self._complete, stack.pop_all(), draft, manifest, began)
            self._running = _Save(progress.iteration, seconds, earlier_best)
            if not self._context.config.run.background_save:
                self.wait()

    def _start_ranks(self, draft: Path) -> Manifest:
        config = self._context.config
        return Manifest(
            format_version=ADAPTERS_VERSION if self._adapters else FORMAT_VERSION,
            progress=self._progress.model_copy(deep=True),
            adapters=self._adapters,
            recipe=dict(config.by_key()),
            planned=config.planned,
            dtype="bfloat16" if config.model.bf16 else "float32",
            tp=config.layout.tp,
            slices=self._workers.actor.start_save(draft, wait=not config.run.background_save),
        )

    def _complete(self, renaming: contextlib.ExitStack, draft: Path, manifest: Manifest, began: float) -> float:
        """Runs in the thread. Leaving `renaming` without an error gives the draft its name."""
        config, assets = self._context.config, Assets(self._folder.path / ASSETS, self._folder.path / ASSETS)
        try:
            with renaming:
                self._workers.actor.finish_save(draft)
                copy_companions(assets, draft)
                record_training_settings(draft, config.model, config.sampling, assets, self._context.encoder)
                write_json(draft / MANIFEST, manifest.model_dump(mode="json"))
            self._folder.prune(config.run.keep_last, also=manifest.progress.best_iteration)
        except OSError as error:
            self._warn(manifest.progress.iteration, error)
        return time.monotonic() - began

    def _warn(self, iteration: int, error: OSError) -> None:
        self._console.warn(f"Could not save iteration {iteration}: {error}")
