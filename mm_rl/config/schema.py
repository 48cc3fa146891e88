"""The typed settings. Each is declared once, with its recipe key, default and meaning."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from mm_rl.platform.detect import platform_name

MEGATRON, ACTOR, RL, GENERATE = "megatron_training.", "actor_config.", "rl_config.", "generate_config."
SAMPLING = GENERATE + "sampling_config."


def key(name: str, default: Any, meaning: str, **limits: Any) -> Any:
    """A setting read from the recipe key `name`."""
    return Field(default, alias=name, description=meaning, **limits)


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, validate_by_name=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @classmethod
    def key_of(cls, field: str) -> str:
        """The recipe key of a setting, for messages."""
        return str(cls.model_fields[field].alias)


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
    fused_norm: bool = key(MEGATRON + "use_fused_rmsnorm", False, "Use the platform's fused RMSNorm, if it has one")
    fused_swiglu: bool = key(MEGATRON + "use_fused_swiglu", False, "Use the platform's fused SwiGLU, if it has one")
    fused_rotary: bool = key(
        MEGATRON + "use_fused_rotary_pos_emb", False, "Use the platform's fused rotary embedding, if it has one"
    )
    weights_only: bool = key(ACTOR + "finetune", False, "Take only weights from `load` and start at iteration 0")
    fresh_optimizer: bool = key(ACTOR + "no_load_optim", False, "Take no optimizer state or schedule from `load`")
    fresh_random_streams: bool = key(ACTOR + "no_load_rng", False, "Take no sampling streams from `load`")
    trust_remote_code: bool = key(GENERATE + "trust_remote_code", False, "Run a tokenizer's or processor's own code")

    @property
    def freezes_image_encoder(self) -> bool:
        return self.freeze_tower and self.freeze_projector


class DataFile(Settings):
    model_config = ConfigDict(extra="forbid")

    path: str
    weight: PositiveFloat | None = None


class DataSettings(Settings):
    """Data"""

    files: tuple[DataFile, ...] = key(
        MEGATRON + "data_path", (), "Training data: a path, or a list of paths or of `{path, weight}`"
    )
    validation_sets: dict[str, str] = key(
        MEGATRON + "val_data_path", {}, "Held-out data: a path, or a map of name to path"
    )
    split: str = key(
        MEGATRON + "split", "100,0,0", "Weights that cut each file into training, held-out and unused rows"
    )
    keep_file_order: bool = key(MEGATRON + "no_shuffle", False, "Read rows in file order, not in a new order each pass")
    columns: dict[Literal["prompt", "answer", "images", "data_source"], str] = key(
        MEGATRON + "data_columns", {}, "Column of `prompt`, `answer`, `images` or `data_source`, where not recognised"
    )
    prompt_template: str | None = key(
        MEGATRON + "prompt_template", None, "The user message, with `{column}` fields; `{prompt}` is the row's own"
    )
    system_prompt: str | None = key(MEGATRON + "system_prompt", None, "System message for rows that have none")
    multimodal: bool = key(RL + "is_multimodal", True, "False declares a text run: a row with an image is bad")
    text_prompt_cut: PositiveInt | None = key(
        MEGATRON + "seq_length", None, "In a text run, prompts are cut to their first so many tokens"
    )
    max_prompt_tokens: PositiveInt = key(
        RL + "max_prompt_length", 1024, "Prompt tokens with images expanded; images shrink to fit, longer rows drop"
    )
    min_pixels: PositiveInt | None = key(RL + "min_pixels", None, "Least image area; default: the processor's")
    max_pixels: PositiveInt | None = key(RL + "max_pixels", None, "Greatest image area; default: the processor's")
    max_bad_share: float = key(
        RL + "max_bad_row_share", 0.01, "Share of rows that may be unreadable and skipped", ge=0, lt=1
    )
    max_dropped_share: float = key(
        RL + "max_dropped_row_share", 0.2, "Share of rows that may be dropped as too long", ge=0, lt=1
    )
    loader_threads: NonNegativeInt = key(ACTOR + "num_workers", 2, "Threads per rank that decode images; 0 is one")

    @field_validator("files", mode="before")
    @classmethod
    def _paths_as_files(cls, value: Any) -> Any:
        entries = value if isinstance(value, list | tuple) else [value]
        return [{"path": entry} if isinstance(entry, str) else entry for entry in entries]

    @field_validator("validation_sets", mode="before")
    @classmethod
    def _path_as_set(cls, value: Any) -> Any:
        return {"val": value} if isinstance(value, str) else value

    @field_validator("split")
    @classmethod
    def _three_weights(cls, value: str) -> str:
        parts = [part.strip() for part in value.split(",")]
        if len(parts) > 3 or not all(part.replace(".", "", 1).isdecimal() for part in parts) or not float(parts[0]):
            raise ValueError("give up to three weights with the first above 0, such as 90,10,0")
        return value

    @property
    def split_shares(self) -> tuple[float, float]:
        """The shares of each file that are trained on and held out."""
        weights = [float(part) for part in self.split.split(",")] + [0.0]
        return weights[0] / sum(weights), weights[1] / sum(weights)


class LayoutSettings(Settings):
    """Layout"""

    ranks: PositiveInt = key(RL + "actor_resource.num_npus", 1, "Ranks over all nodes, one per device")
    tp: PositiveInt = key(ACTOR + "tensor_model_parallel_size", 1, "Tensor-parallel size in training")
    pp: PositiveInt = key(ACTOR + "pipeline_model_parallel_size", 1, "Pipeline stages in training")
    stage_layers: tuple[PositiveInt, ...] | None = key(
        ACTOR + "pipeline_num_layers",
        None,
        "Decoder layers per stage; default: even, with later stages taking the rest",
    )
    sequence_parallel: bool = key(MEGATRON + "sequence_parallel", False, "Split activations over the TP ranks")
    engine_tp: PositiveInt = key(GENERATE + "infer_tensor_parallel_size", 1, "Tensor-parallel size of the engine")

    @property
    def dp(self) -> int:
        return self.ranks // (self.tp * self.pp)

    @property
    def replicas(self) -> int:
        return self.ranks // self.engine_tp


class BatchSettings(Settings):
    """Batches"""

    prompts_per_round: PositiveInt = key(MEGATRON + "global_batch_size", 32, "Prompts per generation round")
    samples_per_prompt: int = key(RL + "n_samples_per_prompt", 8, "Responses per prompt: the group size", ge=2)
    prompts_per_step: PositiveInt | None = key(
        RL + "mini_batch_size", None, "Prompts per optimizer step; default: the whole batch"
    )
    epochs: PositiveInt = key(RL + "epochs", 1, "Passes over each rollout batch")
    shuffle: bool = key(RL + "shuffle_mini_batch", False, "Take the mini-batches in a seeded random order")
    share_prompt: bool = key(RL + "share_prompt", True, "Compute a group's prompt once for all its responses")
    longest_samples_per_pass: PositiveInt = key(
        ACTOR + "micro_batch_size", 1, "Memory bound of a pass, in samples of the greatest length"
    )
    token_budgets: bool = key(RL + "use_dynamic_bsz", False, "Bound passes by the three keys below instead")
    update_tokens: PositiveInt = key(RL + "update_max_packing_token_size", 8192, "Tokens per training pass")
    logprob_tokens: PositiveInt = key(RL + "actor_max_packing_token_size", 8192, "Tokens per old-log-prob pass")
    reference_tokens: PositiveInt = key(RL + "ref_max_packing_token_size", 8192, "Tokens per reference pass")


class FilterSettings(Settings):
    """Group filter"""

    enabled: bool = key(RL + "filter_groups_enable", True, "Keep only groups whose scores differ, and refill")
    verifier: str | None = key(RL + "filter_groups_metric", None, "Verifier whose raw score counts; default: the first")
    min_spread: float = key(
        RL + "filter_groups_min_spread", 0.0, "A kept group's best and worst score differ by more than this", ge=0
    )
    groups: PositiveInt | None = key(
        RL + "filter_groups_train_batch_size", None, "Groups to collect per iteration; default: `global_batch_size`"
    )
    max_rounds: int = key(RL + "filter_groups_max_batches", -1, "Rounds of prompts per iteration; 0 or less: no limit")
    streaming: bool = key(
        RL + "filter_groups_streaming", True, "Refill as groups finish and abort the surplus; false refills by rounds"
    )


class RewardSettings(Settings):
    """Rewards"""

    verifiers: tuple[str, ...] = key(
        RL + "verifier_function", ("acc_for_dapo",), "Verifier names or `file.py:function`; the first gives accuracy",
        min_length=1,
    )  # fmt: skip
    weights: tuple[float, ...] | None = key(RL + "verifier_weight", None, "One weight per verifier; default: all 1")
    routes: dict[str, str] = key(
        RL + "verifier_routes", {}, "For the verifier `by_data_source`: a map of `data_source` pattern to verifier"
    )
    timeout: PositiveFloat = key(RL + "verifier_timeout", 10.0, "Seconds that grading one response may take")
    max_failure_share: float = key(
        RL + "max_verifier_failure_share", 0.5, "Share of an iteration's gradings that may fail or time out", ge=0, le=1
    )
    cores: PositiveFloat = key(RL + "num_cpus_for_local_task", 1.0, "Grading processes, rounded up")
    overlong_enabled: bool = key(RL + "overlong_buffer_enable", False, "Penalise responses near the length limit")
    overlong_limit: PositiveInt | None = key(RL + "rollout_max_tokens", None, "The limit; must equal `max_tokens`")
    overlong_buffer: PositiveInt = key(RL + "overlong_buffer", 512, "Tokens before the limit where the penalty starts")
    overlong_factor: float = key(RL + "overlong_buffer_penalty_factor", 1.0, "The penalty at the limit", ge=0)


class LossSettings(Settings):
    """Loss"""

    token_level: bool = key(RL + "token_level_loss", True, "Mean over a mini-batch's tokens; false: over its samples")
    clip_higher: bool = key(RL + "clip_higher_enable", True, "Use the two clips below, not `clip_ratio`")
    clip_low: float = key(RL + "clip_ratio_low", 0.2, "The ratio is clipped at 1 minus this", gt=0, le=1)
    clip_high: PositiveFloat = key(RL + "clip_ratio_high", 0.28, "The ratio is clipped at 1 plus this")
    clip: PositiveFloat = key(RL + "clip_ratio", 0.2, "Both clips, without clip-higher")
    entropy_weight: float = key(RL + "entropy_coeff", 0.0, "Weight of the entropy bonus")
    kl_weight: float = key(RL + "init_kl_coef", 0.0, "Weight of the KL term; above 0 builds a reference model", ge=0)
    kl_estimator: Literal["kl", "abs", "mse", "low_var_kl"] = key(RL + "kl_penalty", "low_var_kl", "The KL estimator")
    skip_zero_advantage: bool = key(
        RL + "skip_zero_advantage", True, "Without KL and entropy terms, run no pass on samples that have no advantage"
    )
    engine_as_old: bool = key(
        RL + "use_engine_logprobs", False, "Take the engine's log-probs as the old ones, which saves their pass"
    )
    importance_cap: float | None = key(
        RL + "importance_weight_cap",
        None,
        "Weight tokens by trainer over engine probability, up to this; default: 2 with `use_engine_logprobs`, else off",
        ge=1,
    )
    gap_limit: PositiveFloat | None = key(
        RL + "logprob_gap_limit", None, "Greatest mean log-prob gap between engine and trainer; default: by precision"
    )

    @property
    def needs_every_sample(self) -> bool:
        return bool(self.kl_weight or self.entropy_weight or not self.skip_zero_advantage)

    @property
    def ratio_range(self) -> tuple[float, float]:
        return (1 - self.clip_low, 1 + self.clip_high) if self.clip_higher else (1 - self.clip, 1 + self.clip)


class OptimizerSettings(Settings):
    """Optimizer"""

    lr: float = key(ACTOR + "lr", 1e-6, "Peak learning rate of AdamW", ge=0)
    min_lr: float = key(ACTOR + "min_lr", 0.0, "Learning rate at the end of the decay", ge=0)
    decay: Literal["constant", "linear", "cosine", "inverse-square-root"] = key(
        ACTOR + "lr_decay_style", "constant", "The schedule, advanced at each optimizer step"
    )
    warmup_share: float = key(ACTOR + "lr_warmup_fraction", 0.0, "Share of the run's steps that warm up", ge=0, lt=1)
    weight_decay: float = key(ACTOR + "weight_decay", 0.01, "Decay of matrices; norms and biases have none", ge=0)
    max_grad_norm: float = key(ACTOR + "clip_grad", 1.0, "Limit of the gradient's global norm; 0 is none", ge=0)
    beta1: float = key(ACTOR + "adam_beta1", 0.9, "Adam's first moment decay", ge=0, lt=1)
    beta2: float = key(ACTOR + "adam_beta2", 0.999, "Adam's second moment decay", ge=0, lt=1)
    eps: PositiveFloat = key(ACTOR + "adam_eps", 1e-8, "Adam's epsilon")
    distributed: bool = key(MEGATRON + "use_distributed_optimizer", True, "Shard optimizer state over the DP ranks")


class EngineSettings(Settings):
    """Engine and offload"""

    dtype: Literal["bfloat16", "float32"] | None = key(
        GENERATE + "dtype", None, "Precision; default: the trainer's, and on Ascend bf16"
    )
    max_sequences: PositiveInt = key(GENERATE + "max_num_seqs", 256, "Responses in progress per replica")
    max_length: PositiveInt | None = key(
        GENERATE + "max_model_len", None, "Context length; default and least: `max_prompt_length` + `max_tokens`"
    )
    max_batched_tokens: PositiveInt | None = key(
        GENERATE + "max_num_batched_tokens", None, "Tokens per engine step; default: 2048"
    )
    memory_share: float = key(GENERATE + "gpu_memory_utilization", 0.8, "Share of the device's memory", gt=0, le=1)
    eager: bool = key(GENERATE + "enforce_eager", True, "No compilation or graph capture")
    sync_bucket_mib: PositiveFloat = key(GENERATE + "sync_bucket_mib", 256.0, "Weights in transit at once, in MiB")
    feature_cache_mib: float = key(
        GENERATE + "feature_cache_mib", 1024.0, "Host memory per rank for a frozen tower's and projector's output", ge=0
    )
    offload_optimizer: bool = key(GENERATE + "offload_train_optimizer", True, "Park optimizer state during rollout")
    offload_gradients: bool = key(GENERATE + "offload_train_grad", True, "Free the gradients during rollout")
    offload_parameters: bool = key(GENERATE + "offload_train_param", True, "Park the parameters during rollout")


class SamplingSettings(Settings):
    """Sampling"""

    max_tokens: PositiveInt = key(SAMPLING + "max_tokens", 1024, "Greatest response length")
    temperature: float = key(SAMPLING + "temperature", 1.0, "Divides the logits, in training too", ge=0.01)
    top_p: float = key(SAMPLING + "top_p", 1.0, "Sample from the likeliest tokens of this total mass", gt=0, le=1)
    top_k: int = key(SAMPLING + "top_k", -1, "Sample from this many likeliest tokens; -1 or 0: all", ge=-1)
    min_p: float = key(SAMPLING + "min_p", 0.0, "Skip tokens below this share of the likeliest one's", ge=0, le=1)
    ignore_eos: bool = key(SAMPLING + "ignore_eos", False, "Always sample `max_tokens` tokens")
    seed: NonNegativeInt = key(SAMPLING + "seed", 1234, "Roots a distinct stream per draw and sample")

    @property
    def truncates(self) -> bool:
        return self.top_p < 1 or self.top_k > 0 or self.min_p > 0


class RunSettings(Settings):
    """The run"""

    folder: str = key(ACTOR + "save", "runs/dapo", "The run folder; a run found there is resumed")
    iterations: PositiveInt = key(MEGATRON + "train_iters", 100, "Iterations: one filled batch and its updates each")
    seed: NonNegativeInt = key(MEGATRON + "seed", 1234, "Seed of the data order and the mini-batch order")
    save_interval: PositiveInt = key(MEGATRON + "save_interval", 50, "Iterations between checkpoints")
    keep_last: NonNegativeInt = key(MEGATRON + "keep_last_checkpoints", 3, "Newest checkpoints to keep; 0 keeps all")
    keep_best: bool = key(MEGATRON + "keep_best_checkpoint", True, "Also save and keep the best by `val/accuracy`")
    validation_interval: PositiveInt = key(MEGATRON + "eval_interval", 10, "Iterations between validations")
    logged_groups: NonNegativeInt = key(RL + "logged_groups", 4, "Groups per iteration written to `rollouts/`")
    tensorboard: bool = key(RL + "use_tensorboard", False, "Write metrics to `tensorboard/` in the run folder")
    wandb: bool = key(RL + "use_wandb", False, "Send metrics to Weights & Biases")
    swanlab: bool = key(RL + "use_swanlab", False, "Send metrics to SwanLab")
    reproducible: bool = key(
        RL + "guarantee_order", True, "Act on grades by engine step; false: as soon as they arrive"
    )
    grading_lag: PositiveInt = key(
        RL + "grading_lag_steps", 24, "With `guarantee_order`, engine steps that pass before a grade is waited for"
    )
    max_restarts: NonNegativeInt = key(RL + "max_restarts", 3, "Restarts after a dead or hung worker")
    worker_timeout: PositiveFloat = key(RL + "worker_timeout", 3600.0, "Seconds that one call to the workers may take")
    separate_disks: bool = key(MEGATRON + "no_shared_storage", False, "The nodes need not share the run folder")
    device_gib: PositiveFloat | None = key(
        RL + "device_memory_gib", None, "One device's memory, for the warning of the planner; default: what it reports"
    )
    device_tflops: PositiveFloat | None = key(
        RL + "device_tflops", None, "One device's peak rate, for `perf/mfu`; default: its measured matmul rate"
    )
    try_worst_case: bool = key(RL + "try_worst_case_batch", False, "At start-up, run passes on the largest batch")
    profiled_iterations: tuple[PositiveInt, ...] = key(
        RL + "profile_iterations", (), "Iterations whose rollout and update are traced into `profiles/`"
    )
    deterministic: bool = key(MEGATRON + "npu_deterministic", False, "Use deterministic kernels, on any platform")
    environment_file: str | None = key(RL + "runtime_env_path", None, "YAML whose `env_vars` are set in the workers")


class Config(BaseModel):
    """A checked recipe, as `load_config` returns it. Pass it to `train`; its attributes are internal."""

    model_config = ConfigDict(frozen=True)

    model: ModelSettings
    data: DataSettings
    layout: LayoutSettings
    batch: BatchSettings
    filter: FilterSettings
    reward: RewardSettings
    loss: LossSettings
    optimizer: OptimizerSettings
    engine: EngineSettings
    sampling: SamplingSettings
    run: RunSettings
    given: dict[str, Any]
    """The dotted keys that the recipe and its overrides set."""

    def by_key(self) -> Mapping[str, Any]:
        """Every setting under its dotted recipe key, as plain JSON values."""
        dumps = (getattr(self, name).model_dump(mode="json", by_alias=True) for name in GROUPS)
        return {name: value for dump in dumps for name, value in dump.items()}

    @property
    def groups_per_iteration(self) -> int:
        return (self.filter.enabled and self.filter.groups) or self.batch.prompts_per_round

    @property
    def groups_per_step(self) -> int:
        return self.batch.prompts_per_step or self.groups_per_iteration

    @property
    def steps_per_iteration(self) -> int:
        return -(-self.groups_per_iteration // self.groups_per_step) * self.batch.epochs

    @property
    def longest_sample(self) -> int:
        return self.data.max_prompt_tokens + self.sampling.max_tokens

    @property
    def engine_dtype(self) -> str:
        return self.engine.dtype or ("bfloat16" if self.model.bf16 or platform_name() == "ascend" else "float32")

    @property
    def filter_verifier(self) -> str:
        return self.filter.verifier or self.reward.verifiers[0]

    @property
    def gap_limit(self) -> float:
        """Rounding errors of the logits are divided by the temperature, so the default limit is too."""
        exact = not self.model.bf16 and self.engine_dtype == "float32"
        return self.loss.gap_limit or (1e-3 if exact else 0.1) / min(1.0, self.sampling.temperature)

    def token_budget(self, purpose: Literal["update", "logprob", "reference"]) -> int:
        """Tokens that one micro-batch may hold."""
        if self.batch.token_budgets:
            return int(getattr(self.batch, f"{purpose}_tokens"))
        return self.batch.longest_samples_per_pass * self.longest_sample


GROUPS: dict[str, type[Settings]] = {
    name: field.annotation
    for name, field in Config.model_fields.items()
    if isinstance(field.annotation, type) and issubclass(field.annotation, Settings)
}
SETTING_KEYS = tuple(group.key_of(name) for group in GROUPS.values() for name in group.model_fields)
