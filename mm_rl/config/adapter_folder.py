"""The LoRA settings that a PEFT adapter's folder implies."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any

from mm_rl.config.files import user_path
from mm_rl.config.settings.model import LoraSettings
from mm_rl.errors import InputError

SETTINGS_FILE, TENSOR_FILE, TENSOR_PREFIX = "adapter_config.json", "adapter_model.safetensors", "base_model.model."
_FACTOR = re.compile(re.escape(TENSOR_PREFIX) + r"(.+)\.lora_[AB]\.weight")
# PEFT's options that change what an adapter computes.
_VARIANTS = (
    "use_dora", "use_qalora", "rank_pattern", "alpha_pattern", "modules_to_save", "layer_replication", "lora_bias",
    "target_parameters", "trainable_token_indices", "alora_invocation_tokens",
)  # fmt: skip


def adapter_defaults(values: Mapping[str, Any]) -> dict[str, Any]:
    """Rank, alpha and targets by recipe key. An absent folder gives none, and is refused when training needs it."""
    key, name = LoraSettings.key_of("adapter"), values.get(LoraSettings.key_of("adapter"))
    if not name or not (folder := user_path(str(name))).is_dir():
        return {}
    from safetensors import SafetensorError, safe_open

    try:
        settings = json.loads((folder / SETTINGS_FILE).read_bytes())
        rank, alpha = int(settings["r"]), float(settings["lora_alpha"])
        alpha *= math.sqrt(rank) if settings.get("use_rslora") else 1
        with safe_open(folder / TENSOR_FILE, "numpy") as file:
            factors = {tensor: _FACTOR.fullmatch(tensor) for tensor in sorted(file.keys())}
    except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
        raise InputError(
            f"{key}: {name} is not a LoRA adapter as PEFT saves it, with {SETTINGS_FILE} and {TENSOR_FILE} ({error})."
        ) from None
    variants = [option for option in _VARIANTS if settings.get(option)]
    variants += [tensor for tensor, factor in factors.items() if not factor][:1]
    # These initialisations also change the base weights.
    if re.match("pissa|olora|loftq|corda", start := str(settings.get("init_lora_weights"))):
        variants.append(start)
    if variants:
        raise InputError(
            f"{key}: {name} is not plain LoRA: it has {', '.join(variants)}. Merge it with PEFT, and load the result."
        )
    found = {LoraSettings.key_of("rank"): rank, LoraSettings.key_of("alpha"): alpha}
    for own, value in found.items():
        if str(values.get(own, value)).removesuffix(".0") != str(value).removesuffix(".0"):
            raise InputError(f"{own} is {values[own]}, but the adapter in {name} has {value:g}. Remove that key.")
    modules = dict.fromkeys(factor[1] for factor in factors.values() if factor)
    return found | {LoraSettings.key_of("targets"): list(modules)}
