"""The gated delta rule over sequences of unequal lengths: a portable kernel, and flash-linear-attention's.

For each token, a head's state S [key, value] becomes exp(g) S, and then S + beta k (v - S^T k)^T. The output is S^T q.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mm_rl.platform.upload import upload

_CHUNK = 64
_EPS = 1e-6


@dataclass(eq=False)
class Sequences:
    """Consecutive runs of tokens, none of them empty, each with a state of its own."""

    lengths: np.ndarray
    plans: dict[str, Any] = field(default_factory=dict, repr=False)
    """What each kernel derives from the lengths, cached for the other layers."""

    @property
    def starts(self) -> np.ndarray:
        return self.lengths.cumsum() - self.lengths


DeltaRule = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor | None, Sequences], tuple[Tensor, Tensor]]
"""query and key [T, key heads, K], value [T, heads, V], g in fp32 and beta [T, heads], and the first states or None
-> the output [T, heads, V], and the last states. States are fp32 [sequences, heads, K, V].

The kernel scales each query and key to length 1, and the query also by K ** -0.5.
"""


class _Chunks:
    """Each sequence, cut into padded chunks. All first chunks come first, longest sequence first, and so on.

    A step of the recurrence is therefore one slice of the chunks, and its states are the first of the step before.
    """

    def __init__(self, sequences: Sequences, device: torch.device) -> None:
        lengths = sequences.lengths
        self.size = min(_CHUNK, 1 << (int(lengths.max()) - 1).bit_length())
        counts = -(-lengths // self.size)
        order = np.argsort(-counts, kind="stable")
        step, rank = np.nonzero(np.arange(counts.max())[:, None] < counts[order])
        places, length = step[:, None] * self.size + np.arange(self.size), lengths[order[rank], None]
        real, tokens = places < length, sequences.starts[order[rank], None] + np.minimum(places, length - 1)
        outputs = np.empty(lengths.sum(), np.int64)
        outputs[tokens[real]] = np.flatnonzero(real)
        self.per_step: list[int] = np.bincount(step).tolist()
        self.tokens, self.real, self.outputs, self.order, self.ranks = (
            upload(index, device) for index in (tokens.ravel(), real[:, None, None], outputs, order, np.argsort(order))
        )

    def of(self, heads: Tensor, key_heads: int) -> Tensor:
        """[T, heads, D] -> fp32 [chunks, key heads, heads per key head, chunk size, D]"""
        chunks = heads.index_select(0, self.tokens).unflatten(0, (-1, self.size)).transpose(1, 2)
        return chunks.contiguous().float().unflatten(1, (key_heads, -1))


@functools.cache
def _corners(size: int, device: torch.device) -> Tensor:
    """For blocks of 2, 4, ... `size` on the diagonal, a mask of their lower left quarters."""
    row, column = np.indices((size, size))
    halves = 2 ** np.arange(size.bit_length() - 1)[:, None, None]
    return upload(((row > column) & ((row ^ column) // halves == 1)).astype(np.float32), device)


class _UnitLowerInverse(torch.autograd.Function):
    """(I + A)^-1 for the part A of a matrix below its diagonal, by matrix products alone, which every device has."""

    @staticmethod
    def forward(ctx: Any, lower: Tensor) -> Tensor:
        inverse = torch.eye(lower.shape[-1], device=lower.device).expand_as(lower)
        for level, corner in enumerate(_corners(lower.shape[-1], lower.device)):
            # The inverse of [[P, 0], [C, Q]] has -Q^-1 C P^-1 in the place of C.
            inverse = inverse - (inverse @ (lower * corner) @ inverse if level else lower * corner)
        ctx.save_for_backward(inverse)
        return inverse

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (inverse,) = ctx.saved_tensors
        return (inverse.mT @ gradient @ inverse.mT).neg_().tril_(-1)


def _unit_length(heads: Tensor) -> Tensor:
    return heads * (heads.square().sum(-1, keepdim=True) + _EPS).rsqrt()


def portable_delta_rule(
    query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, states: Tensor | None, sequences: Sequences
) -> tuple[Tensor, Tensor]:
    """Matrix products within all chunks at once, and one step for each chunk of the longest sequence."""
    if "portable" not in sequences.plans:
        sequences.plans["portable"] = _Chunks(sequences, query.device)
    chunks: _Chunks = sequences.plans["portable"]
    dtype, (_, key_heads, key_size), (_, heads, value_size) = value.dtype, query.shape, value.shape
    query, key = (_unit_length(chunks.of(part, key_heads)) for part in (query, key))
    # With both at zero, a padding token leaves the state as it is.
    g, beta = (chunks.of(part[..., None], key_heads)[..., 0] * chunks.real for part in (g, beta))

    g = g.cumsum(-1)
    # How much of the chunk's first state is left at each token, and how much of each earlier token's update.
    left, decay = g.exp(), (g[..., None] - g[..., None, :]).tril().exp()
    # A token's update is its value less what the state holds for its key, which includes the chunk's earlier updates.
    solved = _UnitLowerInverse.apply(key @ key.mT * decay * beta[..., None]) * beta[..., None, :]
    parts = (
        solved @ chunks.of(value, key_heads),
        (solved * left[..., None, :]) @ key,
        (key * decay[..., -1, :, None]).mT,
        left[..., -1, None, None],
    )
    if states is None:
        states = g.new_zeros(len(chunks.order), heads, key_size, value_size)
    else:
        states = states.index_select(0, chunks.order)
    first, updates, last = _recur(states.flatten(0, 1), parts, [count * heads for count in chunks.per_step])

    first, updates = (part.unflatten(0, g.shape[:3]) for part in (first, updates))
    output = (query * left[..., None]) @ first + ((query @ key.mT).tril() * decay) @ updates
    output = (output * key_size**-0.5).to(dtype).flatten(1, 2).transpose(1, 2).flatten(0, 1)
    return output.index_select(0, chunks.outputs), last.unflatten(0, (-1, heads)).index_select(0, chunks.ranks)


def _recur(state: Tensor, parts: tuple[Tensor, ...], per_step: list[int]) -> tuple[Tensor, Tensor, Tensor]:
    """Each chunk's first state and its tokens' updates, and each sequence's last state. Heads are in the batch."""
    first, updates, last = [], [], []
    for values, reading, writing, left in zip(*(part.flatten(0, 2).split(per_step) for part in parts), strict=True):
        if len(values) < len(state):
            state, finished = state.split([len(values), len(state) - len(values)])
            last.append(finished)
        first.append(state)
        updates.append(torch.baddbmm(values, reading, state, alpha=-1))
        state = torch.baddbmm(state * left, writing, updates[-1])
    return torch.cat(first), torch.cat(updates), torch.cat([state, *reversed(last)])


def fla_delta_rule(
    query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, states: Tensor | None, sequences: Sequences
) -> tuple[Tensor, Tensor]:
    """The package is optional. Without it, this kernel fails the start-up check."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    if "fla" not in sequences.plans:
        # It caches its own indices by the identity of these. The copy on the host saves it a wait for the device.
        offsets = torch.from_numpy(np.r_[0, sequences.lengths.cumsum()])
        sequences.plans["fla"] = {"cu_seqlens": upload(offsets, query.device), "cu_seqlens_cpu": offsets}
    if (copies := value.shape[1] // key.shape[1]) > 1:
        query, key = query.repeat_interleave(copies, 1), key.repeat_interleave(copies, 1)
    output, states = chunk_gated_delta_rule(
        query[None],
        key[None],
        value[None],
        g=g[None],
        beta=beta[None],
        initial_state=states,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        **sequences.plans["fla"],
    )
    return output[0], states
