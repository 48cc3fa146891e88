"""mm_rl against TRL's GRPOTrainer on a CPU, with equal work on both sides. Needs `mm-rl setup --dev`."""

import argparse
import importlib.util
import json
import statistics
import sys
import tempfile
from pathlib import Path

from speed import contender
from speed.contender import BARE_VLLM, OURS, TRL_PLAIN, TRL_VLLM
from speed.record import Record, step_summary, warm
from speed.workloads import PROMPTS, WORKLOADS, write_model, write_rows

TRL_MICRO_BATCH = {"vision": 16, "vision_trained_tower": 16, "long_text": 2}


def compare(name: str, model: Path, folder: Path, arguments: argparse.Namespace) -> dict[str, object]:
    rows, steps = folder / name / "rows.jsonl", arguments.steps + 1
    rows.parent.mkdir()
    write_rows(rows, WORKLOADS[name], PROMPTS * (steps + 1), model, arguments.diagrams)
    runs: dict[str, list[Record]] = {OURS: [], TRL_VLLM: [], TRL_PLAIN: []}
    bare: list[Record] = []
    for round_ in range(arguments.rounds):
        if not WORKLOADS[name].images:
            bare.append(contender.run(BARE_VLLM, name, model, rows, steps))
        for side, records in runs.items():
            if side == TRL_PLAIN and round_ >= arguments.plain_rounds:
                continue
            options = [] if side == OURS else [str(arguments.trl_micro_batch or TRL_MICRO_BATCH[name])]
            records.append(record := contender.run(side, name, model, rows, steps, options))
            print(f"{name}, {side}: {[round(s, 2) for s in record.step_seconds]} s", file=sys.stderr, flush=True)
            assert record.work == runs[OURS][0].work, f"unequal work:\n{record.work}\n{runs[OURS][0].work}"

    sides = {side: step_summary(records) for side, records in runs.items()}
    seconds = {side: summary["median_seconds"] for side, summary in sides.items()}
    lines = [line for record in runs[OURS] for line in warm(record.metrics)]
    flops = statistics.median(line["perf/flops"] for line in lines)
    rate = max(line["perf/flops"] / line["timing/all"] / line["perf/mfu"] for line in lines)
    phases = {key: statistics.median(line[key] for line in lines) for key in lines[0] if key.startswith("timing/")}
    in_the_model = phases["timing/generate"] + phases["timing/old_log_p"] + phases["timing/update"]
    generation = {}
    if bare:
        assert bare[0].work["response_tokens"] == runs[OURS][0].work["response_tokens"]
        sides[BARE_VLLM] = step_summary(bare)
        generation["rollout_over_bare_vllm"] = phases["timing/rollout"] / sides[BARE_VLLM]["median_seconds"]
    return generation | {
        "speedup": min(seconds[TRL_VLLM], seconds[TRL_PLAIN]) / seconds[OURS],
        "peak_memory_ratio": sides[OURS]["peak_bytes"] / sides[TRL_VLLM]["peak_bytes"],
        "fraction_of_limit": flops / rate / seconds[OURS],
        "overhead_share": 1 - (in_the_model - phases["timing/optimizer"]) / seconds[OURS],
        "needed_flops": flops,
        "matmul_rate": rate,
        "sides": sides,
        "phases": phases,
        "work": runs[OURS][0].work,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=2, help="runs of each side, in turn")
    parser.add_argument("--plain-rounds", type=int, default=1, help="of which for TRL without vLLM, its slower mode")
    parser.add_argument("--steps", type=int, default=3, help="timed steps per run, after one that warms up")
    parser.add_argument("--trl-micro-batch", type=int, help="samples per pass of TRL; default: the fastest found")
    parser.add_argument("--diagrams", type=Path, help="a folder of PNG files to use; default: random drawings")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    if min(arguments.rounds, arguments.plain_rounds, arguments.steps) < 1:
        parser.error("rounds and steps must be at least 1")
    if not importlib.util.find_spec("trl"):
        parser.error("TRL is not installed. Run: mm-rl setup --dev")
    with tempfile.TemporaryDirectory() as folder:
        write_model(model := Path(folder, "model"))
        results = {name: compare(name, model, Path(folder), arguments) for name in arguments.workloads}
    if arguments.json:
        print(json.dumps(results, indent=1))
        return
    for name, result in results.items():
        line = "{speedup:.2f}x, {peak_memory_ratio:.2f} of TRL's memory, {fraction_of_limit:.0%} of the matmul limit"
        print(f"{name}: {line.format(**result)}")
        if ratio := result.get("rollout_over_bare_vllm"):
            print(f"  the rollout takes {ratio:.2f} times as long as vLLM alone")
        for side, summary in result["sides"].items():
            line = (
                "{median_seconds:.2f} s a step ({min_seconds:.2f} to {max_seconds:.2f}), start {startup_seconds:.0f} s"
            )
            print(f"  {side}: {line.format(**summary)}")


if __name__ == "__main__":
    main()
