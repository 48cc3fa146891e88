"""A whole run: checks, workers, restarts after faults, and the export."""

import itertools
from dataclasses import dataclass, replace
from pathlib import Path

from mm_rl.checkpoint.disk import write_text
from mm_rl.checkpoint.run_folder import RunFolder, claim_run_folder
from mm_rl.cluster.ray_cluster import ray_cluster, wait_for_nodes
from mm_rl.cluster.worker_group import WorkerGroup, WorkerLost
from mm_rl.config.loading import recipe_yaml
from mm_rl.config.schema import Config
from mm_rl.errors import InputError, RunError
from mm_rl.platform.stack import check_installed
from mm_rl.reporting.console import RunDisplay
from mm_rl.reporting.trackers import check_trackers
from mm_rl.rewards.pool import GradingPool
from mm_rl.trainer.dapo import DapoLoop, Ending
from mm_rl.trainer.journal import open_journal
from mm_rl.trainer.preflight import Inputs, check_inputs
from mm_rl.trainer.starting_point import StartingPoint, find_starting_point, with_kept_assets
from mm_rl.trainer.stop_signals import StopSignals
from mm_rl.trainer.team import Team


@dataclass(frozen=True)
class RunResult:
    folder: Path
    iteration: int
    ending: Ending
    """`finished`; `interrupted` by a signal; or `starved`, when a pass over the data kept no group."""


def train(config: Config) -> RunResult:
    """Train, or resume the run found in the recipe's `save` folder. Raises `InputError` or `RunError`."""
    if not config.data.files:
        raise InputError(f"The recipe names no data. Set {config.data.key_of('files')}.")
    check_installed()
    check_trackers(config.run)
    with RunDisplay(config.run.iterations) as display:
        display.status("checking the model and the data")
        inputs = check_inputs(with_kept_assets(config), display.warn)
        with claim_run_folder(Path(config.run.folder).expanduser()) as folder:
            start = find_starting_point(inputs, folder.latest())
            iteration = start.progress.iteration
            ending: Ending = "finished"
            try:
                if iteration < config.run.iterations:
                    write_text(folder.path / "config.yaml", recipe_yaml(config))
                    folder.keep_assets(inputs.assets)
                    iteration, ending = _train_with_restarts(inputs, folder, start, display)
                if ending == "interrupted":
                    display.note(f"Stopped and saved at iteration {iteration}. The same command resumes.")
                else:
                    display.status("exporting")
                    display.note(f"Done at iteration {iteration}. The model is in {folder.export(iteration)}.")
            except OSError as error:
                raise RunError(f"Cannot write to {folder.path}: {error}. Mend that and run the same command.") from None
            return RunResult(folder.path, iteration, ending)


def _train_with_restarts(
    inputs: Inputs, folder: RunFolder, start: StartingPoint, display: RunDisplay
) -> tuple[int, Ending]:
    limit, signals = inputs.config.run.max_restarts, StopSignals()
    with GradingPool(inputs.config.reward) as grader, ray_cluster():
        for restarts in itertools.count():
            try:
                wait_for_nodes()
                return _train_once(inputs, folder, start, display, grader, signals)
            except WorkerLost as fault:
                if signals():
                    raise RunError(f"{fault} Stopping as asked, without a new checkpoint.") from None
                if restarts == limit:
                    raise RunError(f"{fault} Giving up after {limit} restarts; the same command resumes.") from None
                inputs = replace(inputs, config=with_kept_assets(inputs.config))
                start = find_starting_point(inputs, folder.latest())
                display.warn(f"{fault} Restart {restarts + 1} of {limit}, from iteration {start.progress.iteration}.")
    raise AssertionError("unreachable")


def _train_once(
    inputs: Inputs,
    folder: RunFolder,
    start: StartingPoint,
    display: RunDisplay,
    grader: GradingPool,
    signals: StopSignals,
) -> tuple[int, Ending]:
    config, resume_after = inputs.config, start.progress.iteration if start.own_checkpoint else None
    if resume_after is not None:
        display.note(f"Resuming {folder.path} after iteration {resume_after}.")
    display.status(f"starting {config.layout.ranks} workers")
    with WorkerGroup(config, inputs.environment, folder.path / "logs") as workers:
        team = Team(workers, grader, inputs)
        display.status("loading the trainer")
        team.build_trainer(start, folder.path)
        display.status("starting the engine")
        team.build_engine()
        if config.run.try_worst_case:
            display.status("trying the largest batch")
            workers.call("try_worst_case", starting=True)
            display.note("The largest batch that the recipe allows fits.")
        with open_journal(config, folder, display, resume_after) as journal, signals as interrupted:
            loop = DapoLoop(team, inputs, folder, journal, start.progress)
            ending = loop.run(interrupted)
            return loop.progress.iteration, ending
