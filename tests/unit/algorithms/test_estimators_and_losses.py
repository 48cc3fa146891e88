"""Estimators, policy losses and the rollout correction against values worked by hand, through the trainer's code."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from pytest import approx
from support.manual import algorithm_example
from support.material import recipe

from mm_rl.algorithms.advantages import BatchRewards, Estimator
from mm_rl.algorithms.distillation import DistillationLoss
from mm_rl.algorithms.gae import ValueLoss
from mm_rl.algorithms.losses import build_loss
from mm_rl.algorithms.per_sample import discounted_sums
from mm_rl.algorithms.user_functions import FunctionFailed
from mm_rl.batching.mini_batches import plan_update
from mm_rl.batching.token_batch import TokenBatch
from mm_rl.config.roles import ActorConfig
from mm_rl.data.group import Group, GroupShape, Prompt, Response
from mm_rl.models.families import read_architecture
from mm_rl.training.objective import Objective
from mm_rl.training.whole_batch import WholeBatch


@pytest.fixture(scope="module")
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.fixture
def prepared(one_rank, qwen):
    """The batch and its objective before the first step. `ratios` are old over rollout probabilities."""

    def prepare(rewards, ratios, parts=None, kl=None, **keys):
        config = ActorConfig.of(recipe(load="unused", filter_groups_enable=False, skip_zero_advantage=False, **keys))

        def response(own):
            return Response(np.zeros(len(own), np.int32), -3 - np.log(own, dtype=np.float32), np.ones(len(own), bool))

        prompt = Prompt(np.zeros(1, np.int32))
        groups = {n: Group(n, prompt, tuple(map(response, group)), 0) for n, group in enumerate(ratios)}
        shapes = [GroupShape.of(group) for group in groups.values()]
        given = BatchRewards(rewards, [shape.loss_tokens for shape in shapes], parts or {})
        (plan,) = plan_update(shapes, Estimator(config.loss)(given), config, read_architecture(qwen()).decoder, 0)
        batch = TokenBatch(replace(plan, rewards=given), groups, torch.device("cpu"))
        batch.fields["old_logprobs"] = old = torch.full_like(batch.fields["weights"], -3)
        batch.fields["ref_logprobs"] = old - torch.tensor(kl or 0)
        WholeBatch(batch, config, reports=True).complete()
        return batch, Objective(batch, build_loss(config.loss), config.loss, reports=True)

    return prepare


GROUP = [[[1], [1], [1, 1]]]
PARTS = {"a": [[1, 0, 0]], "b": [[1, 1, 0]]}
GDPO = {"adv_estimator": "gdpo", "gdpo_reward_keys": ["a", "b"]}
RPP = {"adv_estimator": "REINFORCE++"}


@pytest.mark.parametrize(
    ("keys", "advantages"),
    [
        ({"norm_adv_by_std": False}, [2 / 3, -1 / 3, -1 / 3, -1 / 3]),
        ({"adv_estimator": "rloo"}, [1, -0.5, -0.5, -0.5]),
        ({"adv_estimator": "rloo_vectorized"}, [1, -0.5, -0.5, -0.5]),
        (RPP, [1.5, -0.5, -0.5, -0.5]),
        (GDPO | {"whiten_advantages": False}, [1.732, 0, -1.732, -1.732]),
        (GDPO, [1.306, 0.261, -0.783, -0.783]),
        (GDPO | {"whiten_advantages": False, "gdpo_reward_weights": [2, -1]}, [1.732, -1.732, 0, 0]),
    ],
    ids=str,
)
def test_advantages(prepared, keys, advantages):
    batch, _ = prepared([[1, 0, 0]], GROUP, PARTS, **keys)
    assert batch.fields["advantages"].tolist() == approx(advantages, abs=1e-3)


def test_the_baseline_form_whitens_over_all_groups(prepared):
    batch, _ = prepared([[1, 0], [1, 1]], [[[1], [1]]] * 2, adv_estimator="reinforce++-baseline")
    assert batch.fields["advantages"].tolist() == approx([1.225, -1.225, 0, 0], abs=1e-3)


def test_reinforce_plus_plus_discounts_and_charges_each_token_its_own_kl(prepared):
    keys = RPP | {"gamma": 0.5, "reward_kl_coef": 0.1, "whiten_advantages": False, "n_samples_per_prompt": 1}
    batch, _ = prepared([[1], [2]], [[[1, 1, 1]], [[1]]], kl=[1.0, 0, 2, 4], **keys)
    assert batch.fields["advantages"].tolist() == approx([0.1, 0.4, 0.8, 1.6])


def test_discounted_sums_equal_the_recursion():
    values, samples = torch.randn(300), torch.tensor([4] * 131 + [0] + [2] * 168)
    wanted = values.clone()
    for token in reversed(range(299)):
        wanted[token] += 0.97 * wanted[token + 1] * (samples[token] == samples[token + 1])
    torch.testing.assert_close(discounted_sums(values, samples, 0.97), wanted)


def test_whitening_leaves_out_what_is_unscored_or_rejected(prepared):
    batch, _ = prepared([[1, math.nan, 0]], GROUP, **RPP)
    assert batch.fields["advantages"].tolist() == approx([1.155, 0, -0.577, -0.577], abs=1e-3)
    batch, _ = prepared([[1, 0, 0]], [[[1], [9], [1, 9]]], **RPP, rejection_masks={"token_k2": 1})
    assert batch.fields["advantages"].tolist() == approx([0.707, 0, -0.707, 0], abs=1e-3)


def test_equal_rewards_whiten_to_nothing(prepared):
    batch, _ = prepared([[0.7] * 3], [[[1] * 333] * 3], **RPP)
    assert batch.fields["advantages"].abs().max() < 1e-6


def test_gdpo_names_a_part_that_no_verifier_returns(prepared):
    with pytest.raises(FunctionFailed, match=r"names 'b', which no verifier returned.*They returned a\."):
        prepared([[1, 0, 0]], GROUP, {"a": PARTS["a"]}, **GDPO)


def test_the_manuals_estimator(prepared, tmp_path):
    # The scored rewards are 4, 0, 0 and 0, 4, 4, with a standard deviation of 2.
    rewards = [[4, 0, math.nan, 0], [0, 4, 4, math.nan], [math.nan] * 4]
    batch, _ = prepared(rewards, [[[1]] * 4] * 3, adv_estimator=algorithm_example(tmp_path, "median_baseline"))
    assert batch.fields["advantages"].tolist() == approx([2, 0, 0, 0, -2, 0, 0, 0, 0, 0, 0, 0], abs=1e-5)


def token(old, new, advantage, **keys):
    """One token's loss, and its derivative by the log-prob."""
    logprobs, old = torch.tensor([new]).log().requires_grad_(), torch.tensor([old]).log()
    tokens = {"logprobs": logprobs, "old_logprobs": old, "rollout_logprobs": old, "samples": torch.zeros(1)}
    tokens |= {"advantages": torch.tensor([float(advantage)]), "entropy": torch.tensor([math.log(2)])}
    loss, _ = build_loss(recipe(load="unused", algorithm="grpo", **keys).loss)(tokens)
    return loss.item(), torch.autograd.grad(loss, logprobs)[0].item()


@pytest.mark.parametrize(
    ("name", "keys", "old", "new", "advantage", "loss", "gradient"),
    [
        ("vanilla", {"clip_ratio_c": 3}, 0.1, 0.5, -1, 3, 0),
        ("vanilla", {}, 0.2, 0.3, 1, -1.2, 0),
        ("vanilla", {"entropy_coeff": 0.01}, 0.5, 0.5, 0, -0.00693, 0),
        ("cispo", {}, 0.2, 0.3, 1, -1.2 * math.log(0.3), -1.2),
        ("cispo", {"clip_ratio_low": 10}, 0.5, 0.05, -1, 0.1 * math.log(0.05), 0.1),
        ("cispo", {"clip_ratio_low": 0.2}, 0.5, 0.05, -1, 0.8 * math.log(0.05), 0.8),
        ("SAPO", {}, 0.2, 0.3, 1, -2.490, -1.410),
        ("sapo", {}, 0.2, 0.3, -1, 2.3936, 1.4012),
        ("dppo_tv", {}, 0.01, 0.03, 1, -3 * math.log(0.03), -3),
        ("dppo_tv", {}, 0.01, 0.1, 1, -3 * math.log(0.1), -3),
        ("dppo_tv", {"clip_ratio_c": 10000}, 0.01, 0.1, 1, -10 * math.log(0.1), -10),
        ("dppo_tv", {}, 0.4, 0.6, 1, 0, 0),
        ("dppo-tv", {}, 0.4, 0.6, -1, 1.5 * math.log(0.6), 1.5),
        ("dppo_tv", {}, 0.6, 0.4, -1, 0, 0),
        ("dppo_tv", {"clip_ratio_low": 0.25}, 0.6, 0.4, -1, 2 / 3 * math.log(0.4), 2 / 3),
        # The divergences are 0.0092 and 0.0811.
        ("dppo_kl", {}, 0.01, 0.03, 1, -3 * math.log(0.03), -3),
        ("dppo_kl", {"clip_ratio_high": 0.0093}, 0.01, 0.03, 1, -3 * math.log(0.03), -3),
        ("dppo_kl", {"clip_ratio_high": 0.0091}, 0.01, 0.03, 1, 0, 0),
        ("dppo_kl", {}, 0.4, 0.6, 1, 0, 0),
        ("dppo_kl", {"clip_ratio_high": 0.0812}, 0.4, 0.6, 1, -1.5 * math.log(0.6), -1.5),
        ("dppo_kl", {"clip_ratio_high": 0.0810}, 0.4, 0.6, 1, 0, 0),
        ("dppo_kl", {}, 1.0, 1.0, 1, 0, -1),
        ("reinforce", {}, 0.2, 0.3, 2, -2 * math.log(0.3), -2),
    ],
)
def test_a_tokens_loss(name, keys, old, new, advantage, loss, gradient):
    assert token(old, new, advantage, policy_loss=name, **keys) == approx((loss, gradient), rel=3e-4, abs=1e-5)


def corrected(prepared, ratios=([3, 0.6],), **keys):
    """Each token's share of the gradient under an advantage of 1, and the correction's metrics."""
    keys = {"loss_agg_mode": "seq-mean-token-sum", "adv_estimator": "reinforce++", "whiten_advantages": False} | keys
    batch, objective = prepared([[1] * len(ratios)], [ratios], **keys)
    logprobs = batch.fields["old_logprobs"].clone().requires_grad_()
    objective(torch.arange(len(logprobs)), {"logprobs": logprobs, "entropy": torch.zeros_like(logprobs)}).backward()
    return (-logprobs.grad).tolist(), objective.correction_metrics(stale=False)


BYPASS = {"use_engine_logprobs": True}


@pytest.mark.parametrize(
    ("keys", "weights"),
    [
        ({}, [1, 1]),
        ({"importance_weight_level": "token"}, [2, 0.6]),
        ({"importance_weight_level": "sequence"}, [1.8, 1.8]),
        ({"importance_weight_level": "Sequence", "importance_weight_cap": 1.5}, [1.5, 1.5]),
        ({"importance_weight_bounds": "0.5_2.0"}, [0, 0.6]),
        ({"importance_weight_bounds": [0.7, 5]}, [3, 0]),
        ({"importance_weight_level": "sequence", "importance_weight_bounds": [0.5, 2]}, [1.8, 1.8]),
        ({"importance_weight_level": "sequence", "importance_weight_bounds": 1.5}, [0, 0]),
        ({"importance_weight_normalize": True}, [1.538, 0.462]),
        # The bounds of k1 apply to 0.333 and 1.667, to their product 0.556 and to their geometric mean 0.745.
        ({"rejection_masks": {"token_k1": "0.5_1.5"}}, [0, 0]),
        ({"rejection_masks": {"token_k1": 2}}, [0, 1]),
        ({"rejection_masks": {"seq_mean_k1": [0.744, 1]}}, [1, 1]),
        ({"rejection_masks": {"seq_mean_k1": [0.746, 2]}}, [0, 0]),
        ({"rejection_masks": {"seq_sum_k1": [0.555, 1]}}, [1, 1]),
        ({"rejection_masks": {"seq_sum_k1": [0.557, 2]}}, [0, 0]),
        # k2 is 0.603 and 0.130, and k3 is 0.901 and 0.111.
        ({"rejection_masks": {"token_k2": 0.604, "token_k3": 0.902}}, [1, 1]),
        ({"rejection_masks": {"token_k2": 0.131, "token_k3": 0.902}}, [0, 1]),
        ({"rejection_masks": {"token_k2": 0.604, "token_k3": 0.111}}, [0, 1]),
        ({"rejection_masks": {"token_k3": 0.110}}, [0, 0]),
        ({"rejection_masks": {"seq_max_k2": 0.602}}, [0, 0]),
        ({"rejection_masks": {"seq_max_k2": 0.604, "seq_mean_k3": 0.507, "seq_sum_k2": 0.735}}, [1, 1]),
        ({"rejection_masks": {"seq_mean_k3": 0.505}}, [0, 0]),
        ({"rejection_masks": {"seq_sum_k2": 0.733}}, [0, 0]),
        (BYPASS | {"clip_ratio_high": 9}, [2, 0.6]),
        (BYPASS | {"clip_ratio_high": 9, "importance_weight_level": "none"}, [3, 0.6]),
        (BYPASS | {"clip_ratio_high": 9, "rejection_masks": {"token_k2": 0.5}}, [0, 0.6]),
        (BYPASS | {"policy_loss": "reinforce"}, [2, 0.6]),
        (BYPASS | {"policy_loss": "reinforce", "importance_weight_level": "sequence"}, [1.8, 1.8]),
        (BYPASS | {"policy_loss": "cispo"}, [1.28, 0.6]),
    ],
    ids=str,
)
def test_weights_and_masks(prepared, keys, weights):
    assert corrected(prepared, **keys)[0] == approx(weights, abs=1e-3)


@pytest.mark.parametrize(
    ("keys", "shares"),
    [
        ({"loss_agg_mode": "token-mean"}, [0, 1 / 3, 0, 1 / 3, 1 / 3]),
        ({"loss_agg_mode": "seq-mean-token-mean"}, [0, 1 / 2, 0, 1 / 4, 1 / 4]),
        (BYPASS | {"loss_agg_mode": "token-mean"}, [0, 1 / 5, 0, 1 / 5, 1 / 5]),
        (BYPASS | {"loss_agg_mode": "seq-mean-token-mean"}, [0, 1 / 3, 0, 1 / 6, 1 / 6]),
    ],
    ids=str,
)
def test_rejected_tokens_and_the_denominators(prepared, keys, shares):
    found, metrics = corrected(prepared, ([9, 1], [9], [1, 1]), rejection_masks={"token_k2": 1}, **keys)
    assert found == approx(shares)
    assert (metrics["rollout/rejected_token_share"], metrics["rollout/rejected_sample_share"]) == approx((0.4, 2 / 3))


def test_sequence_weights_are_normalised_over_samples(prepared):
    keys = {"importance_weight_level": "sequence", "importance_weight_normalize": True}
    assert corrected(prepared, ([3, 0.6], [0.6]), **keys)[0] == approx([0.75, 0.75, 0.25])


@pytest.mark.parametrize("keys", [{"importance_weight_cap": 2}, BYPASS], ids=str)
def test_the_weights_metrics(prepared, keys):
    wanted = {"kl": 0.506, "is_weight_mean": 1.3, "is_bounded_share": 0.5, "is_effective_share": 1.69 / 2.18}
    assert corrected(prepared, **keys)[1] == approx({f"rollout/{name}": v for name, v in wanted.items()}, abs=1e-3)


def test_the_critic_learns_in_bypass_mode(prepared):
    batch, _ = prepared([[1, 0, 0]], GROUP)
    batch.fields |= {"old_values": torch.zeros(4), "returns": torch.ones(4), "scored": torch.ones(4)}
    objective = Objective(batch, ValueLoss(0.5), recipe(load="unused", adv_estimator="gae", **BYPASS).loss, True)
    objective.weights_unchanged = False
    assert objective(torch.arange(4), {"values": torch.zeros(4)}).item() == approx(0.5)


def test_a_divergence_alone_reports_no_importance_weights(prepared):
    config = recipe(load="unused", use_task_rewards=False, **{"distillation_config.load": "teacher"})
    batch, objective = prepared([[1, 0, 0]], GROUP)
    assert objective.correction_metrics(stale=True)["rollout/is_weight_mean"] == approx(1)
    loss = DistillationLoss(config.distillation, build_loss(config.loss), config.loss, stale=True)
    assert not Objective(batch, loss, config.loss, True).correction_metrics(stale=True)


def test_reinforce_plus_plus_trains_on_an_episode_whose_rewards_sum_to_zero(qwen):
    config = ActorConfig.of(recipe(load="unused", whiten_advantages=False, **RPP))
    (plan,) = plan_update(
        [GroupShape(1, (2, 2), (2, 2))], [np.array([0, 1])], config, read_architecture(qwen()).decoder, 0
    )
    assert plan.mini_batches[0][0].samples == (0, 1)
