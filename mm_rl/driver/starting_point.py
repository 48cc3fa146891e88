"""Where training starts: this run's newest checkpoint, a checkpoint of another run, or plain weights."""

from dataclasses import dataclass
from pathlib import Path

from mm_rl.checkpoint.adapters import MergedWeights, PeftAdapter, describe_adapters
from mm_rl.checkpoint.critic import open_critic
from mm_rl.checkpoint.formats import open_weights
from mm_rl.checkpoint.run_folder import ASSETS, RUN_RECORD, checkpoints_in
from mm_rl.checkpoint.run_format import AdapterRecord, Progress, RunCheckpoint
from mm_rl.checkpoint.source import WeightSource
from mm_rl.config.resuming import check_resumable
from mm_rl.config.schema import Config
from mm_rl.driver.preflight import RunContext
from mm_rl.errors import InputError
from mm_rl.models.assets import initial_weights_folder
from mm_rl.models.auxiliary import find_teachers
from mm_rl.models.families import read_architecture


@dataclass(frozen=True)
class StartingPoint:
    progress: Progress
    own_checkpoint: Path | None
    load_optimizer: bool
    adapters: AdapterRecord | None = None


def with_kept_assets(config: Config) -> Config:
    """Where the initial weights are gone or on the hub, a run that goes on uses its own copy of their tokenizer."""
    settings, folder = config.model, Path(config.run.folder).expanduser()
    if settings.tokenizer or config.run.separate_disks or Path(settings.weights or "").expanduser().exists():
        return config
    if not (checkpoints_in(folder) and (folder / ASSETS).is_dir()):
        return config
    return config.changed({("model", "tokenizer"): str(folder / ASSETS)})


def _is_checkpoint(weights: WeightSource | None) -> bool:
    return isinstance(weights, RunCheckpoint | MergedWeights)


def _continues(config: Config, checkpoint: RunCheckpoint) -> bool:
    """Whether a new run takes the iteration, optimizer and data position of the checkpoint that it loads."""
    was_supervised = checkpoint.manifest.recipe.get(config.run.key_of("stage")) == "sft"
    return not (config.model.weights_only or config.lora.rank) and was_supervised == (config.run.stage == "sft")


def find_starting_point(context: RunContext, own_checkpoint: Path | None) -> StartingPoint:
    config, settings, model = context.config, context.config.model, context.assets.architecture
    initial = None
    if own_checkpoint is None or config.builds_reference or config.lora.rank:
        initial = open_weights(initial_weights_folder(settings), model)
    adapters = (
        describe_adapters(config.lora, settings, config.run.folder, model, initial)
        if config.lora.rank and initial
        else None
    )
    if config.lora.adapter and own_checkpoint is None:
        PeftAdapter(config.lora, settings, model)  # opening checks it, before any worker starts

    progress, load_optimizer = Progress(), False
    if own_checkpoint is not None:
        if read_architecture(own_checkpoint) != model:
            raise InputError(
                f"The run in {config.run.folder} trains another architecture than {settings.key_of('weights')} and "
                f"{settings.key_of('tokenizer')} now name. Restore them, or save to a new folder."
            )
        manifest = RunCheckpoint(own_checkpoint, model).manifest
        check_resumable(config, manifest.recipe)
        if adapters and manifest.adapters and adapters.base_digest != manifest.adapters.base_digest:
            raise InputError(
                f"The run in {config.run.folder} adapts other weights than {settings.key_of('weights')} now names. "
                "Restore that, or save to a new folder."
            )
        progress, load_optimizer = manifest.progress, True
        validation_keys = [config.data.key_of(field) for field in ("validation_sets", "split")]
        if any(manifest.recipe[name] != config.by_key()[name] for name in validation_keys):
            progress.best_accuracy = None
    elif (
        config.lora.rank and (initial_weights_folder(settings).parent / RUN_RECORD).exists() and _is_checkpoint(initial)
    ):
        raise InputError(
            f"Adapters need their base for good, and {settings.weights} may be pruned by its run. Load that run's hf/, "
            "or a copy from `mm-rl convert megatron-to-hf`."
        )
    elif isinstance(initial, RunCheckpoint) and _continues(config, initial):
        progress, load_optimizer = initial.manifest.progress, not settings.fresh_optimizer
        progress.best_iteration = progress.best_accuracy = None
        progress.optimizer_steps *= load_optimizer
        progress.critic_steps *= load_optimizer and config.loss.needs_critic
        progress.draws *= not settings.fresh_random_streams
        if progress.iteration >= config.run.iterations:
            raise InputError(
                f"{settings.weights} is at iteration {progress.iteration}, and {config.run.key_of('iterations')} is "
                f"{config.run.iterations}. Raise that, or set {settings.key_of('weights_only')} to count from 0."
            )

    # Opening checks the weights, before any worker starts.
    open_critic(config, model, own_checkpoint or (initial_weights_folder(settings) if load_optimizer else None))
    for teacher in find_teachers(config):
        open_weights(teacher.weights_folder(), teacher.architecture)

    if progress.data_sizes != context.dataset.training.sizes:
        # Other data is read from its start.
        progress.data_sizes, progress.data_position = context.dataset.training.sizes, 0
        progress.unkept_streak, progress.skipped_rows = {}, {}
    return StartingPoint(progress, own_checkpoint, load_optimizer, adapters)
