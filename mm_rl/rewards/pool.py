"""The reward pool scores groups in child processes while generation goes on."""

import contextlib
import math
import pickle
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Self

from mm_rl.config.settings.reward import ENVIRONMENT, JUDGE, RewardSettings
from mm_rl.errors import RunError
from mm_rl.rewards.catalog import reachable, resolve
from mm_rl.rewards.queues import Call, CallQueue, ConcurrentQueue, SerialQueue
from mm_rl.rewards.registry import check_names
from mm_rl.rewards.verifier import Failure, Result, Reward, RewardInput, Traits, VerifierResult

_Results = dict[int, Result]
"""Results by the sample's index in its batch."""
_NO_ENVIRONMENT = Failure("error", "the response is from no environment")


@dataclass
class _Batch:
    samples: Sequence[RewardInput]
    future: Future[list[Reward]] = field(default_factory=Future)
    results: dict[str, _Results] = field(default_factory=dict)
    """Results by the verifier's name in the recipe."""


def print_warning(text: str) -> None:
    print(f"warning: {text}", file=sys.stderr, flush=True)


class RewardPool:
    def __init__(self, settings: RewardSettings, warn: Callable[[str], None] = print_warning) -> None:
        check_names(settings)
        self._settings, self._warn, self._folder = settings, warn, Path.cwd()
        self._weights = settings.weights or (1.0,) * len(settings.verifiers)
        self._lock = threading.RLock()
        self._traits: Future[dict[str, Traits]] = Future()
        self._open: dict[int, _Batch] = {}
        self._ended: Exception | None = None
        self._ungrouped: set[str] = set()
        """Functions that take a list but score only one response."""
        self._warned: set[str] = set()
        names = reachable(settings.verifiers, settings.routes)
        self._queues: dict[bool, CallQueue] = {
            False: SerialQueue(names, settings, self._folder, self._loaded, self._end)
        }
        """The queue for concurrent verifiers (True), and the one for the others (False)."""
        self._queues[False].start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def needs(self) -> frozenset[str]:
        """The optional fields of `RewardInput` that some verifier reads. Waits until the verifiers are loaded."""
        return frozenset(need for traits in self._traits.result().values() for need in traits.needs)

    @property
    def scores_groups(self) -> bool:
        return any(traits.grouped for traits in self._traits.result().values())

    def submit(self, samples: Sequence[RewardInput]) -> Future[list[Reward]]:
        """The rewards of one group, in the order given. Cancelling the future drops the calls that have not begun.

        The future fails only if the pool is closed or cannot load its verifiers.
        """
        batch = _Batch(samples)
        self._traits.exception()
        with self._lock:
            if self._ended:
                batch.future.set_exception(self._ended)
                return batch.future
            self._open[id(batch)] = batch
        batch.future.add_done_callback(partial(self._forget, id(batch)))
        calls: list[Call] = []
        for name in self._settings.verifiers:
            routed = defaultdict[str | None, list[int]](list)
            for index, sample in enumerate(samples):
                routed[resolve(name, sample.data_source, self._settings.routes)].append(index)
            gather = self._gatherer(len(samples), partial(self._record, batch, name))
            for target, indices in routed.items():
                if target is None:
                    gather({n: Failure("error", f"no route for {samples[n].data_source!r}") for n in indices})
                elif target == ENVIRONMENT:
                    gather({n: samples[n].environment or _NO_ENVIRONMENT for n in indices})
                elif self._traits.result()[target].grouped and target not in self._ungrouped:
                    calls += self._calls(batch, target, [indices], partial(self._after_group, batch, target, gather))
                else:
                    calls += self._calls(batch, target, [[index] for index in indices], gather)
        if not samples:
            batch.future.set_result([])
        self._enqueue(calls)
        return batch.future

    def close(self) -> None:
        """Ends the processes at once; futures that are still open fail with RunError."""
        self._end(RunError("The reward pool is closed."))
        for queue in self._queues.values():
            queue.join()

    def _loaded(self, traits: dict[str, Traits]) -> None:
        with self._lock:
            if self._traits.done():
                return
            if names := [name for name in traits if traits[name].concurrent]:
                self._queues[True] = ConcurrentQueue(names, self._settings, self._folder, self._loaded, self._end)
                self._queues[True].start()
            if len(names) == len(traits):
                self._queues[False].end()
            self._traits.set_result(traits)

    def _end(self, reason: Exception) -> None:
        with self._lock:
            self._ended = self._ended or reason
            abandoned = list(self._open.values())
            if not self._traits.done():
                self._traits.set_exception(reason)
        for batch in abandoned:
            with contextlib.suppress(InvalidStateError):
                batch.future.set_exception(reason)
        for queue in self._queues.values():
            queue.end()

    def _forget(self, key: int, _: object) -> None:
        with self._lock:
            del self._open[key]

    def _calls(
        self, batch: _Batch, name: str, parts: Sequence[Sequence[int]], done: Callable[[_Results], None]
    ) -> list[Call]:
        """One call for each part of the batch. A part that cannot be sent is done at once."""
        needs, calls = self._traits.result()[name].needs, []
        seconds = self._settings.timeout + self._settings.judge_timeout * (name == JUDGE)

        def by_index(part: Sequence[int], results: list[Result]) -> None:
            done(dict(zip(part, results, strict=True)))

        for part in parts:
            try:
                pickled = pickle.dumps([batch.samples[index].keeping(needs) for index in part])
            except Exception as error:
                done(dict.fromkeys(part, Failure("error", f"the row cannot be sent to a reward process: {error}")))
            else:
                calls.append(
                    Call(name, pickled, len(part), seconds * len(part), partial(by_index, part), batch.future.done)
                )
        return calls

    def _enqueue(self, calls: Sequence[Call], first: bool = False) -> None:
        traits = self._traits.result()
        for concurrent, queue in self._queues.items():
            queue.put([call for call in calls if traits[call.name].concurrent == concurrent], first)

    def _gatherer(self, count: int, done: Callable[[_Results], None]) -> Callable[[_Results], None]:
        """Collects results from several threads, and passes them on when there are `count`."""
        gathered: _Results = {}

        def gather(results: _Results) -> None:
            with self._lock:
                gathered.update(results)
                complete = len(gathered) == count
            if complete:
                done(gathered)

        return gather

    def _after_group(self, batch: _Batch, name: str, done: Callable[[_Results], None], results: _Results) -> None:
        """Where a call on a group failed as a whole, finds the responses at fault and scores the rest together."""
        failure = next(iter(results.values()))
        if not isinstance(failure, Failure) or not failure.retry or len(results) == 1:
            return done(results)
        if failure.retry == "always_apart":
            self._ungrouped.add(name)
        elif not self._traits.result()[name].divisible:
            return done(results)

        def after_singles(singles: _Results) -> None:
            sound = sorted(index for index, result in singles.items() if isinstance(result, VerifierResult))
            if len(sound) < 2 or name in self._ungrouped:
                return done(singles)
            self._enqueue(self._calls(batch, name, [sound], partial(after_rest, singles)), first=True)

        def after_rest(singles: _Results, rest: _Results) -> None:
            if not all(isinstance(result, Failure) for result in rest.values()):
                return done(singles | rest)
            if name not in self._warned:
                self._warned.add(name)
                self._warn(f"{name} fails on a group ({failure.detail!r}), so it gets one response at a time.")
            done(singles)

        gather = self._gatherer(len(results), after_singles)
        self._enqueue(self._calls(batch, name, [[index] for index in results], gather), first=True)

    def _record(self, batch: _Batch, name: str, results: _Results) -> None:
        with self._lock:
            batch.results[name] = results
            complete = len(batch.results) == len(self._settings.verifiers)
        if complete:
            with contextlib.suppress(InvalidStateError):  # cancelled, or the pool has ended
                batch.future.set_result([self._combine(batch, index) for index in range(len(batch.samples))])

    def _combine(self, batch: _Batch, index: int) -> Reward:
        names, results, failures = self._settings.verifiers, [], []
        played = batch.results[ENVIRONMENT][index] if ENVIRONMENT in names else batch.samples[index].environment
        if isinstance(played, Failure):
            # The other verifiers' scores alone would not be comparable with the rest of the group's.
            return Reward(0.0, False, dict.fromkeys(names), failure=played.kind, failure_detail=played.detail)
        for name in names:
            if isinstance(result := batch.results[name][index], Failure):
                target = resolve(name, batch.samples[index].data_source, self._settings.routes)
                failures.append(Failure(result.kind, f"{target or name}: {result.detail}"))
                wrong = {known: traits.wrong_score for known, traits in self._traits.result().items()}
                result = VerifierResult(wrong[target] if target else min(wrong.values()), False)
            results.append(result)
        return Reward(
            score=math.fsum(weight * (each.score or 0) for weight, each in zip(self._weights, results, strict=True)),
            correct=next((each.correct for each in results if each.score is not None), False),
            scores={name: each.score for name, each in zip(names, results, strict=True)},
            extras={key: value for each in reversed(results) for key, value in each.extras.items()},
            failure=failures[0].kind if failures else None,
            failure_detail=failures[0].detail if failures else "",
            pred="" if failures else next((each.pred for each in results if each.score is not None), None),
        )
