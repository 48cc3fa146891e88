"""Passes that the maths does not need are not run, and importance weights follow their definition."""

from dataclasses import replace

import pytest
import torch
from support.updates import assert_same_update, fixed_rollout, run_update


def count_work(worker):
    model, worker.work = worker.actor.model, {"images": 0, "tokens": 0, "tokens_with_gradient": 0}

    def count(name, amount):
        worker.work[name] += amount

    model.image_encoder.encoder.register_forward_pre_hook(lambda _, inputs: count("images", len(inputs[0])))
    model.register_forward_pre_hook(
        lambda _, inputs: count("tokens_with_gradient" if torch.is_grad_enabled() else "tokens", len(inputs[0]))
    )


def test_each_lever_saves_its_work_and_changes_no_update(workers, qwen, mixed_rows):
    case = fixed_rollout(qwen(), mixed_rows, frozen=("tower",))

    def work(**keys):
        updates = run_update(workers, case, sabotage=count_work, micro_batch_size=16, **keys)
        assert_same_update(updates, case.expected)
        return workers.last.run_on([0], lambda worker: worker.work)[0]

    prompts = [len(group.prompt.token_ids) for group in case.groups]
    inputs = [[len(response.token_ids) - 1 for response in group.responses] for group in case.groups]
    groups = [prompt + sum(own) for prompt, own in zip(prompts, inputs, strict=True)]
    # Five images in all. The first mini-batch's old log-probs come from its training pass.
    assert work(skip_zero_advantage=False) == {
        "images": 5,
        "tokens": sum(groups[3:]),
        "tokens_with_gradient": sum(groups),
    }
    # The fifth group has no advantage, nor has the second response of the third.
    skipping = {
        "images": 4,
        "tokens": groups[3] + groups[5],
        "tokens_with_gradient": sum(groups) - groups[4] - inputs[2][1],
    }
    assert work() == skipping
    assert work(use_engine_logprobs=True, importance_weight_cap=1e9) == skipping | {"tokens": 0}
    assert work(share_prompt=False, skip_zero_advantage=False)["tokens_with_gradient"] == sum(groups) + 3 * sum(prompts)


def test_the_gap_is_checked_with_the_engines_log_probs_as_old_ones(workers, qwen, mixed_rows):
    case = fixed_rollout(qwen(), mixed_rows)
    shifted = [
        replace(g, responses=tuple(replace(r, logprobs=r.logprobs - 0.25) for r in g.responses)) for g in case.groups
    ]
    (update,) = run_update(workers, replace(case, groups=shifted), use_engine_logprobs=True, logprob_gap_limit=1.0)
    assert update.metrics["rollout/logprob_gap_mean"] == pytest.approx(0.25, abs=1e-5)
