"""One rank of the Megatron trainer: the policy and the models that serve it, and the order of their passes."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor

from mm_rl.algorithms.distillation import DistillationLoss
from mm_rl.algorithms.losses import build_loss
from mm_rl.batching.mini_batches import RankPlan
from mm_rl.batching.token_batch import TokenBatch
from mm_rl.checkpoint.adapters import PeftAdapter
from mm_rl.checkpoint.background_writer import BackgroundWriter
from mm_rl.checkpoint.run_format import RunCheckpoint, Slice
from mm_rl.checkpoint.source import WeightSource
from mm_rl.config.roles import ActorConfig
from mm_rl.config.schema import Purpose
from mm_rl.data.group import Group
from mm_rl.data.image_format import ImageFormat
from mm_rl.data.sampler import derive_seed
from mm_rl.errors import SelfCheckError
from mm_rl.metrics import Metrics, mean_of, timed
from mm_rl.models.architecture import Architecture
from mm_rl.models.auxiliary import architectures_of
from mm_rl.models.layers.model import VisionLanguageModel
from mm_rl.models.lora import adapted_modules, adapters_of
from mm_rl.planning.layout import stage_layers
from mm_rl.platform.attention import check_kernel
from mm_rl.platform.base import Platform
from mm_rl.platform.memory_tracker import Resident
from mm_rl.platform.patches.megatron_weight_gradients import fused_weight_gradients
from mm_rl.training import state
from mm_rl.training.auxiliary import AuxiliaryBuilder
from mm_rl.training.critic import Critic
from mm_rl.training.image_features import ImageFeatures
from mm_rl.training.logprobs import LogProbHead, policy_distribution
from mm_rl.training.lora import Lora
from mm_rl.training.objective import Objective
from mm_rl.training.offload import Offloader
from mm_rl.training.optimizer import Optimizer
from mm_rl.training.sharded_model import ShardedModel
from mm_rl.training.startup import initialize_parallelism, select_kernels
from mm_rl.training.weight_stream import stream_hf_tensors
from mm_rl.training.whole_batch import WholeBatch


class Actor:
    def __init__(
        self,
        config: ActorConfig,
        architecture: Architecture,
        image_format: ImageFormat,
        platform: Platform,
        weights: WeightSource,
        reference_weights: WeightSource | None,
        saved_adapters: RunCheckpoint | None = None,
        critic_weights: WeightSource | None = None,
    ) -> None:
        self._config, self._architecture, self._platform = config, architecture, platform
        self._stage_layers = stage_layers(config.layout, architecture)
        check_kernel(platform.attention, platform.device, torch.bfloat16 if config.model.bf16 else torch.float32)
        self.kernels, self.warnings = select_kernels(config, architecture, platform)
        initialize_parallelism(config, architectures_of(config, architecture))
        features = ImageFeatures(image_format, config.model, platform.device)
        self.head = LogProbHead(policy_distribution(config, architecture, self.kernels, platform.device))
        self.loss = build_loss(config.loss, config.supervised, bool(config.staleness), config.user_sources)
        if config.distillation.teachers:
            self.loss = DistillationLoss(config.distillation, self.loss, config.loss, bool(config.staleness))

        # The frozen models come first and are offloaded at once, so that the device holds one of them at a time.
        builder = AuxiliaryBuilder(config, architecture, image_format, platform)
        self.teachers = builder.teachers()
        if reference_weights is not None:
            frozen = self._build(reference_weights).requires_grad_(False)
            offloader = Offloader(platform, frozen.parameters())
            offloader.offload()
            self.reference = ShardedModel(frozen, architecture, config, features, active=offloader.onloaded)
        self.critic = builder.critic(critic_weights)
        self.model = self._build(weights)
        self._lora = None
        if config.lora.rank:
            modules = adapted_modules(architecture, config.lora, config.model)
            self._lora = Lora(self.model, adapters_of(architecture, modules, config.lora.rank), config)
            if saved_adapters is not None:
                state.load_adapters(self.model, saved_adapters)
            elif config.lora.adapter:
                state.load_adapters(self.model, PeftAdapter(config.lora, config.model, architecture))
            self.reference = ShardedModel(self.model, architecture, config, features, active=self._lora.switched_off)
        self.policy = ShardedModel(self.model, architecture, config, features, config.model.routing_replay != "none")
        if "weight_gradient" in self.kernels.fused:
            fused_weight_gradients(self.model, self.kernels.weight_gradient)
        self.writer = BackgroundWriter()
        self.optimizer = Optimizer(self.model, config)
        self.warnings += builder.warnings + self.optimizer.ddp.warnings
        self._trained = [(self.model, self.optimizer, config)]
        if self.critic:
            self._trained.append((self.critic.model, self.critic.optimizer, self.critic.config))
        parameters = [parameter for model, _, _ in self._trained for parameter in model.parameters()]
        states = [owned for _, optimizer, _ in self._trained for owned in optimizer.owned_state()]
        # In fp32 the masters are views of the parameters, and leave with those.
        optimizer_tensors = (tensor for owned in states if not owned.on_host for tensor in owned.tensors.values())
        self._offloaders = {
            "parameters": Offloader(platform, parameters),
            "optimizer": Offloader(platform, optimizer_tensors, except_for=parameters),
        }

    def _build(self, weights: WeightSource) -> VisionLanguageModel:
        config = self._config
        model = VisionLanguageModel(self._architecture, config.model, config.layout, self._stage_layers, self.kernels)
        state.load_weights(model, weights)
        return model

    @property
    def dp_rank(self) -> int:
        return int(parallel_state.get_data_parallel_rank())

    @property
    def _reports(self) -> bool:
        return bool(self.model.post_process and parallel_state.get_tensor_and_context_parallel_rank() == 0)

    def update(self, plan: RankPlan, groups: Mapping[int, Group], weight_version: int) -> Metrics:
        """All of an iteration's optimizer steps of RL."""
        config, metrics = self._config, Metrics()
        oldest = min((group.weight_version for group in groups.values()), default=weight_version)
        if weight_version - oldest > config.staleness:
            raise SelfCheckError(
                f"The samples come from version {oldest} of the weights, but the trainer holds version "
                f"{weight_version}: a weight sync was skipped."
            )
        batch, needs = TokenBatch(plan, groups, self._platform.device), self.loss.needs
        everything = range(len(plan.mini_batches))
        if warming_up := self.critic is not None and weight_version + 1 < config.critic.first_actor_iteration:
            needs = frozenset()
        if self.teachers and not warming_up:
            with timed(metrics, "teacher"):
                self.teachers.score(batch)
        if self.critic:
            with timed(metrics, "values"):
                batch.fields["old_values"] = self.critic.values(batch)
        if "ref_logprobs" in needs or config.loss.reward_kl_weight:
            with timed(metrics, "ref_log_p"):
                batch.fields["ref_logprobs"] = self._logprobs("reference", batch, everything)
        with timed(metrics, "old_log_p"):
            # The first mini-batch's old log-probs come from its training pass, unless other fields wait for them.
            waits_for_old = config.loss.needs_old_first and not config.loss.rollout_as_old
            later = [number for number in everything if number != plan.order[0] or waits_for_old]
            if later and ("old_logprobs" in needs or waits_for_old):
                batch.fields["old_logprobs"] = self._logprobs("logprob", batch, later)
        metrics |= WholeBatch(batch, config, self._reports).complete()
        if not warming_up:
            metrics |= self._update_policy(batch, weight_version)
        self.policy.forget()
        if self.critic:
            with timed(metrics, "update"), timed(metrics, "update_critic"), self._gradients_of(self.critic):
                metrics |= self.critic.update(batch, self._reports)
        return metrics

    def _update_policy(self, batch: TokenBatch, weight_version: int) -> Metrics:
        config, metrics = self._config, Metrics()
        objective = Objective(batch, self.loss, config.loss, self._reports)

        def check_mismatch_once() -> None:
            if objective.weights_unchanged:
                metrics.update(objective.check_mismatch(weight_version, config.mismatch_limit))
                objective.weights_unchanged = False

        metrics |= self._take_steps(batch, objective, before_step=check_mismatch_once)
        return metrics | objective.correction_metrics(bool(config.staleness))

    @contextlib.contextmanager
    def _gradients_of(self, critic: Critic) -> Iterator[None]:
        """Gives the memory of the policy's gradients to the critic's. Neither are needed outside their own steps."""
        self.optimizer.ddp.offload_grad_buffers(synchronize=False, empty_cache=False)
        critic.optimizer.ddp.restore_grad_buffers(synchronize=False)
        yield
        critic.optimizer.ddp.offload_grad_buffers(synchronize=False, empty_cache=False)
        self.optimizer.ddp.restore_grad_buffers(synchronize=False)

    def sft_update(self, plan: RankPlan, groups: Mapping[int, Group]) -> Metrics:
        """All of an iteration's optimizer steps of SFT."""
        # Dropout then depends on the step alone, so a resumed run repeats it.
        replica = parallel_state.get_data_parallel_rank(with_context_parallel=True)
        seed = derive_seed(self._config.seed, "dropout", self.optimizer.steps, replica)
        tensor_parallel.model_parallel_cuda_manual_seed(seed % 2**30)
        batch = TokenBatch(plan, groups, self._platform.device)
        return self._take_steps(batch, Objective(batch, self.loss, self._config.loss, self._reports))

    def answers_logprob(self, plan: RankPlan, groups: Mapping[int, Group]) -> float:
        """The policy's log-probs, summed over all ranks' loss tokens."""
        batch = TokenBatch(plan, groups, self._platform.device)
        total = self._logprobs("logprob", batch, range(len(plan.mini_batches))).sum() * self._reports
        self.policy.forget()
        dist.all_reduce(total)
        return float(total)

    def logprob_gap(self, plan: RankPlan, groups: Mapping[int, Group]) -> float:
        """The absolute differences between the policy's and the rollout's log-probs, summed over all ranks' tokens."""
        batch = TokenBatch(plan, groups, self._platform.device)
        own = self._logprobs("logprob", batch, range(len(plan.mini_batches)))
        total = (own - batch.fields["rollout_logprobs"]).abs().sum() * self._reports
        self.policy.forget()
        dist.all_reduce(total)
        return float(total)

    def dry_run(self, purpose: Purpose, plan: RankPlan, groups: Mapping[int, Group]) -> None:
        """Each model's pass of this kind over the first mini-batch, whose results are dropped."""
        batch = TokenBatch(plan, groups, self._platform.device)
        if purpose == "update":
            self.teachers.fill_with_zeros(batch)
            for name in self.loss.needs:
                dtype = torch.bool if name == "rejected" else None
                batch.fields.setdefault(name, torch.zeros_like(batch.fields["weights"], dtype=dtype))
            self._backward(batch, 0, Objective(batch, self.loss, self._config.loss, reports=False))
        elif purpose == "logprob" or self._config.loss.needs_reference:
            self._logprobs(purpose, batch, [0])
        self.policy.forget()
        if purpose == "reference":
            self.teachers.dry_run(batch)
        elif self.critic:
            with self._gradients_of(self.critic) if purpose == "update" else contextlib.nullcontext():
                self.critic.dry_run(purpose, batch)

    def _logprobs(self, purpose: Purpose, batch: TokenBatch, mini_batches: Sequence[int]) -> Tensor:
        model = self.reference if purpose == "reference" else self.policy
        return model.infer(batch, mini_batches, self._config.token_budgets[purpose], self.head)["logprobs"]

    def _backward(self, batch: TokenBatch, mini_batch: int, objective: Objective) -> None:
        self.optimizer.clear_gradients()
        budget = self._config.token_budgets["update"]
        candidates = batch.fields.get("teacher_top_ids")
        head = self.head if candidates is None else LogProbHead(self.head.distribution, candidates)
        self.policy.backward(batch, mini_batch, budget, head, self.optimizer.ddp, objective)

    def _take_steps(
        self, batch: TokenBatch, objective: Objective, before_step: Callable[[], None] = lambda: None
    ) -> Metrics:
        metrics, norms = Metrics(), []
        with timed(metrics, "update"):
            for number in batch.plan.order:
                self._backward(batch, number, objective)
                before_step()
                metrics["actor/lr"] = self.optimizer.lr
                with timed(metrics, "optimizer"):
                    norms.append(self.optimizer.step())
        if self.policy.routes:
            metrics |= self.policy.routes.statistics()
        self.policy.forget()
        finite = [norm for norm in norms if math.isfinite(norm)]
        counts = {"train/optimizer_steps": self.optimizer.steps, "train/skipped_steps": len(norms) - len(finite)}
        return metrics | mean_of("actor/grad_norm", finite) | counts | objective.statistics()

    def hf_tensors(self, own_stage: bool = False) -> Iterator[tuple[str, Tensor]]:
        """The policy's whole weights under their HF names, with any adapters merged. See `stream_hf_tensors`."""
        parameters, bucket_bytes = dict(self.model.named_parameters()), self._config.sync_bucket_bytes
        like = next(iter(parameters.values())).detach()

        def shard_of(name: str) -> Tensor:
            return self._lora.merged(name, parameters[name]) if self._lora else parameters[name]

        return stream_hf_tensors(
            shard_of, like, self._architecture.weights, self._stage_layers, bucket_bytes, own_stage
        )

    def offload(self, part: Resident) -> None:
        if part == "gradients":
            self.optimizer.ddp.offload_grad_buffers(synchronize=False, empty_cache=False)
            self._platform.release_memory()
        else:
            self._offloaders[part].offload()

    def onload(self, part: Resident) -> None:
        if part == "gradients":
            self.optimizer.ddp.restore_grad_buffers(synchronize=False)
        else:
            self._offloaders[part].onload()

    def load_optimizer(self, checkpoint: RunCheckpoint) -> None:
        state.load_optimizer(self.model, self.optimizer, checkpoint)

    def save(self, folder: Path) -> list[Slice]:
        """Starts writing this rank's files, which `writer` finishes."""
        return [entry for trained in self._trained for entry in state.save_rank(*trained, folder, self.writer)]
