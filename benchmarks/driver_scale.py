"""The driver's CPU time in one colocated iteration of a large job, with doubles for the workers and for Ray.

The loop, the reward processes, the planning of mini-batches, the metrics and the logs are the real ones.
"""

import argparse
import contextlib
import json
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from speed import ours
from speed.workloads import Workload, write_model, write_rows

from mm_rl.checkpoint.run_folder import claim_run_folder
from mm_rl.checkpoint.run_format import Progress
from mm_rl.config.roles import ActorConfig, RolloutConfig
from mm_rl.config.schema import Config
from mm_rl.data.group import GroupShape
from mm_rl.driver.colocated import train_colocated
from mm_rl.driver.job import check_stage
from mm_rl.driver.rollout_manager import RolloutManager
from mm_rl.driver.run import Run, open_logger
from mm_rl.driver.scheduler import RolloutScheduler, start_pools
from mm_rl.driver.starting_point import StartingPoint
from mm_rl.driver.startup import Workers
from mm_rl.driver.time_budget import TimeBudget
from mm_rl.reporting.console import RunDisplay
from mm_rl.rewards.verifier import RewardInput
from mm_rl.rollout.messages import GroupRequest, Sampled, StepInput, StepOutput
from mm_rl.workers.actor import ActorGroup
from mm_rl.workers.rollout import RolloutGroup
from mm_rl.workers.weight_sync import InProcessSync

ITERATION_SECONDS, LONGEST = 60, 2048


@dataclass(eq=False)
class Finished:
    values: list[Any]

    def result(self, **_: Any) -> list[Any]:
        return self.values


class Doubles:
    """All ranks. Each is a replica whose responses have log-normal lengths, and grow by a token a step."""

    def __init__(self, ranks: int) -> None:
        self.ranks, self.seconds, self.calls = range(ranks), 0.0, 0
        self._left: list[dict[GroupRequest, int]] = [{} for _ in self.ranks]
        self._lengths: dict[GroupRequest, tuple[int, ...]] = {}
        self._random = np.random.default_rng(0)

    def call(self, method: Callable[..., Any], *arguments: Any) -> Finished:
        return self.call_on(self.ranks, method, *arguments)

    def call_on(self, ranks: Sequence[int], method: Callable[..., Any], *arguments: Any) -> Finished:
        return self._answer(method, [(rank, arguments) for rank in ranks])

    def call_each(self, method: Callable[..., Any], arguments: Sequence[tuple]) -> Finished:
        return self._answer(method, list(enumerate(arguments)))

    def _answer(self, method: Callable[..., Any], calls: Sequence[tuple[int, tuple]]) -> Finished:
        began, double = time.thread_time(), getattr(self, f"_{method.__name__}", lambda *_: None)
        done = Finished([double(rank, *arguments) for rank, arguments in calls])
        self.calls += len(calls)
        self.seconds += time.thread_time() - began
        return done

    def _build(self, rank: int, *_: Any) -> int:
        return rank

    def _update(self, *_: Any) -> dict[str, float]:
        return {"memory/update": 0, "timing/update": 1}

    def _end_batch(self, rank: int, *_: Any) -> dict[str, float]:
        self._left[rank] = {}
        return {}

    def _sleep(self, _: int) -> int:
        return 0

    def _step(self, rank: int, work: StepInput, steps: int) -> StepOutput:
        for request in work.submit:
            lengths = self._random.lognormal(6, 0.7, request.samples).clip(1, LONGEST).astype(int)
            self._lengths[request], self._left[rank][request] = tuple(lengths.tolist()), lengths.max()
        left = {request: tokens - steps for request, tokens in self._left[rank].items() if request not in work.abort}
        self._left[rank] = {request: tokens for request, tokens in left.items() if tokens > 0}
        finished = [(request, self._sampled(request)) for request, tokens in left.items() if tokens <= 0]
        return StepOutput(finished, idle=not self._left[rank])

    def _sampled(self, request: GroupRequest) -> Sampled:
        lengths = self._lengths.pop(request)
        texts = [f"{'word ' * length}\\boxed{{{length % 2}}}" for length in lengths]
        inputs = [RewardInput(text, "1", text) for text in texts]
        return Sampled(request, GroupShape(256, lengths, lengths), inputs, [False] * len(lengths), None)


class Rollout(RolloutGroup):
    def returning(self, calls: Collection[Any]) -> list[Any]:
        return list(calls)


@contextlib.contextmanager
def cpu_seconds(doubles: Doubles, totals: dict[str, float], name: str) -> Iterator[None]:
    began = time.thread_time() - doubles.seconds
    yield
    totals[name] += time.thread_time() - doubles.seconds - began


def measure(config: Config) -> dict[str, Any]:
    context, totals = check_stage(config, print), defaultdict[str, float](float)
    config, doubles = context.config, Doubles(config.layout.ranks)
    workers: Any = doubles
    actor = ActorGroup(workers, ActorConfig.of(config), context.assets.architecture.decoder)
    actor.build(workers, None, False, 0)
    rollout, sync = Rollout(workers, RolloutConfig.of(config)), InProcessSync()

    class Manager(RolloutManager):
        def collect(self, *arguments: Any) -> Any:
            with cpu_seconds(doubles, totals, "during_rollout"):
                return super().collect(*arguments)

    with (
        RunDisplay(config.run.iterations) as display,
        claim_run_folder(Path(config.run.folder)) as folder,
        start_pools(config, print) as pools,
        ThreadPoolExecutor(1) as thread,
        open_logger(config, folder, display, None) as logger,
    ):
        start = StartingPoint(Progress(), None, False)
        # Stops before the last iteration, which would save.
        groups = Workers(workers, actor, rollout, sync, 1.0)
        run = Run(context, folder, logger, start, groups, lambda: False, thread, TimeBudget())
        run.interrupted = lambda: run.progress.iteration == config.run.iterations - 1
        manager = Manager(run, RolloutScheduler(context, rollout, pools, lambda _: None))
        other_threads = time.process_time() - time.thread_time()
        with cpu_seconds(doubles, totals, "loop"):
            train_colocated(run, manager, actor, rollout, sync)
        totals["reward_threads"] = time.process_time() - time.thread_time() - other_threads
    seconds = {name: value / run.progress.iteration for name, value in totals.items()}
    seconds["between_phases"] = seconds["loop"] - seconds["during_rollout"]
    fractions = {name: seconds[name] / ITERATION_SECONDS for name in ("loop", "between_phases")}
    return {"seconds": seconds, "fraction_of_60_s": fractions, "calls": doubles.calls / run.progress.iteration}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--ranks", type=int, default=512)
    parser.add_argument("--prompts", type=int, default=8192)
    parser.add_argument("--samples", type=int, default=8)
    parser.add_argument("--iterations", type=int, default=2)
    parser.add_argument("overrides", nargs="*", metavar="a.b=c")
    arguments = parser.parse_args()
    workload = Workload(False, False, 256, LONGEST, arguments.prompts, arguments.samples, updates=4)
    overrides = [f"rl_config.actor_resource.num_npus={arguments.ranks}", "generate_config.max_num_seqs=256"]
    overrides += ["rl_config.verifier_function=[acc_for_dapo]", "rl_config.filter_groups_enable=false"]
    with tempfile.TemporaryDirectory() as name, contextlib.redirect_stdout(sys.stderr):
        write_model(model := Path(name, "model"))
        write_rows(rows := Path(name, "rows.jsonl"), workload, arguments.prompts, model, None)
        steps, overrides = arguments.iterations + 1, overrides + arguments.overrides
        result = measure(ours.recipe(workload, model, rows, steps, Path(name, "run"), overrides))
    print(json.dumps(result))


if __name__ == "__main__":
    main()
