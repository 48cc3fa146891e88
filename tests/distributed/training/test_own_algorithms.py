"""A user's loss, whitening and the rollout correction give an independent implementation's update in every layout."""

import functools
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import oracle, rl_oracle
from support.manual import algorithm_example
from support.updates import _REWARDS, assert_same_update, fixed_rollout, run_update

from mm_rl.models.families import read_architecture

LAYOUTS = {
    "dp2": {"num_npus": 2},
    "cp2": {"num_npus": 2, "context_parallel_size": 2},
    "tp2-pp2": {"num_npus": 4, "tensor_model_parallel_size": 2, "pipeline_model_parallel_size": 2},
}


def oracle_update(case, losses_of):
    """`losses_of(olds)` gives each sample a function from its log-probs to its part of its mini-batch's loss."""
    model, rename = oracle.load_model(case.values["load"]), rl_oracle.published(read_architecture(case.values["load"]))
    samples = [sample for group in rl_oracle.samples_of(case, model) for sample in group]
    with torch.no_grad():
        losses = losses_of([oracle.token_logprobs(model, sample)[0] for sample in samples])
    return rl_oracle.take_steps(model, samples, losses, case.values["lr"], rename)


def manuals_losses(olds):
    rewards = np.array(_REWARDS)
    advantages = ((rewards - np.median(rewards, 1, keepdims=True)) / (rewards.std() + 1e-6)).flatten().tolist()

    def loss(number, new):
        moved, advantage, first = new - olds[number], advantages[number], number // 12 * 12
        total = -advantage * moved.exp().sum() + 0.5 * abs(advantage) * moved.square().sum()
        return total / sum(map(len, olds[first : first + 12]))

    return [functools.partial(loss, number) for number in range(24)]


@pytest.mark.parametrize("layout", ["dp2", pytest.param("cp2", marks=pytest.mark.slow), "tp2-pp2"])
def test_the_manuals_loss_and_estimator(workers, qwen, mixed_rows, tmp_path, layout):
    case = fixed_rollout(qwen(), mixed_rows)
    keys = {"policy_loss": algorithm_example(tmp_path, "penalised_ratio"), "policy_loss_kwargs": {"beta": 0.5}}
    keys["adv_estimator"] = algorithm_example(tmp_path, "median_baseline")
    updates = run_update(workers, case, **keys | LAYOUTS[layout])
    assert_same_update(updates, oracle_update(case, manuals_losses))
    assert len({update.metrics["actor/drift"] for update in updates}) == 1 and updates[0].metrics["actor/drift"] > 0.01


CORRECTED = {
    "adv_estimator": "reinforce_plus_plus",
    "gamma": 0.9,
    "policy_loss": "cispo",
    "importance_weight_level": "sequence",
    "importance_weight_normalize": True,
    "rejection_masks": {"token_k2": 0.1, "seq_sum_k1": [0.3, 3]},
    "logprob_gap_limit": 10,
}


@pytest.mark.parametrize("layout", ["dp2", "cp2", pytest.param("tp2-pp2", marks=pytest.mark.slow)])
def test_whitening_masks_and_normalised_weights(workers, qwen, mixed_rows, layout):
    case, noise = fixed_rollout(qwen(), mixed_rows), np.random.default_rng(0)

    def noisy(response):
        return replace(response, logprobs=response.logprobs + noise.normal(0, 0.3, len(response.logprobs)).astype("f"))

    case = replace(case, groups=[replace(one, responses=tuple(map(noisy, one.responses))) for one in case.groups])
    sampled = [torch.from_numpy(response.logprobs) for group in case.groups for response in group.responses]
    metrics = {}

    def losses_of(olds):
        gaps = [old - own for old, own in zip(olds, sampled, strict=True)]
        kept = [(gap**2 / 2 <= 0.1) & bool(0.3 <= (-gap.sum()).exp() <= 3) for gap in gaps]
        weights = torch.stack([gap.sum().exp() for gap in gaps]).clamp(max=2)
        assert (weights == 2).any() and any(not mask.any() for mask in kept) and any(m.any() > m.all() for m in kept)
        rewards = np.ravel(_REWARDS).tolist()
        returns = [reward * 0.9 ** torch.arange(len(old)).flip(0) for reward, old in zip(rewards, olds, strict=True)]
        counted = torch.cat(returns)[torch.cat(kept)]
        metrics["rollout/rejected_token_share"] = 1 - float(torch.cat(kept).float().mean())
        metrics["rollout/is_weight_mean"] = np.average(weights, weights=list(map(len, olds)))

        def loss(number, new):
            advantages, first = (returns[number] - counted.mean()) / (counted.var() + 1e-8).sqrt(), number // 12 * 12
            terms = -(new.detach() - olds[number]).exp().clamp(max=1.28) * advantages * new
            return (
                weights[number] / weights.mean() * terms[kept[number]].sum() / torch.cat(kept[first : first + 12]).sum()
            )

        return [functools.partial(loss, number) for number in range(24)]

    updates = run_update(workers, case, **CORRECTED | LAYOUTS[layout])
    assert_same_update(updates, oracle_update(case, losses_of))
    assert {name: updates[0].metrics[name] for name in metrics} == pytest.approx(metrics, rel=1e-4)
