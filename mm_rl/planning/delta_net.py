"""The bytes that a gated delta net holds in a pass, with the portable kernel."""

from collections.abc import Sequence

from mm_rl.models.delta_net import DeltaNet
from mm_rl.planning.fullest import Fullest

_FP32, _CHUNK = 4, 64


def rule_calls(batch: Fullest) -> tuple[list[int], ...]:
    """The lengths of the sequences in each call of the delta rule: the prompts, and then the responses."""
    prompts, responses = [], []
    for group in batch.groups:
        inputs = [length - 1 for length in group.response_lengths]
        is_shared = any(inputs[1:])
        prompts.append(group.prompt_length + (0 if is_shared else sum(inputs)))
        responses += [count for count in inputs if count and is_shared]
    return tuple(lengths for lengths in (prompts, responses) if lengths)


class DeltaNetBytes:
    """`ranks` is the number of TP and CP ranks, each of which has some of the heads for all tokens."""

    def __init__(self, net: DeltaNet, calls: Sequence[Sequence[int]], width: int, ranks: int) -> None:
        tokens, key, value = sum(map(sum, calls)) / ranks, net.key_dim, net.value_dim
        channels, outputs = width * tokens * sum(net.convolved), tokens * net.value_heads * value
        self.saved = width * (tokens * sum(net.projected) + outputs)
        """Its two projections' tensors. Everything between them is computed again in the backward pass."""
        kept, passing, without_gradients = [0.0], [0.0], [0.0]
        for lengths in calls:
            chunk = min(_CHUNK, 1 << (max(lengths) - 1).bit_length())
            padded = _FP32 * sum(-(-length // chunk) * chunk for length in lengths) / ranks
            # Each chunk's first state, apart and joined. Each sequence's first state and its last, twice.
            states = net.state_size * (2 * padded / chunk + 3 * _FP32 * len(lengths) / ranks)
            per_key_head, per_head = 4 * key + 2 * chunk, 4 * key + 3 * value + 6 * chunk
            kept.append(states + padded * (net.key_heads * per_key_head + net.value_heads * per_head))
            passing.append(padded * net.value_heads * 3 * value)
            at_once = net.key_heads * 2 * key + net.value_heads * (2 * key + 3 * value + 2 * chunk)
            without_gradients.append(states + padded * at_once)
        self.recomputed = 3 * channels + sum(kept) + max(*passing, 7 * _FP32 * outputs)
        """The most that its backward pass adds to `saved`."""
        self.forward = self.saved + channels + max(2 * channels, *without_gradients)
        """The most in use at once without gradients."""
