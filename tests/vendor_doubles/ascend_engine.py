"""vLLM's CPU engine with the demands and side effects of vllm-ascend."""

import importlib.util
import os
from pathlib import Path

import torch

from mm_rl.platform.patches import vllm_on_cpu
from vendor_doubles.npu_operators import operator_folders


class EventStub:
    pass


def build_like_vllm_ascend(build, arguments):
    from vllm.v1.sample.sampler import Sampler

    assert arguments.enable_sleep_mode and os.environ["LOCAL_RANK"] == "0"
    assert "expandable_segments:True" not in os.environ.get("PYTORCH_NPU_ALLOC_CONF", "")
    assert not {"VLLM_VERSION", "RANK_TABLE_FILE", "ROOTINFO_SUBCOMM_ENABLE"} & os.environ.keys()
    # vllm-ascend names its operators' folder only now, and every RMSNorm layer calls one of them.
    own_operators = str(Path(__file__).parent / "site/vllm_ascend/_cann_ops_custom/vendors/custom_transformer")
    os.environ["ASCEND_CUSTOM_OPP_PATH"] = own_operators
    assert own_operators in operator_folders(), "AddRmsNormBias is not in CANN's table"
    assert torch.compile.__module__ == "torch", "graph mode needs the real torch.compile"
    # What the rotary embedding of vLLM's vision towers does on any device but a CPU.
    if importlib.util.find_spec("flash_attn"):
        importlib.import_module("flash_attn.ops.triton.rotary")
    tiled = arguments.additional_config.get("weight_nz_mode", int(os.environ.get("VLLM_ASCEND_ENABLE_NZ", 1)))

    vllm_on_cpu.keep_linear_weights()
    arguments.enable_sleep_mode, arguments.skip_mm_profiling = False, True
    arguments.kv_cache_memory_bytes, arguments.gpu_memory_utilization = 2**26, 0.01
    engine = build(arguments)
    runner = engine.model_executor.driver_worker.worker.model_runner
    runner.sampler = Sampler()
    runner.sampler.topk_topp_sampler.forward = runner.sampler.topk_topp_sampler.forward_native
    torch.cuda.Event = EventStub
    torch.manual_seed(arguments.seed)

    held = {
        "weights": sum(parameter.nbytes for parameter in runner.get_model().parameters()),
        "kv_cache": arguments.kv_cache_memory_bytes,
    }
    asleep, step = set(), engine.step

    def sleep(level, mode):
        assert level == 1 and not asleep and not torch.npu.busy, "level 1, after a synchronisation"
        engine.reset_prefix_cache(reset_running_requests=mode == "keep")
        asleep.update(held)
        torch.npu.free += sum(held.values())

    def wake_up(tags):
        assert not tiled, "FRACTAL_NZ mode is enabled"
        for tag in tags:
            asleep.remove(tag)
            torch.npu.free -= held[tag]

    def step_awake():
        assert not asleep
        torch.npu.busy = True
        return step()

    engine.sleep, engine.wake_up, engine.step = sleep, wake_up, step_awake
    return engine
