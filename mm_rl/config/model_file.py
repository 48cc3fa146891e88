"""Model files: `configs/model/*.yaml`, or MindSpeed's JSON, which has the same keys."""

import difflib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from mm_rl.config.checks import refuse
from mm_rl.config.files import read_mapping
from mm_rl.config.inert import NO_DROPOUT
from mm_rl.config.settings.declaration import ACTOR
from mm_rl.errors import InputError

DECODER, TOWER, PROJECTOR = "text_decoder.", "image_encoder.vision_encoder.", "image_encoder.vision_projector."

# Sizes that must agree with the HF config, and where the architecture keeps each.
SIZES = {
    DECODER + "num_layers": "decoder.layers",
    DECODER + "hidden_size": "decoder.hidden",
    DECODER + "ffn_hidden_size": "decoder.ffn",
    DECODER + "num_attention_heads": "decoder.heads",
    DECODER + "num_query_groups": "decoder.kv_heads",
    DECODER + "kv_channels": "decoder.head_dim",
    DECODER + "num_experts": "decoder.experts.count",
    DECODER + "moe_router_topk": "decoder.experts.top_k",
    DECODER + "moe_ffn_hidden_size": "decoder.experts.ffn",
    DECODER + "moe_shared_expert_intermediate_size": "decoder.experts.shared_ffn",
    DECODER + "linear_num_key_heads": "decoder.delta_net.key_heads",
    DECODER + "linear_num_value_heads": "decoder.delta_net.value_heads",
    DECODER + "vocab_size": "vocabulary",
    DECODER + "untie_embeddings_and_output_weights": "untied",
    DECODER + "rope_theta": "rope_theta",
    DECODER + "mrope_section": "mrope_section",
    TOWER + "num_layers": "tower.layers",
    TOWER + "hidden_size": "tower.hidden",
    TOWER + "ffn_hidden_size": "tower.ffn",
    TOWER + "intermediate_size": "tower.ffn",
    TOWER + "num_attention_heads": "tower.heads",
    TOWER + "patch_size": "patch",
    TOWER + "spatial_merge_size": "merge",
    TOWER + "temporal_patch_size": "frames",
    TOWER + "window_attn_size": "window",
    TOWER + "fullatt_block_indexes": "full_attention_layers",
    PROJECTOR + "input_size": "tower.hidden",
    PROJECTOR + "hidden_size": "decoder.hidden",
}
_RECOMPUTE = ("recompute_granularity", "recompute_method", "recompute_num_layers")
_DEFAULTS = {
    TOWER + "freeze": ACTOR + "freeze_vision_tower",
    PROJECTOR + "freeze": ACTOR + "freeze_projector",
    DECODER + "pipeline_num_layers": ACTOR + "pipeline_num_layers",
    **{DECODER + name: ACTOR + name for name in _RECOMPUTE},
}
# The other keys of MindSpeed's files. The HF config or the recipe decides what they describe.
_DESCRIPTIVE = frozenset(
    """model_id img_context_token_id image_token_id video_token_id vision_start_token_id text_encoder video_encoder
    normalization layernorm_epsilon bf16 fp16 params_dtype seq_length max_position_embeddings rope_theta
    position_embedding_type mrope_section rope_scaling activation_func init_method_std attention_dropout
    hidden_dropout add_bias_linear add_qkv_bias disable_bias_linear gated_linear_unit group_query_attention
    attention_softmax_in_fp32 parallel_output use_fused_rotary_pos_emb use_remove_padding in_channels
    spatial_merge_size temporal_patch_size window_attn_size fullatt_block_indexes tokens_per_second
    attention_mask_type post_layer_norm llm_hidden_size bias_activation_fusion num_layers ffn_hidden_size
    pipeline_num_layers""".split()  # noqa: SIM905
)


@dataclass(frozen=True)
class ModelFile:
    defaults: dict[str, Any]
    """By recipe key. They apply where the recipe is silent."""
    sizes: dict[str, Any]
    """By the keys of `SIZES`."""
    inert: list[str]
    warnings: list[str]
    """For each inert key whose value asks for something that the run does not do."""


def _flatten(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        if isinstance(value, dict) and name != "rope_scaling":
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _why_not_applied(leaf: str, value: Any) -> str | None:
    if leaf.endswith("_dropout") and value:
        return NO_DROPOUT
    if leaf == "fp16" and value:
        return "training is in bf16 or fp32"
    if leaf == "rope_scaling" and isinstance(value, dict) and value.get("factor", 1) != 1:
        return "only the HF config can scale the rotary embedding"
    return None


def read_model_file(path: str) -> ModelFile:
    flat = dict(_flatten(read_mapping(path, "model file (the key `model`)")))
    acting = [*SIZES, *_DEFAULTS]
    inert = [name for name in flat if name not in acting]
    problems, warnings = list[str](), []
    for name in inert:
        section, dot, leaf = name.rpartition(".")
        if leaf not in _DESCRIPTIVE or section + dot not in ("", DECODER, TOWER, PROJECTOR):
            nearest = difflib.get_close_matches(name[:80], acting, n=1, cutoff=0) if len(problems) < 10 else []
            guess = "".join(f" Did you mean {known}?" for known in nearest)
            problems.append(f"Unknown key {name} in the model file {path}.{guess}")
        elif why := _why_not_applied(leaf, flat[name]):
            warnings.append(f"{name}: {flat[name]} in the model file {path} is not applied: {why}.")
    refuse(problems)
    tower_stages = flat.get(TOWER + "pipeline_num_layers")
    if isinstance(tower_stages, list) and any(tower_stages[1:]):
        raise InputError(
            f"{TOWER}pipeline_num_layers in {path} spreads the tower over stages, but it always runs on the first. "
            "Remove that key; a checkpoint split that way still loads."
        )
    # As in MindSpeed, a model file that does not mention it trains the projector.
    defaults = {ACTOR + "freeze_projector": False} | {_DEFAULTS[name]: flat[name] for name in flat if name in _DEFAULTS}
    sizes = {name: flat[name] for name in flat if name in SIZES and flat[name] is not None}
    return ModelFile(defaults, sizes, inert, warnings)
