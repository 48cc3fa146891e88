"""`mm-rl demo --scenario video`."""

import sys

import pytest
from support.commands import Command
from support.runs import assert_engine_agrees, column


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_it_learns_the_direction_and_stays_at_chance_on_one_repeated_frame(tmp_path):
    sets = ", ".join(f"{name}: {tmp_path}/demo/{name}.parquet" for name in ("val", "still"))
    overrides = f"actor_config.save={tmp_path}", f"megatron_training.val_data_path={{{sets}}}"
    with Command(sys.executable, "-m", "mm_rl", "demo", "--scenario", "video", *overrides) as run:
        assert run.finish() == 0
    moving, still = (column(tmp_path, f"val/set/{name}/accuracy") for name in ("val", "still"))
    print("moving", moving, "still", still)
    assert moving[0] <= 0.35 and moving[-1] >= 0.8
    assert max(still) <= 0.35
    assert_engine_agrees(tmp_path)
