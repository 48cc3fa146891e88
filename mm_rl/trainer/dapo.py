"""The DAPO loop."""

from collections.abc import Callable
from typing import Literal

from mm_rl.checkpoint.run_folder import RunFolder
from mm_rl.checkpoint.run_format import Progress
from mm_rl.data.sampler import Sampler
from mm_rl.data.skips import SkipLedger, TooManySkips
from mm_rl.errors import RunError
from mm_rl.planning.flops import Flops
from mm_rl.reporting.metrics import Metrics, timed
from mm_rl.trainer.collection import Collection, Collector
from mm_rl.trainer.journal import Journal
from mm_rl.trainer.preflight import Inputs
from mm_rl.trainer.statistics import GradingFailed, check_grading, collection_metrics, logged_groups, speed_metrics
from mm_rl.trainer.team import Team
from mm_rl.trainer.validation import grade_held_out, validation_metrics

Ending = Literal["finished", "interrupted", "starved"]


class DapoLoop:
    def __init__(self, team: Team, inputs: Inputs, folder: RunFolder, journal: Journal, progress: Progress) -> None:
        self.progress = progress
        self._team, self._config, self._data, self._folder = team, inputs.config, inputs.dataset, folder
        self._journal, self._display = journal, journal.display
        self._flops = Flops(inputs.assets.architecture, inputs.config.model)
        settings, rows = inputs.config.data, inputs.dataset.training
        self._skips = SkipLedger(len(rows), settings, self._display.warn)
        self._held_out_skips = SkipLedger(len(self._data.held_out), settings, self._display.warn)
        weights = [file.weight for file in settings.files if file.weight] or None
        sampler = Sampler(rows.sizes, weights, not settings.keep_file_order, inputs.config.run.seed)
        self._skips.inherit(progress.skipped_rows, lambda index: inputs.encoder.encode(rows[index]))
        self._collector = Collector(inputs.config, sampler, len(rows), self._skips)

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

    def _train(self, interrupted: Callable[[], bool]) -> Ending:
        run, progress = self._config.run, self.progress
        if self._folder.latest() is None and (baseline := self._validate()):
            self._journal.record({"iteration": progress.iteration} | baseline)
        while progress.iteration < run.iterations:
            metrics: Metrics = {"iteration": progress.iteration + 1}
            with self._team.profiling(progress.iteration + 1, self._folder.path), timed(metrics, "all"):
                batch = self._collect(metrics, interrupted)
                if batch is None or batch.starved:
                    return "interrupted" if batch is None else self._starved(batch)
                metrics |= self._update(batch)
            metrics |= self._advance(batch) | speed_metrics(
                batch, metrics, self._config, self._flops, self._team.peak_flops
            )
            try:
                if progress.iteration % run.validation_interval == 0 or progress.iteration == run.iterations:
                    metrics |= self._validate()
            finally:
                self._journal.record(metrics, logged_groups(batch, self._data.training, run.logged_groups))
            # Its pixels would stay in Ray's store through the next rollout.
            del batch
            self._save_if_due(metrics.get("val/accuracy"))
        return "finished"

    def _collect(self, metrics: Metrics, interrupted: Callable[[], bool]) -> Collection | None:
        self._display.status("sampling")
        with self._team.rollout(metrics) as sampling:
            batch = self._collector.collect(sampling, self.progress, interrupted)
            upcoming = range(batch.drawn, batch.drawn + self._config.batch.prompts_per_round) if batch else ()
            self._team.upcoming = [self._collector.draw(self.progress, offset) for offset in upcoming]
        if batch is not None:
            check_grading((group for group, _ in batch.judged), self._config, self._display.warn)
        return batch

    def _update(self, batch: Collection) -> Metrics:
        self._display.status("training")
        if len(batch.kept) < self._config.groups_per_iteration:
            self._display.warn(
                f"Only {len(batch.kept)} of {self._config.groups_per_iteration} groups were kept within "
                f"{self._config.filter.key_of('max_rounds')}; training on those."
            )
        metrics = self._team.update(batch.kept, self.progress.iteration) if batch.kept else {}
        if skipped := metrics.get("train/skipped_steps"):
            self._display.warn(f"All ranks skipped {skipped} optimizer steps, because the gradient was not finite.")
        self.progress.optimizer_steps = int(metrics.get("train/optimizer_steps", self.progress.optimizer_steps))
        return metrics

    def _advance(self, batch: Collection) -> Metrics:
        progress = self.progress
        progress.iteration += 1
        progress.draws += batch.drawn
        progress.data_position += batch.drawn
        progress.keep_rate = batch.keep_rate(progress.keep_rate)
        progress.unkept_streak = dict(batch.unkept_streak)
        progress.skipped_rows = {kind: sorted(rows) for kind, rows in self._skips.rows.items()}
        totals = {"train/prompts_drawn": progress.draws, "train/optimizer_steps": progress.optimizer_steps}
        skipped = {f"data/{kind}_rows": len(rows) for kind, rows in self._skips.rows.items()}
        return collection_metrics(batch, self._config) | totals | skipped

    def _validate(self) -> Metrics:
        rows, metrics = self._data.held_out, Metrics()
        if not len(rows):
            return {}
        self._display.status("validating")
        with timed(metrics, "validation"), self._team.rollout({}) as sampling:
            groups = list(grade_held_out(sampling, rows, self._config, self._held_out_skips))
        check_grading(groups, self._config, self._display.warn)
        return metrics | validation_metrics(groups, rows.set_name)

    def _save_if_due(self, accuracy: float | None) -> None:
        run, progress = self._config.run, self.progress
        best = progress.best_iteration, progress.best_accuracy
        if run.keep_best and accuracy is not None and (best[1] is None or accuracy > best[1]):
            progress.best_iteration, progress.best_accuracy = progress.iteration, accuracy
            if not self._save():
                progress.best_iteration, progress.best_accuracy = best
        elif progress.iteration % run.save_interval == 0:
            self._save()

    def _starved(self, batch: Collection) -> Ending:
        counts = batch.unkept_streak
        self._display.warn(
            f"Stopping: a whole pass over the data kept no group ({counts['all_right']} all right, "
            f"{counts['all_wrong']} all wrong, {counts['all_equal']} otherwise equal, {counts['skipped']} skipped)."
        )
        return "starved"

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
