"""Workers that run the real Ascend adapter over the doubles."""

import functools
import os
import sys
from pathlib import Path

import torch
from support.material import recipe
from support.workers import SharedWorkers

from mm_rl.driver.preflight import worker_environment
from mm_rl.platform import ascend, detect
from vendor_doubles.ascend_engine import build_like_vllm_ascend

_HERE = Path(__file__).parent
# What MindSpeed-MM's launch script leaves in a node's shell.
_INHERITED = {"PYTORCH_NPU_ALLOC_CONF": "expandable_segments:True", "VLLM_VERSION": "0.9.1"}
# What a cluster's scheduler adds.
_INHERITED |= {"RANK_TABLE_FILE": "hccl.json", "ROOTINFO_SUBCOMM_ENABLE": "1"}


class AscendOnCpu(ascend.AscendPlatform):
    """Only the device and its transport differ."""

    device_type = "cpu"
    collective_backend = "gloo"
    pins_host_memory = False

    def prepare_device(self):
        super().prepare_device()
        self.device = torch.device("cpu")

    def engine_arguments(self, **needs):
        _double_the_engine()
        return super().engine_arguments(**needs)


@functools.cache
def _double_the_engine():
    from vllm.v1.engine.llm_engine import LLMEngine

    LLMEngine.from_engine_args = functools.partial(build_like_vllm_ascend, LLMEngine.from_engine_args)


def _install(_, device):
    os.environ[AscendOnCpu.device_mask] = str(device)
    sys.path.append(str(_HERE / "site"))
    sys.argv.append("--help")
    os.environ.update(_INHERITED, **{detect.VARIABLE: "ascend"})
    ascend.AscendPlatform = AscendOnCpu
    detect.platform_name.cache_clear()
    detect.current_platform.cache_clear()


def _install_on_each(group):
    # Ray assigns devices in any order.
    group.call_each(_install, [(10 - rank,) for rank in group.ranks]).result(starting=True)


def ascend_workers(log_folder):
    environment = worker_environment(recipe(load="unused"), ascend.AscendPlatform(), print)
    return SharedWorkers(log_folder, environment, _install_on_each)
