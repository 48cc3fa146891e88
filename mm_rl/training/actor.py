"""One rank of the Megatron trainer: the policy, its optimizer and the reference."""

import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor

from mm_rl.batching.mini_batches import RankPlan
from mm_rl.checkpoint.adapters import PeftAdapter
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
from mm_rl.models.layers.model import VisionLanguageModel
from mm_rl.models.lora import adapted_modules, adapters_of
from mm_rl.planning.layout import stage_layers
from mm_rl.platform.attention import check_kernel
from mm_rl.platform.base import Platform
from mm_rl.platform.memory_tracker import Resident
from mm_rl.platform.patches.megatron_weight_gradients import fused_weight_gradients
from mm_rl.training import state
from mm_rl.training.image_features import ImageFeatures
from mm_rl.training.kernel_selection import select_kernels
from mm_rl.training.lora import Lora
from mm_rl.training.micro_batches import RankBatch
from mm_rl.training.objective import Objective
from mm_rl.training.offload import Offloader
from mm_rl.training.optimizer import Optimizer
from mm_rl.training.passes import Passes, TokenLoss
from mm_rl.training.routes import Routes
from mm_rl.training.supervised import SupervisedLoss
from mm_rl.training.weight_stream import stream_hf_tensors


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
    ) -> None:
        self._config, self._architecture, self._platform = config, architecture, platform
        self._stage_layers = stage_layers(config.layout, architecture)
        check_kernel(platform.attention, platform.device, torch.bfloat16 if config.model.bf16 else torch.float32)
        self.kernels, self.warnings = select_kernels(config, architecture, platform)
        parallel_state.destroy_model_parallel()
        # Longer than the driver waits, so that it is the driver that names a hung rank.
        minutes = math.ceil(config.timeout / 60) + 5
        parallel_state.initialize_model_parallel(
            config.layout.tp,
            config.layout.pp,
            context_parallel_size=config.layout.cp,
            expert_model_parallel_size=config.layout.ep,
            expert_tensor_parallel_size=1 if architecture.decoder.experts else None,
            distributed_timeout_minutes=minutes,
        )
        tensor_parallel.model_parallel_cuda_manual_seed(config.seed % 2**31)

        self._reference: tuple[VisionLanguageModel, Offloader] | None = None
        if reference_weights is not None:
            reference = self._build(reference_weights).requires_grad_(False)
            self._reference = reference, Offloader(platform, reference.parameters())
            self._reference[1].offload()
        self.model = self._build(weights)
        self._lora = None
        if config.lora.rank:
            adapters = adapters_of(
                architecture, adapted_modules(architecture, config.lora, config.model), config.lora.rank
            )
            self._lora = Lora(self.model, adapters, config)
            if saved_adapters is not None:
                state.load_adapters(self.model, saved_adapters)
            elif config.lora.adapter:
                state.load_adapters(self.model, PeftAdapter(config.lora, config.model, architecture))
        if "weight_gradient" in self.kernels.fused:
            fused_weight_gradients(self.model, self.kernels.weight_gradient)
        self.optimizer = Optimizer(self.model, config)
        self.warnings += self.optimizer.ddp.warnings
        self._features = ImageFeatures(image_format, config.model, platform.device)
        self._routes = None
        if architecture.decoder.experts:
            replay = config.model.routing_replay != "none"
            self._routes = Routes(architecture.decoder, self.model.layer_span, replay, platform.device)
        self._passes = Passes(config, architecture, self._features, self._routes, self.kernels, platform.device)
        # In fp32 the masters are views of the parameters, and leave with those.
        optimizer_tensors = (tensor for owned in self.optimizer.owned_state() for tensor in owned.tensors.values())
        self._offloaders = {
            "parameters": Offloader(platform, self.model.parameters()),
            "optimizer": Offloader(platform, optimizer_tensors, except_for=self.model.parameters()),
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
        batch = self._batch(plan, groups)
        objective = Objective(batch, config, self._reports)
        everything = list(range(len(plan.mini_batches)))
        if config.loss.needs_reference:
            with timed(metrics, "ref_log_p"):
                self._fill_reference(batch, everything)
        with timed(metrics, "old_log_p"):
            # The first mini-batch's come from its training pass, unless the advantages wait for them.
            later = [number for number in everything if number != plan.order[0] or config.loss.reward_kl_weight]
            if later and not config.loss.rollout_as_old:
                self._fill_old(batch, later)
        if config.loss.reward_kl_weight:
            metrics |= objective.take_kl_from_rewards()

        def check_mismatch_once() -> None:
            if objective.weights_unchanged:
                metrics.update(objective.check_mismatch(weight_version, config.mismatch_limit))
                objective.weights_unchanged = False

        metrics |= self._take_steps(batch, objective, before_step=check_mismatch_once)
        return metrics | objective.statistics(len(plan.order))

    def sft_update(self, plan: RankPlan, groups: Mapping[int, Group]) -> Metrics:
        """All of an iteration's optimizer steps of SFT."""
        # Dropout then depends on the step alone, so a resumed run repeats it.
        replica = parallel_state.get_data_parallel_rank(with_context_parallel=True)
        seed = derive_seed(self._config.seed, "dropout", self.optimizer.steps, replica)
        tensor_parallel.model_parallel_cuda_manual_seed(seed % 2**30)
        batch = self._batch(plan, groups)
        loss = SupervisedLoss(batch, self._reports)
        return self._take_steps(batch, loss) | {"train/loss": loss.total() / len(plan.order)}

    def answers_logprob(self, plan: RankPlan, groups: Mapping[int, Group]) -> float:
        """Summed over all ranks' tokens."""
        batch = self._batch(plan, groups)
        self._fill_old(batch, list(range(len(plan.mini_batches))))
        self._forget_groups()
        total = batch.old_logprobs.sum() * self._reports
        dist.all_reduce(total)
        return float(total)

    def dry_run(self, purpose: Purpose, plan: RankPlan, groups: Mapping[int, Group]) -> None:
        """One pass over the first mini-batch, whose results are dropped."""
        batch = self._batch(plan, groups)
        if purpose == "update":
            self._backward(batch, 0, Objective(batch, self._config, reports=False))
        else:
            (self._fill_reference if purpose == "reference" else self._fill_old)(batch, [0])
        self._forget_groups()

    def _forget_groups(self) -> None:
        self._features.forget()
        if self._routes:
            self._routes.forget()

    def _batch(self, plan: RankPlan, groups: Mapping[int, Group]) -> RankBatch:
        return RankBatch(plan, groups, self._config, self._architecture, self._platform.device)

    def _fill_old(self, batch: RankBatch, mini_batches: list[int]) -> None:
        budget = self._config.token_budgets["logprob"]
        self._passes.fill_logprobs(self.model, batch, mini_batches, budget, batch.old_logprobs)

    def _fill_reference(self, batch: RankBatch, mini_batches: list[int]) -> None:
        arguments = batch, mini_batches, self._config.token_budgets["reference"], batch.reference_logprobs
        if self._lora is not None:
            with self._lora.switched_off():
                self._passes.fill_logprobs(self.model, *arguments, of_policy=False)
        elif self._reference is not None:
            reference, offloader = self._reference
            offloader.onload()
            self._passes.fill_logprobs(reference, *arguments, of_policy=False)
            offloader.offload()

    def _backward(self, batch: RankBatch, mini_batch: int, loss: TokenLoss) -> None:
        self.optimizer.clear_gradients()
        budget = self._config.token_budgets["update"]
        self._passes.backward(self.model, self.optimizer.ddp, batch, mini_batch, budget, loss)

    def _take_steps(self, batch: RankBatch, loss: TokenLoss, before_step: Callable[[], None] = lambda: None) -> Metrics:
        metrics, norms = Metrics(), []
        with timed(metrics, "update"):
            for number in batch.plan.order:
                self._backward(batch, number, loss)
                before_step()
                metrics["actor/lr"] = self.optimizer.lr
                with timed(metrics, "optimizer"):
                    norms.append(self.optimizer.step())
        if self._routes:
            metrics |= self._routes.statistics()
        self._forget_groups()
        finite = [norm for norm in norms if math.isfinite(norm)]
        counts = {"train/optimizer_steps": self.optimizer.steps, "train/skipped_steps": len(norms) - len(finite)}
        return metrics | mean_of("actor/grad_norm", finite) | counts

    def hf_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """With any adapters merged."""
        parameters, bucket_bytes = dict(self.model.named_parameters()), self._config.sync_bucket_bytes
        like = next(iter(parameters.values())).detach()

        def shard_of(name: str) -> Tensor:
            return self._lora.merged(name, parameters[name]) if self._lora else parameters[name]

        return stream_hf_tensors(shard_of, like, self._architecture.weights, self._stage_layers, bucket_bytes)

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
        return state.save_rank(self.model, self.optimizer, self._config, folder)
