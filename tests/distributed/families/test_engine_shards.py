"""The sync's check knows how vLLM splits every family's tensors over a replica's ranks."""

import pytest
from support.families import FAMILIES
from support.material import recipe


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_two_ranks_hold_what_the_check_expects(workers, tiny, rows_for, family):
    group = workers.of(recipe(load=tiny(family), data_path=rows_for(family), num_npus=2, infer_tensor_parallel_size=2))
    group.build_rollout()
    assert group.run_on([0, 1], lambda worker: worker.engine.weight_version) == [0, 0]
