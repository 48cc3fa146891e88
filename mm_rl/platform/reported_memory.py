"""The memory of this node's devices, from the vendor's monitor: asking torch would take memory on a device."""

import re
import subprocess

# The command, and each device's MiB in its output. A chip's row in npu-smi has its bus id, and ends in used / total.
_MONITORS = {
    "cuda": ("nvidia-smi --query-gpu=memory.total --format=csv,noheader,nounits", r"^\s*(\d+)\s*$"),
    "ascend": ("npu-smi info", r"\| *\w{4}:\w\w:\w\w\.\w *\|.*/ *(\d+) *\|"),
}


def reported_memory(platform: str) -> list[int]:
    """Bytes per device. Empty on a CPU, and where the monitor is absent or says something else."""
    if platform not in _MONITORS:
        return []
    command, pattern = _MONITORS[platform]
    try:
        output = subprocess.run(command.split(), capture_output=True, text=True, check=True, timeout=30).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    return [int(mib) * 2**20 for mib in re.findall(pattern, output, re.MULTILINE) if int(mib)]
