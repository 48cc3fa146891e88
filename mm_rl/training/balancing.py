"""The routers' losses over an optimizer step: each token's weight in them, and their metrics.

A sample's tokens are its prompt and its response's inputs. A shared prompt counts once for each sample behind it, and
padding never, so that neither the packing nor the layout changes a token's weight.
"""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from mm_rl.batching.packing import Packed
from mm_rl.config.settings.model import ModelSettings
from mm_rl.models.architecture import TransformerSpec
from mm_rl.models.layers.blocks import own_tokens
from mm_rl.models.layers.router_loss import RouterLoss
from mm_rl.platform.upload import upload


def _samples(packed: Packed) -> tuple[np.ndarray, np.ndarray]:
    """[samples, runs], which is 1 for a sample's prompt and response, and the runs' lengths, the padding's last."""
    runs, prompt, pairs = list(packed.token_runs()), 0, []
    for number, run in enumerate(runs):
        if run.sample is None:
            prompt = number
        else:
            pairs.append((prompt, number))
    members = np.zeros((len(pairs), len(runs) + 1), np.int64)
    np.put_along_axis(members, np.array(pairs, np.int64).reshape(-1, 2), 1, axis=1)
    lengths = [run.length for run in runs]
    return members, np.array([*lengths, len(packed.token_ids) - sum(lengths)])


class Balancing:
    """All ranks call `begin_step`, `counting` and `statistics` together."""

    def __init__(self, settings: ModelSettings, decoder: TransformerSpec, layers: slice, device: torch.device) -> None:
        assert decoder.experts
        self._kind, self._top_k = settings.balancing, decoder.experts.top_k
        self._layers, self._device = layers, device
        self._group = parallel_state.get_tensor_and_context_parallel_group()
        # Megatron averages the gradients over these ranks, and the weights already hold the denominator.
        copies = parallel_state.get_data_parallel_world_size(with_context_parallel=True)
        self._coefficients = copies * torch.tensor(settings.router_loss_weights, device=device)
        self._load = torch.zeros(decoder.layers, decoder.experts.count, dtype=torch.int64, device=device)
        self._sums = torch.zeros(decoder.layers, 2, device=device)
        self._steps, self._is_counting = 0, False
        self._shares: Tensor | None = None

    @property
    def needs_counts(self) -> bool:
        """Whether a pass inside `counting` must precede each training pass."""
        return self._kind == "global_aux_loss"

    def begin_step(self, micro_batches: Sequence[Packed]) -> None:
        sizes = np.concatenate([members @ lengths for members, lengths in map(_samples, micro_batches)])
        totals = torch.tensor([len(sizes), sizes.sum()], device=self._device)
        dist.all_reduce(totals, group=parallel_state.get_data_parallel_group())
        self._samples, self._tokens = totals.clamp(min=1).tolist()
        self._steps += 1

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        """The routes of the passes in here are those of the whole mini-batch."""
        self._load.zero_()
        self._is_counting = True
        yield
        self._is_counting = False
        dist.all_reduce(self._load)
        self._shares = self._load[self._layers].float() / (self._tokens * self._top_k)

    def count(self, packed: Packed, used: Tensor) -> None:
        """`used` is a pass's experts [this rank's tokens, this stage's layers, top_k]."""
        if self._is_counting:
            members, lengths = _samples(packed)
            by_layer = used.transpose(0, 1).flatten(1).long()
            copies = self._own(members.sum(0), lengths)[:, None].expand(-1, self._top_k).flatten()
            self._load[self._layers].scatter_add_(1, by_layer, copies.expand_as(by_layer))

    def loss(self, packed: Packed) -> RouterLoss:
        members, lengths = _samples(packed)
        # A scope is the tokens that should be in balance among themselves: a sample, or the micro-batch.
        scopes = members if self._kind == "seq_aux_loss" else members.sum(0, keepdims=True)
        sizes = np.maximum(scopes @ lengths, 1).astype(np.float64)
        weights = 1 / self._samples if self._kind == "seq_aux_loss" else sizes / self._tokens
        pair_weights = scopes.T * (weights / (sizes**2 * self._top_k)) @ scopes
        return RouterLoss(
            runs=self._own(np.arange(len(lengths)), lengths),
            token_weights=upload((members.sum(0) / self._tokens).astype(np.float32), self._device),
            pair_weights=upload(pair_weights.astype(np.float32), self._device),
            shares=self._shares,
            group=self._group,
            coefficients=self._coefficients,
            values=torch.zeros_like(self._sums[self._layers]),
        )

    def add(self, loss: RouterLoss) -> None:
        """Adds a micro-batch's losses to the statistics, after its forward pass."""
        self._sums[self._layers] += loss.values

    def statistics(self) -> dict[str, float]:
        """The losses without their coefficients, as means over the layers and steps."""
        means = self._sums.mean(0) / max(self._steps, 1)
        dist.all_reduce(means)
        return dict(zip(("moe/aux_loss", "moe/z_loss"), means.tolist(), strict=True))

    def forget(self) -> None:
        self._sums.zero_()
        self._steps = 0

    def _own(self, by_run: np.ndarray, lengths: np.ndarray) -> Tensor:
        """A value for each run -> its value for each of this rank's tokens"""
        by_token = np.repeat(by_run, lengths)
        return upload(by_token[own_tokens(len(by_token), self._group)], self._device)
