"""The vision workload with one lever changed at a time."""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

from speed import ours
from speed.record import warm
from speed.workloads import PROMPTS, WORKLOADS, checksum_reward, write_model, write_rows

from mm_rl.cluster.ray_cluster import ray_cluster

TWO_STEPS = "rl_config.mini_batch_size=2"
HALF_FLAT = [
    f"rl_config.verifier_function=[{Path(__file__).resolve()}:half_flat_reward]",
    "rl_config.filter_groups_enable=false",
]
VARIANTS = {
    "default": [],
    "prompt not shared": ["rl_config.share_prompt=false"],
    "engine's features not kept": ["generate_config.feature_cache_mib=0"],
    "two steps": [TWO_STEPS],
    "two steps, rollout log-probs": [TWO_STEPS, "rl_config.use_engine_logprobs=true"],
    "half without advantage": HALF_FLAT,
    "half without advantage, not skipped": [*HALF_FLAT, "rl_config.skip_zero_advantage=false"],
}


def half_flat_reward(response: str, answer: str) -> float:
    return checksum_reward(response) * (int(answer) % 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--steps", type=int, default=2, help="timed steps per variant, after one that warms up")
    parser.add_argument("--diagrams", type=Path, help="a folder of PNG files to use; default: random drawings")
    arguments, workload = parser.parse_args(), WORKLOADS["vision"]
    with tempfile.TemporaryDirectory() as name, ray_cluster():
        write_model(model := Path(name, "model"))
        write_rows(
            rows := Path(name, "rows.jsonl"), workload, PROMPTS * (arguments.steps + 2), model, arguments.diagrams
        )
        for number, (variant, overrides) in enumerate(VARIANTS.items()):
            config = ours.recipe(workload, model, rows, arguments.steps + 1, Path(name, str(number)), overrides)
            seconds = statistics.median(line["timing/all"] for line in warm(ours.metrics_of_a_run(config)))
            print(json.dumps({variant: round(seconds, 2)}), flush=True)


if __name__ == "__main__":
    main()
