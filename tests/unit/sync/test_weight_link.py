import pytest
import torch

from mm_rl.errors import SelfCheckError
from mm_rl.sync.broadcast import WeightLink

TENSORS = {"a": torch.arange(6.0).view(2, 3), "b": torch.ones(5), "c": torch.full((1, 2), -0.5)}


def through(change):
    """Both ends of a link whose collective is a list."""
    wire, link = [], WeightLink.__new__(WeightLink)
    link._device, link._share = "cpu", wire.append
    link.send(TENSORS.items(), bucket_bytes=30)
    link._share = lambda _: change(wire.pop(0))
    return dict(link.receive(torch.float32))


def test_weights_that_change_on_the_way_are_caught():
    torch.testing.assert_close(through(lambda tensor: tensor), TENSORS)
    with pytest.raises(SelfCheckError, match="from a on changed"):
        through(lambda tensor: tensor * 1.001 if tensor.is_floating_point() else tensor)
    with pytest.raises(SelfCheckError, match="from a on changed"):
        through(lambda tensor: tensor.flip(0) if tensor.is_floating_point() else tensor)
