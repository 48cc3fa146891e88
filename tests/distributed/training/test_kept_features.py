"""A frozen encoder runs once per image, for engine and trainer together."""

from dataclasses import replace

import pytest
import torch
from support.runs import assert_same_run, exported
from support.updates import fixed_rollout, run_update

from mm_rl.errors import SelfCheckError


def count_tower_calls(worker):
    worker.calls = {"engine": 0, "trainer": 0}
    towers = {"engine": worker.engine._runner.get_model().visual, "trainer": worker.actor.model.image_encoder.encoder}
    for side, tower in towers.items():
        forward = tower.forward

        def counted(*arguments, side=side, forward=forward, **options):
            worker.calls[side] += 1
            return forward(*arguments, **options)

        tower.forward = counted


def test_calls_are_saved_and_results_stay(train, workers, tmp_path):
    def run(name, **keys):
        keys |= {"global_batch_size": 6, "filter_groups_enable": False, "skip_zero_advantage": False, "adam_eps": 0.01}
        folder = train(count_tower_calls, save=tmp_path / name, **keys).folder
        return folder, workers.last.run_on([0], lambda worker: worker.calls)[0]

    (kept, calls), (plain, plain_calls) = run("kept"), run("plain", feature_cache_mib=0)
    # Five images in two passes over the data. The trainer's one call is its check.
    assert calls == {"engine": 5, "trainer": 1}
    assert plain_calls["trainer"] >= 2
    torch.testing.assert_close(exported(kept), exported(plain), atol=1e-6, rtol=0)
    cramped, cramped_calls = run("cramped", feature_cache_mib=0.04)
    assert cramped_calls["engine"] > 5
    torch.testing.assert_close(exported(cramped), exported(plain), atol=1e-6, rtol=0)


def test_a_resumed_run_with_an_empty_cache_is_bit_identical(train, tmp_path):
    unbroken = train(train_iters=3, save=tmp_path / "unbroken").folder
    train(train_iters=2)
    assert_same_run(train(train_iters=3).folder, unbroken)


def test_wrong_features_from_the_engine_are_caught(workers, qwen, mixed_rows):
    case = fixed_rollout(qwen(), mixed_rows, frozen=("tower", "projector"))
    tokens = [sum(length for _, length in group.prompt.image_spans) for group in case.groups]
    wrong = [
        replace(g, image_features=torch.ones(n, 128) if n else None) for g, n in zip(case.groups, tokens, strict=True)
    ]
    with pytest.raises(SelfCheckError, match="image features differ"):
        run_update(workers, replace(case, groups=wrong))
