"""Devices, memory and variables on Ascend and CUDA, with a double of the device's runtime."""

import os
import subprocess
import sys

import pytest
import torch
from support.material import ROOT, recipe
from vendor_doubles.runtime import Runtime

from mm_rl.cluster.environment import worker_environment
from mm_rl.errors import InputError, SelfCheckError
from mm_rl.platform import detect
from mm_rl.platform.ascend import AscendPlatform
from mm_rl.platform.cuda import CudaPlatform
from mm_rl.trainer.preflight import check_inputs
from mm_rl.training.offload import Parking

BOTH = pytest.mark.parametrize("kind", [AscendPlatform, CudaPlatform])


@pytest.fixture
def runtime(monkeypatch):
    double = Runtime()
    for kind in (AscendPlatform, CudaPlatform):
        monkeypatch.setattr(kind, "runtime", double)
    return double


def test_an_installed_torch_npu_wins_over_a_claim_of_cuda(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv(detect.VARIABLE, raising=False)
    for installed, name in ((None, "cuda"), (object(), "ascend")):
        monkeypatch.setattr(detect.importlib.util, "find_spec", lambda _, found=installed: found)
        assert detect.platform_name.__wrapped__() == name


@BOTH
@pytest.mark.parametrize("devices", [0, 8])
def test_a_worker_refuses_to_guess_its_device(runtime, monkeypatch, kind, devices):
    runtime.devices = devices
    monkeypatch.setenv(kind.device_mask, "9")
    with pytest.raises(InputError, match=f"sees {devices} with {kind.device_mask}=9"):
        kind().activate()


def test_a_cuda_worker_takes_its_one_device(runtime):
    (platform := CudaPlatform()).activate()
    assert platform.device == runtime.current == torch.device("cuda:0")


def test_a_torch_npu_that_does_not_load_is_one_message(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_npu", None)
    with pytest.raises(InputError, match=r"torch_npu does not load.*mm-rl doctor"):
        AscendPlatform().activate()


@BOTH
def test_offload_reaches_the_driver_and_views_come_back(runtime, monkeypatch, kind):
    monkeypatch.setattr(torch.UntypedStorage, "resize_", runtime.counting_resize())
    platform, buffer = kind(), torch.arange(1000.0).bfloat16()
    platform.pins_host_memory, view, before = False, buffer[100:200].view(10, 10).T, runtime.free
    expected, parking = buffer.clone(), Parking(platform, [view, buffer[:5]])
    parking.offload()
    assert runtime.free - before == 2000
    parking.restore()
    assert torch.equal(buffer, expected) and torch.equal(view, expected[100:200].view(10, 10).T)


@BOTH
def test_freeing_too_little_is_an_error(runtime, kind):
    with kind().freeing(2**30, "Sleep"):
        runtime.free += 2**30
    # What the allocator had cached before must not count.
    runtime.cached = 2**30
    with pytest.raises(SelfCheckError, match=r"Sleep freed 100 MiB .* not 1,024"), kind().freeing(2**30, "Sleep"):
        runtime.free += 100 * 2**20
        runtime.empty_cache()


@BOTH
def test_the_peak_starts_again_when_taken(runtime, kind):
    runtime.peak = 7
    assert [kind().take_peak_memory() for _ in range(2)] == [7, 0]


def test_vllm_takes_both_platforms_arguments(workers, qwen):
    def as_vllm_reads_them(_):
        from vllm import EngineArgs

        needs = {"memory_share": 0.6, "full_cache_bytes": 1, "ranks_on_node": 8}
        cuda, ascend = (EngineArgs(**kind().engine_arguments(**needs)) for kind in (CudaPlatform, AscendPlatform))
        shared = [(one.enable_sleep_mode, one.gpu_memory_utilization) for one in (cuda, ascend)]
        return shared, cuda.compilation_config.pass_config.fuse_allreduce_rms

    found = workers.of(recipe(load=qwen(), num_npus=2)).run_on([0], as_vllm_reads_them)
    assert found == [([(True, 0.6)] * 2, False)]


def test_the_engine_runs_in_bf16_on_ascend(qwen, mixed_rows, monkeypatch):
    monkeypatch.setattr("mm_rl.config.schema.platform_name", lambda: "ascend")
    monkeypatch.setattr("mm_rl.trainer.preflight.current_platform", AscendPlatform)
    assert recipe(load=qwen(), bf16=False).engine_dtype == "bfloat16"
    with pytest.raises(InputError, match=r"cannot run in float32. Remove generate_config.dtype"):
        check_inputs(recipe(load=qwen(), data_path=mixed_rows, dtype="float32"), print)


def environment(platform, tmp_path, listed, **values):
    (tmp_path / "env.yaml").write_text(
        "env_vars:\n" + "".join(f"  {name}: '{value}'\n" for name, value in listed.items())
    )
    warnings = []
    config = recipe(load="model", runtime_env_path=tmp_path / "env.yaml", **values)
    variables = worker_environment(config, platform, warnings.append)
    return variables, {warning.split()[1] for warning in warnings}


def test_an_older_stacks_variables_are_dropped_and_its_tuning_is_kept(tmp_path):
    harmful = {
        "RAY_EXPERIMENTAL_NOSET_ASCEND_RT_VISIBLE_DEVICES": "true",
        "ASCEND_RT_VISIBLE_DEVICES": "0,1",
        "PYTORCH_NPU_ALLOC_CONF": "expandable_segments:True",
        "VLLM_ASCEND_ENABLE_NZ": "1",
        "VLLM_VERSION": "0.9.1",
        "VLLM_USE_V1": "0",
        "VLLM_DP_SIZE": "1",
        "VLLM_ENABLE_GRAPH_MODE": "0",
    }
    tuning = {"HCCL_EXEC_TIMEOUT": "77", "TASK_QUEUE_ENABLE": "2", "HCCL_BUFFSIZE": "256"}
    variables, dropped = environment(AscendPlatform(), tmp_path, harmful | tuning)
    assert dropped == set(harmful)
    assert tuning.items() <= variables.items() and not harmful.items() & variables.items()
    assert variables["VLLM_ASCEND_ENABLE_NZ"] == variables["RAY_EXPERIMENTAL_NOSET_ASCEND_RT_VISIBLE_DEVICES"] == "0"


def test_graph_mode_drops_the_task_queue_that_capture_refuses(tmp_path):
    variables, dropped = environment(AscendPlatform(), tmp_path, {"TASK_QUEUE_ENABLE": "2"}, enforce_eager=False)
    assert (variables["TASK_QUEUE_ENABLE"], dropped) == ("1", {"TASK_QUEUE_ENABLE"})


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [(AscendPlatform, "HCCL_DETERMINISTIC", "true"), (CudaPlatform, "CUBLAS_WORKSPACE_CONFIG", ":4096:8")],
)
def test_the_deterministic_key_overrules_the_file(tmp_path, kind, name, value):
    assert environment(kind(), tmp_path, {name: "false"})[0][name] == "false"
    assert environment(kind(), tmp_path, {name: "false"}, npu_deterministic=True)[0][name] == value


def test_the_shell_tunes_defaults_but_cannot_defeat_sleep(tmp_path, monkeypatch):
    monkeypatch.setenv("HCCL_CONNECT_TIMEOUT", "5")
    monkeypatch.setenv("PYTORCH_NPU_ALLOC_CONF", "max_split_size_mb:64,expandable_segments:True")
    variables, _ = environment(AscendPlatform(), tmp_path, {})
    assert variables["HCCL_CONNECT_TIMEOUT"] == "5"
    assert variables["PYTORCH_NPU_ALLOC_CONF"] == "max_split_size_mb:64,expandable_segments:False"


@pytest.mark.parametrize(
    ("shell", "seen"),
    [({}, "toolkit0 atb0"), ({"ASCEND_HOME_PATH": "mine"}, "mine atb0"), ({"MM_RL_PLATFORM": "cpu"}, "")],
)
def test_the_launch_script_loads_cann_before_python(tmp_path, shell, seen):
    for folder, line in (("cann", "ASCEND_HOME_PATH=toolkit$#"), ("nnal/atb", "ATB_HOME_PATH=atb$#")):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "set_env.sh").write_text(f"false\nexport {line}$NEVER_SET\n")
    (tmp_path / "python").write_text('#!/bin/sh\n[ "$1" != -m ] || echo $ASCEND_HOME_PATH $ATB_HOME_PATH\n')
    (tmp_path / "python").chmod(0o755)
    variables = {"PATH": f"{tmp_path}:{os.defpath}", "MM_RL_CANN_ROOT": str(tmp_path), **shell}
    command = ["bash", ROOT / "examples/rl/run_dapo.sh", "a.b=c"]
    assert subprocess.check_output(command, env=variables, text=True).strip() == seen
