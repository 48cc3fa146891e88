"""The same update as an independent DAPO over Hugging Face's model, whatever the machinery."""

import pytest
import torch
from support.material import write_mixed_rows
from support.updates import assert_same_update, fixed_rollout, run_update

TP2 = {"num_npus": 2, "tensor_model_parallel_size": 2}
PP2 = {"num_npus": 2, "pipeline_model_parallel_size": 2}
DP2 = {"num_npus": 2}
TP2_PP2 = TP2 | PP2 | {"num_npus": 4, "sequence_parallel": True}


def check(workers, case, **changes):
    updates = run_update(workers, case, **changes)
    assert all(update.metrics["rollout/logprob_gap_max"] < 1e-4 for update in updates)
    assert_same_update(updates, case.expected)
    return updates


def test_the_fixed_rollout_clips_on_both_sides_and_clips_the_norm(qwen, mixed_rows):
    case = fixed_rollout(qwen(), mixed_rows)
    assert min(case.clipped) > 0
    assert min(case.expected.norms) > 1


@pytest.mark.parametrize("layout", [{}, TP2], ids=["tp1", "tp2"])
@pytest.mark.parametrize("share_prompt", [True, False])
@pytest.mark.parametrize("micro_batch_size", [1, 16])
def test_prompt_sharing_and_budgets(workers, qwen, mixed_rows, layout, share_prompt, micro_batch_size):
    case = fixed_rollout(qwen(), mixed_rows)
    check(workers, case, **layout, share_prompt=share_prompt, micro_batch_size=micro_batch_size)


LAYOUTS = {
    "tp2-sp": TP2 | {"sequence_parallel": True},
    "pp2": PP2,
    "dp2": DP2,
    "dp2-plain-optimizer": DP2 | {"use_distributed_optimizer": False},
    "tp2-pp2-sp": TP2_PP2,
    "tp2-dp2": TP2 | {"num_npus": 4},
    "pp2-dp2": PP2 | {"num_npus": 4},
    "tp2-pp2-sp-recompute": TP2_PP2 | {"recompute_granularity": "full"},
    "selective-recompute": {"recompute_granularity": "selective"},
    "block-recompute": {"recompute_granularity": "full", "recompute_method": "block"},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(workers, qwen, mixed_rows, layout):
    check(workers, fixed_rollout(qwen(), mixed_rows), **LAYOUTS[layout])


@pytest.mark.parametrize(
    "layout", [{}, PP2, PP2 | {"pipeline_num_layers": [4, 1]}, TP2_PP2], ids=["one-rank", "2+3", "4+1", "tp2-pp2-sp"]
)
def test_five_layers_with_tied_embeddings(workers, qwen, mixed_rows, layout):
    check(workers, fixed_rollout(qwen(tied=True, num_hidden_layers=5), mixed_rows), **layout)


def note_images(worker):
    encoder, worker.images_seen = worker.actor.model.image_encoder.encoder, []
    encoder.register_forward_pre_hook(lambda _, inputs: worker.images_seen.extend(inputs[0]))


def test_a_rank_with_only_text_while_the_tower_trains(workers, qwen, tmp_path):
    case = fixed_rollout(qwen(), write_mixed_rows(tmp_path, (1, 0, 0, 0, 0, 0)), mini_batch_size=5)
    check(workers, case, **DP2, sabotage=note_images, micro_batch_size=16)
    assert sorted(workers.last.run_on([0, 1], lambda worker: bool(worker.images_seen))) == [False, True]


@pytest.mark.parametrize("ranks", [2, 4])
def test_fewer_groups_than_ranks(workers, qwen, mixed_rows, ranks):
    check(workers, fixed_rollout(qwen(), mixed_rows, mini_batch_size=1, lr=0.003), num_npus=ranks)


@pytest.mark.parametrize("frozen", [("tower",), ("projector",), ("tower", "projector")], ids="+".join)
def test_frozen_parts_stay_bit_identical(workers, qwen, mixed_rows, frozen):
    case = fixed_rollout(qwen(), mixed_rows, frozen=frozen)
    weights = check(workers, case, **TP2, recompute_granularity="full")[0].weights
    untouched = weights.keys() - case.expected.gradients[0].keys()
    assert untouched
    assert all(torch.equal(weights[name], case.expected.weights[name]) for name in untouched)


LEARNING = {
    "kl-entropy-temperature": {"init_kl_coef": 0.5, "entropy_coeff": 0.1, "temperature": 0.7},
    "sample-level-epochs": {"token_level_loss": False, "epochs": 2, "lr": 0.005},
    "clips-and-adam": {
        "clip_ratio_low": 0.05,
        "clip_ratio_high": 0.1,
        "clip_grad": 0.5,
        "weight_decay": 0.3,
        "adam_beta1": 0.5,
        "adam_beta2": 0.6,
    },
}


@pytest.mark.parametrize("layout", [{}, TP2_PP2], ids=["one-rank", "tp2-pp2-sp"])
@pytest.mark.parametrize("learning", LEARNING)
def test_loss_and_optimizer_keys(workers, qwen, mixed_rows, learning, layout):
    check(workers, fixed_rollout(qwen(), mixed_rows, **LEARNING[learning]), **layout)


def test_one_clip_without_clip_higher(workers, qwen, mixed_rows):
    case = fixed_rollout(qwen(), mixed_rows, clip_ratio_low=0.1, clip_ratio_high=0.1)
    check(workers, case, clip_higher_enable=False, clip_ratio=0.1, clip_ratio_low=0.9, clip_ratio_high=0.9)


def double_the_loss(worker):
    policy, backward = worker.actor.policy, worker.actor.policy.backward
    policy.backward = lambda *arguments: backward(*arguments[:-1], lambda *tokens: 2 * arguments[-1](*tokens))


def test_a_doubled_loss_fails_the_comparison(workers, qwen, mixed_rows):
    case = fixed_rollout(qwen(), mixed_rows)
    with pytest.raises(AssertionError, match="gradient of"):
        assert_same_update(run_update(workers, case, sabotage=double_the_loss), case.expected)


@pytest.mark.parametrize(
    "layout", [DP2, TP2_PP2, {"use_distributed_optimizer": False}], ids=["dp2", "tp2-pp2", "plain"]
)
def test_bf16_follows_fp32(workers, qwen, mixed_rows, layout):
    case = fixed_rollout(qwen(), mixed_rows)
    update = run_update(workers, case, **layout, bf16=True)[0]
    found, wanted = (
        torch.cat([gradients[name].flatten() for name in update.gradients[0]])
        for gradients in (update.gradients[0], case.expected.gradients[0])
    )
    assert (found - wanted).norm() < 0.05 * wanted.norm()
    assert {tensor.dtype for tensor in update.weights.values()} == {torch.bfloat16}
