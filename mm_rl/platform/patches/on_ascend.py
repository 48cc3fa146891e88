"""Patches to MindSpeed, which ports Megatron to the NPU by patching the whole process, and to vllm-ascend.

mindspeed_activation: MindSpeed must be imported before Megatron, and it parses `sys.argv` as its own.
no_fake_flash_attn: MindSpeed leaves an empty `flash_attn` package, from which vLLM's vision towers import a kernel.
real_compile: MindSpeed turns `torch.compile` off, which vLLM's graph mode needs.
keep_events and keep_expert_layout undo changes that vllm-ascend makes; see their docstrings.
"""

import contextlib
import functools
import importlib
import importlib.util
import sys
from collections.abc import Iterator

import torch

from mm_rl.errors import InputError

_REAL_COMPILE = torch.compile


@functools.cache
def mindspeed_activation() -> None:
    if "megatron.core" in sys.modules:
        raise RuntimeError("megatron.core was imported before the platform was activated.")
    if importlib.util.find_spec("mindspeed") is None:
        raise InputError("Megatron needs MindSpeed on an NPU, and it is not installed. `mm-rl doctor` says how.")
    arguments, sys.argv = sys.argv, sys.argv[:1]
    try:
        with no_fake_flash_attn():
            importlib.import_module("mindspeed.megatron_adaptor").repatch({"use_flash_attn": True})
    finally:
        sys.argv = arguments


@contextlib.contextmanager
def no_fake_flash_attn() -> Iterator[None]:
    is_real = importlib.util.find_spec("flash_attn") is not None
    yield
    for name in [] if is_real else [name for name in sys.modules if name.partition(".")[0] == "flash_attn"]:
        del sys.modules[name]


@contextlib.contextmanager
def real_compile() -> Iterator[None]:
    patched, torch.compile = torch.compile, _REAL_COMPILE
    try:
        yield
    finally:
        torch.compile = patched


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
