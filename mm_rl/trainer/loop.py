"""What every loop does around its iterations: validation, records and checkpoints."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Generic, Literal, TypeVar

from mm_rl.checkpoint.run_folder import RunFolder
from mm_rl.checkpoint.run_format import Progress
from mm_rl.data.left_out import RowWarnings
from mm_rl.data.sampler import Sampler
from mm_rl.data.skips import SkipLedger, TooManySkips
from mm_rl.errors import RunError
from mm_rl.reporting.history import LoggedGroup
from mm_rl.reporting.metrics import Metrics, timed
from mm_rl.trainer.journal import Journal
from mm_rl.trainer.preflight import Inputs
from mm_rl.trainer.statistics import GradingFailed
from mm_rl.trainer.team import Team

Ending = Literal["finished", "interrupted", "starved"]
SomeTeam = TypeVar("SomeTeam", bound=Team)


class Loop(ABC, Generic[SomeTeam]):
    def __init__(self, team: SomeTeam, inputs: Inputs, folder: RunFolder, journal: Journal, progress: Progress) -> None:
        self.progress = progress
        self._team, self._config, self._data, self._folder = team, inputs.config, inputs.dataset, folder
        self._journal, self._display = journal, journal.display
        settings, rows = inputs.config.data, inputs.dataset.training
        self._skips = SkipLedger(len(rows), settings, self._display.warn)
        self._held_out_skips = SkipLedger(len(self._data.held_out), settings, self._display.warn)
        weights = [file.weight for file in settings.files if file.weight] or None
        self._sampler = Sampler(rows.sizes, weights, not settings.keep_file_order, inputs.config.run.seed)
        self._skips.inherit(progress.skipped_rows, lambda index: inputs.encoder.encode(rows[index]))
        self._row_warnings, self._encoder = RowWarnings(self._display.warn, inputs.row_warnings), inputs.encoder
        self._rows_seen = bytearray(len(rows))

    def run(self, interrupted: Callable[[], bool]) -> Ending:
        """Ends with a checkpoint of the last whole iteration."""
        try:
            ending = self._train(interrupted)
        except (TooManySkips, GradingFailed):
            self._save()
            raise
        if not (self._save() or self._save()):
            raise RunError(f"The last checkpoint could not be written. Make room in {self._folder.path} and run again.")
        return ending

    @abstractmethod
    def _iterate(self, metrics: Metrics, interrupted: Callable[[], bool]) -> Sequence[LoggedGroup] | Ending:
        """One iteration, which moves `progress` on, or the reason why there is none."""

    @abstractmethod
    def _score_held_out(self) -> Metrics: ...

    def _train(self, interrupted: Callable[[], bool]) -> Ending:
        run, progress = self._config.run, self.progress
        if run.validate_first and self._folder.latest() is None and (baseline := self._validate()):
            self._journal.record({"iteration": progress.iteration} | baseline)
        while progress.iteration < run.iterations:
            metrics: Metrics = {"iteration": progress.iteration + 1}
            first_position = progress.data_position
            with self._team.profiling(progress.iteration + 1, self._folder.path):
                groups = "interrupted" if interrupted() else self._iterate(metrics, interrupted)
            if isinstance(groups, str):
                return "starved" if groups == "starved" else "interrupted"
            self._warn_of_rows(range(first_position, progress.data_position))
            metrics |= self._note_totals(metrics)
            try:
                if progress.iteration % run.validation_interval == 0 or progress.iteration == run.iterations:
                    metrics |= self._validate()
            finally:
                self._journal.record(metrics, groups)
            self._save_if_due(metrics.get("val/accuracy"))
        return "finished"

    def _warn_of_rows(self, positions: range) -> None:
        """The check before the run tried only a sample, so each row is looked at when it is first drawn."""
        for index in map(self._sampler.row_at, positions):
            if not self._rows_seen[index]:
                self._rows_seen[index] = True
                self._row_warnings.read(self._data.training, [index], self._encoder.template_warnings)

    def _note_totals(self, metrics: Metrics) -> Metrics:
        progress = self.progress
        if skipped := metrics.get("train/skipped_steps"):
            self._display.warn(f"All ranks skipped {skipped} optimizer steps, because the gradient was not finite.")
        progress.optimizer_steps = int(metrics.get("train/optimizer_steps", progress.optimizer_steps))
        progress.skipped_rows = {kind: sorted(rows) for kind, rows in self._skips.rows.items()}
        totals: Metrics = {"train/prompts_drawn": progress.draws, "train/optimizer_steps": progress.optimizer_steps}
        return totals | {f"data/{kind}_rows": len(rows) for kind, rows in self._skips.rows.items()}

    def _validate(self) -> Metrics:
        metrics = Metrics()
        if len(self._data.held_out):
            self._display.status("validating")
            with timed(metrics, "validation"):
                metrics |= self._score_held_out()
        return metrics

    def _save_if_due(self, accuracy: float | None) -> None:
        run, progress = self._config.run, self.progress
        best = progress.best_iteration, progress.best_accuracy
        if run.keep_best and accuracy is not None and (best[1] is None or accuracy > best[1]):
            progress.best_iteration, progress.best_accuracy = progress.iteration, accuracy
            if not self._save():
                progress.best_iteration, progress.best_accuracy = best
        elif progress.iteration % run.save_interval == 0:
            self._save()

    def _save(self) -> bool:
        """A failed save is a warning: the older checkpoints stand, and the next one may succeed."""
        target = self._folder.checkpoint(self.progress.iteration)
        if target.exists():
            return True
        self._display.status("saving")
        try:
            self._journal.flush()
            self._team.save(target, self.progress)
            self._folder.prune(self._config.run.keep_last, also=self.progress.best_iteration)
        except OSError as error:
            self._display.warn(f"Could not save iteration {self.progress.iteration}: {error}")
        return target.exists()
