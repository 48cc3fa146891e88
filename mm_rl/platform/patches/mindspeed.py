"""MindSpeed ports Megatron to the NPU by patching the whole process. Here that is done, and partly undone.

mindspeed_activation: it must come before Megatron, and it parses `sys.argv` as its own.
no_fake_flash_attn: it leaves an empty `flash_attn` package, from which vLLM's vision towers then import a kernel.
real_compile: it turns `torch.compile` off, which vLLM's graph mode needs.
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
