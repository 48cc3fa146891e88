"""Patches for models with gated delta net layers. Each public function is one patch, and all but the last a CPU's."""

import ctypes
import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mm_rl.platform.delta_inputs import Convolution, rule_inputs
from mm_rl.platform.delta_rule import Sequences, portable_delta_rule


def _advance(layer: Any, slots: Tensor, started: Tensor, lengths: np.ndarray, inputs: list[Tensor]) -> Tensor:
    """Runs sequences on from the states in their slots, or from zero unless `started`, and stores their last states."""
    from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

    (mixed, b, a), (histories, states) = inputs, layer.kv_cache
    histories, states = histories.mT if is_conv_state_dim_first() else histories, states.mT
    count, before = len(slots), histories.shape[1]
    rows = torch.cat([mixed, histories[slots].where(started[:, None, None], 0).flatten(0, 1).to(mixed.dtype)])
    earlier = np.arange(len(mixed), len(rows)).reshape(count, before)
    convolution = Convolution(np.arange(len(mixed)), lengths, earlier, mixed.device)
    last_rows = convolution.rows[(lengths + before).cumsum()[:, None] + np.arange(-before, 0)]
    histories[slots] = rows[last_rows].to(histories.dtype)

    convolved = convolution(rows, layer.conv1d.weight)
    parts = rule_inputs(convolved, b, a, layer.A_log, layer.dt_bias, layer.head_k_dim, layer.head_v_dim)
    first = states[slots].where(started[:, None, None, None], 0).float()
    output, last = portable_delta_rule(*parts, first, Sequences(lengths))
    states[slots] = last.to(states.dtype)
    return output


@functools.cache
def plain_cpu_delta_net() -> None:
    """The back end's delta net takes only bf16. On a CPU with AMX it needs a repacked convolution, which the weight
    sync could not verify. The actor's portable kernel replaces it.
    """
    from vllm.forward_context import get_forward_context
    from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention
    from vllm.utils.torch_utils import LayerNameType, _resolve_layer_name

    # vLLM makes an operator of it, from these annotations.
    def core(mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor, layer_name: LayerNameType) -> None:
        context = get_forward_context()
        if context.attn_metadata is None:
            return
        layer = context.no_compile_layers[_resolve_layer_name(layer_name)]
        step = context.attn_metadata[layer.prefix]
        offsets, slots = step.non_spec_query_start_loc.numpy(), step.non_spec_state_indices_tensor.long()
        started = step.has_initial_state if step.num_prefills else torch.ones_like(slots, dtype=torch.bool)
        # Decoding sequences come first. Apart from the others, they are not padded to a chunk.
        for first, end in ((0, step.num_decodes), (step.num_decodes, step.num_decodes + step.num_prefills)):
            if first < end:
                tokens, lengths = slice(offsets[first], offsets[end]), np.diff(offsets[first : end + 1]).astype(int)
                inputs = [part[tokens] for part in (mixed_qkv, b, a)]
                core_attn_out[tokens] = _advance(layer, slots[first:end], started[first:end], lengths, inputs)

    gdn_attention.cpu_gdn_attention_core = core


@functools.cache
def keep_chunked_prefill() -> None:
    """On a CPU with AMX, vLLM turns off the prefix cache and chunked prefill for its own delta net kernel's sake.

    A prompt longer than a step's tokens would then never be scheduled.
    """
    from vllm.platforms.cpu import CpuPlatform

    update = CpuPlatform.check_and_update_config

    def update_and_keep(config: Any) -> None:
        kept = config.cache_config.enable_prefix_caching, config.scheduler_config.enable_chunked_prefill
        update(config)
        if config.model_config and config.model_config.is_hybrid:
            config.cache_config.enable_prefix_caching, config.scheduler_config.enable_chunked_prefill = kept

    CpuPlatform.check_and_update_config = staticmethod(update_and_keep)


@functools.cache
def copy_states_on_host() -> None:
    """The prefix cache copies recurrent states between blocks with a Triton kernel, which a CPU cannot run."""
    from vllm.v1.worker import mamba_utils

    def copy(sources: Tensor, targets: Tensor, sizes: Tensor) -> None:
        for source, target, size in zip(sources.tolist(), targets.tolist(), sizes.tolist(), strict=True):
            ctypes.memmove(target, source, size)

    mamba_utils.batch_memcpy = copy


def whole_block_of_images(scheduler: Any) -> None:
    """With recurrent states a prompt advances only by whole blocks, and vLLM stops it before an image that the
    encoder has no room for. A block with two such images would wait for ever. Here the encoder makes room for a block.
    """
    schedule, cache = scheduler._try_schedule_encoder_inputs, scheduler.encoder_cache_manager

    def schedule_a_block(request: Any, computed: int, wanted: int, budget: int, **options: Any) -> Any:
        result = schedule(request, computed, wanted, budget, **options)
        tokens = min(wanted, scheduler.cache_config.block_size)
        # If other requests use the encoder in this step, this one can wait for the next.
        if result[1] >= tokens or budget < scheduler.max_num_encoder_input_tokens:
            return result
        places = (image.mm_position for image in request.mm_features)
        needed = sum(place.get_num_embeds() for place in places if -place.length < place.offset - computed < tokens)
        missing = max(needed - cache.num_freeable_slots, 0)
        cache.cache_size += missing
        cache.num_free_slots += missing
        cache.num_freeable_slots += missing
        return schedule(request, computed, tokens, needed, **options)

    if scheduler.need_mamba_block_aligned_split:
        scheduler._try_schedule_encoder_inputs = schedule_a_block
