"""Placement keys that contradict each other."""

import pytest
from support.material import recipe

from mm_rl import InputError

ROLLOUT = "rl_config.rollout_resource.num_npus"
APART = {"use_integrated_worker": False}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({ROLLOUT: 2}, "devices that only do rollout"),
        ({"partial_rollout": True, "max_staleness": 0}, "max_staleness above 0"),
        (APART | {ROLLOUT: 3, "infer_tensor_parallel_size": 2}, r"rollout_resource.num_npus \(3\) must be a multiple"),
    ],
)
def test_contradictions_are_named(keys, message):
    with pytest.raises(InputError, match=message):
        recipe(load="x", **keys)
