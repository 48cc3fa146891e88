"""Scoring any weights on held-out data, with the engine alone."""

import shutil
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mm_rl.algorithms.intervals import estimate
from mm_rl.checkpoint.formats import open_weights
from mm_rl.cluster.ray_cluster import ray_cluster
from mm_rl.cluster.worker_group import WorkerGroup
from mm_rl.config.schema import Config
from mm_rl.data.skips import SkipLedger
from mm_rl.errors import InputError
from mm_rl.models.assets import initial_weights_folder
from mm_rl.reporting.progress import progress_bar
from mm_rl.rewards.pool import GradingPool
from mm_rl.trainer.preflight import check_inputs
from mm_rl.trainer.statistics import check_grading
from mm_rl.trainer.team import Team
from mm_rl.trainer.validation import grade_held_out


def evaluate(config: Config, samples: int | None, warn: Callable[[str], None]) -> dict[str, Any]:
    """Greedy accuracy and, given `samples`, avg@k and pass@k: over all rows, per set and per data source."""
    inputs = check_inputs(config, warn, trains=False)
    rows = inputs.dataset.held_out
    if not len(rows):
        raise InputError("There is nothing to score. Give a file with --data.")
    open_weights(initial_weights_folder(config.model), inputs.assets.architecture)
    skips, failures = SkipLedger(len(rows), config.data, warn), Counter[str | None]()
    scores: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    modes = [None, samples] if samples else [None]
    # Kept after a failure, whose message names it.
    logs = Path(tempfile.mkdtemp(prefix="mm_rl_eval_"))
    with (
        GradingPool(config.reward) as grader,
        ray_cluster(),
        WorkerGroup(config, inputs.environment, logs) as workers,
        progress_bar("Scoring", len(rows) * len(modes)) as advance,
    ):
        team = Team(workers, grader, inputs)
        team.build_engine()
        for mode in modes:
            groups = []
            with team.rollout({}) as sampling:
                for group in grade_held_out(sampling, rows, config, skips, mode):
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
    shutil.rmtree(logs)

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
