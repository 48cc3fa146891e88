"""A run's state, and what every loop does around its iterations: validation, logging and checkpoints."""

import contextlib
import gc
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from typing import Literal

import numpy as np

from mm_rl.algorithms.advantages import Estimator
from mm_rl.algorithms.user_functions import FunctionFailed
from mm_rl.checkpoint.run_folder import RunFolder
from mm_rl.cluster.process import WorkerProcess
from mm_rl.config.loading import resolved_recipe
from mm_rl.config.schema import Config
from mm_rl.config.settings.distillation import NoTeacher
from mm_rl.data.left_out import RowWarnings
from mm_rl.data.sampler import Sampler
from mm_rl.data.skips import SkipTracker, TooManySkips
from mm_rl.driver.checkpoints import Checkpoints
from mm_rl.driver.dynamic_sampling import Batch
from mm_rl.driver.preflight import RunContext
from mm_rl.driver.starting_point import StartingPoint
from mm_rl.driver.startup import Workers
from mm_rl.driver.statistics import RewardsFailed, batch_metrics, check_rewards, logged_groups, speed_metrics
from mm_rl.driver.time_budget import TimeBudget
from mm_rl.errors import InputError, RunError
from mm_rl.metrics import Metrics, timed
from mm_rl.planning.flops import AuxiliaryFlops, Flops
from mm_rl.reporting.console import RunDisplay
from mm_rl.reporting.history import LoggedGroup, RunHistory, read_metrics, validation_file
from mm_rl.reporting.report import write_report
from mm_rl.reporting.responses import LoggedRow, write_responses
from mm_rl.reporting.trackers import Trackers
from mm_rl.rollout.messages import Sampled

_REPORT_SECONDS, _MOST_REJECTED = 30, 0.9
Ending = Literal["finished", "interrupted", "starved"]


class RunLogger:
    """Writes to the terminal, the metrics file, the trackers and the report. None of them may end the run."""

    def __init__(self, folder: RunFolder, display: RunDisplay, history: RunHistory, trackers: Trackers) -> None:
        self.display, self._folder, self._history, self._trackers = display, folder, history, trackers
        self._next_report = 0.0

    def record(self, metrics: Metrics, groups: Sequence[LoggedGroup] = ()) -> None:
        self.display.iteration(metrics)
        self._trackers.log(metrics)
        try:
            self._history.append(metrics, groups)
        except OSError as error:
            self.display.warn(f"Could not write the metrics ({error}); trying again after the next iteration.")
        if time.monotonic() >= self._next_report:
            self.refresh_report()

    def flush(self) -> None:
        """Writes pending metrics, so that a checkpoint never gets ahead of them. Raises `OSError`."""
        self._history.flush()

    def refresh_report(self) -> None:
        self._next_report = time.monotonic() + _REPORT_SECONDS
        try:
            write_report(self._folder.path)
        except (OSError, InputError) as error:
            self.display.warn(f"Could not write the report: {error}")


@contextlib.contextmanager
def open_logger(
    config: Config, folder: RunFolder, display: RunDisplay, resume_after: int | None
) -> Iterator[RunLogger]:
    history = RunHistory(folder.path, resume_after)
    display.resume(read_metrics(folder.path))
    with Trackers(config.run, folder.run_id, resolved_recipe(config), resume_after, display.warn) as trackers:
        logger = RunLogger(folder, display, history, trackers)
        yield logger
        logger.refresh_report()


@contextlib.contextmanager
def _fewer_collections() -> Iterator[None]:
    """A large batch is a million live objects, and at Python's threshold scanning them took half the driver's time."""
    thresholds = gc.get_threshold()
    gc.set_threshold(50_000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


class Run:
    def __init__(
        self,
        context: RunContext,
        folder: RunFolder,
        logger: RunLogger,
        start: StartingPoint,
        workers: Workers,
        interrupted: Callable[[], bool],
        save_thread: Executor,
        budget: TimeBudget,
    ) -> None:
        self.context, self.config, self.progress, self.display = context, context.config, start.progress, logger.display
        self._folder, self._logger, self._workers, self.interrupted = folder, logger, workers, interrupted
        self._checkpoints = Checkpoints(context, folder, start, workers, logger.display, logger.flush, save_thread)
        self._budget, self._starved = budget, False
        settings, rows, warn = context.config.data, context.dataset.training, logger.display.warn
        self.skips = SkipTracker(len(rows), settings, warn)
        self.validation_skips = SkipTracker(len(context.dataset.validation), settings, warn)
        self.skips.inherit(self.progress.skipped_rows, lambda index: context.encoder.encode(rows[index]))
        weights = [file.weight for file in settings.files if file.weight] or None
        self.rows = Sampler(rows.sizes, weights, not settings.keep_file_order, context.config.run.seed)
        self._row_warnings = RowWarnings(warn, context.row_warnings)
        self._flops = Flops(context.assets.architecture, context.config.model)
        self._auxiliary_flops = AuxiliaryFlops(context.config, context.assets.architecture)

    @property
    def ending(self) -> Ending:
        finished = self.progress.iteration >= self.config.run.iterations
        return "finished" if finished else "starved" if self._starved else "interrupted"

    @contextlib.contextmanager
    def saving_at_the_end(self) -> Iterator[None]:
        """Saves when the loop ends, also where bad data or a failing verifier or estimator ends it."""
        try:
            yield
        except (TooManySkips, NoTeacher, RewardsFailed):
            self._checkpoints.save()
            raise
        except Exception:
            # The running save may still succeed, also if a worker has died since writing its part.
            with contextlib.suppress(RunError):
                self._checkpoints.wait()
            raise
        if not (self._checkpoints.save() or self._checkpoints.save()):
            raise RunError(f"The last checkpoint could not be written. Make room in {self._folder.path} and run again.")

    def iterations(self, validate: Callable[[], Metrics]) -> Iterator[Metrics]:
        """Yields each iteration's metrics, until the run is complete, or a signal or the time budget stops it."""
        self._score, settings = validate, self.config.run
        if settings.validate_first and self._folder.latest() is None and (baseline := self._validate()):
            self._logger.record({"iteration": self.progress.iteration} | baseline)
        with _fewer_collections():
            while self.progress.iteration < settings.iterations and not self.interrupted():
                self._began = time.monotonic()
                if self.progress.iteration + 1 in settings.profiled_iterations:
                    self._workers.processes.call(WorkerProcess.start_profile).result()
                yield {"iteration": self.progress.iteration + 1}

    def accepts(self, batch: Batch) -> bool:
        """Whether the run goes on with this batch. Warns of failed rewards and of too few groups."""
        config, counts, self._starved = self.config, batch.unkept_streak, batch.starved
        check_rewards((group for group, _ in batch.scored), config, self.display.warn)
        if batch.starved:
            self.display.warn(
                f"Stopping: a whole pass over the data kept no group ({counts['all_right']} all right, "
                f"{counts['all_wrong']} all wrong, {counts['all_equal']} otherwise equal, {counts['skipped']} skipped)."
            )
        elif len(batch.kept) < config.groups_per_iteration:
            self.display.warn(
                f"Only {len(batch.kept)} of {config.groups_per_iteration} groups were kept within "
                f"{config.filter.key_of('max_rounds')}; training on those."
            )
        return not batch.starved

    def advantages(self, batch: Batch, metrics: Metrics) -> list[np.ndarray]:
        with timed(metrics, "adv"):
            try:
                return Estimator(self.config.loss, self.config.user_sources)(batch.rewards)
            except FunctionFailed as error:
                raise RewardsFailed(str(error)) from None

    def end_rl_iteration(self, batch: Batch, metrics: Metrics) -> None:
        batch.advance(self.progress)
        self.warn_of_rows(group.sampled for group, _ in batch.scored)
        metrics |= batch_metrics(batch, self.config)
        metrics |= speed_metrics(
            batch, metrics, self.config, self._flops, self._auxiliary_flops, self._workers.peak_flops
        )
        self.end_iteration(metrics, logged_groups(batch, self.context.dataset.training, self.config.run.logged_groups))

    def end_iteration(self, metrics: Metrics, groups: Sequence[LoggedGroup] = ()) -> None:
        """Validates, logs and saves, as far as each is due. `progress` counts the iteration already."""
        settings, iteration = self.config.run, self.progress.iteration
        if iteration in settings.profiled_iterations:
            folder = self._folder.path / "profiles" / f"iteration_{iteration}"
            self._workers.processes.call(WorkerProcess.finish_profile, folder).result()
        metrics |= self._totals(metrics)
        try:
            if iteration % settings.validation_interval == 0 or iteration == settings.iterations:
                metrics |= self._validate()
            metrics |= self._checkpoints.take_timings()
        finally:
            self._logger.record(metrics, groups)
        self._checkpoints.save_if_due(metrics.get("val/accuracy"))
        self._budget.note_iteration(time.monotonic() - self._began, metrics.get("timing/save", 0.0))

    def keep_responses(self, metrics: Metrics, rows: Iterable[LoggedRow]) -> None:
        """Writes a validation's responses, before the iteration's checkpoint. A failure only warns."""
        iteration = self.progress.iteration
        try:
            if self.config.validation.logged_rows != 0:
                write_responses(validation_file(self._folder.path, iteration), iteration, metrics, rows)
        except OSError as error:
            self.display.warn(f"Could not write the validation's responses: {error}")

    def warn_of_rows(self, groups: Iterable[Sampled]) -> None:
        """Gives each row's warnings when it is used, since the check before the run read only a sample."""
        for origin, warning in (pair for group in groups for pair in group.warnings):
            self._row_warnings.add(origin, warning)

    def _totals(self, metrics: Metrics) -> Metrics:
        progress = self.progress
        if skipped := metrics.get("train/skipped_steps", 0) + metrics.get("critic/skipped_steps", 0):
            self.display.warn(f"All ranks skipped {skipped} optimizer steps, because the gradient was not finite.")
        if (rejected := metrics.get("rollout/rejected_token_share", 0)) > _MOST_REJECTED:
            masks = self.config.loss.key_of("rejection_masks")
            self.display.warn(f"{masks} dropped {rejected:.0%} of the tokens, so little was learnt. Widen the bounds.")
        progress.optimizer_steps = int(metrics.get("train/optimizer_steps", progress.optimizer_steps))
        progress.critic_steps = int(metrics.get("critic/optimizer_steps", progress.critic_steps))
        progress.skipped_rows = {kind: sorted(rows) for kind, rows in self.skips.rows.items()}
        totals: Metrics = {"train/prompts_drawn": progress.draws, "train/optimizer_steps": progress.optimizer_steps}
        return totals | {f"data/{kind}_rows": len(rows) for kind, rows in self.skips.rows.items()}

    def _validate(self) -> Metrics:
        metrics = Metrics()
        if len(self.context.dataset.validation):
            self.display.status("validating")
            with timed(metrics, "validation"):
                metrics |= self._score()
        return metrics
