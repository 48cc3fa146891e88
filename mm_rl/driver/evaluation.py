"""Scoring any weights on held-out data, with the engine alone."""

import contextlib
import shutil
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mm_rl.algorithms.intervals import estimate
from mm_rl.checkpoint.formats import open_weights
from mm_rl.cluster.ray_cluster import ray_cluster
from mm_rl.config.schema import Config
from mm_rl.data.skips import SkipLedger
from mm_rl.driver.preflight import RunContext, check_inputs
from mm_rl.driver.rollout_manager import score_validation_rows
from mm_rl.driver.scheduler import RolloutScheduler, start_pools
from mm_rl.driver.startup import build_rollout, launch, with_fallbacks
from mm_rl.driver.statistics import check_grading
from mm_rl.errors import InputError, RunError
from mm_rl.files import write_json
from mm_rl.models.assets import initial_weights_folder
from mm_rl.models.families import read_json
from mm_rl.reporting.terminal import printable, progress_bar
from mm_rl.workers.rollout import RolloutGroup
from mm_rl.workers.weight_sync import load_initial_weights

SCORES = "scores.json"


def check_validation_rows(config: Config, warn: Callable[[str], None]) -> RunContext:
    context = check_inputs(config, warn, trains=False)
    if not len(context.dataset.validation):
        raise InputError(
            f"There is nothing to score. Give a file with --data, or {config.data.key_of('validation_sets')}."
        )
    return context


@contextlib.contextmanager
def engine_alone(context: RunContext, warn: Callable[[str], None]) -> Iterator[RolloutScheduler]:
    """With the recipe's weights. There is no actor, so the engines never sleep."""
    open_weights(initial_weights_folder(context.config.model), context.assets.architecture)
    # Kept after a failure, whose message names it.
    logs = Path(tempfile.mkdtemp(prefix="mm_rl_eval_"))
    with start_pools(context.config, warn) as pools, ray_cluster(), contextlib.ExitStack() as stack:

        def start(context: RunContext) -> RolloutGroup:
            stack.close()
            return build_rollout(context, stack.enter_context(launch(context, logs))[1], warn)

        rollout = with_fallbacks(context, start, warn)
        rollout.workers.call(load_initial_weights).result(starting=True)
        yield RolloutScheduler(context, rollout, pools, warn)
    shutil.rmtree(logs)


def evaluate_as_stage(config: Config) -> Path:
    """Writes the scores into the stage's folder, unless they are there for these weights and settings."""
    folder, weights = Path(config.run.folder).expanduser(), initial_weights_folder(config.model)
    files = {path.name: [path.stat().st_size, path.stat().st_mtime_ns] for path in sorted(weights.iterdir())}
    subject = {"format_version": 1, "recipe": dict(config.by_key()), "weight_files": files}
    record = read_json(folder / SCORES) if (folder / SCORES).exists() else {}
    if {name: record.get(name) for name in subject} != subject:
        record = subject | {"scores": evaluate(config, None, lambda text: print(f"warning: {printable(text)}"))}
        try:
            folder.mkdir(parents=True, exist_ok=True)
            write_json(folder / SCORES, record)
        except OSError as error:
            raise RunError(f"Cannot write to {folder}: {error}. Mend that and run the same command.") from None
    scores = record["scores"]
    print(f"Accuracy {scores['accuracy']['value']:.1%} on {scores['questions']} questions. See {folder / SCORES}.")
    return folder


def evaluate(config: Config, samples: int | None, warn: Callable[[str], None]) -> dict[str, Any]:
    """Greedy accuracy and, given `samples`, avg@k and pass@k: over all rows, per set and per data source."""
    context = check_validation_rows(config, warn)
    rows = context.dataset.validation
    skips, failures = SkipLedger(len(rows), config.data, warn), Counter[str | None]()
    scores: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    modes = [None, samples] if samples else [None]
    with engine_alone(context, warn) as scheduler, progress_bar("Scoring", len(rows) * len(modes)) as advance:
        for mode in modes:
            groups = []
            for group in score_validation_rows(scheduler, len(rows), config, skips, mode):
                groups.append(group)
                advance(1)
            check_grading(groups, config, warn)
            for group in groups:
                failures.update(grade.failure for grade in group.grades)
                share = sum(grade.correct for grade in group.grades) / len(group.grades)
                found = {f"avg@{mode}": share, f"pass@{mode}": float(share > 0)} if mode else {"accuracy": share}
                for part in ("all", f"set/{rows.set_name(group.sampled.draw.row)}", f"source/{group.data_source}"):
                    for name, value in found.items():
                        scores[part][name].append(value)

    parts = {
        part: {"questions": len(values["accuracy"])}
        | {name: asdict(estimate(listed)) for name, listed in values.items()}
        for part, values in sorted(scores.items())
    }
    skipped = sum(map(len, skips.rows.values()))
    return parts.pop("all") | {
        "parts": parts,
        "skipped_rows": skipped,
        "timeouts": failures["timeout"],
        "errors": failures["error"],
    }
