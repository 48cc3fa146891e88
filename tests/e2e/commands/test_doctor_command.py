import subprocess
import sys

import pytest
from support.in_process import run_command

from mm_rl.doctor import examination
from mm_rl.doctor.devices import doctor_recipe
from mm_rl.doctor.installation import check_device_mask, check_packages, check_variables
from mm_rl.driver.preflight import check_inputs
from mm_rl.errors import InputError

LIGHT = dict.fromkeys("datasets pyarrow pillow av safetensors math-verify tensorboard jinja2 psutil".split(), "1")  # noqa: SIM905
CUDA = LIGHT | {"torch": "2.11.0", "torchvision": "0.26.0", "vllm": "0.23.0"}
CUDA |= {"ray": "2.61.0", "megatron-core": "0.16.1", "transformers": "5.5.4"}
ASCEND = CUDA | {"torch": "2.10.0+cpu", "torchvision": "0.25.0", "torch-npu": "2.10.0.post4", "vllm": "0.23.0+empty"}
ASCEND |= {"vllm-ascend": "0.23.0", "triton-ascend": "3.2.2", "mindspeed": "0.16.0"}


def faults(findings):
    found = [finding for finding in findings if finding.status != "ok"]
    assert all(finding.advice for finding in found)
    return sorted((finding.status, finding.subject) for finding in found)


@pytest.mark.parametrize(
    ("platform", "installed", "failing"),
    [
        ("cuda", CUDA, []),
        ("ascend", ASCEND, []),
        ("ascend", ASCEND | {"megatron-core": "0.18.0", "mindspeed": "0.18.0", "transformers": "5.10.4"}, []),
        ("cuda", CUDA | {"torch": "2.11.0+cpu", "vllm": "0.23.0+cpu"}, ["torch", "vllm"]),
        ("cuda", CUDA | {"torch": "2.110.0", "transformers": "5.5.3"}, ["torch", "transformers"]),
        ("cpu", CUDA | {"torch-npu": "2.10.0"}, ["torch-npu", "vllm"]),
        ("ascend", ASCEND | {"mindspeed": "0.0.1.dev1", "vllm": "0.9.1"}, ["mindspeed", "vllm"]),
        ("ascend", CUDA, ["mindspeed", "torch", "torch-npu", "torchvision", "triton-ascend", "vllm-ascend"]),
    ],
)
def test_every_clash_is_listed_with_a_cure(platform, installed, failing):
    assert faults(check_packages(platform, installed)) == [("FAIL", name) for name in failing]


def test_variables():
    shell = {
        "PYTORCH_NPU_ALLOC_CONF": "expandable_segments:True",
        "VLLM_VERSION": "0.9.1",
        "VLLM_ASCEND_ENABLE_NZ": "1",
    }
    shell |= {"RAY_EXPERIMENTAL_NOSET_ASCEND_RT_VISIBLE_DEVICES": "true", "ASCEND_LAUNCH_BLOCKING": "1"}
    harmless = {"ASCEND_HOME_PATH": "/cann", "MASTER_ADDR": "node0", "PYTORCH_ALLOC_CONF": "expandable_segments:False"}
    notes = [("note", name) for name in sorted(shell)]
    assert faults(check_variables("ascend", shell | harmless)) == [("FAIL", "ATB_HOME_PATH"), *notes]
    assert faults(check_variables("cuda", harmless)) == []


@pytest.mark.parametrize(
    ("mask", "seen", "fine"),
    [(None, 8, True), (None, 0, False), ("2,3", 2, True), ("0,9", 1, False), ("0,0", 2, False), ("", 0, False)],
)
def test_the_device_mask_must_list_what_torch_sees(mask, seen, fine):
    finding = check_device_mask("MASK", {} if mask is None else {"MASK": mask}, seen)
    assert (finding.status == "ok") == fine
    assert mask is None or "MASK" in finding.subject + finding.text


def test_this_environment_is_healthy():
    ended = run_command("doctor", "--quick")
    assert ended.status == 0 and "megatron-core" in ended.out, ended.out


def test_a_broken_environment_is_reported_whole_and_starts_no_worker(monkeypatch):
    monkeypatch.setattr(examination, "installed_versions", lambda: {"torch": "1.13.0"})
    ended = run_command("doctor")
    assert ended.status == 1
    assert all(text in ended.out for text in ("is 1.13.0", "FAIL  vllm", "FAIL  ray", "mm-rl setup", "skip  devices"))


def test_the_doctor_imports_nothing_that_may_be_missing():
    code = "import sys, mm_rl.cli.main; print({'torch', 'ray', 'numpy', 'transformers'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize("key", ["actor_config.load", "actor_config.save", "megatron_training.data_path"])
def test_the_doctor_writes_over_no_model_or_data(tmp_path, key):
    with pytest.raises(InputError, match="brings its own"):
        doctor_recipe(tmp_path / "own", 1, [f"{key}={tmp_path / 'theirs'}"])
    assert not list(tmp_path.iterdir())


def test_the_tiny_model_fits_the_users_layout(tmp_path):
    layout = ["actor_config.tensor_model_parallel_size=4", "actor_config.pipeline_model_parallel_size=3"]
    config = doctor_recipe(tmp_path, 12, [*layout, "generate_config.infer_tensor_parallel_size=2"])
    model = check_inputs(config, print).assets.architecture
    assert (model.decoder.head_dim, model.tower.head_dim) == (128, 80)
    assert config.groups_per_iteration >= config.placement.rollout.replicas


@pytest.mark.slow
def test_the_whole_command_with_a_layout_of_the_users():
    from support.workers import skip_without_devices

    skip_without_devices(2)
    layout = ["actor_config.tensor_model_parallel_size=2", "generate_config.infer_tensor_parallel_size=2"]
    command = [sys.executable, "-m", "mm_rl", "doctor", "rl_config.actor_resource.num_npus=2", *layout]
    report = subprocess.check_output(command, text=True)
    assert "ok    train and sync" in report and "engine of TP 2" in report


def test_a_patched_vllm_on_ascend_is_told_of_its_variable():
    (note,) = (f for f in check_packages("ascend", ASCEND | {"vllm": "0.23.1.dev0+empty"}) if f.status != "ok")
    assert "VLLM_VERSION=0.23.0" in note.advice


def test_a_rank_table_is_noted_and_mig_fails():
    shell = {"RANK_TABLE_FILE": "hccl.json", "CUDA_VISIBLE_DEVICES": "MIG-aa11", "VLLM_VERSION": "0.23.0"}
    assert faults(check_variables("cuda", shell)) == [("FAIL", "CUDA_VISIBLE_DEVICES"), ("note", "RANK_TABLE_FILE")]
