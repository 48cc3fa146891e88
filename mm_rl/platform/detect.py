"""Which platform this is. Imports no torch until a platform is asked for."""

import contextlib
import functools
import importlib.util
import os
import shutil
import subprocess
from collections.abc import Iterator
from typing import TYPE_CHECKING

from mm_rl.errors import InputError

if TYPE_CHECKING:
    from mm_rl.platform.base import Platform

VARIABLE = "MM_RL_PLATFORM"


@functools.cache
def platform_name() -> str:
    if chosen := os.environ.get(VARIABLE):
        if chosen not in ("cpu", "cuda", "ascend"):
            raise InputError(f"{VARIABLE} is {chosen!r}. Set it to cpu, cuda or ascend, or unset it.")
        return chosen
    # Ascend first: its adapters make torch claim CUDA.
    if importlib.util.find_spec("torch_npu"):
        return "ascend"
    if shutil.which("nvidia-smi") and subprocess.run(["nvidia-smi", "-L"], capture_output=True).returncode == 0:
        return "cuda"
    return "cpu"


@contextlib.contextmanager
def as_platform(name: str) -> Iterator[None]:
    """For a command that plans for another machine. It holds for the whole process."""
    before = os.environ.get(VARIABLE, "")
    try:
        os.environ[VARIABLE] = name
        platform_name.cache_clear()
        yield
    finally:
        os.environ[VARIABLE] = before
        platform_name.cache_clear()


@functools.cache
def current_platform() -> "Platform":
    if platform_name() == "ascend":
        from mm_rl.platform.ascend import AscendPlatform

        return AscendPlatform()
    if platform_name() == "cuda":
        from mm_rl.platform.cuda import CudaPlatform

        return CudaPlatform()
    from mm_rl.platform.cpu import CpuPlatform

    return CpuPlatform()
