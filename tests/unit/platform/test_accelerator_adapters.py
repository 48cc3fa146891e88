"""Devices, memory and variables on Ascend and CUDA, with a double of the device's runtime."""

import os
import re
import subprocess
import sys

import pytest
import torch
from support.material import ROOT, recipe
from vendor_doubles.runtime import Runtime

from mm_rl.driver.preflight import check_inputs, worker_environment
from mm_rl.errors import InputError, SelfCheckError
from mm_rl.platform import detect
from mm_rl.platform.ascend import AscendPlatform
from mm_rl.platform.cuda import CudaPlatform
from mm_rl.platform.memory import reported_memory
from mm_rl.platform.variables import clean_environment, why_unusable
from mm_rl.training.offload import Offloader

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
    expected, offloader = buffer.clone(), Offloader(platform, [view, buffer[:5]])
    offloader.offload()
    assert runtime.free - before == 2000
    offloader.onload()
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


def test_the_engine_runs_in_bf16_on_ascend(qwen, mixed_rows, on_platform):
    on_platform("ascend")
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


@pytest.mark.parametrize(
    ("name", "value", "kept"),
    [
        ("VLLM_VERSION", "0.23.0", True),
        ("VLLM_VERSION", "0.9.1", False),
        ("RANK_TABLE_FILE", "hccl.json", False),
        ("ROOTINFO_SUBCOMM_ENABLE", "1", False),
        ("PYTORCH_NPU_ALLOC_CONF", "pin_memory_expandable_segments:True", False),
    ],
)
def test_what_a_worker_keeps_of_its_nodes_variables(monkeypatch, name, value, kept):
    monkeypatch.setenv(name, value)
    clean_environment()
    assert (os.environ.get(name) == value) == (why_unusable(name, value, {}) is None) == kept


def test_the_engines_operators_are_listed_before_torch_npu_loads(monkeypatch):
    site = ROOT / "tests/vendor_doubles/site"
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("ASCEND_CUSTOM_OPP_PATH", "/theirs")
    monkeypatch.setitem(sys.modules, "torch_npu", None)
    for _ in range(2):
        with pytest.raises(InputError, match="torch_npu does not load"):
            AscendPlatform().activate()
    folder = site / "vllm_ascend/_cann_ops_custom/vendors/custom_transformer"
    assert os.environ["ASCEND_CUSTOM_OPP_PATH"] == f"{folder}:/theirs"


def test_cuda_workers_multiply_in_real_fp32_and_count_devices_as_nvidia_smi_does(tmp_path):
    variables, dropped = environment(CudaPlatform(), tmp_path, {"TRITON_F32_DEFAULT": "tf32"})
    assert (variables["TRITON_F32_DEFAULT"], variables["CUDA_DEVICE_ORDER"]) == ("ieee", "PCI_BUS_ID")
    assert dropped == {"TRITON_F32_DEFAULT"}


@pytest.fixture
def three_gpus(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text(
        "#!/bin/sh\ncase $1 in\n"
        "*uuid) printf '0, GPU-aa11-0\\n1, GPU-bb22-1\\n2, GPU-bb33-2\\n';;\n"
        "*) printf '4096\\n81920\\n40960\\n';;\nesac\n"
    )
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.defpath}")


@pytest.mark.parametrize(("mask", "index"), [("GPU-bb33-2", 2), ("GPU-bb2", 1), ("1", 1)])
def test_a_uuid_becomes_its_index_before_cuda_starts(runtime, three_gpus, monkeypatch, mask, index):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
    seen = []
    runtime.device_count = lambda: seen.append(os.environ["CUDA_VISIBLE_DEVICES"]) or 1
    assert CudaPlatform().device_index() == index
    CudaPlatform().activate()
    assert seen == [str(index)]


@pytest.mark.parametrize(("mask", "cause"), [("MIG-aa11", "MIG instance"), ("GPU-bb", "not one GPU")])
def test_a_mig_instance_or_an_unknown_gpu_is_refused(runtime, three_gpus, monkeypatch, mask, cause):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
    with pytest.raises(InputError, match=cause):
        CudaPlatform().activate()


def test_hidden_devices_do_not_size_the_plan(three_gpus, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,GPU-bb33")
    assert reported_memory("cuda") == [80 * 2**30, 40 * 2**30]


@BOTH
@pytest.mark.parametrize(
    ("weights", "full_cache", "given"),
    [(1, 1, 2**28), (2**30, 2**32, 2**32), (2**30, 2**35, None), (50 * 2**30, 2**30, None)],
)
def test_a_small_model_gets_no_more_cache_than_it_can_use(runtime, kind, weights, full_cache, given):
    arguments = kind().engine_arguments(
        memory_share=0.8, full_cache_bytes=full_cache, ranks_on_node=1, weight_bytes=weights
    )
    assert arguments.get("kv_cache_memory_bytes") == given


def test_offload_pins_powers_of_two_and_no_more_than_it_holds(runtime, monkeypatch):
    asked, empty = [], torch.empty

    def pinned(length, dtype, pin_memory):
        assert pin_memory
        asked.append(length * dtype.itemsize)
        return empty(length, dtype=dtype)

    sizes = [
        (1025, torch.float32),
        (3, torch.bfloat16),
        (0, torch.float32),
        (4099, torch.float32),
        (77, torch.bfloat16),
    ]
    tensors = [torch.randn(length).to(dtype) for length, dtype in sizes]
    offloader = Offloader(CudaPlatform(), tensors)
    monkeypatch.setattr(torch, "empty", pinned)
    for _ in range(2):
        expected = [tensor.add_(1).clone() for tensor in tensors]
        offloader.offload()
        offloader.onload()
        assert all(map(torch.equal, tensors, expected))
    assert all(size.bit_count() == 1 for size in asked)
    assert sum(asked) == 4 * (1025 + 4099) + 2 * (3 + 77)


def test_the_ascend_image_takes_fixed_revisions_and_by_default_the_tested_megatron():
    default = re.search(r"ARG MEGATRON=(.*)", (ROOT / "docker/Dockerfile.ascend").read_text())[1]
    revisions = {
        path.stem: dict(line.split()[:2] for line in path.read_text().splitlines() if not line.startswith("#"))
        for path in (ROOT / "docker").glob("ascend-*.txt")
    }
    for listed in revisions.values():
        assert len(listed["MindSpeed"]) == 40
        assert all(re.fullmatch(r"[0-9a-f]{40}|(core_)?v[\d.]+", revision) for revision in listed.values())
    tested = revisions[f"ascend-{default}"]["Megatron-LM"].removeprefix("core_v")
    assert f"megatron-core=={tested} " in (ROOT / "mm_rl/platform/requirements/cpu.txt").read_text()
