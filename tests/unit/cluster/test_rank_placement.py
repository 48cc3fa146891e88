"""Which node each rank goes to."""

from pathlib import Path

import pytest
from support.material import recipe

from mm_rl.cluster.launcher import place_ranks
from mm_rl.driver.startup import process_specs
from mm_rl.errors import InputError


def spec(ranks, tp=1, pp=1, engine_tp=1):
    layout = {"tensor_model_parallel_size": tp, "pipeline_model_parallel_size": pp}
    config = recipe(load="unused", num_npus=ranks, infer_tensor_parallel_size=engine_tp, **layout)
    return process_specs(config, {}, Path("logs"))[0]


@pytest.mark.parametrize(
    ("devices", "layout", "nodes"),
    [
        ([8, 8], {"ranks": 8, "tp": 4}, [0] * 8),
        ([6, 6], {"ranks": 8, "tp": 4}, [0] * 4 + [1] * 4),
        ([6, 6], {"ranks": 8, "tp": 2, "engine_tp": 4}, [0] * 4 + [1] * 4),
        ([1, 3, 2], {"ranks": 4, "tp": 2}, [1, 1, 2, 2]),
        ([2, 2], {"ranks": 4, "tp": 2, "pp": 2}, [0, 0, 1, 1]),
        ([None, None], {"ranks": 6, "tp": 2}, [0, 0, 0, 0, 1, 1]),
    ],
)
def test_tensor_parallel_groups_stay_inside_a_node(devices, layout, nodes):
    assert place_ranks(devices, spec(**layout)) == nodes


def test_too_few_devices():
    with pytest.raises(InputError, match=r"\[4, 4\] free devices, and tensor-parallel groups of 8 must stay"):
        place_ranks([4, 4], spec(ranks=8, tp=8))
    with pytest.raises(InputError, match=r"num_npus is 8, but the nodes have \[4\] free devices\. Lower"):
        place_ranks([4], spec(ranks=8))
