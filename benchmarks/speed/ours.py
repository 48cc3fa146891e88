"""One run of mm_rl, through `mm_rl.train`. A step is the whole loop, logging included."""

import contextlib
import itertools
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ray
import torch

import mm_rl
from mm_rl.algorithms.advantages import group_advantages
from mm_rl.config.loading import build_config
from mm_rl.config.schema import Config
from mm_rl.reporting.history import read_metrics
from mm_rl.trainer.journal import Journal
from mm_rl.trainer.team import Team
from speed.record import Record, describe_work
from speed.workloads import LEARNING_RATE, REWARD, Workload


def recipe(workload: Workload, model: Path, rows: Path, steps: int, folder: Path, overrides: Sequence[str]) -> Config:
    sections = {
        "megatron_training": {
            "data_path": str(rows),
            "no_shuffle": True,
            "bf16": workload.on_device,
            "global_batch_size": workload.prompts,
            "train_iters": steps,
            "save_interval": steps,
        },
        "actor_config": {
            "load": str(model),
            "save": str(folder),
            "lr": LEARNING_RATE,
            "freeze_vision_tower": not workload.trains_tower,
            "freeze_projector": not workload.trains_tower,
        }
        | ({} if workload.on_device else {"micro_batch_size": 3}),
        "rl_config": {
            "n_samples_per_prompt": workload.samples,
            "mini_batch_size": workload.prompts // workload.updates,
            "max_prompt_length": workload.prompt_tokens,
            "verifier_function": [REWARD],
        },
        "generate_config": {
            "max_num_seqs": workload.prompts * workload.samples,
            "sampling_config": {"max_tokens": workload.response_tokens, "ignore_eos": True},
        },
    }
    return build_config(sections, overrides)


def metrics_of_a_run(config: Config) -> list[dict[str, float]]:
    with contextlib.redirect_stdout(sys.stderr):
        return read_metrics(mm_rl.train(config).folder)


class _Measured(Exception):
    """Ends the run before its checkpoint, which for a 3B model would be 50 GB."""


def _facts(worker: Any) -> dict[str, Any]:
    trained = [weight for weight in worker.actor.model.parameters() if weight.requires_grad]
    count = sum(weight.numel() for weight in trained)
    return {"threads": torch.get_num_threads(), "dtype": str(trained[0].dtype), "trained_parameters": count}


def run(config: Config, started: float) -> Record:
    record, stamps, prompts, lengths, advantages, facts = Record(), [], [], [], [], {}
    build_engine, update, log = Team.build_engine, Team.update, Journal.record

    def build_and_note(team: Team) -> None:
        build_engine(team)
        facts.update(team.workers.run_on([0], _facts)[0])
        stamps.append(time.time())

    def note_and_update(team: Team, groups: Sequence[Any], iteration: int) -> Any:
        for group in groups:
            prompts.extend([ray.get(group.sampled.group).prompt.token_ids.tolist()] * len(group.rewards))
            lengths.extend(group.sampled.shape.response_lengths)
            advantages.extend(group_advantages(group.rewards))
        return update(team, groups, iteration)

    def log_and_note(journal: Journal, metrics: dict[str, float], *groups: Any) -> None:
        log(journal, metrics, *groups)
        record.metrics.append(metrics)
        stamps.append(time.time())
        if len(record.metrics) == config.run.iterations:
            raise _Measured

    Team.build_engine, Team.update, Journal.record = build_and_note, note_and_update, log_and_note
    try:
        with contextlib.suppress(_Measured):
            mm_rl.train(config)
    finally:
        Team.build_engine, Team.update, Journal.record = build_engine, update, log
    record.startup_seconds = stamps[0] - started
    record.step_seconds = [after - before for before, after in itertools.pairwise(stamps)]
    record.peak_bytes = int(max(line[f"memory/{phase}"] for line in record.metrics for phase in ("rollout", "update")))
    updates = int(record.metrics[-1]["train/optimizer_steps"])
    record.work = describe_work(
        prompts=prompts, response_lengths=lengths, advantages=advantages, updates=updates, **facts
    )
    return record
