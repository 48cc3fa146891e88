"""The counter against which the planner is tested."""

import torch
from support.live_tensors import LiveBytes


def test_the_counter_follows_storages():
    with LiveBytes(()) as counter:
        first = torch.zeros(1000)
        view, second = first[10:], first + 1
        del first, second
        assert (counter.live, counter.peaks) == (4000, {"state": 8000})
        del view
    assert counter.live == 0
