"""GRPO, GSPO and the other settings of the loss give the update of an independent implementation."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support import oracle, rl_oracle
from support.updates import assert_same_update, fixed_rollout, run_update

from mm_rl.models.families import read_architecture

GRPO = {"clips": (0.2, 0.2), "aggregation": "seq-mean-token-mean"}
CASES = {
    "grpo-dual-clip": (
        {"stage": "ray_grpo", "clip_ratio_c": 1.3, "init_kl_coef": 0.2, "num_npus": 2, "tensor_model_parallel_size": 2},
        GRPO | {"dual_clip": 1.3, "kl": 0.2},
    ),
    "gspo": ({"algorithm": "gspo", "num_npus": 2}, GRPO | {"gspo": True, "clips": (3e-4, 4e-4)}),
    "token-sum": ({"loss_agg_mode": "seq-mean-token-sum"}, {"aggregation": "seq-mean-token-sum"}),
    "token-sum-norm": ({"loss_agg_mode": "seq-mean-token-sum-norm"}, {"aggregation": "seq-mean-token-sum-norm"}),
}


def expected(case, **settings):
    model, rename = oracle.load_model(case.values["load"]), rl_oracle.published(read_architecture(case.values["load"]))
    return rl_oracle.train(model, rl_oracle.samples_of(case, model), lr=case.values["lr"], rename=rename, **settings)


@pytest.mark.parametrize("name", CASES)
def test_the_update(workers, qwen, mixed_rows, name):
    case, (keys, settings) = fixed_rollout(qwen(), mixed_rows), CASES[name]
    wanted, active = expected(case, **settings)
    assert active["clip"] and bool(active["dual"]) == ("dual_clip" in settings)
    updates = run_update(workers, case, **keys)
    assert_same_update(updates, wanted)
    assert 0 < updates[0].metrics["actor/pg_clipfrac"] < 0.5


def test_stale_samples_are_weighted_and_reported_apart(workers, qwen, mixed_rows):
    case, noise = fixed_rollout(qwen(), mixed_rows), np.random.default_rng(0)

    def aged(response):
        return replace(response, logprobs=response.logprobs + noise.normal(0, 0.6, len(response.logprobs)).astype("f"))

    groups = [replace(group, responses=tuple(map(aged, group.responses))) for group in case.groups[:5]]
    case = replace(case, groups=[*groups, replace(case.groups[5], weight_version=1)])
    sampled = [[torch.from_numpy(response.logprobs) for response in group.responses] for group in case.groups]
    (update,) = run_update(workers, case, weight_version=1, use_integrated_worker=False)
    assert_same_update([update], expected(case, sampled_logprobs=sampled)[0])
    assert update.metrics["rollout/logprob_gap_max"] < 1e-4 < 0.3 < update.metrics["rollout/stale_logprob_gap_mean"]
