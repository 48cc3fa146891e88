"""Patches to vllm-ascend."""

import contextlib
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def keep_events() -> Iterator[None]:
    """Building an engine leaves `torch.cuda.Event` as a stub that waits for nothing, also for Megatron."""
    event = torch.cuda.Event
    try:
        yield
    finally:
        torch.cuda.Event = event  # type: ignore[misc]


@contextlib.contextmanager
def keep_expert_layout(model: torch.nn.Module) -> Iterator[None]:
    """Waking swaps the experts' weights for transposed views, for loaders that write into them directly.

    The sync loads into fresh tensors, has them transposed, and copies them into the layout that the kernels use.
    So the parameters of that layout are put back. They have the same memory, which captured graphs also read.
    """
    held = [
        (layer, name, parameter)
        for layer in model.modules()
        for name, parameter in layer.named_parameters(recurse=False)
        if name in ("w13_weight", "w2_weight")
    ]
    yield
    for layer, name, parameter in held:
        setattr(layer, name, parameter)
