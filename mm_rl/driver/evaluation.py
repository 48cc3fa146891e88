"""The engines without an actor: scoring any weights on validation data, and answering the service's requests."""

import contextlib
import itertools
import json
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

from mm_rl.algorithms.intervals import estimate
from mm_rl.checkpoint.formats import open_weights
from mm_rl.checkpoint.run_folder import recipe_of, weights_in
from mm_rl.cluster.ray_cluster import ray_cluster
from mm_rl.config.files import read_mapping, user_path
from mm_rl.config.resuming import with_later_keys
from mm_rl.config.schema import SETTING_KEYS, Config
from mm_rl.config.settings.agent import AgentSettings
from mm_rl.config.settings.learning import LossSettings
from mm_rl.config.settings.model import ModelSettings
from mm_rl.config.settings.reward import RewardSettings
from mm_rl.config.settings.run import RunSettings
from mm_rl.data.messages import place_markers
from mm_rl.data.record import CellError
from mm_rl.data.row import Row
from mm_rl.data.skips import Skip, SkipTracker
from mm_rl.driver.preflight import RunContext, check_inputs
from mm_rl.driver.scheduler import RolloutScheduler, start_pools
from mm_rl.driver.startup import build_rollout, launch, with_fallbacks
from mm_rl.driver.validation import ALL_ROWS, Validation
from mm_rl.errors import InputError, RunError
from mm_rl.files import write_json
from mm_rl.models.assets import find_folder, initial_weights_folder
from mm_rl.models.families import read_json
from mm_rl.reporting.report import write_report
from mm_rl.reporting.responses import EVAL_FILE, write_responses
from mm_rl.reporting.terminal import printable, progress_bar
from mm_rl.rollout.messages import GroupRequest
from mm_rl.workers.rollout import RolloutGroup
from mm_rl.workers.weight_sync import load_initial_weights

SCORES = "scores.json"
_NEED_TRUST = (
    ModelSettings.key_of("trust_remote_code"),
    AgentSettings.key_of("python_unisolated"),
    AgentSettings.key_of("environment"),
    RewardSettings.key_of("judge_url"),
    RunSettings.key_of("environment_file"),
)


def check_validation_rows(config: Config, warn: Callable[[str], None]) -> RunContext:
    context = check_inputs(config, warn, trains=False)
    if not len(context.dataset.validation):
        raise InputError(
            f"There is nothing to score. Give a file with --data, or {config.data.key_of('validation_sets')}."
        )
    return context


@contextlib.contextmanager
def engine_alone(context: RunContext, warn: Callable[[str], None]) -> Iterator[RolloutScheduler]:
    """Starts the engines with the recipe's weights. There is no actor, so the engines never sleep."""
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
    if isinstance(record.get("recipe"), dict):
        record["recipe"] = with_later_keys(record["recipe"], config)
    if {name: record.get(name) for name in subject} != subject:
        # In a folder of their own, since a run may later train into this one and write its own report.
        scores = evaluate(config, folder / "responses", lambda text: print(f"warning: {printable(text)}"))
        record = subject | {"scores": scores}
        try:
            folder.mkdir(parents=True, exist_ok=True)
            write_json(folder / SCORES, record)
        except OSError as error:
            raise RunError(f"Cannot write to {folder}: {error}. Fix that and run the same command.") from None
    scores = record["scores"]
    print(f"Accuracy {scores['accuracy']['value']:.1%} on {scores['questions']} questions. See {folder / SCORES}.")
    return folder


def evaluate(config: Config, folder: Path, warn: Callable[[str], None]) -> dict[str, Any]:
    """The scores over all rows, per set and per data source. The responses and a report go into `folder`."""
    context = check_validation_rows(config, warn)
    rows = len(context.dataset.validation)
    skips, responses = SkipTracker(rows, config.data, warn), rows * (config.validation.samples + 1)
    with engine_alone(context, warn) as scheduler, progress_bar("Scoring", responses) as advance:
        scored = Validation(context, scheduler, skips, warn, advance)
    try:
        write_responses(folder / EVAL_FILE, None, scored.metrics(), scored.logged_rows())
        write_report(folder)
    except OSError as error:
        warn(f"Could not write the responses: {error}")

    failures = Counter(result.failure for group in scored.groups for result in group.results)
    parts = {
        part: {"questions": len(values["accuracy"])}
        | {name: asdict(estimate(listed)) for name, listed in values.items()}
        for part, values in sorted(scored.scores().items())
    }
    skipped = sum(map(len, skips.rows.values()))
    return parts.pop(ALL_ROWS) | {
        "parts": parts,
        "skipped_rows": skipped,
        "timeouts": failures["timeout"],
        "errors": failures["error"],
    }


class Agent:
    """Runs single episodes on given messages, one call at a time. `config` is one for scoring."""

    def __init__(self, config: Config, warn: Callable[[str], None]) -> None:
        # It reads no data and computes no rewards.
        config = config.changed({("data", "files"): (), ("data", "validation_sets"): {}})
        self._context = check_inputs(config.model_copy(update={"reward": RewardSettings()}), warn, trains=False)
        self._stack, self._numbers, self._warn = contextlib.ExitStack(), itertools.count(), warn

    def __enter__(self) -> Self:
        self._scheduler = self._stack.enter_context(engine_alone(self._context, self._warn))
        return self

    def __exit__(self, *exception: Any) -> None:
        self._stack.__exit__(*exception)

    def invoke(
        self, messages: list[dict[str, str]], images: Sequence[bytes] = (), seed: int | None = None
    ) -> dict[str, Any]:
        """Greedy without a seed. Raises `InputError` where the model cannot take the messages."""
        turns, system = [dict(message) for message in messages], self._context.config.data.system_prompt
        if not any(turn["role"] == "user" for turn in turns):
            raise InputError("The request has no user message. Add one.")
        if system and all(turn["role"] != "system" for turn in turns):
            turns.insert(0, {"role": "system", "content": system})
        try:
            place_markers(turns, len(images))
        except CellError as error:
            raise InputError(f"The request: {error}") from None
        row = Row("The request", turns, answer="0", images=tuple(images))
        outcomes = self._scheduler.advance(
            [GroupRequest(next(self._numbers), 0, 1, seed, validation=True, given_row=row)]
        )
        while not outcomes:
            outcomes = self._scheduler.advance()
        ((_, outcome),) = outcomes
        if isinstance(outcome, Skip):
            raise InputError(outcome.message)
        sampled = outcome.sampled
        (answer,), (tokens,) = sampled.reward_inputs, sampled.shape.response_lengths
        if sampled.transcripts:
            ending = sampled.transcripts[0].outcome
        else:
            ending = "context_limit" if sampled.truncated[0] else "answered"
        return {"response": answer.response, "turns": answer.num_turns, "outcome": ending, "tokens": tokens}


def inherited_recipe(model: str, weights: Path) -> dict[str, Any]:
    """The recipe that came with these weights. A downloaded one may run no code and name no address."""
    recipe = recipe_of(weights)
    if not user_path(model).is_dir():
        # Scoring runs neither the estimator nor the loss, which may be in files of the model's author.
        unused = {LossSettings.key_of(field) for field in ("estimator", "policy_loss")}
        recipe = {key: value for key, value in recipe.items() if key not in unused or ".py:" not in str(value)}
        for key, value in recipe.items():
            # A key that is no setting's could be a section with any of these in it.
            if key not in SETTING_KEYS or (key in _NEED_TRUST and value) or ".py:" in json.dumps(value):
                raise InputError(
                    f"The recipe that came with {model} sets {key}, which needs your trust. Give your own."
                )
    return recipe


def weights_and_recipe(
    model: str, what: str, recipe: str | Path | dict[str, Any] | None
) -> tuple[Path, dict[str, Any]]:
    """The weights that `model` names, with the given recipe or recipe file, or else with their own."""
    weights = weights_in(find_folder(model, what, weights=True))
    if recipe is None:
        return weights, inherited_recipe(model, weights)
    return weights, recipe if isinstance(recipe, dict) else read_mapping(recipe, "recipe")
