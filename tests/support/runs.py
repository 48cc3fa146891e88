"""Reading what a run left in its folder."""

import json

import torch
from safetensors.torch import load_file


def metrics_of(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def column(folder, name):
    return [line[name] for line in metrics_of(folder) if name in line]


def exported(folder):
    return load_file(folder / "hf/model.safetensors")


def assert_same_run(found, wanted):
    """Bit for bit: the weights, and every metric that is not a time, a speed or a memory size."""

    def results(folder):
        measured = ("timing/", "memory/", "perf/", "e2e_tps", "update_tps", "vllm_tps")
        return [{k: v for k, v in line.items() if not k.startswith(measured)} for line in metrics_of(folder)]

    assert results(found) == results(wanted)
    torch.testing.assert_close(exported(found), exported(wanted), atol=0, rtol=0)
