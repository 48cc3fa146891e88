"""Trained tokens a second of a colocated run with and without partial rollout, on long-tailed response lengths."""

import argparse
import json
import statistics
import tempfile
from dataclasses import replace
from pathlib import Path

from speed import ours
from speed.workloads import WORKLOADS, write_model, write_rows

from mm_rl.cluster.ray_cluster import ray_cluster

# With 5 of 320 tokens ending it, a response's length is geometric with a mean of about 64.
STOP_TOKENS = 5
WORKLOAD = replace(WORKLOADS["long_text"], response_tokens=512, samples=4)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--iterations", type=int, default=24, help="all are timed, since work moves between them")
    parser.add_argument("--staleness", type=int, nargs="+", default=[1, 3])
    parser.add_argument("overrides", nargs="*", metavar="a.b=c")
    arguments = parser.parse_args()
    results = {}
    with tempfile.TemporaryDirectory() as name, ray_cluster():
        write_model(model := Path(name, "model"))
        (model / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(40, 39 + STOP_TOKENS))}))
        write_rows(rows := Path(name, "rows.jsonl"), WORKLOAD, WORKLOAD.prompts * arguments.iterations, model, None)
        for bound in (0, *arguments.staleness):
            overrides = ["generate_config.sampling_config.ignore_eos=false", "generate_config.max_num_seqs=64"]
            # Without learning, all runs train on the same responses.
            overrides += ["actor_config.lr=0", "rl_config.filter_groups_enable=false", *arguments.overrides]
            overrides += ["rl_config.partial_rollout=true", f"rl_config.max_staleness={bound}"] * bool(bound)
            config = ours.recipe(WORKLOAD, model, rows, arguments.iterations, Path(name, str(bound)), overrides)
            lines = ours.metrics_of_a_run(config)
            names = ("timing/all", "timing/rollout", "timing/update", "response_length/mean", "response_length/max")
            means = {name: statistics.mean(line[name] for line in lines) for name in names}
            speed = WORKLOAD.prompts * WORKLOAD.samples * means["response_length/mean"] / means["timing/all"]
            results[bound] = means | {"tokens_per_second": speed}
    for own in results.values():
        own["speedup"] = own["tokens_per_second"] / results[0]["tokens_per_second"]
    print(json.dumps(results))


if __name__ == "__main__":
    main()
