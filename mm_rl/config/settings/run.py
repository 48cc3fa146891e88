"""Settings of the run as a whole."""

from typing import Literal

from pydantic import BaseModel, NonNegativeInt, PositiveFloat, PositiveInt

from mm_rl.config.settings.declaration import ACTOR, MEGATRON, RL, Settings, key


class Planned(BaseModel, frozen=True):
    """The keys whose values the planner chose, and the bytes of the device that it chose them for."""

    keys: tuple[str, ...] = ()
    device_memory: int | None = None

    def chose(self, key: str) -> bool:
        return key in self.keys


class RunSettings(Settings):
    """The run"""

    stage: Literal["ray_dapo", "ray_grpo", "ray_ppo", "sft", "eval"] = key(
        MEGATRON + "stage", "ray_dapo", "RL (`ray_grpo` and `ray_ppo` set defaults), supervised training, or scoring"
    )
    folder: str = key(ACTOR + "save", "runs/dapo", "The run folder; a run found there is resumed")
    iterations: PositiveInt = key(MEGATRON + "train_iters", 100, "Iterations: one filled batch and its updates each")
    epochs: PositiveFloat | None = key(
        MEGATRON + "train_epochs", None, "Without `train_iters`: the run's length in passes over the rows"
    )
    seed: NonNegativeInt = key(MEGATRON + "seed", 1234, "Seed of the data order and the mini-batch order")
    save_interval: PositiveInt = key(MEGATRON + "save_interval", 50, "Iterations between checkpoints")
    background_save: bool = key(MEGATRON + "async_save", True, "Write a checkpoint while the next iterations run")
    time_budget: PositiveFloat | None = key(
        MEGATRON + "exit_duration_in_mins", None, "Minutes within which the command saves and exits with 130"
    )
    keep_last: NonNegativeInt = key(MEGATRON + "keep_last_checkpoints", 3, "Newest checkpoints to keep; 0 keeps all")
    keep_best: bool = key(MEGATRON + "keep_best_checkpoint", True, "Also save and keep the best by `val/accuracy`")
    validation_interval: PositiveInt = key(MEGATRON + "eval_interval", 10, "Iterations between validations")
    validate_first: bool = key(MEGATRON + "val_before_train", True, "Validate the initial weights too")
    logged_groups: NonNegativeInt = key(RL + "logged_groups", 4, "Groups per iteration written to `rollouts/`")
    tensorboard: bool = key(RL + "use_tensorboard", False, "Write metrics to `tensorboard/` in the run folder")
    wandb: bool = key(RL + "use_wandb", False, "Send metrics to Weights & Biases")
    swanlab: bool = key(RL + "use_swanlab", False, "Send metrics to SwanLab")
    reproducible: bool = key(
        RL + "guarantee_order",
        True,
        "Step all replicas together, and act on rewards and tool results by engine step; false: each at its own pace, "
        "the default with tools, an environment, servers, a judge or an `async` reward",
    )
    reward_lag: PositiveInt = key(
        RL + "grading_lag_steps", 24, "With `guarantee_order`, engine steps that pass before a reward is waited for"
    )
    max_restarts: NonNegativeInt = key(
        RL + "max_restarts", 3, "Restarts after a dead or hung worker, counted since the last checkpoint"
    )
    worker_timeout: PositiveFloat = key(
        RL + "worker_timeout", 3600.0, "Seconds that the workers may go without progress"
    )
    separate_disks: bool = key(MEGATRON + "no_shared_storage", False, "The nodes need not share the run folder")
    device_gib: PositiveFloat | None = key(
        RL + "device_memory_gib", None, "One device's memory, for the planner; default: what the devices report"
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
