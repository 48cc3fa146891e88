"""`mm-rl plan` and the warnings of `train`, on the published sizes. Expected values are worked out here by hand."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from support.in_process import output_of, refusal_of
from support.material import ROOT, recipe, reference, settings
from support.published_sizes import write_published_config

from mm_rl.config.loading import build_config, recipe_yaml
from mm_rl.driver import preflight
from mm_rl.models.assets import find_assets
from mm_rl.platform.memory import reported_memory

GIB = 2**30
PARAMETERS, VISION = 8_292_166_656, 676_550_144
LARGE = {
    "bf16": True,
    "global_batch_size": 64,
    "mini_batch_size": 32,
    "n_samples_per_prompt": 5,
    "max_prompt_length": 1024,
    "max_tokens": 2048,
    "max_num_seqs": 64,
    "num_npus": 8,
}
TP4 = {"tensor_model_parallel_size": 4}
HUGE_BUDGET = {"use_dynamic_bsz": True, "update_max_packing_token_size": 500_000}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {size: write_published_config(tmp_path_factory.mktemp(size), size) for size in ("3b", "7b", "32b")}


@pytest.fixture
def written(models, tmp_path):
    def write(size="7b", **values):
        (tmp_path / "recipe.yaml").write_text(recipe_yaml(recipe(**LARGE | {"load": models[size]} | values)))
        return tmp_path / "recipe.yaml"

    return write


def plan(path, *arguments):
    return json.loads(output_of("plan", path, "--json", *arguments))


def test_the_real_7b_config_has_the_published_count(written):
    folder = reference("data/model-configs/Qwen2.5-VL-7B-Instruct")
    stored = json.loads((folder / "model.safetensors.index.json").read_text())["metadata"]["total_size"]
    assert plan(written(load=folder))["parameters"] == PARAMETERS == stored // 2


def test_state_cache_and_host(written):
    found, trained = plan(written(init_kl_coef=0.1)), PARAMETERS - VISION
    parts, state = found["memory_parts"], (2 * PARAMETERS, 4 * trained, 12 * trained // 8)
    assert list(found["memory"]) == ["sync", "rollout", "reference", "logprob", "update"]
    assert found["memory"] == {phase: sum(own.values()) for phase, own in parts.items()}
    assert tuple(parts["update"][part] for part in ("weights", "gradients", "optimizer")) == state
    assert parts["reference"]["weights"] == parts["sync"]["weights"] == 4 * PARAMETERS
    assert (parts["rollout"]["weights"], parts["rollout"]["optimizer"]) == (2 * PARAMETERS, 0)
    # Samples, tokens, layers, key and value, heads, head size, bytes.
    assert parts["rollout"]["kv_cache"] == 64 * 3072 * 28 * 2 * 4 * 128 * 2
    host = found["host_memory"]
    assert (host["weights"], host["optimizer"], host["engine_weights"]) == (4 * PARAMETERS, state[2], 2 * PARAMETERS)


def test_the_engine_fills_its_share_beside_what_is_not_offloaded(written):
    values = TP4 | {"offload_train_optimizer": False, "offload_train_grad": False}
    found = plan(written(**values), "--device-memory", "64")
    staying = sum(found["memory_parts"]["update"][part] for part in ("gradients", "optimizer"))
    assert found["memory"]["rollout"] == pytest.approx(0.8 * 64 * GIB + staying)
    assert [reason.split()[0] for reason in found["fit"]["shortages"]] == ["rollout"]


@pytest.mark.parametrize(
    ("size", "values", "device", "wanted"),
    [
        ("7b", {}, 64, ["actor_config.tensor_model_parallel_size=2"]),
        ("7b", TP4 | {"micro_batch_size": 4}, 64, ["megatron_training.sequence_parallel=true"]),
        ("7b", TP4 | {"gpu_memory_utilization": 0.2}, 64, None),
        ("7b", HUGE_BUDGET | {"pipeline_num_layers": [28]}, 32, None),
        ("32b", {"tensor_model_parallel_size": 8}, 64, None),
    ],
)
def test_a_proposal_fits_when_pasted(written, size, values, device, wanted):
    path, option = written(size, **values), f"--device-memory={device}"
    fit = plan(path, option)["fit"]
    assert not fit["fits"]
    assert fit["overrides"] == (wanted or fit["overrides"])
    assert not any("num_npus" in override for override in fit["overrides"])
    assert ("megatron_training.optimizer_cpu_offload=true" in fit["overrides"]) == (size == "32b")
    for overrides in (fit["overrides"], fit["least_devices_overrides"]):
        assert plan(path, option, *overrides)["fit"]["fits"]


@pytest.mark.parametrize("share", [0.25, 1])
def test_the_optimizer_on_the_host_moves_its_bytes_and_a_save_copies_the_rest(written, share):
    found = plan(written(optimizer_cpu_offload=True, optimizer_offload_fraction=share))
    state, host = 12 * (PARAMETERS - VISION) // 8, found["host_memory"]
    assert found["memory_parts"]["update"]["optimizer"] == host["optimizer"] == state * (1 - share)
    assert host["host_optimizer"] == state * share + 64 * 2**20
    assert host["checkpoint"] == state * (1 - share) + 2 * VISION // 8


def test_more_devices_are_proposed_where_the_host_does_not_help(written):
    overrides = plan(written("32b", num_npus=2), "--device-memory=64")["fit"]["overrides"]
    assert "rl_config.actor_resource.num_npus=16" in overrides
    assert not any("optimizer" in override for override in overrides)


def test_an_automatic_layout_takes_the_host_only_if_it_must_and_may(models, tmp_path):
    def chosen(size, **values):
        keys = settings(**LARGE, load=models[size], auto_layout=True, **values)
        (tmp_path / "auto.yaml").write_text(json.dumps(keys))
        found = plan(tmp_path / "auto.yaml", "--device-memory=64")
        return found["fit"]["fits"], "megatron_training.optimizer_cpu_offload" in found["automatic"]

    assert chosen("7b") == (True, False)
    assert chosen("32b") == (True, True)
    assert chosen("32b", optimizer_cpu_offload=False) == (False, False)


def test_least_devices_and_no_layout_at_all(written):
    # 16 bytes a trained parameter are 114 GiB, and two devices have room for 115 with the tower and the passes.
    assert plan(written(), "--device-memory=64")["fit"]["least_devices"] == 4
    assert "No layout fits" in output_of("plan", written("32b"), "--device-memory=1")


@pytest.mark.parametrize("size", ["3b", "7b", "32b"])
def test_the_example_recipes_fit_64_gib(models, monkeypatch, size):
    monkeypatch.chdir(ROOT)
    arguments = (f"examples/rl/qwen2.5vl_{size}.yaml", f"actor_config.load={models[size]}", "--device-memory=64")
    assert "Fits devices of 64.0 GiB." in output_of("plan", *arguments)


def test_how_often_groups_split(written):
    path = written(n_samples_per_prompt=2)
    found = plan(path)
    # Two even draws up to 2048 exceed the 2048 tokens beside the prompt half the time, and two longest ones always.
    np.testing.assert_allclose([row["split_share"] for row in found["group_splits"]], [0, 0, 0.5, 1], atol=0.04)
    assert found["group_splits"][-1]["extra_tokens"] == pytest.approx(1024 / (1024 + 2 * 2048))
    advice = output_of("plan", path).partition("None splits with ")[2].split()[0]
    assert advice == "actor_config.micro_batch_size=2"
    assert not any(row["split_share"] for row in plan(path, advice)["group_splits"])


@pytest.mark.parametrize("size", ["0", "-3", "nan", "68719476736"])
def test_a_bad_device_size(written, size):
    assert "in GiB, such as 64" in refusal_of("plan", written(), f"--device-memory={size}")


def test_planning_imports_no_megatron_vllm_or_ray(written):
    script = (
        "import sys, mm_rl; from mm_rl.planning.summary import summarize; "
        "summarize(mm_rl.load_config(sys.argv[1]), 64); assert not {'megatron', 'vllm', 'ray'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script, written()], check=True, cwd=ROOT)


_NPU_SMI = """\
| NPU   Name        | Health        | Power(W)    Temp(C)           Hugepages-Usage(page)|
| Chip              | Bus-Id        | AICore(%)   Memory-Usage(MB)  HBM-Usage(MB)        |
| 0     910B3       | OK            | 90.0        40                15   / 15            |
| 0                 | 0000:C1:00.0  | 0           0    / 0          3000 / 65536         |
| 1     910B4       | OK            | 90.0        40                0    / 0             |
| 0     8           | 0000:01:00.0  | 0           1900 / 15000      30000/ 32768         |
"""


@pytest.fixture
def monitor(tmp_path, monkeypatch):
    def install(name, output, status=0):
        (tmp_path / name).write_text(f"#!/bin/sh\ncat <<END\n{output}END\nexit {status}\n")
        (tmp_path / name).chmod(0o755)

    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    return install


def test_devices_sizes_come_from_the_vendors_monitor(monitor):
    monitor("npu-smi", _NPU_SMI)
    monitor("nvidia-smi", "81920\n[N/A]\n40960\n")
    assert (reported_memory("ascend"), reported_memory("cuda")) == ([64 * GIB, 32 * GIB], [80 * GIB, 40 * GIB])
    assert reported_memory("ascend", "used") == [3000 * 2**20, 30000 * 2**20]
    monitor("nvidia-smi", "0\n512\n")
    assert reported_memory("cuda", "used") == [0, 512 * 2**20]
    monitor("nvidia-smi", "12\n", status=9)
    assert reported_memory("cuda") == []


def test_train_warns_against_the_smallest_device_and_the_host(models, monitor, monkeypatch):
    def warnings(host_gib, **values):
        monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=host_gib * GIB))
        config = build_config({}, changes=settings(**LARGE, load=models["7b"], tensor_model_parallel_size=4, **values))
        platform = SimpleNamespace(name="ascend", ray_resource="NPU")
        return preflight.memory_warnings(config, find_assets(config.model).architecture, platform)

    monitor("npu-smi", _NPU_SMI)
    (device,) = warnings(1024)
    assert "devices of 32.0 GiB: update needs" in device
    assert "It fits with: " in device
    assert warnings(1024, device_memory_gib=64) == []
    (host,) = warnings(64, device_memory_gib=64)
    assert "2 ranks need" in host


def test_the_checks_before_a_run_give_the_warning(qwen, mixed_rows):
    said = []
    preflight.check_inputs(recipe(load=qwen(), data_path=mixed_rows), said.append)
    assert said == []
    preflight.check_inputs(recipe(load=qwen(), data_path=mixed_rows, device_memory_gib=0.001), said.append)
    assert "does not fit devices of 1 MiB" in said[0]


def test_pinned_memory_of_the_7b_example(models, monkeypatch):
    monkeypatch.chdir(ROOT)
    example = ("examples/rl/qwen2.5vl_7b.yaml", f"actor_config.load={models['7b']}")
    found = plan(*example, "--platform=ascend")
    host, pinned = found["host_memory"], found["pinned_host_memory"]
    assert pinned["cuda"] == host["weights"] + host["optimizer"] <= 53 * GIB / 2
    # In MiB, each rounded up: gate and up 259, down 129.5, qkv 31.5 and o 24.5; embedding and head 1,039.5.
    decoder = (28 * (512 + 256 + 32 + 32) + 2 * 2048) * 2**20
    assert 2 * VISION < host["engine_weights"] + host["rounding"] - decoder < 4 * VISION
    assert pinned["ascend"] - pinned["cuda"] == host["engine_weights"] + host["rounding"]
    assert plan(*example, "--platform=cuda")["host_memory"]["engine_weights"] == 0
    assert plan(*example, "generate_config.sleep_level=1")["pinned_host_memory"]["cuda"] == pinned["ascend"]


def test_a_high_share_leaves_no_room_for_communicators_and_graphs(written):
    path = written(**TP4, gpu_memory_utilization=0.955)
    eager, graphs = (plan(path, "--device-memory=80", f"--platform={name}") for name in ("ascend", "cuda"))
    assert (eager["reserve"], graphs["reserve"]) == (3 * GIB, 4 * GIB)
    assert eager["fit"]["fits"]
    assert graphs["fit"]["shortages"] == ["rollout needs 76.4 GiB, and there is room for 76.0 GiB"]
