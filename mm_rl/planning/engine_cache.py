"""The size of vLLM's cache for one sample, and of its steps. Sizes are one rank's, with `width` bytes a value."""

import math

from mm_rl.config.settings.rollout import EngineSettings
from mm_rl.models.architecture import TransformerSpec

_FP32 = 4
# The largest multiple to which a back end rounds its blocks.
_BLOCK_STEP = 128


def _token_bytes(decoder: TransformerSpec, tp: int, width: int) -> int:
    """One layer's key and value. With more ranks than key/value heads, each still holds a whole head."""
    return 2 * max(decoder.kv_heads // tp, 1) * decoder.head_dim * width


def state_block(decoder: TransformerSpec, tp: int, width: int, platform: str) -> int:
    """The tokens of a cache block, which vLLM makes large enough to hold a delta net's state instead. 0 without one."""
    if (net := decoder.delta_net) is None:
        return 0
    recurrent, convolution = _FP32 * net.state_size, width * (net.taps - 1) * sum(net.convolved)
    # vllm-ascend makes a block's keys alone as large as the recurrent state, and keeps the convolution's apart.
    state = 2 * recurrent if platform == "ascend" else recurrent + convolution
    return math.ceil(state / tp / _token_bytes(decoder, tp, width) / _BLOCK_STEP) * _BLOCK_STEP


def sample_cache(decoder: TransformerSpec, length: int, tp: int, width: int, platform: str) -> int:
    """The most bytes that a sample of so many tokens holds."""
    if not (block := state_block(decoder, tp, width, platform)):
        return decoder.layers * length * _token_bytes(decoder, tp, width)
    # vLLM pads the layers of each kind to equal groups.
    counts = decoder.attention_layers, decoder.layers - decoder.attention_layers
    attention, recurrent = (math.ceil(count / min(counts)) * min(counts) for count in counts)
    # A state is held twice while it moves to the next block.
    return (attention * math.ceil(length / block) + 2 * recurrent) * block * _token_bytes(decoder, tp, width)


def step_tokens(settings: EngineSettings, decoder: TransformerSpec, tp: int, width: int, platform: str) -> int:
    """The tokens of an engine step. With states, prompts advance by whole blocks, which must fit beside decoding."""
    block = state_block(decoder, tp, width, platform)
    return settings.max_batched_tokens or max(2048, settings.max_sequences, 2 * block)
