"""The steps of a gated delta net before its rule, which the actor and the engine on a CPU share."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from mm_rl.platform.upload import upload


class Convolution:
    """A causal convolution of each channel over several sequences, in one call, followed by SiLU."""

    def __init__(self, tokens: np.ndarray, lengths: np.ndarray, histories: np.ndarray, device: torch.device) -> None:
        """`tokens` are the rows of all sequences in turn, and `histories` [sequences, taps - 1] those before each."""
        before = histories.shape[1]
        self.rows = np.insert(tokens, np.repeat(lengths.cumsum() - lengths, before), histories.ravel())
        """Each sequence behind its history."""
        outputs = np.arange(len(tokens)) + before * np.repeat(np.arange(len(lengths)), lengths)
        self._rows, self._outputs = upload(self.rows, device), upload(outputs, device)

    def __call__(self, rows: Tensor, weight: Tensor) -> Tensor:
        """rows [any, channels], weight [channels, 1, taps] -> [tokens, channels]"""
        convolved = functional.conv1d(rows.index_select(0, self._rows).T[None], weight, groups=len(weight))
        return functional.silu(convolved[0].T.contiguous().index_select(0, self._outputs))


def rule_inputs(
    convolved: Tensor, b: Tensor, a: Tensor, a_log: Tensor, dt_bias: Tensor, key_size: int, value_size: int
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """convolved [T, all q, all k, all v], b and a [T, heads] -> a `DeltaRule`'s query, key, value, g and beta"""
    values = len(a_log) * value_size
    query, key, value = convolved.split([(convolved.shape[1] - values) // 2] * 2 + [values], 1)
    g = -a_log.float().exp() * functional.softplus(a.float() + dt_bias.float())
    query, key = query.unflatten(1, (-1, key_size)), key.unflatten(1, (-1, key_size))
    return query, key, value.unflatten(1, (-1, value_size)), g, b.sigmoid()
