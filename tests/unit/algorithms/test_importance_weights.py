"""Importance weights against hand-worked numbers."""

import numpy as np
import pytest
import torch
from support.material import recipe

from mm_rl.algorithms.losses import build_loss


@pytest.mark.parametrize(
    ("keys", "gradient"),
    [
        ({}, [-1, -1, 1]),
        ({"importance_weight_cap": 2.5}, [-1.1, -2.5, 2.5]),
        # The second is clipped. The third is not, and its ratio is truncated at 2.
        ({"use_engine_logprobs": True}, [-1.1, 0, 2]),
    ],
)
def test_importance_weights_by_hand(keys, gradient):
    # The trainer finds the tokens 1.1, 3 and 3 times as likely as the engine did.
    logprobs = (torch.tensor([1.1, 3, 3]).log() - 2).requires_grad_()
    tokens = {"logprobs": logprobs, "old_logprobs": logprobs.detach(), "rollout_logprobs": torch.full((3,), -2.0)}
    tokens |= {"advantages": torch.tensor([1.0, 1.0, -1.0]), "entropy": torch.zeros(3), "samples": torch.zeros(3)}
    build_loss(recipe(load="unused", **keys).loss)(tokens)[0].sum().backward()
    np.testing.assert_allclose(logprobs.grad, gradient, rtol=1e-5)
