"""A tiny Qwen2.5-VL that generates, sleeps, trains and is synced, by the calls that a real run makes."""

import math
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import ray
from transformers.utils import logging

from mm_rl.checkpoint.run_format import Progress
from mm_rl.config.schema import Config
from mm_rl.config.settings.layout import LayoutSettings
from mm_rl.demo.counting import QUESTION, make_images, write_rows
from mm_rl.demo.tiny_model import tiny_processor, tiny_qwen
from mm_rl.driver.colocated import generating
from mm_rl.driver.preflight import RunContext
from mm_rl.driver.starting_point import StartingPoint
from mm_rl.driver.startup import Processes, build_workers
from mm_rl.errors import SelfCheckError
from mm_rl.platform.detect import current_platform
from mm_rl.rollout.messages import GroupRequest, Sampled, StepInput


def _sizes(layout: LayoutSettings) -> tuple[dict[str, Any], dict[str, Any]]:
    """The least decoder and tower that fit the layout and have the published head sizes, by which kernels differ."""
    parts = math.lcm(2, layout.tp, layout.engine_tp)
    text = {
        "num_hidden_layers": sum(layout.stage_layers or ()) or max(2, layout.pp),
        "num_attention_heads": 2 * parts,
        "num_key_value_heads": parts,
        "hidden_size": 2 * parts * 128,
        "intermediate_size": parts * 128,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]},
    }
    return text, {"num_heads": parts, "hidden_size": parts * 80, "intermediate_size": parts * 64}


def write_inputs(config: Config) -> None:
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    folder, processor = Path(str(config.model.weights)), tiny_processor([QUESTION])
    tiny_qwen(processor.tokenizer, 0, *_sizes(config.layout)).save_pretrained(folder)
    processor.save_pretrained(folder)
    write_rows(Path(config.data.files[0].path), make_images(config.groups_per_iteration, seed=0))


class Cycle:
    """The checks of a training cycle. Call them in order, since each uses what the one before it left."""

    def __init__(self, processes: Processes, context: RunContext) -> None:
        self._processes, self._context, self._config = processes, context, context.config
        self.warnings: list[str] = []

    def build(self) -> str:
        config, start = self._config, StartingPoint(Progress(), None, load_optimizer=False)
        console = SimpleNamespace(status=lambda _: None, note=lambda _: None, warn=self.warnings.append)
        processes = self._processes, self._processes
        workers = build_workers(self._context, processes, start, Path(config.run.folder), console)
        assert workers.rollout and workers.sync
        self._actor, self._rollout, self._sync = workers.actor, workers.rollout, workers.sync
        layout, mode = config.layout, "eager" if config.engine_eager else "with graphs"
        return f"trainer of TP {layout.tp} x PP {layout.pp} x DP {layout.dp}, engine of TP {layout.engine_tp}, {mode}"

    def sleep_and_wake(self) -> str:
        """Each sleep checks that its memory was freed."""
        first, second = self._generate(), self._generate()
        self._samples = second
        if _values(first, "token_ids") != _values(second, "token_ids"):
            raise SelfCheckError("With the same weights and seeds, the engine answers differently after a sleep.")
        freed = "memory freed, " if current_platform().engine_sleeps else "a CPU engine does not sleep; "
        return f"{freed}the same answers before and after"

    def train_and_sync(self) -> str:
        """Each update checks its samples' log-probs against the trainer's, and each sync what arrived."""
        before = self._update(self._samples)
        samples = self._generate()
        if _values(samples, "logprobs") == _values(self._samples, "logprobs"):
            raise SelfCheckError("The engine's log-probs are the same after an update.")
        after = self._update(samples)
        return f"engine and trainer differ by {before:.2g} in log-prob before an update, and {after:.2g} after it"

    def _generate(self) -> list[Sampled]:
        samples, count = self._config.batch.samples_per_prompt, self._config.groups_per_iteration
        requests = [GroupRequest(n, n, samples, seed=1000 * n) for n in range(count)]
        with generating(self._actor, self._rollout, self._sync, {}):
            outputs = self._rollout.step(StepInput(requests), 10_000).result()
        finished = (sampled for output in outputs for _, sampled in output.finished if isinstance(sampled, Sampled))
        return sorted(finished, key=lambda one: one.request.number)

    def _update(self, samples: list[Sampled]) -> float:
        advantages = [np.linspace(-1, 1, self._config.batch.samples_per_prompt)] * len(samples)
        metrics = self._actor.update(samples, advantages)
        if metrics["train/skipped_steps"]:
            raise SelfCheckError("The gradient is not finite.")
        return float(metrics["rollout/logprob_gap_mean"])


def _values(samples: list[Sampled], field: str) -> list[list[Any]]:
    groups = ray.get([sampled.group for sampled in samples])
    return [getattr(response, field).tolist() for group in groups for response in group.responses]
