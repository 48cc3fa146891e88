"""Settings of the weights, and of what in them is trained."""

from typing import Any, Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from mm_rl.config.settings.declaration import ACTOR, GENERATE, MEGATRON, Settings, key


def _fused(kernel: str) -> str:
    return f"Use the platform's fused {kernel}, if it has one; default: true on CUDA, false on Ascend"


class ModelSettings(Settings):
    """Model"""

    weights: str | None = key(
        ACTOR + "load", None, "Initial weights: an HF folder, a hub name, a Megatron folder or a run's checkpoint"
    )
    tokenizer: str | None = key(
        MEGATRON + "tokenizer_name_or_path", None, "Folder or hub name of tokenizer and processor; default: `load`"
    )
    file: str | None = key("model", None, "A model file, which gives defaults for freezing, stages and recompute")
    bf16: bool = key(MEGATRON + "bf16", True, "Train in bf16 with fp32 masters; false is fp32")
    freeze_tower: bool = key(ACTOR + "freeze_vision_tower", True, "Keep the vision tower fixed")
    freeze_projector: bool = key(ACTOR + "freeze_projector", True, "Keep the projector fixed")
    recompute: Literal["full", "selective"] | None = key(
        ACTOR + "recompute_granularity", None, "Recompute whole layers (`full`) or attention (`selective`)"
    )
    recompute_method: Literal["uniform", "block"] = key(
        ACTOR + "recompute_method", "uniform", "With `full`: all layers in chunks (`uniform`) or the first (`block`)"
    )
    recompute_layers: PositiveInt = key(ACTOR + "recompute_num_layers", 1, "Layers per chunk, or in the block")
    fused_norm: bool | None = key(MEGATRON + "use_fused_rmsnorm", None, _fused("RMSNorm"))
    fused_swiglu: bool | None = key(MEGATRON + "use_fused_swiglu", None, _fused("SwiGLU"))
    fused_rotary: bool | None = key(MEGATRON + "use_fused_rotary_pos_emb", None, _fused("rotary embedding"))
    fused_logprobs: bool | None = key(MEGATRON + "use_fused_logprobs", None, _fused("log-probs and entropy"))
    fused_weight_gradient: bool | None = key(
        MEGATRON + "use_fused_weight_gradient", None, _fused("accumulation of weight gradients in fp32")
    )
    fused_delta_rule: bool | None = key(
        MEGATRON + "use_fused_delta_rule", None, _fused("gated delta rule, from flash-linear-attention")
    )
    grouped_experts: bool = key(
        MEGATRON + "moe_grouped_gemm", True, "Use the platform's grouped product for experts, and not the portable one"
    )
    overlap_reduction: bool = key(
        MEGATRON + "overlap_grad_reduce", True, "Reduce gradients over the DP ranks during the backward pass"
    )
    bucket_size: PositiveInt | None = key(
        MEGATRON + "ddp_bucket_size", None, "Gradients per overlapped reduction; default: 40 million, more above DP 40"
    )
    routing_replay: Literal["none", "trainer", "engine"] = key(
        ACTOR + "routing_replay", "none", "The update reuses the experts of the old-log-prob pass or of the rollout"
    )
    balancing_weight: NonNegativeFloat = key(
        MEGATRON + "moe_aux_loss_coeff", 0.0, "Weight of each router's load-balancing loss"
    )
    balancing: Literal["aux_loss", "seq_aux_loss", "global_aux_loss", "none"] = key(
        MEGATRON + "moe_router_load_balancing_type",
        "aux_loss",
        "That loss balances each micro-batch, each sample (`seq_`) or each mini-batch (`global_`)",
    )
    z_loss_weight: NonNegativeFloat = key(MEGATRON + "moe_z_loss_coeff", 0.0, "Weight of each router's z loss")
    weights_only: bool = key(ACTOR + "finetune", False, "Take only weights from `load` and start at iteration 0")
    fresh_optimizer: bool = key(ACTOR + "no_load_optim", False, "Take no optimizer state or schedule from `load`")
    fresh_random_streams: bool = key(ACTOR + "no_load_rng", False, "Take no sampling streams from `load`")
    trust_remote_code: bool = key(GENERATE + "trust_remote_code", False, "Run a tokenizer's or processor's own code")

    @property
    def freezes_image_encoder(self) -> bool:
        return self.freeze_tower and self.freeze_projector

    @property
    def router_loss_weights(self) -> tuple[float, float]:
        """Those of the balancing loss and the z loss."""
        return 0.0 if self.balancing == "none" else self.balancing_weight, self.z_loss_weight

    @property
    def requested_kernels(self) -> dict[str, bool | None]:
        """The recipe's choice for each field of `Kernels`. None leaves the choice to the platform."""
        return {
            "rms_norm": self.fused_norm,
            "swiglu": self.fused_swiglu,
            "rotary": self.fused_rotary,
            "logprobs": self.fused_logprobs,
            "weight_gradient": self.fused_weight_gradient,
            "experts": self.grouped_experts,
            "delta_rule": self.fused_delta_rule,
        }


class LoraSettings(Settings):
    """LoRA"""

    rank: NonNegativeInt = key(ACTOR + "lora_rank", 0, "Above 0, train adapters of this rank and nothing else")
    alpha: PositiveFloat | None = key(
        ACTOR + "lora_alpha", None, "Adapters are scaled by this over the rank; default: the rank"
    )
    dropout: float = key(ACTOR + "lora_dropout", 0.0, "Dropout on the adapters' input, in SFT only", ge=0, lt=1)
    targets: tuple[str, ...] = key(
        ACTOR + "lora_target_modules", ("all-linear",), "`all-linear`, or ends of HF module names, as `q_proj`",
        min_length=1,
    )  # fmt: skip
    adapter: str | None = key(
        ACTOR + "lora_adapter_path", None, "A PEFT adapter's folder to start from; it gives rank, alpha and targets"
    )

    @field_validator("targets", mode="before")
    @classmethod
    def _name_as_list(cls, value: Any) -> Any:
        return [name.strip() for name in value.split(",")] if isinstance(value, str) else value

    @property
    def scale(self) -> float:
        return self.alpha / self.rank if self.alpha else 1.0
