"""A whole recipe: its stages, their checks, restarts after faults, and the export."""

import functools
import signal
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

from mm_rl.checkpoint.run_folder import ASSETS, RunFolder, checkpoints_in, claim_run_folder
from mm_rl.checkpoint.run_format import read_manifest
from mm_rl.cluster.ray_cluster import StopRequests, ray_cluster, wait_for_nodes
from mm_rl.cluster.stop_signals import StopSignals
from mm_rl.cluster.worker_group import WorkerLost
from mm_rl.config.evaluating import for_scoring
from mm_rl.config.loading import recipe_yaml
from mm_rl.config.schema import Config
from mm_rl.driver.asynchronous import train_async
from mm_rl.driver.colocated import train_colocated
from mm_rl.driver.evaluation import check_validation_rows, evaluate_as_stage
from mm_rl.driver.preflight import RunContext, check_inputs
from mm_rl.driver.rollout_manager import RolloutManager
from mm_rl.driver.run import Ending, Run, open_logger
from mm_rl.driver.scheduler import Pools, RolloutScheduler, start_pools
from mm_rl.driver.sft import train_sft
from mm_rl.driver.starting_point import StartingPoint, find_starting_point, with_kept_assets
from mm_rl.driver.startup import build_workers, launch, with_fallbacks
from mm_rl.driver.time_budget import TimeBudget
from mm_rl.errors import InputError, RunError
from mm_rl.files import write_text
from mm_rl.planning.defaults import repeat_choice
from mm_rl.platform.stack import check_installed
from mm_rl.reporting.console import RunDisplay
from mm_rl.reporting.trackers import check_trackers


@dataclass(frozen=True)
class Stop:
    """Whether the run should save and stop before its end."""

    signals: StopSignals
    budget: TimeBudget = field(default_factory=TimeBudget)
    other_nodes: StopRequests = field(default_factory=StopRequests)

    def __call__(self) -> bool:
        return self.signals() or self.budget.spent() or self.other_nodes()


@dataclass(frozen=True)
class RunResult:
    folder: Path
    iteration: int
    ending: Ending
    """`finished`; `interrupted` by a signal or the time budget; `starved` if a pass over the data kept no group."""


def check_stage(config: Config, warn: Callable[[str], None]) -> RunContext:
    if config.run.stage == "eval":
        return check_validation_rows(for_scoring(config), warn)
    if not config.data.files:
        raise InputError(f"The recipe names no data. Set {config.data.key_of('files')}.")
    check_trackers(config.run)
    return check_inputs(with_kept_assets(config), warn)


def run_stage(config: Config, stop: Stop, checked: tuple[RunContext, list[str]] | None = None) -> RunResult:
    """Runs one stage. `checked` is the result of a `check_stage` that has just run, with its warnings."""
    stop.signals.deferred, stop.budget.minutes = False, config.run.time_budget
    if config.run.stage == "eval":
        return RunResult(evaluate_as_stage(for_scoring(config)), 0, "finished")
    with RunDisplay(config.run.iterations) as display:
        display.status("checking the model and the data")
        context, warnings = checked or (check_stage(config, display.warn), [])
        for warning in warnings:
            display.warn(warning)
        config = context.config
        display.total = config.run.iterations
        if config.layout.automatic:
            layout = config.layout
            display.note(f"The automatic layout is TP {layout.tp} x PP {layout.pp} x CP {layout.cp} x DP {layout.dp}.")
        with claim_run_folder(Path(config.run.folder).expanduser()) as folder:
            start = find_starting_point(context, folder.latest())
            iteration = start.progress.iteration
            ending: Ending = "finished"
            try:
                if iteration < config.run.iterations:
                    context = _with_recorded_choice(context, start)
                    _write_recipe(context.config, folder)
                    folder.keep_assets(context.assets)
                    iteration, ending = _train_with_restarts(context, folder, start, display, stop)
                if ending == "interrupted":
                    display.note(f"Stopped and saved at iteration {iteration}. The same command resumes.")
                else:
                    stop.signals.deferred = True
                    display.status("exporting")
                    display.note(f"Done at iteration {iteration}. The model is in {folder.export(iteration)}.")
            except OSError as error:
                raise RunError(f"Cannot write to {folder.path}: {error}. Fix that and run the same command.") from None
            return RunResult(folder.path, iteration, ending)


def _with_recorded_choice(context: RunContext, start: StartingPoint) -> RunContext:
    if start.own_checkpoint is None:
        return context
    manifest = read_manifest(start.own_checkpoint)
    return replace(context, config=repeat_choice(context.config, manifest.recipe, manifest.planned))


def _write_recipe(config: Config, folder: RunFolder) -> None:
    """Writes the resolved recipe, without the run's own copy of the tokenizer, which is no part of the recipe."""
    if config.model.tokenizer == str(Path(config.run.folder).expanduser() / ASSETS):
        config = config.changed({("model", "tokenizer"): None})
    write_text(folder.path / "config.yaml", recipe_yaml(config))


def _train_with_restarts(
    context: RunContext, folder: RunFolder, start: StartingPoint, display: RunDisplay, stop: Stop
) -> tuple[int, Ending]:
    limit, restarts = context.config.run.max_restarts, 0
    with start_pools(context.config, display.warn) as pools, ray_cluster() as cluster:
        while True:
            resumed_from = start.own_checkpoint
            try:
                wait_for_nodes()
                train = functools.partial(_train_once, folder, start, display, pools, stop)
                iteration, ending = with_fallbacks(context, train, display.warn)
                cluster.stopped = ending == "interrupted"
                if cluster.stopped and stop.budget.spent() and not stop.budget.iterations:
                    raise RunError(
                        f"No iteration ended within the {stop.budget.minutes:g} minutes of "
                        f"{context.config.run.key_of('time_budget')}, so starting again would not help. Raise it."
                    )
                return iteration, ending
            except WorkerLost as fault:
                stop.signals.deferred = False
                if stop.signals():
                    raise RunError(f"{fault} Stopping as asked, without a new checkpoint.") from None
                # A new checkpoint shows that the run gets on between its faults.
                restarts = 1 + restarts * (folder.latest() == resumed_from)
                if restarts > limit:
                    raise RunError(f"{fault} Giving up after {limit} restarts; the same command resumes.") from None
                folder.remove_unfinished()
                context = replace(context, config=with_kept_assets(context.config))
                start = find_starting_point(context, folder.latest())
                context = _with_recorded_choice(context, start)
                display.warn(f"{fault} Restart {restarts} of {limit}, from iteration {start.progress.iteration}.")


def _train_once(
    folder: RunFolder,
    start: StartingPoint,
    display: RunDisplay,
    pools: Pools,
    stop: Stop,
    context: RunContext,
) -> tuple[int, Ending]:
    config, resume_after = context.config, start.progress.iteration if start.own_checkpoint else None
    if resume_after is not None:
        display.note(f"Resuming {folder.path} after iteration {resume_after}.")
    display.status(f"starting {config.layout.ranks} workers")
    # The thread is joined after the workers have ended, so that a second Ctrl-C does not wait for the disk.
    with ThreadPoolExecutor(1, "checkpoint") as save_thread, launch(context, folder.path / "logs") as processes:
        workers = build_workers(context, processes, start, folder.path, display)
        # Again, since a default may have fallen back.
        _write_recipe(config, folder)
        with open_logger(config, folder, display, resume_after) as logger:
            stop.signals.deferred = True
            run = Run(context, folder, logger, start, workers, stop, save_thread, stop.budget)
            with run.saving_at_the_end():
                if workers.rollout and workers.sync:
                    scheduler = RolloutScheduler(
                        context, workers.rollout, pools, display.warn, lambda: run.progress.iteration
                    )
                    loop = train_colocated if config.placement.colocated else train_async
                    loop(run, RolloutManager(run, scheduler), workers.actor, workers.rollout, workers.sync)
                else:
                    train_sft(run, workers.actor)
            return run.progress.iteration, run.ending


def train(config: Config) -> RunResult:
    """Train, or resume the run found in the recipe's `save` folder. Raises `InputError` or `RunError`."""
    with StopSignals() as signals:
        stop = Stop(signals)
        try:
            check_installed()
            return _train_chain(config, stop) if config.stages else run_stage(config, stop)
        except KeyboardInterrupt:
            if signals.received != signal.SIGTERM:
                raise
    print("Stopped with nothing new to save. The same command resumes.", flush=True)
    folders = [Path(stage.run.folder).expanduser() for stage in config.stages.values() or [config]]
    folder = next(filter(checkpoints_in, reversed(folders)), folders[0])
    return RunResult(folder, max(checkpoints_in(folder), default=0), "interrupted")


def _train_chain(config: Config, stop: Stop) -> RunResult:
    """Runs the stages in order. The result is the last training stage's, unless one is cut short."""
    first = None
    for name, stage in config.stages.items():
        warnings: list[str] = []
        try:
            context = check_stage(stage, warnings.append)
        except InputError as error:
            raise InputError(f"In the stage {name}: {error}") from None
        first = first or (context, warnings)
    result, trained = None, [stage for stage in config.stages.values() if stage.run.stage != "eval"]
    begun = [number for number, stage in enumerate(trained) if checkpoints_in(Path(stage.run.folder).expanduser())]
    with ray_cluster() as cluster:
        for number, (name, stage) in enumerate(config.stages.items(), start=1):
            print(f"Stage {number} of {len(config.stages)}: {name}", flush=True)
            if stage in trained[: max(begun, default=0)] and Path(stage.run.folder, "hf").expanduser().is_dir():
                print("It is left as it is, since a later stage has begun from its weights.")
                continue
            # A later stage is checked again, since its weights did not exist at first.
            own = run_stage(stage, stop, first if number == 1 else None)
            # A signal in a stage's last iteration lets that stage finish.
            if own.ending == "interrupted" or (number < len(config.stages) and stop()):
                cluster.stopped = True
                return replace(own, ending="interrupted")
            result = result if result and stage.run.stage == "eval" else own
    assert result is not None
    return result
