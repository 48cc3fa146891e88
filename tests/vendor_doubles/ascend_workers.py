"""Workers that run the real Ascend adapter over the doubles."""

import functools
import os
import sys
from pathlib import Path

import torch
from support.workers import TESTS, _empty

from mm_rl.cluster.worker_group import WorkerGroup
from mm_rl.driver.environment import worker_environment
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


class AscendWorkers:
    """Like `SharedWorkers`, with one group."""

    def __init__(self, config, log_folder):
        path = os.pathsep.join(filter(None, [TESTS, str(_HERE.parent), os.environ.get("PYTHONPATH")]))
        environment = worker_environment(config, detect.current_platform(), print)
        environment |= worker_environment(config, ascend.AscendPlatform(), print) | {"PYTHONPATH": path}
        self.last, self.ranks = WorkerGroup(config, environment, log_folder), range(config.layout.ranks)
        for rank in self.ranks:
            # Ray deals devices in any order.
            self.last.run_on([rank], _install, 10 - rank)
        self.last.__enter__()

    def of(self, config):
        self.last.run_on(self.ranks, _empty)
        self.last.call("configure", config)
        return self.last
