"""The algorithms' defaults, and their losses against TRL's."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.material import recipe

from mm_rl.algorithms.losses import kl_estimate, token_weights
from mm_rl.algorithms.policy_losses import clipped_policy_loss, sequence_log_ratios, token_log_ratios


def test_the_recipe_wins_over_an_algorithms_defaults():
    plain, own = recipe(load="x", algorithm="gspo"), recipe(load="x", algorithm="gspo", filter_groups_enable=True)
    assert (plain.filter.enabled, own.filter.enabled) == (False, True)
    assert recipe(load="x", algorithm="grpo", clip_ratio=0.1).loss.ratio_range == (0.9, 1.1)
    assert recipe(load="x", algorithm="grpo", token_level_loss=True).loss.aggregation == "token-mean"


def test_losses_and_gradients_equal_trls():
    # In a process of its own, since TRL patches what it finds installed.
    script = Path(__file__).parents[2] / "support/trl_losses.py"
    record = json.loads(subprocess.run([sys.executable, script], capture_output=True, check=True).stdout)
    mask = torch.tensor(record["mask"]).bool()
    samples, lengths = mask.nonzero()[:, 0], mask.sum(1)
    old, reference = (torch.tensor(record[name])[mask] for name in ("old", "reference"))
    modes = {"grpo": "seq-mean-token-mean", "dapo": "token-mean", "dr_grpo": "seq-mean-token-sum-norm"}
    assert len(record["results"]) == 4
    for kind, level, loss, gradient in record["results"]:
        new = torch.tensor(record["new"])[mask].requires_grad_()
        ratios = sequence_log_ratios(new, old, samples) if level == "sequence" else token_log_ratios(new, old)
        terms, clipped, _ = clipped_policy_loss(ratios, torch.tensor(record["advantages"])[samples], (0.8, 1.28))
        weights = torch.from_numpy(token_weights(lengths.tolist(), modes[kind], mask.numel())).float()
        total = (terms + 0.04 * kl_estimate(new, reference, "k3")) @ weights[samples]
        total.backward()
        assert clipped.any() and not clipped.all()
        assert total.item() == pytest.approx(loss, rel=1e-5)
        torch.testing.assert_close(new.grad, torch.tensor(gradient)[mask])
