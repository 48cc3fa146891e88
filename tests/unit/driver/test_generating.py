"""The colocated loop gives the devices back to the actor whenever the run can still be saved."""

from unittest import mock

import pytest

from mm_rl.cluster.worker_group import WorkerLost
from mm_rl.data.skips import TooManySkips
from mm_rl.driver.colocated import generating
from mm_rl.driver.statistics import RewardsFailed


@pytest.mark.parametrize(("error", "comes_back"), [(TooManySkips, True), (RewardsFailed, True), (WorkerLost, False)])
def test_the_actor_comes_back_unless_a_worker_failed(error, comes_back):
    workers = mock.Mock()
    with pytest.raises(error), generating(workers.actor, workers.rollout, workers.sync, {}):
        raise error("in the rollout")
    assert (workers.mock_calls[-2:] == [mock.call.rollout.sleep(), mock.call.actor.onload()]) == comes_back
