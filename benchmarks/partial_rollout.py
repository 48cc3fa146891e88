"""Trained tokens a second of a colocated run with and without partial rollout, on long-tailed response lengths."""

import argparse
import itertools
import json
import statistics
import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from speed import ours
from speed.workloads import WORKLOADS, write_model, write_rows

from mm_rl.cluster.ray_cluster import ray_cluster

# With 5 of 320 tokens ending it, a response's length is geometric with a mean of about 64.
STOP_TOKENS = 5
WORKLOAD = replace(WORKLOADS["long_text"], response_tokens=512, samples=4)


def measure(folder: Path, iterations: int, staleness: int, given: list[str]) -> dict[str, float]:
    """One run's means. At staleness 0 it has no partial rollout."""
    overrides = ["generate_config.sampling_config.ignore_eos=false", "generate_config.max_num_seqs=64"]
    # Without learning, all runs train on the same responses.
    overrides += ["actor_config.lr=0", "rl_config.filter_groups_enable=false", *given]
    overrides += ["rl_config.partial_rollout=true", f"rl_config.max_staleness={staleness}"] * bool(staleness)
    with tempfile.TemporaryDirectory() as run:
        config = ours.recipe(WORKLOAD, folder / "model", folder / "rows.jsonl", iterations, Path(run), overrides)
        lines = ours.metrics_of_a_run(config)
    names = ("timing/all", "timing/rollout", "timing/update", "response_length/mean", "response_length/max")
    means = {name: statistics.mean(line[name] for line in lines) for name in names}
    tokens = WORKLOAD.prompts * WORKLOAD.samples * means["response_length/mean"]
    return means | {"tokens_per_second": tokens / means["timing/all"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--iterations", type=int, default=24, help="all are timed, since work moves between them")
    parser.add_argument("--staleness", type=int, nargs="+", default=[1, 3])
    parser.add_argument("--rounds", type=int, default=3, help="the runs alternate, since a machine's speed drifts")
    parser.add_argument("overrides", nargs="*", metavar="a.b=c")
    arguments = parser.parse_args()
    runs = defaultdict[int, list[dict[str, float]]](list)
    with tempfile.TemporaryDirectory() as name, ray_cluster():
        folder, prompts = Path(name), WORKLOAD.prompts * arguments.iterations
        write_model(model := folder / "model")
        (model / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(40, 39 + STOP_TOKENS))}))
        write_rows(folder / "rows.jsonl", WORKLOAD, prompts, model, None)
        for _, staleness in itertools.product(range(arguments.rounds), (0, *arguments.staleness)):
            runs[staleness].append(measure(folder, arguments.iterations, staleness, arguments.overrides))
    speeds = {staleness: [run["tokens_per_second"] for run in own] for staleness, own in runs.items()}
    results = {
        staleness: {name: statistics.median(run[name] for run in own) for name in own[0]}
        | {"rounds": speeds[staleness], "speedup": statistics.median(speeds[staleness]) / statistics.median(speeds[0])}
        for staleness, own in runs.items()
    }
    print(json.dumps(results))


if __name__ == "__main__":
    main()
