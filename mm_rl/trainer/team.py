"""The workers as a loop sees them: a rollout turn, an update and a save."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from mm_rl.checkpoint.companions import copy_companions, record_training_settings
from mm_rl.checkpoint.disk import new_folder, write_json
from mm_rl.checkpoint.run_folder import ASSETS
from mm_rl.checkpoint.run_format import ADAPTERS_VERSION, FORMAT_VERSION, MANIFEST, Manifest, Progress
from mm_rl.cluster.separate_disks import Disks
from mm_rl.cluster.worker_group import WorkerGroup
from mm_rl.config.sides import rollout_side
from mm_rl.errors import InputError
from mm_rl.models.assets import Assets
from mm_rl.planning.batches import plan_update
from mm_rl.reporting.metrics import Metrics, timed
from mm_rl.rewards.pool import GradingPool, print_warning
from mm_rl.rollout.messages import Draw, Orders, Sampled
from mm_rl.tools.pool import ToolPool
from mm_rl.trainer.preflight import Inputs
from mm_rl.trainer.sampling import Graded, GradeWaits, Sampling
from mm_rl.trainer.starting_point import StartingPoint
from mm_rl.trainer.tool_calls import ToolCalls


@dataclass(frozen=True)
class Helpers:
    """The processes beside the driver."""

    grader: GradingPool
    tools: ToolPool


@contextlib.contextmanager
def start_helpers(inputs: Inputs) -> Iterator[Helpers]:
    with GradingPool(inputs.config.reward) as grader, ToolPool(inputs.config.agent) as tools:
        yield Helpers(grader, tools)


@dataclass(frozen=True)
class RunningUpdate:
    is_done: Callable[[], bool]
    result: Callable[[], Metrics]


class Team:
    """Each worker holds a rank of the trainer and, unless the stage is SFT, a rank of the engine."""

    def __init__(self, workers: WorkerGroup, helpers: Helpers, inputs: Inputs) -> None:
        self.workers = self.engines = workers
        self._helpers, self._inputs, self._config = helpers, inputs, inputs.config
        self._rollout_config = rollout_side(inputs.config)
        self._grade_waits = GradeWaits(inputs.config, print_warning)
        self._progress = Progress()
        self.upcoming: Sequence[Draw] = ()
        """Draws whose rows the workers load when the present rollout ends."""
        self.weight_version = 0
        """The updates since these workers started."""
        workers.call("configure", inputs.config, inputs.described_tools, starting=True)

    def build_trainer(self, start: StartingPoint, run_folder: Path) -> None:
        tflops, ranks = self._config.run.device_tflops, self._config.layout.ranks
        self.peak_flops = tflops * 1e12 * ranks if tflops else sum(self.workers.call("matmul_rate", starting=True))
        # The loop advances this object, and rewards read the step from it.
        self._progress = start.progress
        self._adapters = start.adapters
        self._disks = Disks(self.workers, run_folder, self._config.run.separate_disks)
        nowhere = contextlib.nullcontext([None] * self._config.layout.ranks)
        with self._disks.lend(start.own_checkpoint) if start.own_checkpoint else nowhere as folders:
            building = self.workers.send_each("build_trainer", lambda rank: (folders[rank], start.load_optimizer))
            self._dp_ranks: list[int] = self.workers.wait(building, starting=True)

    def report_kernels(self, note: Callable[[str], None], warn: Callable[[str], None]) -> None:
        reports, ranks_by_warning = self.workers.call("kernel_report"), dict[str, list[str]]()
        for rank, (_, warnings) in enumerate(reports):
            for warning in warnings:
                ranks_by_warning.setdefault(warning, []).append(str(rank))
        for warning, ranks in ranks_by_warning.items():
            warn(f"{'Every rank' if len(ranks) == len(reports) else 'Rank ' + ', '.join(ranks)}: {warning}")
        if fused := reports[0][0]:
            note(f"Fused kernels: {', '.join(fused)}.")

    def build_engine(self) -> None:
        self._check_same_data(self.engines.call("build_engine", starting=True))

    def open_data(self) -> None:
        """Where no engine does it."""
        self._check_same_data(self.workers.call("open_data", starting=True))

    @contextlib.contextmanager
    def rollout(self, metrics: Metrics) -> Iterator[Sampling]:
        """The engine's turn, with the trainer's present weights."""
        with timed(metrics, "resharding_to_infer"):
            self.workers.call("begin_rollout")
        sampling = self._new_sampling()

        def hand_back() -> None:
            with timed(metrics, "resharding_to_train"):
                sampling.finish()
                metrics.update(self._end_rollout(abort=True))

        try:
            with self._timed_rollout(metrics):
                yield sampling
        except InputError:
            # Bad data, with healthy workers: the trainer comes back so that it can be saved.
            hand_back()
            raise
        hand_back()

    @contextlib.contextmanager
    def profiling(self, iteration: int, run_folder: Path) -> Iterator[None]:
        if wanted := iteration in self._config.run.profiled_iterations:
            self.workers.call("start_profile")
        yield
        if wanted:
            self.workers.call("finish_profile", run_folder / "profiles" / f"iteration_{iteration}")

    def update(self, groups: Sequence[Graded], iteration: int) -> Metrics:
        return self.start_update(groups, iteration).result()

    def start_update(self, groups: Sequence[Graded], iteration: int) -> RunningUpdate:
        metrics, settings = Metrics(), self._config.loss
        with timed(metrics, "adv"):
            members = [group.sampled for group in groups]
            advantages = [group.advantages(settings.divide_by_std) for group in groups]
            rewards = [group.rewards for group in groups] if settings.reward_kl_weight else ()
            running = self.send_groups("update", members, advantages, iteration, rewards)

        @functools.cache
        def result() -> Metrics:
            ranks = self.workers.wait(running)
            self.weight_version += 1
            return metrics | ranks[0] | {"memory/update": max(own["memory/update"] for own in ranks)}

        return RunningUpdate(lambda: self.workers.are_ready(running), result)

    def send_groups(
        self,
        method: str,
        groups: Sequence[Sampled],
        advantages: Sequence[np.ndarray],
        iteration: int,
        rewards: Sequence[Sequence[float]] = (),
    ) -> list[Any]:
        """Call each rank with its plan, and with the references to the groups in it."""
        decoder = self._inputs.assets.architecture.decoder
        plans = plan_update([group.shape for group in groups], advantages, self._config, decoder, iteration)

        def arguments(rank: int) -> tuple[object, ...]:
            plan = replace(plans[self._dp_ranks[rank]], rewards=rewards)
            return plan, {share.group: groups[share.group].group for shares in plan.mini_batches for share in shares}

        return self.workers.send_each(method, arguments)

    def save(self, folder: Path, progress: Progress) -> None:
        """Raises `OSError` and leaves nothing behind if any rank cannot write."""
        config, assets = self._config, Assets(folder.parent / ASSETS, folder.parent / ASSETS)
        with new_folder(folder) as draft:
            try:
                self._disks.discard(draft)
                results = self.workers.call("save", draft)
                for failure in (result for result in results if isinstance(result, OSError)):
                    raise failure
                self._disks.collect(draft)
            finally:
                self._disks.discard(draft)
            copy_companions(assets, draft)
            record_training_settings(draft, config, assets, self._inputs.encoder)
            manifest = Manifest(
                format_version=ADAPTERS_VERSION if self._adapters else FORMAT_VERSION,
                progress=progress,
                adapters=self._adapters,
                recipe=dict(config.by_key()),
                planned=config.planned,
                dtype="bfloat16" if config.model.bf16 else "float32",
                tp=config.layout.tp,
                slices=[entry for slices in results for entry in slices],
            )
            write_json(draft / MANIFEST, manifest.model_dump(mode="json"))

    def _check_same_data(self, sizes_by_rank: Sequence[object]) -> None:
        own = (self._inputs.dataset.training.sizes, self._inputs.dataset.held_out.sizes)
        for rank, sizes in enumerate(sizes_by_rank):
            if sizes != own:
                raise InputError(
                    f"The node of rank {rank} has {sizes} rows of data, and this one {own}. Copy the same files."
                )

    @contextlib.contextmanager
    def _timed_rollout(self, metrics: Metrics) -> Iterator[None]:
        self._grade_waits.restart()
        with timed(metrics, "rollout"):
            yield
        metrics["timing/grading_wait"] = self._grade_waits.seconds

    def _new_sampling(self) -> Sampling:
        tools = ToolCalls(self._helpers.tools, self._inputs.dataset, self._config.agent)
        grader, config = self._helpers.grader, self._rollout_config
        return Sampling(self.engines, grader, tools, config, self._grade_waits, lambda: self._progress.iteration)

    def _end_rollout(self, abort: bool) -> Metrics:
        upcoming = Orders(list(self.upcoming)).by_rank(self._rollout_config.layout)

        def arguments(rank: int) -> tuple[list[int], bool]:
            return [draw.row for draw in upcoming[rank].admit], abort

        ranks = self.engines.wait(self.engines.send_each("end_rollout", arguments))
        return {name: max(own[name] for own in ranks) for name in ranks[0]}
