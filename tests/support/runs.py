"""Reading what a run left in its folder."""

import json

import torch
from safetensors.torch import load_file

from mm_rl import load_config


def metrics_of(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def column(folder, name):
    return [line[name] for line in metrics_of(folder) if name in line]


def logged(folder, iteration):
    return json.loads((folder / f"rollouts/iter_{iteration:07d}.json").read_text())["groups"]


def exported(folder):
    return load_file(folder / "hf/model.safetensors")


def assert_engine_agrees(folder):
    """On every iteration that trained. Ascend's engine has no fp32, so there the mean gap gets a bf16 limit."""
    exact = load_config(folder / "config.yaml").engine_dtype == "float32"
    gaps = column(folder, "rollout/logprob_gap_max" if exact else "rollout/logprob_gap_mean")
    assert len(gaps) == len(column(folder, "timing/update")) > 0
    assert max(gaps) < (1e-3 if exact else 0.03)


def assert_same_run(found, wanted):
    """Bit for bit: the weights, and every metric that is not a time, a speed or a memory size."""

    def results(folder):
        measured = ("timing/", "memory/", "perf/", "e2e_tps", "update_tps", "vllm_tps")
        return [{k: v for k, v in line.items() if not k.startswith(measured)} for line in metrics_of(folder)]

    assert results(found) == results(wanted)
    torch.testing.assert_close(exported(found), exported(wanted), atol=0, rtol=0)
