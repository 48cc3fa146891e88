"""Every expected value is worked by hand or taken from a published table."""

import math
from typing import get_args

import pytest
import torch
from pytest import approx

from mm_rl.algorithms.advantages import group_advantages, judge_group
from mm_rl.algorithms.intervals import estimate
from mm_rl.algorithms.losses import kl_estimate, token_weights
from mm_rl.algorithms.policy_losses import clipped_policy_loss, sequence_log_ratios, token_log_ratios
from mm_rl.config.settings.learning import Aggregation, LossSettings
from mm_rl.config.settings.reward import RewardSettings
from mm_rl.rewards.shaping import overlong_penalty


@pytest.mark.parametrize(
    ("rewards", "advantages"),
    [
        ([1, 0, 0, 0, 0], [1.78885, *[-0.44721] * 4]),
        ([-1, 1], [-0.70711, 0.70711]),
        ([1, 2, 3], [-1, 0, 1]),
        # The standard deviation is 1e-6, and as much again is added to it.
        ([0, 1e-6, 2e-6], [-0.5, 0, 0.5]),
    ],
)
def test_advantages_use_the_unbiased_deviation(rewards, advantages):
    assert group_advantages(rewards).tolist() == approx(advantages, abs=1e-5)


def test_equal_rewards_give_exactly_zero():
    assert sum([0.1] * 3) / 3 != 0.1
    assert group_advantages([0.1] * 3).tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    ("scores", "correct", "spread", "verdict"),
    [
        ([1, -1, -1], [True, False, False], 0, "kept"),
        ([1, 1], [True, True], 0, "all_right"),
        ([-1, -1], [False, False], 0, "all_wrong"),
        ([0.5, 0.5], [True, False], 0, "all_equal"),
        ([0.1, 0], [False, False], 0, "kept"),
        ([0.1, 0], [False, False], 0.1, "all_wrong"),
        ([1, 0.9], [True, True], 0.5, "all_right"),
    ],
)
def test_filter_verdicts(scores, correct, spread, verdict):
    assert judge_group(scores, correct, spread) == verdict


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "gradient", "clipped"),
    [
        (1.0, 2, -2.0, -2.0, False),
        (1.25, 2, -2.5, -2.5, False),
        (1.5, 2, -2.56, 0, True),
        (0.5, 2, -1.0, -1.0, False),
        (0.75, -2, 1.6, 0, True),
        (0.9, -2, 1.8, 1.8, False),
        # No second clip for a large ratio with a negative advantage.
        (10.0, -2, 20.0, 20.0, False),
        (1.5, 0, 0, 0, False),
    ],
)
def test_clip_higher(ratio, advantage, loss, gradient, clipped):
    logprob = torch.tensor([math.log(ratio) - 3], dtype=torch.float64, requires_grad=True)
    log_ratio = token_log_ratios(logprob, torch.tensor([-3.0]))
    value, active, _ = clipped_policy_loss(log_ratio, torch.tensor([advantage]), LossSettings().ratio_range)
    value.backward()
    assert (value.item(), logprob.grad.item(), active.item()) == (approx(loss), approx(gradient), clipped)


def test_without_clip_higher_one_ratio_bounds_both_sides():
    assert LossSettings(clip_higher=False, clip=0.1).ratio_range == approx((0.9, 1.1))


def test_a_wild_ratio_keeps_loss_and_gradient_finite():
    logprobs = torch.zeros(2, requires_grad=True)
    loss, *_ = clipped_policy_loss(
        token_log_ratios(logprobs, torch.tensor([-200.0, -200.0])), torch.tensor([1.0, -1.0]), (0.8, 1.28)
    )
    loss.sum().backward()
    assert loss.isfinite().all() and logprobs.grad.isfinite().all()


@pytest.mark.parametrize(
    ("estimator", "values"),
    [
        ("kl", [0.693147, -0.693147, 0, -200]),
        ("abs", [0.693147, 0.693147, 0, 200]),
        ("mse", [0.240227, 0.240227, 0, 20_000]),
        ("low_var_kl", [0.193147, 0.306853, 0, 10]),
    ],
)
def test_kl_estimators(estimator, values):
    policy = torch.tensor([math.log(0.5), math.log(0.25), -1, -201], requires_grad=True)
    found = kl_estimate(policy, torch.tensor([math.log(0.25), math.log(0.5), -1, -1]), estimator)
    assert found.tolist() == approx(values, abs=1e-5)
    found.sum().backward()
    assert policy.grad.isfinite().all()


@pytest.mark.parametrize(("short", "long"), [("k1", "kl"), ("k2", "mse"), ("k3", "low_var_kl"), ("abs", "abs")])
def test_a_plus_keeps_the_value_and_takes_the_gradient_of_k2(short, long):
    policy, reference = torch.tensor([-1.0, -2.5], requires_grad=True), torch.tensor([-1.5, -0.5])
    found = kl_estimate(policy, reference, short + "+")
    assert found.tolist() == kl_estimate(policy, reference, long).tolist()
    found.sum().backward()
    assert policy.grad.tolist() == [0.5, -2.0]


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "gradient", "capped"),
    [(10.0, -2, 6.0, 0, True), (2.5, -2, 5.0, 5.0, False), (10.0, 2, -2.4, 0, False), (0.5, -2, 1.6, 0, False)],
)
def test_dual_clip(ratio, advantage, loss, gradient, capped):
    log_ratio = torch.tensor([math.log(ratio)], requires_grad=True)
    value, _, active = clipped_policy_loss(log_ratio, torch.tensor([advantage]), (0.8, 1.2), dual_clip=3.0)
    value.backward()
    assert (value.item(), log_ratio.grad.item(), active.item()) == (approx(loss), approx(gradient), capped)


def test_gspo_clips_whole_samples():
    # The geometric means are 1.1 and 1.5, although both samples have a token inside the clip and one outside.
    logprobs = torch.tensor([2.0, 0.605, 1.0, 2.25]).log().requires_grad_()
    ratios = sequence_log_ratios(logprobs, torch.zeros(4), torch.tensor([0, 0, 2, 2]))
    loss, clipped, _ = clipped_policy_loss(ratios, torch.ones(4), (0.8, 1.2))
    loss.sum().backward()
    assert loss.tolist() == approx([-1.1, -1.1, -1.2, -1.2])
    assert logprobs.grad.tolist() == approx([-1.1, -1.1, 0, 0])
    assert clipped.tolist() == [False, False, True, True]


def test_token_weights():
    counts = [1, 1, 50, 200]
    assert token_weights(counts, "token-mean").tolist() == approx([1 / 252] * 4)
    assert token_weights(counts, "seq-mean-token-mean").tolist() == approx([1 / 4, 1 / 4, 1 / 200, 1 / 800])
    assert token_weights(counts, "seq-mean-token-sum").tolist() == approx([1 / 4] * 4)
    assert token_weights(counts, "seq-mean-token-sum-norm", 256).tolist() == approx([1 / 256] * 4)
    # A sample with no token in the loss is not one of the samples averaged.
    assert token_weights([0, 2, 5], "seq-mean-token-mean")[1:].tolist() == approx([1 / 4, 1 / 10])
    assert all(math.isfinite(weight) for mode in get_args(Aggregation) for weight in token_weights([0, 0], mode))


def test_advantages_without_the_standard_deviation():
    assert group_advantages([1, 0, 0, 0], divide_by_std=False).tolist() == [0.75, -0.25, -0.25, -0.25]


@pytest.mark.parametrize(
    ("length", "penalty"), [(1, 0), (1536, 0), (1537, -1 / 512), (1792, -0.5), (2048, -1), (3000, -1)]
)
def test_overlong_penalty(length, penalty):
    assert overlong_penalty(length, 2048, RewardSettings(overlong_enabled=True)) == penalty
    assert overlong_penalty(length, 2048, RewardSettings(overlong_enabled=True, overlong_factor=0.5)) == penalty / 2
    assert overlong_penalty(length, 2048, RewardSettings(overlong_enabled=False)) == 0


@pytest.mark.parametrize(
    ("right", "count", "low", "high"),
    [(5, 10, 0.2366, 0.7634), (0, 20, 0, 0.1611), (20, 20, 0.8389, 1), (81, 263, 0.2553, 0.3662)],
)
def test_wilsons_interval(right, count, low, high):
    found = estimate([1.0] * right + [0.0] * (count - right))
    assert (found.value, found.low, found.high) == approx((right / count, low, high), abs=1e-4)


def test_averaged_samples_count_as_more_questions():
    # A quarter of the variance of right-or-wrong, so ten questions count as 40: 20 of 40.
    found = estimate([0.25, 0.75] * 5)
    assert (found.low, found.high) == approx((0.3520, 0.6480), abs=1e-4)
