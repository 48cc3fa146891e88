import random

import numpy as np
import pytest
from pytest import approx
from support.material import recipe

from mm_rl.batching.mini_batches import Splitter, balance, fill_bins, plan_update
from mm_rl.config.roles import ActorConfig
from mm_rl.data.group import GroupShape
from mm_rl.models.architecture import TransformerSpec

# A gathered key costs 16 / (6 * 8 + 3 * 32 + 16) = 0.1 tokens.
DECODER = TransformerSpec(
    layers=1, hidden=8, ffn=32, heads=1, kv_heads=1, head_dim=8, eps=1e-6, qkv_bias=False, bias=False
)
SHARED, UNSHARED = Splitter(DECODER, share_prompt=True), Splitter(DECODER, share_prompt=False)


def group(prompt, *responses):
    return GroupShape(prompt, responses, responses)


def plan(shapes, iteration=0, **values):
    """Each sample's advantage is 1 + 10 x its group + its number."""
    config = recipe(**{"load": "unused", "global_batch_size": len(shapes), **values})
    advantages = [1 + 10.0 * number + np.arange(len(shape.response_lengths)) for number, shape in enumerate(shapes)]
    return plan_update(shapes, advantages, ActorConfig.of(config), DECODER, iteration)


def samples_of(plans, step):
    shares = [share for rank in plans for share in rank.mini_batches[step]]
    return sorted(
        (s.group, *entry) for s in shares for entry in zip(s.samples, s.advantages, s.token_weights, strict=True)
    )


@pytest.mark.parametrize("seed", range(30))
def test_every_sample_is_planned_once_in_its_mini_batch_with_its_own_advantage_and_weight(seed):
    dice = random.Random(seed)
    count, size = dice.randint(1, 12), dice.randint(2, 6)
    shapes = [group(dice.randint(1, 192), *(dice.randint(1, 12) for _ in range(size))) for _ in range(count)]
    per_step, ranks, token_level = dice.randint(1, count), dice.choice([1, 2, 3, 8]), seed % 2 == 0
    plans = plan(
        shapes, mini_batch_size=per_step, num_npus=ranks, token_level_loss=token_level, share_prompt=seed % 3 > 0
    )

    members = [range(count)[first : first + per_step] for first in range(0, count, per_step)]
    assert [(len(rank.mini_batches), rank.order) for rank in plans] == [(len(members), [*range(len(members))])] * ranks
    for step, numbers in enumerate(members):
        tokens = sum(sum(shapes[number].response_lengths) for number in numbers)
        assert samples_of(plans, step) == [
            (
                number,
                sample,
                1 + 10 * number + sample,
                approx(1 / (tokens if token_level else len(numbers) * size * length)),
            )
            for number in numbers
            for sample, length in enumerate(shapes[number].response_lengths)
        ]


def test_masked_tokens_are_not_in_the_denominator():
    assert [entry[3] for entry in samples_of(plan([GroupShape(5, (9, 9), (1, 3))]), 0)] == [0.25, 0.25]


@pytest.mark.parametrize(
    ("values", "samples"),
    [
        ({}, 2),
        ({"skip_zero_advantage": False}, 6),
        ({"init_kl_coef": 0.1}, 6),
        ({"entropy_coeff": 0.1}, 6),
    ],
)
def test_samples_without_advantage_are_skipped_but_stay_in_the_denominator(values, samples):
    config = recipe(load="unused", global_batch_size=2, **values)
    plans = plan_update(
        [group(5, 1, 1, 2)] * 2, [np.array([1.0, 0, -1]), np.zeros(3)], ActorConfig.of(config), DECODER, 0
    )
    assert [entry[3] for entry in samples_of(plans, 0)] == [1 / 8] * samples
    assert [entry[:3] for entry in samples_of(plans, 0) if entry[2]] == [(0, 0, 1), (0, 2, -1)]


def test_cost_counts_the_prompt_once_and_its_gathered_keys_for_each_further_response():
    assert SHARED.cost(group(100, 10, 20, 30), [0]) == 110
    assert SHARED.cost(group(100, 10, 20, 30), [0, 1, 2]) == approx(180)


@pytest.mark.parametrize(
    ("budget", "pieces"),
    [(180, [(0, 1, 2)]), (179, [(0, 1), (2,)]), (139, [(0,), (1,), (2,)]), (1, [(0,), (1,), (2,)])],
)
def test_a_group_is_split_only_over_its_budget(budget, pieces):
    assert SHARED.split(group(100, 10, 20, 30), range(3), budget) == pieces
    assert UNSHARED.split(group(100, 10, 20, 30), range(3), budget) == [(0,), (1,), (2,)]


def test_bins_are_filled_largest_first_within_the_budget():
    assert fill_bins([2, 5, 4, 7, 1, 3, 8], float, 10) == [[8, 2], [7, 3], [5, 4, 1]]
    assert fill_bins([], float, 10) == []


def test_ranks_are_balanced_by_cost_not_by_count():
    shapes = dict(enumerate([group(10, 4, 5), group(10, 34, 35), group(10, 9, 10), group(10, 9, 10)]))
    assert balance(shapes, 2, SHARED, 1000) == [{1: (0, 1)}, {0: (0, 1), 2: (0, 1), 3: (0, 1)}]


def test_a_full_size_mini_batch_is_balanced_within_five_percent():
    dice = random.Random(0)
    shapes = {n: group(dice.randint(300, 1024), *(dice.randint(50, 2048) for _ in range(5))) for n in range(32)}
    loads = [sum(SHARED.cost(shapes[n], own[n]) for n in own) for own in balance(shapes, 4, SHARED, 10**6)]
    assert max(loads) < 1.05 * min(loads)


def test_fewer_groups_than_ranks():
    def samples_per_rank(ranks):
        plans = plan([group(10, 12, 12, 12, 12)], num_npus=ranks)
        return sorted(sum(len(share.samples) for share in rank.mini_batches[0]) for rank in plans)

    assert samples_per_rank(2) == [2, 2]
    assert samples_per_rank(4) == [1, 1, 1, 1]
    assert samples_per_rank(6) == [0, 0, 1, 1, 1, 1]


def test_epochs_repeat_the_mini_batches_and_shuffling_changes_their_order_alone():
    shapes, values = [group(5, 3, 4)] * 8, {"mini_batch_size": 1, "epochs": 2, "num_npus": 2}
    plain, shuffled = plan(shapes, **values), plan(shapes, shuffle_mini_batch=True, **values)
    order = shuffled[0].order
    assert plain[0].order == [*range(8)] * 2
    assert sorted(order[:8]) == sorted(order[8:]) == [*range(8)] != order[:8] != order[8:]
    assert (shuffled[1].order, shuffled[0].mini_batches) == (order, plain[0].mini_batches)
    assert plan(shapes, shuffle_mini_batch=True, **values) == shuffled
    assert plan(shapes, iteration=1, shuffle_mini_batch=True, **values)[0].order != order
    assert plan(shapes, seed=1, shuffle_mini_batch=True, **values)[0].order != order
