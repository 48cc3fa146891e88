"""Engine keys that a recipe may not set."""

import pytest
from support.material import recipe

from mm_rl.config.loading import build_config
from mm_rl.errors import InputError


def test_engine_kwargs_that_correctness_depends_on_are_refused_by_name():
    overrides = ["logprobs_mode=raw_logprobs", "max-num-seqs=4", "additional_config.weight_nz_mode=1"]
    with pytest.raises(InputError) as caught:
        build_config({"actor_config": {"load": "any"}}, [f"generate_config.engine_kwargs.{one}" for one in overrides])
    for words in ("logprobs_mode would change", "set by generate_config.max_num_seqs", "weight_nz_mode would defeat"):
        assert words in str(caught.value)


def test_async_scheduling_is_refused_on_ascend(on_platform):
    on_platform("ascend")
    with pytest.raises(InputError, match="async_scheduling is not supported on Ascend"):
        recipe(load="any", async_scheduling=True)
