"""Pixtral's tower against transformers."""

from support.families import write_family
from support.updates import assert_same_update, fixed_rollout, run_update


def test_a_tower_with_gelu(workers, mixed_rows, tmp_path):
    case = fixed_rollout(write_family("mistral3", tmp_path, vision={"hidden_act": "gelu"}), mixed_rows)
    assert_same_update(run_update(workers, case), case.expected)
