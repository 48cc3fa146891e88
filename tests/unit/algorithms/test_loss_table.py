"""Each loss of the table does what it declares."""

import pytest
import torch

from mm_rl.algorithms.losses import build_loss
from mm_rl.config.settings.learning import LossSettings
from mm_rl.config.settings.names import LOSS_NAMES

TERMS = [{}, {"kl_weight": 0.1}, {"entropy_weight": 0.1}, {"dual_clip": 2.0, "rollout_as_old": True}]


@pytest.mark.parametrize("terms", TERMS, ids=str)
@pytest.mark.parametrize("name", LOSS_NAMES)
def test_a_loss_reads_only_its_needs_and_skips_only_what_has_no_gradient(name, terms):
    settings = LossSettings(policy_loss=name, **terms)
    loss = build_loss(settings)
    values = -torch.rand(5, 4, generator=torch.Generator().manual_seed(0))
    fields = dict(zip(("old_logprobs", "ref_logprobs", "rollout_logprobs"), values, strict=False))
    fields |= {"advantages": torch.zeros(4), "samples": torch.tensor([3, 3, 1, 1])}
    outputs = values[3:].clone().requires_grad_()
    tokens = {"logprobs": outputs[0], "entropy": outputs[1]} | {field: fields[field] for field in loss.needs}

    per_token, statistics = loss(tokens)
    per_token.sum().backward()
    assert {per_token.shape, *(statistics[metric].shape for metric in loss.statistics)} == {(4,)}
    assert settings.skips_zero_advantage == (not outputs.grad.any())
