"""Each platform's memory, as far as the planner must know it without torch: defaults, pinned blocks and devices."""

import os
import re
import subprocess
from typing import Literal

from mm_rl.errors import InputError

CHUNK_LOGITS = {"cpu": 2**24, "cuda": 2**28, "ascend": 2**27}
"""How many logits the trainer computes at once. Each chunk reads the whole head, so a device needs many rows."""
SLEEP_LEVELS = {"cpu": 1, "cuda": 2, "ascend": 1}
"""vLLM's default sleep level. vllm-ascend 0.23 mishandles experts at level 2."""
HOST_STEP_ENTRIES = 2**24
"""How many entries of a gradient the optimizer on the host takes from the device at once."""
_LARGEST_BLOCK = 2**30
# A chip's row in npu-smi has its bus id, and ends in used / total MiB.
_CHIP = r"\| *\w{4}:\w\w:\w\w\.\w *\|.*\b(?P<used>\d+) */ *(?P<total>\d+) *\|"


def pinned_size(requested: int) -> int:
    """The bytes that a pinned block takes: torch and torch_npu round it up to a power of two, and keep it."""
    return requested and 1 << (requested - 1).bit_length()


def pinned_blocks(total: int) -> list[int]:
    """Powers of two that add up to `total` bytes, so that none is rounded."""
    whole, rest = divmod(total, _LARGEST_BLOCK)
    return [_LARGEST_BLOCK] * whole + [1 << bit for bit in reversed(range(rest.bit_length())) if rest >> bit & 1]


def _output(*command: str) -> str:
    """A device monitor's output, or empty text if the monitor is absent or fails."""
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=30).stdout
    except (OSError, subprocess.SubprocessError):
        return ""


def _gpus(fields: str) -> list[str]:
    return _output("nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader,nounits").splitlines()


def mask_entries(mask: str) -> list[str]:
    return [entry.strip() for entry in mask.split(",") if entry.strip()]


def _gpu_index(entry: str) -> int:
    """nvidia-smi's index of an entry of CUDA_VISIBLE_DEVICES, which is an index, a UUID or the start of a UUID."""
    if entry.isdecimal():
        return int(entry)
    if entry.startswith("MIG-"):
        raise InputError(
            f"CUDA_VISIBLE_DEVICES names the MIG instance {entry}, which vLLM cannot look up. List whole GPUs."
        )
    found = [row.partition(",")[0] for row in _gpus("index,uuid") if row.partition(",")[2].strip().startswith(entry)]
    if len(found) != 1:
        raise InputError(f"CUDA_VISIBLE_DEVICES has {entry}, which is not one GPU of `nvidia-smi -L`. Give its index.")
    return int(found[0])


def visible_devices(platform: str) -> list[int]:
    """The indices that an accelerator's device mask lists. Empty without a mask."""
    if platform == "cuda":
        return [_gpu_index(entry) for entry in mask_entries(os.environ.get("CUDA_VISIBLE_DEVICES", ""))]
    return [int(n) for n in mask_entries(os.environ.get("ASCEND_RT_VISIBLE_DEVICES", "")) if n.isdecimal()]


def reported_memory(platform: str, kind: Literal["total", "used"] = "total") -> list[int]:
    """Bytes of each visible device, from the vendor's monitor, since asking torch would take memory on the device.

    Empty on a CPU, and where the monitor is absent or prints something else.
    """
    if platform == "cpu":
        return []
    if platform == "cuda":
        sizes = [row.strip() for row in _gpus(f"memory.{kind}")]
    else:
        sizes = [chip[kind] for chip in re.finditer(_CHIP, _output("npu-smi", "info"))]
    listed = visible_devices(platform)
    visible = [size for index, size in enumerate(sizes) if not listed or index in listed]
    return [int(mib) * 2**20 for mib in visible if mib.isdecimal() and (int(mib) or kind == "used")]
