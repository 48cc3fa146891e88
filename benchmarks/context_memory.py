"""Activation memory per rank with and without context parallelism, on one packed sequence of 8,192 tokens.

It counts the live tensors of real workers in a real update, on the CPU, less those held between updates.
Prints a table, and fails if CP 2 saves less than 35% on its fuller rank.
"""

import argparse
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import numpy as np
from support.families import write_family
from support.live_tensors import measure_update
from support.material import recipe
from support.workers import SharedWorkers

from mm_rl.data.group import Group, Prompt, Response

TARGET, TOKENS, PROMPT = 0.35, 8192, 1024
_SIZES = {"num_hidden_layers": 8, "hidden_size": 256, "num_attention_heads": 8, "vocab_size": 2000}
_DENSE = _SIZES | {"intermediate_size": 768}
_EXPERTS = _SIZES | {"moe_intermediate_size": 192, "num_experts_per_tok": 4}
# Family, sizes, responses to the one prompt, and recipe.
CASES = {
    "one-response": ("qwen3", _DENSE, 1, {}),
    "four-responses": ("qwen3", _DENSE, 4, {}),
    "one-key-value-head": ("qwen3", _DENSE | {"num_key_value_heads": 1}, 1, {}),
    "experts": ("qwen3_moe", _EXPERTS, 1, {}),
    "recompute": ("qwen3", _DENSE, 1, {"recompute_granularity": "full"}),
}


def one_group(samples: int) -> Group:
    # A response's last token is no input.
    chance, length = np.random.default_rng(0), (TOKENS - PROMPT) // samples + 1
    responses = (
        Response(chance.integers(20, 200, length, np.int32), np.zeros(length, np.float32), np.ones(length, bool))
        for _ in range(samples)
    )
    return Group(0, Prompt(chance.integers(20, 200, PROMPT, np.int32)), tuple(responses), weight_version=0)


def activation_bytes(workers: SharedWorkers, weights: Path, samples: int, cp: int, values: dict) -> int:
    """The fullest rank's bytes. The responses are made up, so the train-rollout mismatch has no limit."""
    lengths = {"max_prompt_length": PROMPT, "max_tokens": TOKENS, "n_samples_per_prompt": max(samples, 2)}
    layout = {"num_npus": cp, "context_parallel_size": cp, "global_batch_size": 1, "micro_batch_size": 1}
    config = recipe(load=weights, logprob_gap_limit=1e9, **lengths, **layout, **values)
    return max(rank["update"] - rank["state"] for rank in measure_update(workers, config, [one_group(samples)]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    savings = []
    print("| Case | CP 1: MiB | CP 2: MiB | Saving |\n|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        workers = SharedWorkers(Path(folder))
        try:
            for name in parser.parse_args().cases:
                family, sizes, samples, values = CASES[name]
                weights = write_family(family, Path(folder) / name, **sizes)
                whole, shared = (activation_bytes(workers, weights, samples, cp, values) for cp in (1, 2))
                savings.append(1 - shared / whole)
                print(f"| {name} | {whole / 2**20:.0f} | {shared / 2**20:.0f} | {savings[-1]:.1%} |", flush=True)
        finally:
            workers.close()
    sys.exit(min(savings) < TARGET)


if __name__ == "__main__":
    main()
