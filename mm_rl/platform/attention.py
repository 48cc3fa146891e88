"""Variable-length attention: the description of a call, a portable kernel, the adapter of vendors' kernels, a check."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from mm_rl.errors import SelfCheckError
from mm_rl.platform.upload import upload

# SDPA on a CPU skips masked keys in blocks of 512, so at these lengths it computes nearly the whole square.
_STEPPED_LENGTHS = range(384, 1024)


@dataclass(eq=False)
class Segments:
    """Consecutive runs of queries, each attending to its own run of keys.

    Where `key_index` is given, the runs of keys are taken from `keys[key_index]`. A causal mask
    is aligned bottom-right: a segment's last query sees all of its keys.
    """

    query_lengths: np.ndarray
    key_lengths: np.ndarray
    causal: bool
    key_index: np.ndarray | None = None
    plans: dict[object, Any] = field(default_factory=dict, repr=False)
    """What each kernel derives from the lengths, cached for the other layers."""


Kernel = Callable[[Tensor, Tensor, Tensor, Segments], Tensor]
"""query [T, heads, D], key and value [T, kv_heads, D] -> [T, heads, D]"""


@dataclass
class _Bucket:
    """Segments of about one size, padded to one batch."""

    count: int
    queries: int
    keys: int
    is_causal: bool
    bias: Tensor | None  # [count, 1, queries or 1, keys]
    steps: list[Tensor] = field(default_factory=list)
    """For a causal bucket that is computed in steps: each one's bias [its queries, keys up to its last]."""


@dataclass
class _Plan:
    buckets: list[_Bucket]
    query_index: Tensor
    key_index: Tensor
    output_index: Tensor


def _plan(segments: Segments, like: Tensor) -> _Plan:
    q_lengths, k_lengths = segments.query_lengths.astype(np.int64), segments.key_lengths.astype(np.int64)
    q_starts, k_starts = np.cumsum(q_lengths) - q_lengths, np.cumsum(k_lengths) - k_lengths
    # SDPA's own causal mask is top-left, and skips half the work. Dummy queries in front of the
    # real ones make it bottom-right, which pays unless they would outnumber them.
    square = (2 * q_lengths > k_lengths) & segments.causal
    q_class = np.where(square, -1, np.ceil(2 * np.log2(np.maximum(q_lengths, 8))))
    classes = np.stack([q_class, np.ceil(3 * np.log2(k_lengths))], axis=1)
    _, bucket_of = np.unique(classes, axis=0, return_inverse=True)

    buckets, query_index, key_index = [], [], []
    output_index, outputs = np.empty(q_lengths.sum(), np.int64), 0
    for number in range(bucket_of.max() + 1):
        members = np.flatnonzero(bucket_of == number)
        q_length, k_length, is_causal = q_lengths[members, None], k_lengths[members, None], bool(square[members[0]])
        key_place = np.arange(k_length.max())[None]
        query_place = key_place - (k_length - q_length) if is_causal else np.arange(q_length.max())[None]
        real = (query_place >= 0) & (query_place < q_length)
        queries = q_starts[members, None] + query_place.clip(0, q_length - 1)
        output_index[queries[real]] = outputs + np.flatnonzero(real)
        outputs += queries.size
        query_index.append(queries.ravel())
        key_index.append((k_starts[members, None] + np.minimum(key_place, k_length - 1)).ravel())

        visible = (key_place < k_length)[:, None]
        if segments.causal and not is_causal:
            visible = visible & (key_place[:, None] <= (query_place + k_length - q_length)[:, :, None])
        bias = None
        if not is_causal and not visible.all():
            hidden = upload(~visible[:, None], like.device)
            bias = like.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
        buckets.append(_Bucket(len(members), queries.shape[1], key_place.size, is_causal, bias))
        if is_causal and like.is_cpu and key_place.size in _STEPPED_LENGTHS:
            ends = np.linspace(0, key_place.size, 4).astype(int).tolist()
            buckets[-1].steps = [
                like.new_full((b - a, b), -torch.inf).triu_(a + 1) for a, b in itertools.pairwise(ends)
            ]

    keys = np.concatenate(key_index)
    keys = keys if segments.key_index is None else segments.key_index[keys]
    indices = (np.concatenate(query_index), keys, output_index)
    return _Plan(buckets, *(upload(index, like.device) for index in indices))


def _attend_to_first(query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> Tensor:
    keys = bias.shape[1]
    return scaled_dot_product_attention(query, key[:, :, :keys], value[:, :, :keys], bias, enable_gqa=True)


def portable_attention(query: Tensor, key: Tensor, value: Tensor, segments: Segments) -> Tensor:
    """One SDPA call per size class of segments, however many segments there are."""
    if "portable" not in segments.plans:
        segments.plans["portable"] = _plan(segments, query)
    plan: _Plan = segments.plans["portable"]
    key_counts = [bucket.count * bucket.keys for bucket in plan.buckets]
    queries = query.index_select(0, plan.query_index).split([bucket.count * bucket.queries for bucket in plan.buckets])
    keys = key.index_select(0, plan.key_index).split(key_counts)
    values = value.index_select(0, plan.key_index).split(key_counts)
    outputs = []
    for bucket, *tensors in zip(plan.buckets, queries, keys, values, strict=True):
        q, k, v = (tensor.unflatten(0, (bucket.count, -1)).transpose(1, 2) for tensor in tensors)
        if bucket.steps:
            parts = zip(q.split([len(bias) for bias in bucket.steps], 2), bucket.steps, strict=True)
            output = torch.cat([_attend_to_first(part, k, v, bias).transpose(1, 2) for part, bias in parts], 1)
        else:
            output = scaled_dot_product_attention(q, k, v, bucket.bias, is_causal=bucket.is_causal, enable_gqa=True)
            output = output.transpose(1, 2)
        outputs.append(output.flatten(0, 1))
    return (torch.cat(outputs) if len(outputs) > 1 else outputs[0]).index_select(0, plan.output_index)


@dataclass(frozen=True)
class VarlenKernel:
    """Adapts a vendor's kernel, which takes cumulative lengths and a limited number of segments and tokens."""

    offsets: Callable[[np.ndarray, torch.device], Any]
    """Converts segments' lengths to the form that `attend` takes, once for all layers."""
    attend: Callable[[Tensor, Tensor, Tensor, Any, Any, bool], Tensor]
    """query, key, value, the queries' and the keys' offsets, causal"""
    max_segments: int
    max_tokens: int

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, segments: Segments) -> Tensor:
        if self not in segments.plans:
            index = None if segments.key_index is None else upload(segments.key_index, query.device)
            segments.plans[self] = index, *zip(*self._calls(segments, query.device), strict=True)
        key_index, queries, keys, offsets = segments.plans[self]
        if key_index is not None:
            key, value = key.index_select(0, key_index), value.index_select(0, key_index)
        query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
        if len(offsets) == 1:
            return self.attend(query, key, value, offsets[0][0], offsets[0][1], segments.causal)
        calls = zip(query.split(queries), key.split(keys), value.split(keys), offsets, strict=True)
        return torch.cat([self.attend(q, k, v, own[0], own[1], segments.causal) for q, k, v, own in calls])

    def _calls(self, segments: Segments, device: torch.device) -> Iterator[tuple[int, int, tuple[Any, Any]]]:
        """Each call's queries, keys and offsets. A segment has no more queries than keys, so keys decide what fits."""
        start = 0
        while start < len(segments.key_lengths):
            ends = segments.key_lengths[start : start + self.max_segments].cumsum()
            end = start + max(int(np.searchsorted(ends, self.max_tokens, side="right")), 1)
            queries, keys = segments.query_lengths[start:end], segments.key_lengths[start:end]
            yield int(queries.sum()), int(keys.sum()), (self.offsets(queries, device), self.offsets(keys, device))
            start = end


def _by_definition(query: Tensor, key: Tensor, value: Tensor, segments: Segments) -> Tensor:
    if segments.key_index is not None:
        key, value = key[segments.key_index], value[segments.key_index]
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for tensor in (key, value))
    blocks = [
        torch.ones(q, k).tril(k - q if segments.causal else k)
        for q, k in zip(segments.query_lengths.tolist(), segments.key_lengths.tolist(), strict=True)
    ]
    scores = torch.einsum("qhd,khd->hqk", query, key) * query.shape[-1] ** -0.5
    return torch.einsum("hqk,khd->qhd", (scores + torch.block_diag(*blocks).log()).softmax(-1), value)


def with_gradients(
    kernel: Kernel, segments: Segments, inputs: list[Tensor], device: torch.device | str, dtype: torch.dtype
) -> list[Tensor]:
    """Query, key, value and the output's gradient -> the output and the inputs' gradients, in fp32 on the host."""
    segments.plans.clear()
    query, key, value, cotangent = (tensor.to(device, dtype).detach().requires_grad_() for tensor in inputs)
    output = kernel(query, key, value, segments)
    gradients = torch.autograd.grad(output, (query, key, value), cotangent.detach())
    return [tensor.detach().float().cpu() for tensor in (output, *gradients)]


def check_kernel(kernel: Kernel, device: torch.device, dtype: torch.dtype) -> None:
    """Compare a kernel with the definition, forward and backward: a wrong mask alignment is silent."""
    shared = np.concatenate([np.r_[0:9], np.r_[0:9, 9:12], np.r_[0:9, 12:25]])
    generator = torch.Generator().manual_seed(0)
    for segments in (
        Segments(np.array([9, 3, 13]), np.array([9, 12, 22]), causal=True, key_index=shared),
        Segments(np.array([4, 10, 11]), np.array([4, 10, 11]), causal=False),
    ):
        inputs = [torch.randn(25, heads, 64, generator=generator).to(dtype) for heads in (4, 2, 2, 4)]
        found = torch.cat(with_gradients(kernel, segments, inputs, device, dtype), 1)
        wanted = torch.cat(with_gradients(_by_definition, segments, inputs, "cpu", torch.float32), 1)
        if not (error := (found - wanted).abs().max().item()) < (1e-3 if dtype == torch.float32 else 0.1):
            kind = "causal" if segments.causal else "bidirectional"
            raise SelfCheckError(f"The {kind} attention kernel is wrong on {device}: off by {error:.3g}.")
