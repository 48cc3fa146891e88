"""The actor: its worker on each rank, and the driver's handle on all of them."""

import collections
import contextlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import ray
from torch import Tensor

from mm_rl.algorithms.advantages import BatchRewards
from mm_rl.batching.mini_batches import RankPlan, plan_update
from mm_rl.checkpoint.critic import open_critic
from mm_rl.checkpoint.formats import open_weights
from mm_rl.checkpoint.run_format import RunCheckpoint, Slice
from mm_rl.cluster.background_calls import BackgroundCalls
from mm_rl.cluster.process import WorkerProcess
from mm_rl.cluster.separate_disks import Disks
from mm_rl.cluster.worker_group import Pending, WorkerGroup
from mm_rl.config.roles import ActorConfig
from mm_rl.config.schema import Purpose
from mm_rl.data.dataset import open_dataset
from mm_rl.data.group import Group, GroupShape
from mm_rl.data.skips import Skip
from mm_rl.errors import RowError
from mm_rl.metrics import Metrics
from mm_rl.models.architecture import TransformerSpec
from mm_rl.models.assets import find_assets, initial_weights_folder, load_prompt_encoder
from mm_rl.models.auxiliary import architectures_of
from mm_rl.planning.fullest import Fullest
from mm_rl.platform.memory_tracker import ACTOR_STATE, MemoryTracker, Resident
from mm_rl.rollout.messages import GroupRequest, Sampled

References = dict[int, ray.ObjectRef]
"""References to groups in Ray's store, by their number in the batch."""


class ActorWorker:
    def __init__(self, process: WorkerProcess, config: ActorConfig, tools: Sequence[dict[str, Any]]) -> None:
        """Loads the config and the tokenizer, but no weights. `tools` are the schemas that prompts describe."""
        self.process, self.config, self._platform = process, config, process.platform
        self.assets = find_assets(config.model, weights_may_be_absent=True)
        self._encoder = load_prompt_encoder(config.model, config.data, self.assets, tools)
        self._platform.configure(deterministic=config.deterministic)
        if config.model.bf16:
            self._platform.prepare_bf16()
        self._memory = process.memory = MemoryTracker(never_offloaded=set(ACTOR_STATE) - set(config.offloaded))

    def build(self, checkpoint: Path | None, load_optimizer: bool) -> int:
        """Builds the actor from a checkpoint of this run, or else the initial weights. Returns the DP rank."""
        # Megatron may be imported only after the platform is active.
        from mm_rl.training.actor import Actor
        from mm_rl.training.startup import warm_up_communicators

        config, model = self.config, self.assets.architecture
        saved = RunCheckpoint(checkpoint, model) if checkpoint else None

        def initial() -> Any:
            return open_weights(initial_weights_folder(config.model), model)

        weights = initial() if saved is None or config.lora.rank else saved
        reference = initial() if config.builds_reference else None
        continued = source if load_optimizer and isinstance(source := saved or weights, RunCheckpoint) else None
        critic = open_critic(config, model, checkpoint or (continued.folder if continued else None))
        self.actor = Actor(config, model, self._encoder.image_format, self._platform, weights, reference, saved, critic)
        if continued:
            self.actor.load_optimizer(continued)
            if self.actor.critic and isinstance(critic, RunCheckpoint) and critic.folder == continued.folder:
                self.actor.critic.load_optimizer(critic)
        for architecture in architectures_of(config, model):
            warm_up_communicators(config, architecture, self._platform.device)
        for part in ACTOR_STATE:
            self._memory.enter(part)
        return self.actor.dp_rank

    def kernel_report(self) -> tuple[list[str], list[str]]:
        """The fused kernels, and this rank's warnings about what failed its start-up check."""
        return self.actor.kernels.fused, self.actor.warnings

    def offload(self, parts: Sequence[Resident]) -> None:
        for part in parts:
            if part in self.config.offloaded:
                self._memory.leave(part)
                self.actor.offload(part)
        # Also where all parts stay, since the engine allocates outside torch's cache.
        self._memory.release_cache(self._platform.release_memory)

    def onload(self) -> None:
        for part in self.config.offloaded:
            self._memory.enter(part)
            self.actor.onload(part)

    def device_memory(self) -> tuple[int, int] | None:
        return self._platform.device_memory()

    def hf_tensors(self, own_stage: bool = False) -> Iterator[tuple[str, Tensor]]:
        """The policy's weights under their HF names, or those of this rank's stage. All ranks iterate together."""
        self._memory.require("parameters")
        return self.actor.hf_tensors(own_stage)

    def export_from_first_rank(self, consume: Callable[[Iterator[tuple[str, Tensor]]], Any]) -> Any:
        if self.process.info.rank == 0:
            return consume(self.hf_tensors())
        collections.deque(self.hf_tensors(), maxlen=0)

    def update(self, plan: RankPlan, groups: References, weight_version: int) -> Metrics:
        self._memory.require(*ACTOR_STATE)
        if self.config.supervised:
            metrics = self.actor.sft_update(plan, _fetch(groups))
        else:
            metrics = self.actor.update(plan, _fetch(groups), weight_version)
        return metrics | {"memory/update": self._platform.take_peak_memory() - self._memory.sleeping_bytes}

    def answers_logprob(self, plan: RankPlan, groups: References) -> float:
        return self.actor.answers_logprob(plan, _fetch(groups))

    def logprob_gap(self, plan: RankPlan, groups: References) -> float:
        return self.actor.logprob_gap(plan, _fetch(groups))

    def dry_run(self, purpose: Purpose, micro_batches: Sequence[Fullest]) -> None:
        from mm_rl.training.worst_case import try_worst_case

        self._memory.require(*ACTOR_STATE)
        model, images = self.assets.architecture, self._encoder.image_format
        try_worst_case(self.actor, self.config, model, images, purpose, micro_batches)
        self._platform.release_memory()
        # The peak is dropped, so that the first iteration reports its own.
        self._platform.take_peak_memory()

    def save(self, folder: Path, wait: bool = True) -> list[Slice]:
        """Copies this rank's state to the host, and starts writing it. `finish_save` says whether that succeeded."""
        self._memory.require(*ACTOR_STATE)
        slices = self.actor.save(folder)
        if wait:
            self.actor.writer.wait()
        return slices

    def finish_save(self) -> OSError | None:
        """Runs beside other calls. Returns a failure, so that the driver waits for all ranks before it cleans up."""
        try:
            self.actor.writer.finish()
        except OSError as error:
            return error
        return None

    def open_data(self) -> tuple[list[int], list[int]]:
        """Opens the SFT data. Returns the sizes of the data files as this node sees them."""
        self._dataset = open_dataset(self.config.data, self._encoder.tokenizer)
        return self._dataset.training.sizes, self._dataset.validation.sizes

    def load_examples(self, requests: Sequence[GroupRequest]) -> list[Sampled | Skip]:
        """Rows as the groups of SFT: each a prompt and its one answer."""
        limit, banned = self.config.sampling.max_tokens, self.assets.architecture.banned_ids

        def load(request: GroupRequest) -> Sampled | Skip:
            try:
                row = self._dataset.rows(request.validation)[request.row]
                prompt = self._encoder.encode(row)
                answer = self._encoder.encode_answer(row, prompt, limit, banned)
                group = Group(request.number, prompt, (answer,), weight_version=0)
            except RowError as error:
                return Skip.of(error)
            shape, warnings = GroupShape.of(group), self._encoder.row_warnings(row)
            return Sampled(request, shape, [], [answer.truncated], ray.put(group), warnings=warnings)

        with ThreadPoolExecutor(max(self.config.data.loader_threads, 1), "loader") as threads:
            return list(threads.map(load, requests))


def _fetch(groups: References) -> dict[int, Group]:
    return dict(zip(groups, ray.get(list(groups.values())), strict=True))


@dataclass
class Update:
    """An iteration's optimizer steps, running on the workers."""

    _group: "ActorGroup"
    _pending: Pending[Metrics] | None
    _metrics: Metrics | None = None

    def done(self) -> bool:
        return self._pending is None or self._pending.done()

    def result(self) -> Metrics:
        if self._metrics is None:
            ranks = self._pending.result() if self._pending else []
            self._metrics = ranks[0] | {"memory/update": max(own["memory/update"] for own in ranks)} if ranks else {}
            self._group.weight_version += 1
        return self._metrics


class ActorGroup:
    def __init__(self, workers: WorkerGroup[ActorWorker], config: ActorConfig, decoder: TransformerSpec) -> None:
        self.workers, self._config, self._decoder = workers, config, decoder
        self.weight_version = 0
        """The iterations that these weights have been trained for. Engines and samples are stamped with it."""

    def build(self, disks: Disks, checkpoint: Path | None, load_optimizer: bool, iteration: int) -> None:
        self._disks, self.weight_version = disks, iteration
        nowhere = contextlib.nullcontext([None] * self._config.layout.ranks)
        with disks.distribute(checkpoint) if checkpoint else nowhere as folders:
            arguments: list[tuple[Path | None, bool]] = [(folder, load_optimizer) for folder in folders]
            self._dp_ranks = self.workers.call_each(ActorWorker.build, arguments).result(starting=True)

    def offload(self, *parts: Resident) -> None:
        """Offloads those of the parts that the recipe or the planner chose to offload."""
        self.workers.call(ActorWorker.offload, parts).result()

    def onload(self) -> None:
        self.workers.call(ActorWorker.onload).result()

    def update(
        self, groups: Sequence[Sampled], advantages: Sequence[np.ndarray], rewards: BatchRewards | None = None
    ) -> Metrics:
        return self.start_update(groups, advantages, rewards).result()

    def start_update(
        self, groups: Sequence[Sampled], advantages: Sequence[np.ndarray], rewards: BatchRewards | None = None
    ) -> Update:
        """Starts the optimizer steps. Without groups, the weight version advances and the weights stay."""
        if not groups:
            return Update(self, None)
        plans, rewards = self._plans(groups, advantages), rewards if self._config.loss.needs_all_rewards else None
        settings, sources = self._config.distillation, (group.reward_inputs[0].data_source for group in groups)
        teachers = list(map(settings.teacher_of, sources)) if settings.teachers else []
        arguments = [
            (replace(plan, rewards=rewards, teachers=teachers), own, self.weight_version) for plan, own in plans
        ]
        return Update(self, self.workers.call_each(ActorWorker.update, arguments))

    def answers_logprob(self, examples: Sequence[Sampled]) -> float:
        """The policy's log-probs, summed over the tokens of all the examples' answers."""
        plans = self._plans(examples, [np.ones(1)] * len(examples))
        return self.workers.call_each(ActorWorker.answers_logprob, plans).result()[0]

    def logprob_gap(self, groups: Sequence[Sampled]) -> float:
        """The mean absolute difference between the policy's log-probs of the groups' tokens and the rollout's."""
        plans = self._plans(groups, [np.ones(len(group.shape.loss_tokens)) for group in groups])
        total = self.workers.call_each(ActorWorker.logprob_gap, plans).result()[0]
        return total / sum(sum(group.shape.loss_tokens) for group in groups)

    @property
    def stage_first_ranks(self) -> range:
        layout = self._config.layout
        return range(0, layout.ranks, layout.ranks // layout.pp)

    def load_examples(self, requests: Sequence[GroupRequest]) -> list[Sampled | Skip]:
        count = self._config.layout.ranks
        by_rank = [(requests[rank::count],) for rank in range(count)]
        loaded = self.workers.call_each(ActorWorker.load_examples, by_rank).result()
        return [loaded[number % count][number // count] for number in range(len(requests))]

    def start_save(self, folder: Path, wait: bool) -> list[Slice]:
        """Returns once every rank has copied its state to the host, or with `wait` has tried to write it."""
        self._disks.discard(folder)
        return [entry for own in self.workers.call(ActorWorker.save, folder, wait).result() for entry in own]

    def finish_save(self, folder: Path) -> None:
        """Brings all ranks' files into the driver's `folder`, beside other calls. Raises `OSError` if one fails."""
        try:
            for error in filter(None, BackgroundCalls(self.workers).call(ActorWorker.finish_save).result()):
                raise error
            self._disks.collect(folder)
        finally:
            self._disks.discard(folder)

    def _plans(self, groups: Sequence[Sampled], advantages: Sequence[np.ndarray]) -> list[tuple[RankPlan, References]]:
        """Each rank's plan, with the references to the groups in it."""
        shapes = [group.shape for group in groups]
        plans = plan_update(shapes, advantages, self._config, self._decoder, self.weight_version)
        used = [
            {shard.group: groups[shard.group].group for own in plan.mini_batches for shard in own} for plan in plans
        ]
        return [(plans[rank], used[rank]) for rank in self._dp_ranks]
