"""Importance weights against hand-worked numbers."""

import numpy as np
import pytest
import torch
from support.material import recipe

from mm_rl.training.objective import Objective


class ThreeTokens:
    """The trainer finds them 1.1, 3 and 3 times as likely as the engine did."""

    def __init__(self):
        self.rollout_logprobs, self.old_logprobs = torch.full((3,), -2.0), torch.zeros(3)
        self.advantages, self.weights = torch.tensor([1.0, 1.0, -1.0]), torch.ones(3)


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
    logprobs = (torch.tensor([1.1, 3, 3]).log() - 2).requires_grad_()
    Objective(ThreeTokens(), recipe(load="unused", **keys), True)(torch.arange(3), logprobs, torch.zeros(3)).backward()
    np.testing.assert_allclose(logprobs.grad, gradient, rtol=1e-5)
