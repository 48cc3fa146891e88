"""One run of mm_rl, through `mm_rl.train`. A step is the whole loop, logging included."""

import contextlib
import itertools
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import ray
import torch

import mm_rl
from mm_rl.config.loading import build_config
from mm_rl.config.schema import Config
from mm_rl.driver.run import Run, RunLogger
from mm_rl.reporting.history import read_metrics
from mm_rl.workers.actor import ActorGroup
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
    iterations, start_update, log = Run.iterations, ActorGroup.start_update, RunLogger.record

    def note_the_start(run: Run, validate: Any) -> Any:
        stamps.append(time.time())
        return iterations(run, validate)

    def note_and_update(actor: ActorGroup, groups: Sequence[Any], by_group: Sequence[Any], *rest: Any) -> Any:
        if not facts:
            facts.update(actor.workers.call_on([0], _facts).result()[0])
        for group, own in zip(groups, by_group, strict=True):
            prompts.extend([ray.get(group.group).prompt.token_ids.tolist()] * len(own))
            lengths.extend(group.shape.response_lengths)
            advantages.extend(own)
        return start_update(actor, groups, by_group, *rest)

    def log_and_note(logger: RunLogger, metrics: dict[str, float], *groups: Any) -> None:
        log(logger, metrics, *groups)
        record.metrics.append(metrics)
        stamps.append(time.time())
        if len(record.metrics) == config.run.iterations:
            raise _Measured

    with (
        mock.patch.object(Run, "iterations", note_the_start),
        mock.patch.object(ActorGroup, "start_update", note_and_update),
        mock.patch.object(RunLogger, "record", log_and_note),
        contextlib.suppress(_Measured),
    ):
        mm_rl.train(config)
    record.startup_seconds = stamps[0] - started
    record.step_seconds = [after - before for before, after in itertools.pairwise(stamps)]
    record.peak_bytes = int(max(line[f"memory/{phase}"] for line in record.metrics for phase in ("rollout", "update")))
    updates = int(record.metrics[-1]["train/optimizer_steps"])
    record.work = describe_work(
        prompts=prompts, response_lengths=lengths, advantages=advantages, updates=updates, **facts
    )
    return record
