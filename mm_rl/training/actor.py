"""One rank of the Megatron trainer: the policy, its optimizer and the reference."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor

from mm_rl.checkpoint.run_format import RunCheckpoint, Slice
from mm_rl.checkpoint.source import WeightSource
from mm_rl.config.schema import Config
from mm_rl.data.group import Group
from mm_rl.data.image_format import ImageFormat
from mm_rl.errors import SelfCheckError
from mm_rl.models.architecture import Architecture
from mm_rl.models.layers.model import VisionLanguageModel
from mm_rl.planning.batches import RankPlan
from mm_rl.planning.fullest import Purpose
from mm_rl.planning.layout import stage_layers
from mm_rl.platform.attention import check_kernel
from mm_rl.platform.base import Platform
from mm_rl.platform.turns import Resident
from mm_rl.reporting.metrics import Metrics, mean_of, timed
from mm_rl.training import state
from mm_rl.training.image_features import ImageFeatures
from mm_rl.training.micro_batches import RankBatch
from mm_rl.training.objective import Objective
from mm_rl.training.offload import Parking
from mm_rl.training.optimizer import Optimizer
from mm_rl.training.passes import Passes
from mm_rl.training.weight_stream import stream_hf_tensors


class Actor:
    def __init__(
        self,
        config: Config,
        architecture: Architecture,
        image_format: ImageFormat,
        platform: Platform,
        weights: WeightSource,
        reference_weights: WeightSource | None,
    ) -> None:
        self._config, self._architecture, self._platform = config, architecture, platform
        self._stage_layers = stage_layers(config, architecture)
        check_kernel(platform.attention, platform.device, torch.bfloat16 if config.model.bf16 else torch.float32)
        parallel_state.destroy_model_parallel()
        # Longer than the driver waits, so that it is the driver that names a hung rank.
        minutes = math.ceil(config.run.worker_timeout / 60) + 5
        parallel_state.initialize_model_parallel(
            config.layout.tp, config.layout.pp, distributed_timeout_minutes=minutes
        )
        tensor_parallel.model_parallel_cuda_manual_seed(config.run.seed % 2**31)

        self._reference: tuple[VisionLanguageModel, Parking] | None = None
        if reference_weights is not None:
            reference = self._build(reference_weights).requires_grad_(False)
            self._reference = reference, Parking(platform, reference.parameters())
            self._reference[1].offload()
        self.model = self._build(weights)
        self.optimizer = Optimizer(self.model, config)
        self.weight_version = 0
        self._features = ImageFeatures(image_format, architecture.image_token_id, config.model, platform.device)
        self._passes = Passes(config, architecture, self._features, platform.device)
        # In fp32 the masters are views of the parameters, and leave with those.
        optimizer_tensors = (tensor for owned in self.optimizer.owned_state() for tensor in owned.tensors.values())
        self._parking = {
            "parameters": Parking(platform, self.model.parameters()),
            "optimizer": Parking(platform, optimizer_tensors, except_for=self.model.parameters()),
        }

    def _build(self, weights: WeightSource) -> VisionLanguageModel:
        model = VisionLanguageModel(self._architecture, self._config.model, self._config.layout, self._stage_layers)
        state.load_weights(model, weights)
        return model

    @property
    def dp_rank(self) -> int:
        return int(parallel_state.get_data_parallel_rank())

    def update(self, plan: RankPlan, groups: Mapping[int, Group]) -> Metrics:
        """All of an iteration's optimizer steps."""
        config, model, metrics = self._config, self.model, Metrics()
        if stale := {group.weight_version for group in groups.values()} - {self.weight_version}:
            raise SelfCheckError(
                f"The samples come from version {min(stale)} of the weights, but the trainer holds version "
                f"{self.weight_version}: a weight sync was skipped."
            )
        batch = RankBatch(plan, groups, config, self._architecture, self._platform.device)
        objective = Objective(
            batch, config.loss, model.post_process and parallel_state.get_tensor_model_parallel_rank() == 0
        )
        everything = list(range(len(plan.mini_batches)))
        if self._reference is not None:
            with timed(metrics, "ref_log_p"):
                reference, parking = self._reference
                parking.restore()
                self._passes.fill_logprobs(
                    reference, batch, everything, config.token_budget("reference"), batch.reference_logprobs
                )
                parking.offload()
        with timed(metrics, "old_log_p"):
            later = [number for number in everything if number != plan.order[0]]
            if later and not config.loss.engine_as_old:
                self._passes.fill_logprobs(model, batch, later, config.token_budget("logprob"), batch.old_logprobs)

        norms = []
        with timed(metrics, "update"):
            for number in plan.order:
                self.optimizer.clear_gradients()
                self._passes.backward(
                    model, self.optimizer.ddp, batch, number, config.token_budget("update"), objective
                )
                if objective.weights_unchanged:
                    metrics |= objective.check_gap(config)
                    objective.weights_unchanged = False
                metrics["actor/lr"] = self.optimizer.lr
                with timed(metrics, "optimizer"):
                    norms.append(self.optimizer.step())
        self._features.forget()
        self.weight_version += 1
        finite = [norm for norm in norms if math.isfinite(norm)]
        counts = {"train/optimizer_steps": self.optimizer.steps, "train/skipped_steps": len(norms) - len(finite)}
        return metrics | objective.statistics(len(norms)) | mean_of("actor/grad_norm", finite) | counts

    def rehearse(self, purpose: Purpose, plan: RankPlan, groups: Mapping[int, Group]) -> None:
        """One pass over the first mini-batch, whose results are dropped."""
        batch = RankBatch(plan, groups, self._config, self._architecture, self._platform.device)
        budget = self._config.token_budget(purpose)
        if purpose == "update":
            self.optimizer.clear_gradients()
            objective = Objective(batch, self._config.loss, reports=False)
            self._passes.backward(self.model, self.optimizer.ddp, batch, 0, budget, objective)
        elif purpose == "reference" and self._reference is not None:
            reference, parking = self._reference
            parking.restore()
            self._passes.fill_logprobs(reference, batch, [0], budget, batch.reference_logprobs)
            parking.offload()
        else:
            self._passes.fill_logprobs(self.model, batch, [0], budget, batch.old_logprobs)
        self._features.forget()

    def hf_tensors(self) -> Iterator[tuple[str, Tensor]]:
        parameters, bucket_bytes = dict(self.model.named_parameters()), self._config.engine.sync_bucket_mib * 2**20
        like = next(iter(parameters.values())).detach()
        return stream_hf_tensors(
            parameters.__getitem__, like, self._architecture.weights, self._stage_layers, bucket_bytes
        )

    def offload(self, part: Resident) -> None:
        if part == "gradients":
            self.optimizer.ddp.offload_grad_buffers(synchronize=False, empty_cache=False)
            self._platform.release_memory()
        else:
            self._parking[part].offload()

    def restore(self, part: Resident) -> None:
        if part == "gradients":
            self.optimizer.ddp.restore_grad_buffers(synchronize=False)
        else:
            self._parking[part].restore()

    def load_optimizer(self, checkpoint: RunCheckpoint) -> None:
        state.load_optimizer(self.model, self.optimizer, checkpoint)

    def save(self, folder: Path) -> list[Slice]:
        return state.save_rank(self.model, self.optimizer, self._config.optimizer.distributed, folder)
