"""GAE, the value loss and the terms of distillation, against values worked out by hand."""

import math

import pytest
import torch

from mm_rl.algorithms.distillation import DistillationLoss
from mm_rl.algorithms.gae import ValueLoss, gae
from mm_rl.algorithms.losses import build_loss
from mm_rl.config.settings.distillation import DistillationSettings
from mm_rl.config.settings.learning import LossSettings


def test_gae_stops_at_each_samples_end():
    rewards, values = torch.tensor([0, 1, 2, 0, 0, 1.0]), torch.tensor([0.5, 0.8, 0.5, 0, 0, 0.0])
    samples = torch.tensor([0, 0, 1, 2, 2, 2])
    advantages = gae(rewards, values, samples, gamma=1, lam=0.5)
    assert advantages.tolist() == pytest.approx([0.4, 0.2, 1.5, 0.25, 0.5, 1])
    assert (advantages + values)[:2].tolist() == pytest.approx([0.9, 1])
    # δ = 0.9 x 0.8 - 0.5 = 0.22, and 0.2.
    assert gae(rewards, values, samples, gamma=0.9, lam=0.5)[0] == pytest.approx(0.22 + 0.45 * 0.2)


def test_the_value_loss_is_clipped_and_leaves_out_responses_without_a_score():
    values = torch.tensor([0.9, 0.6, -0.8, 0.6], requires_grad=True)
    fields = {"old_values": torch.full((4,), 0.2), "returns": torch.ones(4), "scored": torch.tensor([1.0, 1, 1, 0])}
    loss, statistics = ValueLoss(clip=0.5)({"values": values} | fields)
    assert loss.tolist() == pytest.approx([0.045, 0.08, 1.62, 0])
    assert torch.autograd.grad(loss.sum(), values)[0].tolist() == pytest.approx([0, -0.4, -1.8, 0])
    assert statistics["critic/vf_clipfrac"].tolist() == [1, 0, 0, 0]


def distilled(old=0.5, teacher=0.25, top=(0.3, 0.3), task=None, **settings):
    """One token's loss at p = 0.5 with a task advantage of 1, and its derivatives by log p and the top log-probs."""
    settings, task = DistillationSettings(**{"weights": "teacher", "with_rewards": False} | settings), task or {}
    logprobs, top_logprobs = (torch.tensor([p]).log().requires_grad_() for p in (0.5, top))
    probabilities = {"old_logprobs": old, "rollout_logprobs": old, "teacher_logprobs": teacher}
    fields = {
        name: torch.tensor([p]).log() for name, p in (probabilities | {"teacher_top_logprobs": (0.6, 0.3)}).items()
    }
    fields |= {"advantages": torch.ones(1), "samples": torch.zeros(1)}
    loss = DistillationLoss(settings, build_loss(LossSettings(**task)), LossSettings(**task), stale=False)
    outputs = {"logprobs": logprobs, "top_logprobs": top_logprobs, "entropy": torch.full((1,), 2.0)}
    value, statistics = loss(outputs | {name: fields[name] for name in loss.needs})
    assert statistics.keys() >= loss.statistics.keys()
    gradients = torch.autograd.grad(value, (logprobs, top_logprobs), materialize_grads=True)
    return value.item(), gradients[0].item(), *gradients[1][0].tolist()


D = math.log(2)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"mode": "k2"}, (0.240, D)),
        ({"mode": "mse"}, (0.240, D)),
        ({"mode": "abs"}, (0.693, 1)),
        ({"mode": "k3"}, (0.193, 0.5)),
        ({"mode": "k3", "most_divergence": 0.1}, (0.1, 0)),
        ({"mode": "forward_kl_topk"}, (0.416, 0, -0.6, -0.3)),
        ({"mode": "forward_kl_topk", "top": (0.65, 0.35)}, (0, 0, 0, 0)),
        # With log-probs from -1: 0.6 x (log 0.6 + 1), and 0 for the second token.
        ({"mode": "forward_kl_topk", "least_logprob": -1}, (0.6 * (math.log(0.6) + 1), 0, 0, 0)),
        ({"mode": "k1", "as_advantage": True}, (0.693, D)),
        ({"mode": "k1", "as_advantage": True, "teacher": 1, "most_divergence": 0.5}, (-0.5, -0.5)),
        # The ratio is 2 and the advantage positive, so the clip of this loss acts, and not the task's 1.28.
        ({"mode": "k1", "as_advantage": True, "teacher": 1, "old": 0.25}, (-1.2 * D, 0)),
        ({"mode": "k3", "with_rewards": True, "weight": 2}, (-1 + 2 * 0.193, -1 + 2 * 0.5)),
        ({"mode": "k3", "weight": 2, "task": {"entropy_weight": 0.01}}, (0.193 - 0.02, 0.5)),
    ],
)
def test_distillation(settings, expected):
    assert distilled(**settings)[: len(expected)] == pytest.approx(expected, abs=1e-3)
