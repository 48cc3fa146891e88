"""The workers as the loop sees them: a rollout turn, an update and a save."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from mm_rl.algorithms.advantages import group_advantages
from mm_rl.checkpoint.companions import copy_companions, record_training_settings
from mm_rl.checkpoint.disk import new_folder, write_json
from mm_rl.checkpoint.run_folder import ASSETS
from mm_rl.checkpoint.run_format import MANIFEST, Manifest, Progress
from mm_rl.cluster.separate_disks import Disks
from mm_rl.cluster.worker_group import WorkerGroup
from mm_rl.errors import InputError
from mm_rl.models.assets import Assets
from mm_rl.planning.batches import plan_update
from mm_rl.reporting.metrics import Metrics, timed
from mm_rl.rewards.pool import GradingPool
from mm_rl.rollout.messages import Draw
from mm_rl.trainer.preflight import Inputs
from mm_rl.trainer.sampling import Graded, Sampling
from mm_rl.trainer.starting_point import StartingPoint


class Team:
    def __init__(self, workers: WorkerGroup, grader: GradingPool, inputs: Inputs) -> None:
        self.workers, self._grader, self._inputs, self._config = workers, grader, inputs, inputs.config
        self.upcoming: Sequence[Draw] = ()
        """Draws whose rows the workers load when the present rollout ends."""
        workers.call("configure", inputs.config, starting=True)

    def build_trainer(self, start: StartingPoint, run_folder: Path) -> None:
        tflops, ranks = self._config.run.device_tflops, self._config.layout.ranks
        self.peak_flops = tflops * 1e12 * ranks if tflops else sum(self.workers.call("matmul_rate", starting=True))
        self._disks = Disks(self.workers, run_folder, self._config.run.separate_disks)
        nowhere = contextlib.nullcontext([None] * self._config.layout.ranks)
        with self._disks.lend(start.own_checkpoint) if start.own_checkpoint else nowhere as folders:
            building = self.workers.send_each("build_trainer", lambda rank: (folders[rank], start.load_optimizer))
            self._dp_ranks: list[int] = self.workers.wait(building, starting=True)

    def build_engine(self) -> None:
        own = (self._inputs.dataset.training.sizes, self._inputs.dataset.held_out.sizes)
        for rank, sizes in enumerate(self.workers.call("build_engine", starting=True)):
            if sizes != own:
                raise InputError(
                    f"The node of rank {rank} has {sizes} rows of data, and this one {own}. Copy the same files."
                )

    @contextlib.contextmanager
    def rollout(self, metrics: Metrics) -> Iterator[Sampling]:
        """The engine's turn, with the trainer's present weights."""
        with timed(metrics, "resharding_to_infer"):
            self.workers.call("begin_rollout")
        sampling, layout = Sampling(self.workers, self._grader, self._config), self._config.layout

        def next_rows(rank: int) -> tuple[list[int]]:
            return ([draw.row for draw in self.upcoming if draw.replica(layout) == rank // layout.engine_tp],)

        def hand_back() -> None:
            with timed(metrics, "resharding_to_train"):
                sampling.finish()
                ranks = self.workers.wait(self.workers.send_each("end_rollout", next_rows))
                metrics.update({name: max(own[name] for own in ranks) for name in ranks[0]})

        try:
            with timed(metrics, "rollout"):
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
        metrics = Metrics()
        with timed(metrics, "adv"):
            shapes, advantages = (
                [group.sampled.shape for group in groups],
                [group_advantages(g.rewards) for g in groups],
            )
            plans = plan_update(shapes, advantages, self._config, self._inputs.assets.architecture.decoder, iteration)

        def arguments(rank: int) -> tuple[object, ...]:
            plan = plans[self._dp_ranks[rank]]
            return plan, {
                share.group: groups[share.group].sampled.group for shares in plan.mini_batches for share in shares
            }

        results = self.workers.wait(self.workers.send_each("update", arguments))
        return metrics | results[0] | {"memory/update": max(result["memory/update"] for result in results)}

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
                progress=progress,
                recipe=dict(config.by_key()),
                dtype="bfloat16" if config.model.bf16 else "float32",
                tp=config.layout.tp,
                slices=[entry for slices in results for entry in slices],
            )
            write_json(draft / MANIFEST, manifest.model_dump(mode="json"))
