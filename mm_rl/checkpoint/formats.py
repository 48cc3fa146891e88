"""Opening a folder of weights in whichever format it has."""

from pathlib import Path

from mm_rl.checkpoint.adapters import MergedWeights, find_base
from mm_rl.checkpoint.hf_format import INDEX, SINGLE_FILE, HfWeights
from mm_rl.checkpoint.megatron_format import TRACKER, MegatronWeights
from mm_rl.checkpoint.run_format import MANIFEST, RunCheckpoint
from mm_rl.checkpoint.source import WeightSource
from mm_rl.errors import InputError
from mm_rl.models.architecture import Architecture


def open_weights(folder: Path, model: Architecture) -> WeightSource:
    if (folder / MANIFEST).exists():
        checkpoint = RunCheckpoint(folder, model)
        if checkpoint.manifest.adapters is None:
            return checkpoint
        return MergedWeights(find_base(checkpoint, model, open_weights), checkpoint, model)
    if (folder / TRACKER).exists() or any(folder.glob("mp_rank_*")):
        return MegatronWeights(folder, model)
    if (folder / SINGLE_FILE).exists() or (folder / INDEX).exists():
        return HfWeights(folder, model)
    raise InputError(
        f"{folder} holds no weights: no {SINGLE_FILE} or its index, no {TRACKER} and no {MANIFEST}. "
        "Name an HF folder, a Megatron folder or one iter_* folder of a run."
    )
