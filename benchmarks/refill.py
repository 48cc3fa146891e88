"""Streaming dynamic sampling against refill by rounds, with half of the groups filtered out and skewed lengths."""

import argparse
import itertools
import json
import random
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from speed import ours
from speed.record import warm
from speed.workloads import WORKLOADS, checksum_reward, write_model, write_rows

from mm_rl.cluster.ray_cluster import ray_cluster

GROUPS, SAMPLES, STOP_TOKENS = 8, 4, 10
# With 10 of 320 tokens ending it, a response's length is geometric with a mean of about 32.
WORKLOAD = replace(WORKLOADS["long_text"], response_tokens=256)


def half_reward(response: str, answer: str) -> float:
    """The row decides whether its group is kept. The reward takes a random time."""
    time.sleep(random.random() ** 4 * 0.01)
    return checksum_reward(response) if answer == "keep" else 0.0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--iterations", type=int, default=8, help="timed ones, after one that warms up")
    parser.add_argument("overrides", nargs="*", metavar="a.b=c")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, ray_cluster():
        model, rows = Path(name, "model"), Path(name, "rows.jsonl")
        write_model(model)
        (model / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(40, 39 + STOP_TOKENS))}))
        write_rows(rows, WORKLOAD, 8 * GROUPS * (arguments.iterations + 1), model, None)
        chance, records = random.Random(0), map(json.loads, rows.read_text().splitlines())
        # Of every four rows, two at random.
        fates = (fate for _ in itertools.count() for fate in chance.sample(["keep", "drop"] * 2, 4))
        rows.write_text("".join(json.dumps(record | {"answer": next(fates)}) + "\n" for record in records))

        results = {}
        for streaming in (True, False):
            overrides = [
                f"megatron_training.global_batch_size={GROUPS}",
                f"rl_config.n_samples_per_prompt={SAMPLES}",
                f"rl_config.verifier_function=[{Path(__file__).resolve()}:half_reward]",
                f"rl_config.filter_groups_streaming={streaming}",
                "generate_config.sampling_config.ignore_eos=false",
                "actor_config.lr=0",
                *arguments.overrides,
            ]
            config = ours.recipe(WORKLOAD, model, rows, arguments.iterations + 1, Path(name, str(streaming)), overrides)
            results[streaming] = warm(ours.metrics_of_a_run(config))

    sampled = [[line["train/prompts_drawn"] for line in lines] for lines in results.values()]
    assert sampled[0] == sampled[1], "the two ways picked other groups"
    seconds = {way: statistics.mean(line["timing/rollout"] for line in lines) for way, lines in results.items()}
    facts = ("filter/keep_rate", "response_length/mean", "response_length/max")
    summary = {"speedup": seconds[False] / seconds[True], "streaming": seconds[True], "rounds": seconds[False]}
    print(json.dumps(summary | {fact: statistics.mean(line[fact] for line in results[True]) for fact in facts}))


if __name__ == "__main__":
    main()
