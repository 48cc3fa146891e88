"""Whole training steps on one GPU or NPU, on a random model of Qwen2.5-VL-3B's shape. Nothing is downloaded.

A step has 64 prompts with an image x 5 samples x 384 tokens, and 4 updates. TRL does the same work, where it is
installed. The device needs about 64 GB, and the scratch folder 8 GB.
"""

import argparse
import importlib.util
import json
import statistics
import sys
import tempfile
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from speed import contender
from speed.record import Record, step_summary, warm
from speed.workloads import Workload, write_model_3b, write_rows

from mm_rl.platform.detect import current_platform, platform_name

FULL = Workload(True, False, 512, 384, prompts=64, samples=5, updates=4, on_device=True)
TINY = replace(FULL, response_tokens=8, prompts=4, samples=2, updates=2, on_device=False)
PHASES = {
    "sync and offload": ("resharding_to_infer", "resharding_to_train"),
    "rollout": ("rollout",),
    "old log-probs": ("old_log_p",),
    "update": ("update",),
}


def update_flops(model: Path, workload: Workload, prompt_tokens: int) -> float:
    """Of a step's forward and backward passes, as `perf/flops` counts them."""
    from speed.workloads import IMAGE_AREA

    from mm_rl.config.settings.model import ModelSettings
    from mm_rl.data.group import GroupShape
    from mm_rl.models.families import read_architecture
    from mm_rl.planning.flops import Flops

    frozen, lengths = not workload.trains_tower, (workload.response_tokens,) * workload.samples
    flops = Flops(read_architecture(model), ModelSettings(freeze_tower=frozen, freeze_projector=frozen))
    side = round(IMAGE_AREA**0.5)
    return workload.prompts * flops.update(GroupShape(prompt_tokens, lengths, lengths), [(side, side)])


def summary(record: Record, steps: int) -> dict[str, Any]:
    seconds = step_summary([record])["median_seconds"]
    tokens = (record.work["prompt_tokens"] + record.work["response_tokens"]) / steps
    return {"seconds": seconds, "tokens_per_second": tokens / seconds, "peak_bytes": record.peak_bytes}


def measure(workload: Workload, folder: Path, arguments: argparse.Namespace) -> dict[str, Any]:
    model, rows, steps = folder / "model", folder / "rows.jsonl", arguments.steps + 1
    print("Writing the model and the rows.", file=sys.stderr)
    parameters = write_model_3b(model, arguments.tiny)
    write_rows(rows, workload, workload.prompts * (steps + 1), model, arguments.diagrams)
    print("Running mm_rl.", file=sys.stderr)
    ours = contender.run(contender.OURS, workload, model, rows, steps, arguments.overrides)
    result, lines = summary(ours, steps), warm(ours.metrics)

    def median(*names: str) -> float:
        return statistics.median(sum(line.get(name, 0) for name in names) for line in lines)

    phases = {phase: median(*(f"timing/{name}" for name in names)) for phase, names in PHASES.items()}
    peak = lines[0]["perf/flops"] / lines[0]["timing/all"] / lines[0]["perf/mfu"]
    trained = update_flops(model, workload, ours.work["prompt_tokens"] // ours.work["samples"])
    result |= {
        "phases": phases | {"other": max(result["seconds"] - sum(phases.values()), 0)},
        "mfu": median("perf/flops") / result["seconds"] / peak,
        "update_mfu": trained / phases["update"] / peak,
        "peak_tflops": peak / 1e12,
        "device": current_platform().runtime.get_device_name(0) if workload.on_device else "cpu",
        "parameters": parameters,
        "workload": asdict(workload),
        "trl": None,
    }
    if importlib.util.find_spec("trl") and not arguments.no_trl:
        print("Running TRL.", file=sys.stderr)
        try:
            trl = contender.run(contender.TRL_VLLM, workload, model, rows, steps, [str(arguments.trl_micro_batch)])
        except SystemExit as failure:
            print(failure, file=sys.stderr)
        else:
            assert trl.work == ours.work, f"unequal work:\n{trl.work}\n{ours.work}"
            result["trl"] = summary(trl, steps)
            result["speedup"] = result["trl"]["seconds"] / result["seconds"]
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*", help="of mm_rl's recipe, such as rl_config.device_tflops=989")
    parser.add_argument("--tiny", action="store_true", help="rehearse on the CPU, with a small model and batch")
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one that warms up (default: 3)")
    parser.add_argument("--train-tower", action="store_true", help="also train the vision tower and the projector")
    parser.add_argument("--no-trl", action="store_true")
    parser.add_argument("--trl-micro-batch", type=int, help="samples per pass of TRL (default: 10)")
    parser.add_argument("--diagrams", type=Path, help="a folder of PNG files to use (default: random drawings)")
    parser.add_argument("--scratch", type=Path, help="where the model is written (default: the temporary folder)")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")
    if platform_name() == "cpu" and not arguments.tiny:
        parser.error("no GPU or NPU was found. --tiny rehearses the benchmark on a CPU")
    arguments.trl_micro_batch = arguments.trl_micro_batch or (2 if arguments.tiny else 10)
    workload = replace(TINY if arguments.tiny else FULL, trains_tower=arguments.train_tower)
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as folder:
        result = measure(workload, Path(folder), arguments)
    if arguments.json:
        print(json.dumps(result, indent=1))
        return
    print(f"{result['device']}, {result['parameters']:,} parameters")
    for phase, seconds in result["phases"].items():
        print(f"  {phase:<18}{seconds:8.2f} s")
    print("mm_rl: {seconds:.2f} s a step, {tokens_per_second:,.0f} tokens/s".format(**result))
    print("MFU {mfu:.1%}, and {update_mfu:.1%} in the update, of {peak_tflops:.3g} TFLOP/s".format(**result))
    if trl := result["trl"]:
        print("TRL: {seconds:.2f} s a step, {tokens_per_second:,.0f} tokens/s".format(**trl))
        print(f"mm_rl is {result['speedup']:.2f} times as fast.")


if __name__ == "__main__":
    main()
