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
from mm_rl.checkpoint.disk import write_json
from mm_rl.checkpoint.formats import open_weights
from mm_rl.cluster.ray_cluster import ray_cluster
from mm_rl.cluster.worker_group import WorkerGroup
from mm_rl.config.schema import Config
from mm_rl.data.skips import SkipLedger
from mm_rl.errors import InputError, RunError
from mm_rl.models.assets import initial_weights_folder
from mm_rl.models.families import read_json
from mm_rl.reporting.progress import progress_bar
from mm_rl.reporting.terminal import printable
from mm_rl.trainer.fallbacks import with_fallbacks
from mm_rl.trainer.preflight import Inputs, check_inputs
from mm_rl.trainer.statistics import check_grading
from mm_rl.trainer.team import Team, start_helpers
from mm_rl.trainer.validation import grade_held_out

SCORES = "scores.json"


def check_held_out(config: Config, warn: Callable[[str], None]) -> Inputs:
    inputs = check_inputs(config, warn, trains=False)
    if not len(inputs.dataset.held_out):
        raise InputError(
            f"There is nothing to score. Give a file with --data, or {config.data.key_of('validation_sets')}."
        )
    return inputs


@contextlib.contextmanager
def engine_alone(inputs: Inputs, warn: Callable[[str], None]) -> Iterator[Team]:
    open_weights(initial_weights_folder(inputs.config.model), inputs.assets.architecture)
    # Kept after a failure, whose message names it.
    logs = Path(tempfile.mkdtemp(prefix="mm_rl_eval_"))
    with start_helpers(inputs) as helpers, ray_cluster(), contextlib.ExitStack() as stack:

        def start(inputs: Inputs) -> Team:
            stack.close()
            team = Team(stack.enter_context(WorkerGroup(inputs.config, inputs.environment, logs)), helpers, inputs)
            team.build_engine()
            return team

        yield with_fallbacks(inputs, start, warn)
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
    inputs = check_held_out(config, warn)
    rows = inputs.dataset.held_out
    skips, failures = SkipLedger(len(rows), config.data, warn), Counter[str | None]()
    scores: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    modes = [None, samples] if samples else [None]
    with engine_alone(inputs, warn) as team, progress_bar("Scoring", len(rows) * len(modes)) as advance:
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
