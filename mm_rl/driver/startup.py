"""Starting a run's workers: processes, the actor, the engines, their sync, and the checks of the devices' memory."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol, TypeVar

import torch

from mm_rl.cluster.launcher import LAUNCHER, ProcessSpec
from mm_rl.cluster.process import WorkerProcess
from mm_rl.cluster.separate_disks import Disks
from mm_rl.cluster.worker_group import WorkerGroup
from mm_rl.config.roles import ActorConfig, RolloutConfig
from mm_rl.config.schema import FIELD_OF, Config, Purpose
from mm_rl.driver.preflight import RunContext
from mm_rl.driver.starting_point import StartingPoint
from mm_rl.errors import DefaultFailed, InputError, OutOfMemory
from mm_rl.models.architecture import Architecture
from mm_rl.planning.defaults import describe_choice, enlarged_passes, further_offload, kept_on_device
from mm_rl.planning.fullest import fullest_micro_batches, passes_of
from mm_rl.planning.memory import GIB, engine_phases, gib
from mm_rl.platform.memory_tracker import ACTOR_STATE
from mm_rl.workers.actor import ActorGroup, ActorWorker
from mm_rl.workers.rollout import RolloutGroup, RolloutWorker
from mm_rl.workers.weight_sync import BroadcastSync, FolderSync, InProcessSync, WeightSync

Processes = WorkerGroup[WorkerProcess]
_Result = TypeVar("_Result")


class Console(Protocol):
    def status(self, text: str, /) -> None: ...

    def note(self, text: str, /) -> None: ...

    def warn(self, text: str, /) -> None: ...


@dataclass(frozen=True)
class Workers:
    processes: Processes
    """The actor's processes."""
    actor: ActorGroup
    rollout: RolloutGroup | None
    sync: WeightSync | None
    peak_flops: float
    """The matrix FLOP/s of all devices together."""


def with_fallbacks(context: RunContext, start: Callable[[RunContext], _Result], warn: Callable[[str], None]) -> _Result:
    """Calls `start` again without each default that fails its check on the device.

    Each call must launch its own processes, since a failed graph capture leaves a process unusable.
    """
    while True:
        try:
            return start(context)
        except DefaultFailed as failure:
            warn(f"{failure.cause} Starting again with {failure.key}={str(failure.value).lower()}.")
            context = replace(context, config=context.config.changed({FIELD_OF[failure.key]: failure.value}))


def process_specs(config: Config, environment: dict[str, str], logs: Path) -> list[ProcessSpec]:
    """One spec where all workers share their processes; else the actor's, and then the rollout's."""
    actor, rollout, apart = config.placement.actor, config.placement.rollout, config.placement.rollout_only_ranks
    base = ProcessSpec(0, environment, logs, config.run.worker_timeout, separate_disks=config.run.separate_disks)
    base, specs = replace(base, ranks_key=config.layout.key_of("ranks")), []
    if actor:
        blocks = actor.tp, rollout.tp if rollout and config.placement.colocated else 1
        specs.append(replace(base, ranks=actor.ranks, blocks=blocks, other_ranks=apart))
    if rollout and not config.placement.colocated:
        base = replace(base, log_folder=logs / "rollout", other_ranks=actor.ranks) if actor else base
        blocks = 1, rollout.ranks_per_replica
        specs.append(replace(base, ranks=rollout.ranks, blocks=blocks, uses_devices=not rollout.served))
    return specs


@contextlib.contextmanager
def launch(context: RunContext, logs: Path) -> Iterator[tuple[Processes, Processes]]:
    """The actor's processes and the rollout's, which are the same unless rollout is disaggregated."""
    with contextlib.ExitStack() as stack:
        specs = process_specs(context.config, context.environment, logs)
        groups = [stack.enter_context(LAUNCHER.get()(spec)) for spec in specs]
        yield groups[0], groups[-1]


def build_workers(
    context: RunContext, processes: tuple[Processes, Processes], start: StartingPoint, folder: Path, console: Console
) -> Workers:
    """Builds the workers. Leaves the actor on its devices, and a colocated engine asleep."""
    config, model, placement = context.config, context.assets.architecture, context.config.placement
    console.status("loading the trainer")
    ranks, dtype = len(processes[0].ranks), torch.bfloat16 if config.model.bf16 else torch.float32
    if tflops := config.run.device_tflops:
        rate = tflops * 1e12
    else:
        rate = sum(processes[0].call(WorkerProcess.matmul_rate, dtype).result(starting=True)) / ranks
    actor = _build_actor(context, processes[0], start, folder, console)
    rollout: RolloutGroup | None = None
    sync: WeightSync | None = None
    engine_bytes = 0
    console.status("starting the engine" if placement.rollout else "opening the data")
    if placement.rollout is None:
        _check_same_data(context, actor.workers.call(ActorWorker.open_data).result(starting=True))
    elif placement.colocated:
        actor.offload(*ACTOR_STATE)
        # vLLM makes its communicators, and then refuses to start unless all of its gpu_memory_utilization is free.
        _check_room(config, model, actor, lambda total: round(config.engine.memory_share * total) + GIB)
        rollout, sync = build_rollout(context, processes[1], console.warn), InProcessSync()
        engine_bytes = rollout.sleep()
        actor.onload()
    else:
        rollout = build_rollout(context, processes[1], console.warn)
        sync = FolderSync() if placement.rollout.served else BroadcastSync(actor, rollout)
    _try_largest_passes(config, model, actor, console)
    if kept_on_device(config):
        # Only now, since the first passes' kernels and workspaces stay on the device.
        phase = engine_phases(config, model, None)["rollout"]
        actor.offload(*ACTOR_STATE)
        _check_room(config, model, actor, lambda _: engine_bytes + phase.activations + phase.logits)
        actor.onload()
    if config.planned.keys:
        console.note(f"Chosen {describe_choice(config)}.")
    return Workers(processes[0], actor, rollout, sync, rate * (ranks + placement.rollout_only_ranks))


def _build_actor(
    context: RunContext, processes: Processes, start: StartingPoint, folder: Path, console: Console
) -> ActorGroup:
    decoder = context.assets.architecture.decoder
    settings = ActorConfig.of(context.config, decoder.experts is not None)
    actor = ActorGroup(processes.create(ActorWorker, settings, context.described_tools), settings, decoder)
    disks = Disks(processes, folder, context.config.run.separate_disks)
    actor.build(disks, start.own_checkpoint, start.load_optimizer, start.progress.iteration)
    reports = actor.workers.call(ActorWorker.kernel_report).result()
    warn_by_rank([warnings for _, warnings in reports], console.warn)
    if fused := reports[0][0]:
        console.note(f"Fused kernels: {', '.join(fused)}.")
    return actor


def build_rollout(context: RunContext, processes: Processes, warn: Callable[[str], None]) -> RolloutGroup:
    settings = RolloutConfig.of(context.config, context.assets.architecture.decoder.experts is not None)
    workers = processes.create(RolloutWorker, settings, context.described_tools)
    _check_same_data(context, workers.call(RolloutWorker.data_sizes).result())
    warn_by_rank(workers.call(RolloutWorker.warnings).result(), warn)
    return RolloutGroup(workers, settings)


def warn_by_rank(warnings: Sequence[Sequence[str]], warn: Callable[[str], None]) -> None:
    """Reports each warning once, with the ranks that gave it."""
    for text in dict.fromkeys(text for own in warnings for text in own):
        ranks = [str(rank) for rank, own in enumerate(warnings) if text in own]
        warn(f"{'Every rank' if len(ranks) == len(warnings) else 'Rank ' + ', '.join(ranks)}: {text}")


def _check_same_data(context: RunContext, sizes_by_rank: Sequence[object]) -> None:
    own = context.dataset.training.sizes, context.dataset.validation.sizes
    for rank, sizes in enumerate(sizes_by_rank):
        if sizes != own:
            raise InputError(
                f"The node of rank {rank} has {sizes} rows of data, and this one {own}. Copy the same files."
            )


def _check_room(config: Config, model: Architecture, actor: ActorGroup, needed_of: Callable[[int], int]) -> None:
    """Whether the engine fits beside the parts that the planner chose not to offload."""
    devices = actor.workers.call(ActorWorker.device_memory).result() if kept_on_device(config) else ()
    for free, total in sorted(filter(None, devices)):
        if free < (needed := needed_of(total)):
            cause = f"The engine needs {gib(needed)}, and {gib(free)} is free beside what the planner kept there."
            raise DefaultFailed(cause, further_offload(config, model, needed - free), True)


def _try_largest_passes(config: Config, model: Architecture, actor: ActorGroup, console: Console) -> None:
    """Runs the largest passes once, so that a lack of memory shows at start-up and not hours into the run."""
    for purpose in passes_of(config) if config.run.try_worst_case else enlarged_passes(config):
        console.status("trying the largest batch")
        fullest = fullest_micro_batches(config, model.decoder, purpose)
        try:
            actor.workers.call(ActorWorker.dry_run, purpose, fullest).result(starting=True)
        except OutOfMemory:
            raise _out_of_memory(config, purpose) from None
    if config.run.try_worst_case:
        console.note("The largest batch that the recipe allows fits.")


def _out_of_memory(config: Config, purpose: Purpose) -> Exception:
    budget = config.token_budget(purpose)
    if purpose in enlarged_passes(config):
        return DefaultFailed(
            f"The {purpose} pass ran out of memory at the {budget:,} tokens that the planner chose.",
            config.batch.key_of(f"{purpose}_tokens"),
            max(budget // 2, config.longest_sample),
        )
    return InputError(
        f"The {purpose} pass ran out of memory on the largest batch that the recipe allows, of {budget} tokens. "
        "`mm-rl plan CONFIG --device-memory GIB` proposes a layout; give it a smaller size if it says that this "
        "one fits."
    )
