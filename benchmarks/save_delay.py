"""How long a save delays training, on a disk that is made slow by sleeping in each flush."""

import argparse
import itertools
import json
import os
import statistics
import tempfile
from dataclasses import replace
from pathlib import Path

from speed import ours
from speed.workloads import WORKLOADS, write_model, write_rows

from mm_rl.cluster.ray_cluster import ray_cluster
from mm_rl.reporting.history import rollout_files


def delay_of_saves(lines: list[dict[str, float]], ends: list[float], interval: int) -> dict[str, float]:
    """`ends` are the times at which the iterations were logged. All iterations do the same work."""
    seconds = {number: after - before for number, (before, after) in enumerate(itertools.pairwise(ends), start=2)}
    saves = [line for line in lines if "timing/save" in line]
    affected = {
        number
        for line in saves
        for number in range((int(line["iteration"]) - 1) // interval * interval + 1, int(line["iteration"]) + 1)
    }
    usual = statistics.mean(seconds[number] for number in seconds.keys() - affected)
    duration = statistics.mean(line["timing/save"] for line in saves)
    delay = sum(seconds[number] - usual for number in affected) / len(saves)
    waited = sum(line.get("timing/save_wait", 0) for line in lines) / len(saves)
    return {"iteration": usual, "save": duration, "save_wait": waited, "delay": delay, "share": delay / duration}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--mb-per-s", type=float, default=8, help="the disk's speed")
    parser.add_argument("--interval", type=int, default=24, help="iterations between saves, which must outlast one")
    parser.add_argument("--saves", type=int, default=3, help="timed ones")
    parser.add_argument("overrides", nargs="*", metavar="a.b=c")
    arguments = parser.parse_args()
    workload, interval = replace(WORKLOADS["long_text"], response_tokens=16), arguments.interval
    paths = [str(Path(__file__).with_name("slow_disk")), os.environ.get("PYTHONPATH")]
    os.environ.update(PYTHONPATH=os.pathsep.join(filter(None, paths)), SLOW_DISK_MB_PER_S=str(arguments.mb_per_s))
    iterations = interval * (arguments.saves + 1)
    with tempfile.TemporaryDirectory() as name, ray_cluster():
        write_model(model := Path(name, "model"))
        write_rows(rows := Path(name, "rows.jsonl"), workload, workload.prompts * iterations, model, None)
        overrides = [f"megatron_training.save_interval={interval}", *arguments.overrides]
        lines = ours.metrics_of_a_run(ours.recipe(workload, model, rows, iterations, Path(name, "run"), overrides))
        ends = [path.stat().st_mtime for path in rollout_files(Path(name, "run")).values()]
    print(json.dumps(delay_of_saves(lines, ends, interval)))


if __name__ == "__main__":
    main()
