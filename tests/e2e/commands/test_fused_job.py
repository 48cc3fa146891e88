"""The launch script with and without the fused kernels."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from support.material import COIN, ROOT, reference, settings
from support.oracle import load_model

from mm_rl.platform.detect import platform_name

pytestmark = pytest.mark.skipif(platform_name() == "ascend", reason="Ascend has other kernels")
ALL = ["swiglu", "rotary", "logprobs", "weight_gradient"]
PORTABLE = {f"use_fused_{name}": False for name in ("swiglu", "rotary_pos_emb", "logprobs", "weight_gradient")}


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_the_main_job_makes_the_same_update_with_and_without_them(qwen, tmp_path):
    data, model = reference("data/geometry3k/train.jsonl"), qwen(tied=True)
    values = {"load": model, "data_path": data, "verifier_function": [COIN], "temperature": 0.8, "train_iters": 1}
    values |= {"lr": 0.02, "adam_eps": 0.01, "entropy_coeff": 0.05, "mini_batch_size": 2, "freeze_vision_tower": False}
    nested = {}
    for key, value in settings(**values).items():
        section = nested
        for name in key.split(".")[:-1]:
            section = section.setdefault(name, {})
        section[key.rpartition(".")[2]] = value
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(nested))
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    environment |= {"TRITON_INTERPRET": "1"} if platform_name() == "cpu" else {}

    def train(name, *changes):
        command = ["bash", ROOT / "examples/rl/run_dapo.sh", tmp_path / "recipe.yaml", *changes]
        command += [f"{key}={value}" for key, value in settings(save=tmp_path / name).items() if key.endswith(".save")]
        ended = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert ended.returncode == 0, ended.stderr
        metrics = json.loads((tmp_path / name / "metrics.jsonl").read_text().splitlines()[-1])
        return ended.stdout, metrics, load_model(tmp_path / name / "hf").state_dict()

    said, metrics, weights = train("fused")
    plain_said, plain_metrics, plain = train("portable", *(f"megatron_training.{key}=false" for key in PORTABLE))
    assert f"Fused kernels: {', '.join(ALL)}." in said and "Fused kernels" not in plain_said
    for name in ("actor/grad_norm", "actor/entropy"):
        assert metrics[name] == pytest.approx(plain_metrics[name], rel=1e-4)
    start = load_model(model).state_dict()
    moved, apart = (max(float((weights[name] - other[name]).abs().max()) for name in start) for other in (start, plain))
    print(f"The weights moved by up to {moved:.3g}, and the two paths differ by up to {apart:.3g}.")
    assert moved > 0.01 and apart < 1e-5
