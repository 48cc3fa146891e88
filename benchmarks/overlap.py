"""Asynchronous against synchronous disaggregated rollout, on two ranks with one core each."""

import argparse
import json
import os
import statistics
import tempfile
from dataclasses import replace
from pathlib import Path

from speed import ours
from speed.workloads import PROMPTS, WORKLOADS, write_model, write_rows

from mm_rl.cluster.ray_cluster import ray_cluster


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--iterations", type=int, default=6, help="timed ones")
    parser.add_argument("--response-tokens", type=int, default=96, help="which balances the two phases")
    parser.add_argument("overrides", nargs="*", metavar="a.b=c")
    arguments = parser.parse_args()
    workload = replace(WORKLOADS["long_text"], response_tokens=arguments.response_tokens)
    os.environ["MM_RL_THREADS"], iterations, results = "1", arguments.iterations + 2, {}
    with tempfile.TemporaryDirectory() as name, ray_cluster():
        write_model(model := Path(name, "model"))
        write_rows(rows := Path(name, "rows.jsonl"), workload, PROMPTS * (iterations + 2), model, None)
        for way, bound in (("synchronous", 0), ("one_step_off", 1)):
            overrides = ["rl_config.use_integrated_worker=false", f"rl_config.max_staleness={bound}"]
            config = ours.recipe(workload, model, rows, iterations, Path(name, way), overrides + arguments.overrides)
            # One step off, the first iteration samples two batches and the last none.
            lines = ours.metrics_of_a_run(config)[1:-1]
            phases = ("all", "rollout", "update", "resharding_to_infer")
            results[way] = {phase: statistics.median(line[f"timing/{phase}"] for line in lines) for phase in phases}
    print(json.dumps({"speedup": results["synchronous"]["all"] / results["one_step_off"]["all"], **results}))


if __name__ == "__main__":
    main()
