"""How time and memory grow: with the prompts, with the iterations, and with the response length."""

import argparse
import json
import statistics
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
import torch
from speed import ours
from speed.record import warm
from speed.workloads import PROMPTS, WORKLOADS, write_model, write_rows

from mm_rl.driver.run import RunLogger
from mm_rl.platform.cpu import CpuPlatform
from mm_rl.training.logprobs import Distribution, token_logprobs

MIB = 2**20


def prompts(folder: Path) -> dict[str, float]:
    """The vision workload with 4 and with 40 prompts a step."""
    workload, seconds = WORKLOADS["vision"], {}
    write_rows(rows := folder / "rows.jsonl", workload, 160, folder / "model", None)
    for count, steps in ((PROMPTS, 6), (10 * PROMPTS, 3)):
        overrides = [f"megatron_training.global_batch_size={count}"]
        config = ours.recipe(workload, folder / "model", rows, steps, folder / str(count), overrides)
        seconds[count] = statistics.median(line["timing/all"] for line in warm(ours.metrics_of_a_run(config)))
    return {"ratio": seconds[10 * PROMPTS] / seconds[PROMPTS]} | {f"seconds_{n}": s for n, s in seconds.items()}


def iterations(folder: Path) -> dict[str, list[int]]:
    """Memory over 200 small iterations on ever new images. The feature cache is small, so that it fills early."""
    workload = replace(WORKLOADS["vision"], response_tokens=4)
    write_rows(rows := folder / "rows.jsonl", workload, 410, folder / "model", None)
    overrides = ["megatron_training.global_batch_size=2", "generate_config.feature_cache_mib=1"]
    overrides += ["rl_config.max_pixels=12544", "rl_config.min_pixels=3136", "rl_config.n_samples_per_prompt=4"]
    driver, record = [], RunLogger.record

    def note_and_record(logger: RunLogger, *arguments: Any) -> None:
        driver.append(psutil.Process().memory_info().rss / MIB)
        record(logger, *arguments)

    with mock.patch.object(RunLogger, "record", note_and_record):
        lines = ours.metrics_of_a_run(ours.recipe(workload, folder / "model", rows, 200, folder / "long", overrides))
    worker = [max(line["memory/rollout"], line["memory/update"]) / MIB for line in lines]
    both = {"worker_mib": worker, "driver_mib": driver}
    return {name: [round(max(sizes[n : n + 40])) for n in range(0, 200, 40)] for name, sizes in both.items()}


def logits(_: Path) -> dict[str, float]:
    """The memory that forward and backward add, with Qwen's 152,064 tokens."""
    platform, head = CpuPlatform(), torch.randn(152_064, 64).mul_(0.02).requires_grad_()
    policy, added = Distribution(1.0, 0, torch.tensor([0]), None), {}
    for tokens in (256, 1024, 4096):
        hidden, head.grad = torch.randn(tokens, 64, requires_grad=True), None
        platform.take_peak_memory()
        before = platform.take_peak_memory()
        token_logprobs(hidden, head, torch.ones(tokens, dtype=torch.long), policy)[0].sum().backward()
        added[f"mib_{tokens}_tokens"] = (platform.take_peak_memory() - before) / MIB
    return added


def main() -> None:
    checks = {check.__name__: check for check in (logits, prompts, iterations)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=checks, default=list(checks))
    with tempfile.TemporaryDirectory() as name:
        chosen = parser.parse_args().only
        write_model(Path(name, "model"))
        for check in chosen:
            print(json.dumps({check: checks[check](Path(name))}), flush=True)


if __name__ == "__main__":
    main()
