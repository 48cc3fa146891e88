"""The shared prompt in a recurrent layer: each response starts from the state in which its prompt ends."""

import numpy as np
import torch
from torch import Tensor

from mm_rl.platform.attention import Segments
from mm_rl.platform.delta_inputs import Convolution
from mm_rl.platform.delta_rule import DeltaRule, Sequences
from mm_rl.platform.upload import upload


class SharedState:
    """A packed sequence as two batches: all prompts, and then all responses. Gradients pass between them.

    A segment with more keys than queries is a response. Its other keys are its prompt, with which the last segment
    without such keys begins. A segment that no other continues counts as a prompt, with its response.
    """

    def __init__(self, segments: Segments, taps: int, device: torch.device) -> None:
        lengths, shared = segments.query_lengths, segments.key_lengths - segments.query_lengths
        starts, is_first = lengths.cumsum() - lengths, shared == 0
        prompt_of = is_first.cumsum() - 1
        prompt_starts, prompt_lengths = starts[is_first], lengths[is_first]
        prompt_lengths[prompt_of[~is_first]] = shared[~is_first]
        skipped = prompt_lengths[prompt_of] * is_first
        is_response = lengths > skipped
        prompt_of = prompt_of[is_response]
        self._prompts, self._responses = Sequences(prompt_lengths), Sequences((lengths - skipped)[is_response])

        both = Sequences(np.r_[prompt_lengths, self._responses.lengths])
        moves = np.r_[prompt_starts, (starts + skipped)[is_response]] - both.starts
        order = np.arange(total := lengths.sum()) + np.repeat(moves, both.lengths)
        places = np.r_[np.zeros_like(prompt_lengths), prompt_lengths[prompt_of]][:, None] + np.arange(1 - taps, 0)
        # Before a prompt's first token lies a row of zeros, which `convolve` appends.
        histories = np.where(places < 0, total, np.r_[prompt_starts, prompt_starts[prompt_of]][:, None] + places)
        self._convolution = Convolution(order, both.lengths, histories, device)
        self._order, self._packed_order, self._prompt_of = (
            upload(index, device) for index in (order, np.argsort(order), prompt_of)
        )

    @classmethod
    def of(cls, segments: Segments, taps: int, device: torch.device) -> "SharedState":
        """Made once for a micro-batch's layers."""
        if cls not in segments.plans:
            segments.plans[cls] = cls(segments, taps, device)
        return segments.plans[cls]

    def reorder(self, packed: Tensor) -> Tensor:
        """[T, any] -> the same, with the prompts first"""
        return packed.index_select(0, self._order)

    def convolve(self, packed: Tensor, weight: Tensor) -> Tensor:
        """[T, channels] -> the same, with the prompts first"""
        return self._convolution(torch.cat([packed, packed.new_zeros(1, packed.shape[1])]), weight)

    def recur(self, rule: DeltaRule, inputs: tuple[Tensor, Tensor, Tensor, Tensor, Tensor]) -> Tensor:
        """The rule's inputs, with the prompts first -> its output, in the packed order"""
        sizes = [int(batch.lengths.sum()) for batch in (self._prompts, self._responses)]
        query, key, value, g, beta = (part.split(sizes) for part in inputs)
        output, states = rule(query[0], key[0], value[0], g[0], beta[0], None, self._prompts)
        if sizes[1]:
            states = states.index_select(0, self._prompt_of)
            output = torch.cat([output, rule(query[1], key[1], value[1], g[1], beta[1], states, self._responses)[0]])
        return output.index_select(0, self._packed_order)
