"""A whole run: checks, workers, restarts after faults, and the export."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mm_rl.checkpoint.disk import write_text
from mm_rl.checkpoint.run_folder import ASSETS, RunFolder, claim_run_folder
from mm_rl.checkpoint.run_format import read_manifest
from mm_rl.cluster.ray_cluster import ray_cluster, wait_for_nodes
from mm_rl.cluster.worker_group import WorkerGroup, WorkerLost
from mm_rl.config.evaluating import for_scoring
from mm_rl.config.loading import recipe_yaml
from mm_rl.config.schema import Config
from mm_rl.config.sides import rollout_side, trainer_side
from mm_rl.errors import InputError, RunError
from mm_rl.planning.defaults import describe_choice, enlarged_passes, kept_on_device, repeat_choice
from mm_rl.planning.options import changed
from mm_rl.reporting.console import RunDisplay
from mm_rl.reporting.trackers import check_trackers
from mm_rl.trainer.dapo import DapoLoop
from mm_rl.trainer.evaluation import check_held_out, evaluate_as_stage
from mm_rl.trainer.fallbacks import with_fallbacks
from mm_rl.trainer.journal import open_journal
from mm_rl.trainer.loop import Ending, Loop
from mm_rl.trainer.overlapped import OverlappedLoop
from mm_rl.trainer.preflight import Inputs, check_inputs
from mm_rl.trainer.sft import SftLoop
from mm_rl.trainer.split_team import SplitTeam
from mm_rl.trainer.starting_point import StartingPoint, find_starting_point, with_kept_assets
from mm_rl.trainer.stop_signals import StopSignals
from mm_rl.trainer.team import Helpers, Team, start_helpers


@dataclass(frozen=True)
class RunResult:
    folder: Path
    iteration: int
    ending: Ending
    """`finished`; `interrupted` by a signal; or `starved`, when a pass over the data kept no group."""


def check_stage(config: Config, warn: Callable[[str], None]) -> Inputs:
    if config.run.stage == "eval":
        return check_held_out(for_scoring(config), warn)
    if not config.data.files:
        raise InputError(f"The recipe names no data. Set {config.data.key_of('files')}.")
    check_trackers(config.run)
    return check_inputs(with_kept_assets(config), warn)


def run_stage(config: Config, signals: StopSignals) -> RunResult:
    if config.run.stage == "eval":
        return RunResult(evaluate_as_stage(for_scoring(config)), 0, "finished")
    with RunDisplay(config.run.iterations) as display:
        display.status("checking the model and the data")
        inputs = check_stage(config, display.warn)
        config = inputs.config
        display.total = config.run.iterations
        if config.layout.automatic:
            layout = config.layout
            display.note(f"The automatic layout is TP {layout.tp} x PP {layout.pp} x CP {layout.cp} x DP {layout.dp}.")
        with claim_run_folder(Path(config.run.folder).expanduser()) as folder:
            start = find_starting_point(inputs, folder.latest())
            iteration = start.progress.iteration
            ending: Ending = "finished"
            try:
                if iteration < config.run.iterations:
                    inputs = _with_recorded_choice(inputs, start)
                    _write_recipe(inputs.config, folder)
                    folder.keep_assets(inputs.assets)
                    iteration, ending = _train_with_restarts(inputs, folder, start, display, signals)
                if ending == "interrupted":
                    display.note(f"Stopped and saved at iteration {iteration}. The same command resumes.")
                else:
                    display.status("exporting")
                    display.note(f"Done at iteration {iteration}. The model is in {folder.export(iteration)}.")
            except OSError as error:
                raise RunError(f"Cannot write to {folder.path}: {error}. Mend that and run the same command.") from None
            return RunResult(folder.path, iteration, ending)


def _with_recorded_choice(inputs: Inputs, start: StartingPoint) -> Inputs:
    if start.own_checkpoint is None:
        return inputs
    manifest = read_manifest(start.own_checkpoint)
    return replace(inputs, config=repeat_choice(inputs.config, manifest.recipe, manifest.planned))


def _write_recipe(config: Config, folder: RunFolder) -> None:
    """As settled, but for the run's own copy of the tokenizer, which is no part of the recipe."""
    if config.model.tokenizer == str(Path(config.run.folder).expanduser() / ASSETS):
        config = changed(config, {("model", "tokenizer"): None})
    write_text(folder.path / "config.yaml", recipe_yaml(config))


def _check_memory(workers: WorkerGroup, config: Config, display: RunDisplay) -> None:
    """Raises `DefaultFailed` where the device has no room for what the planner chose."""
    if config.run.try_worst_case or enlarged_passes(config):
        display.status("trying the largest batch")
        workers.call("try_worst_case", () if config.run.try_worst_case else enlarged_passes(config), starting=True)
    if kept_on_device(config):
        workers.call("try_hand_over", starting=True)
    if config.run.try_worst_case:
        display.note("The largest batch that the recipe allows fits.")
    if config.planned.keys:
        display.note(f"Chosen {describe_choice(config)}.")


def _train_with_restarts(
    inputs: Inputs, folder: RunFolder, start: StartingPoint, display: RunDisplay, signals: StopSignals
) -> tuple[int, Ending]:
    limit = inputs.config.run.max_restarts
    with start_helpers(inputs) as helpers, ray_cluster():
        for restarts in itertools.count():
            try:
                wait_for_nodes()
                attempt = functools.partial(_train_once, folder, start, display, helpers, signals)
                return with_fallbacks(inputs, attempt, display.warn)
            except WorkerLost as fault:
                if signals():
                    raise RunError(f"{fault} Stopping as asked, without a new checkpoint.") from None
                if restarts == limit:
                    raise RunError(f"{fault} Giving up after {limit} restarts; the same command resumes.") from None
                inputs = replace(inputs, config=with_kept_assets(inputs.config))
                start = find_starting_point(inputs, folder.latest())
                inputs = _with_recorded_choice(inputs, start)
                display.warn(f"{fault} Restart {restarts + 1} of {limit}, from iteration {start.progress.iteration}.")
    raise AssertionError("unreachable")


def _train_once(
    folder: RunFolder,
    start: StartingPoint,
    display: RunDisplay,
    helpers: Helpers,
    signals: StopSignals,
    inputs: Inputs,
) -> tuple[int, Ending]:
    config, resume_after = inputs.config, start.progress.iteration if start.own_checkpoint else None
    if resume_after is not None:
        display.note(f"Resuming {folder.path} after iteration {resume_after}.")
    display.status(f"starting {config.layout.ranks} workers")
    with _start_team(inputs, helpers, folder.path / "logs") as team:
        display.status("loading the trainer")
        team.build_trainer(start, folder.path)
        team.report_kernels(display.note, display.warn)
        if config.run.stage == "sft":
            team.open_data()
        else:
            display.status("starting the engine")
            team.build_engine()
        _check_memory(team.workers, config, display)
        # Again, since a default may have fallen back.
        _write_recipe(config, folder)
        with open_journal(config, folder, display, resume_after) as journal, signals as interrupted:
            kind: type[Loop[Any]] = (
                SftLoop if config.run.stage == "sft" else DapoLoop if config.shares_devices else OverlappedLoop
            )
            loop = kind(team, inputs, folder, journal, start.progress)
            ending = loop.run(interrupted)
            return loop.progress.iteration, ending


@contextlib.contextmanager
def _start_team(inputs: Inputs, helpers: Helpers, logs: Path) -> Iterator[Team]:
    config, environment = inputs.config, inputs.environment
    if config.placement.colocated:
        with WorkerGroup(trainer_side(config), environment, logs) as workers:
            yield Team(workers, helpers, inputs)
        return
    rollout, devices = rollout_side(config), not config.servers.addresses
    with (
        WorkerGroup(trainer_side(config), environment, logs, rollout.layout.ranks * devices) as workers,
        WorkerGroup(rollout, environment, logs / "rollout", config.layout.ranks, devices) as engines,
    ):
        yield SplitTeam(workers, engines, helpers, inputs)
