"""Typed calls to one worker on each rank, and the faults that show while the driver waits for them."""

import contextlib
import math
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, TypeVarTuple, cast

import ray
from ray.exceptions import RayActorError, RayError, RayTaskError

from mm_rl.cluster.process import Status, WorkerProcess
from mm_rl.errors import InputError, RunError

ANSWER_SECONDS = 10
LEAST_START_SECONDS = 1800

W = TypeVar("W")
New = TypeVar("New")
R = TypeVar("R")
P = ParamSpec("P")
Args = TypeVarTuple("Args")


class WorkerLost(RunError):
    """A worker died or hangs. New ones may succeed."""


@dataclass
class Processes:
    """Started `WorkerProcess` actors in the order of their ranks."""

    handles: list[Any]
    node_of: list[str]
    log_folder: Path
    timeout: float
    answer_seconds: float = ANSWER_SECONDS

    def statuses(self) -> list[Status | RayError | None]:
        """Each rank's status: an error if the rank is dead, and None if it does not answer."""
        questions = [handle.status.remote() for handle in self.handles]
        answered, _ = ray.wait(questions, num_returns=len(questions), timeout=self.answer_seconds)
        answers: list[Status | RayError | None] = []
        for question in questions:
            try:
                answers.append(ray.get(question) if question in answered else None)
            except RayError as error:
                answers.append(error)
        return answers

    def failure(self, rank: int, error: RayError, peers: Iterable["Processes"]) -> Exception:
        cause = error.cause if isinstance(error, RayTaskError) else error
        if isinstance(cause, InputError) and self.node_of[rank] != ray.get_runtime_context().get_node_id():
            return InputError(f"On the node of rank {rank}: {cause}")
        if isinstance(cause, InputError | RunError):
            return cause
        if isinstance(cause, RayActorError):
            return self._died(rank)
        with contextlib.suppress(OSError), self._log(rank).open("a") as log:
            print(getattr(error, "traceback_str", error), file=log)
        failed = f"Rank {rank} failed with {cause!r}. The traceback is in {self._log(rank)}."
        # A death often shows first as a broken collective on another rank. A silent rank may just be busy.
        for processes in peers:
            for other, answer in enumerate(processes.statuses()):
                if isinstance(answer, RayActorError):
                    return WorkerLost(f"{processes._died(other)} {failed}")
        # Ray raises its own errors for objects that were lost with a node.
        return WorkerLost(failed) if isinstance(cause, RayError) else RunError(failed)

    def hang(self, unfinished: list[int], answers: Sequence[object], limit: float) -> WorkerLost:
        silent = Status(False, "and does not answer", math.inf)
        states = {rank: answer if isinstance(answer := answers[rank], Status) else silent for rank in unfinished}
        # The ranks that wait in a collective are not the cause, unless all wait.
        culprits = [rank for rank in unfinished if states[rank] is silent]
        culprits = culprits or [rank for rank in unfinished if not states[rank].waits_for_others] or unfinished
        # On an accelerator they wait at their next read from the device instead, so most share one place.
        (usual, _), *others = Counter(states[rank].place for rank in culprits).most_common()
        if others and sum(count for _, count in others) < len(culprits) / 2:
            culprits = [rank for rank in culprits if states[rank].place != usual]
        named = "; ".join(f"rank {rank} hangs {states[rank].place}" for rank in culprits)
        return WorkerLost(f"No progress for {limit:g} s (rl_config.worker_timeout): {named}.")

    def _died(self, rank: int) -> WorkerLost:
        return WorkerLost(f"The worker of rank {rank} died. See {self._log(rank)}.")

    def _log(self, rank: int) -> Path:
        return self.log_folder / f"rank_{rank}.log"


class Pending(Generic[R]):
    """A call that is running on some ranks."""

    def __init__(self, processes: Processes, ranks: Iterable[int], references: Iterable[ray.ObjectRef]) -> None:
        self._owners = {reference: (processes, rank) for reference, rank in zip(references, ranks, strict=True)}
        self._sent, self._timeout = time.monotonic(), processes.timeout

    @staticmethod
    def returning(calls: Collection["Pending[R]"]) -> list["Pending[R]"]:
        """The calls that a rank has returned from or that are overdue, after a short wait. Ask these for `result`."""
        references = {reference: call for call in calls for reference in call._owners}
        # A wait costs time for every rank, so with many ranks it is longer, and gathers more results.
        seconds = max(0.005, len(references) * 1e-4)
        done = ray.wait(list(references), num_returns=len(references), timeout=seconds)[0] if references else []
        answered, now = {references[reference] for reference in done}, time.monotonic()
        return [call for call in calls if call in answered or now > call._sent + call._timeout]

    def done(self) -> bool:
        return not ray.wait(list(self._owners), num_returns=len(self._owners), timeout=0)[1]

    def result(self, starting: bool = False, together_with: "Pending[Any] | None" = None) -> list[R]:
        """Each rank's result. Raises at the first failure, since the other ranks may then wait for ever.

        `starting` allows for downloads and compilation. `together_with` is another group's part of one collective.
        """
        pending, values = self._owners | (together_with._owners if together_with else {}), {}
        groups = list({id(processes): processes for processes, _ in pending.values()}.values())
        limit = max(groups[0].timeout, LEAST_START_SECONDS * starting)
        deadline = self._sent + limit
        while pending:
            # All at once where they are quick, since each wait costs time for every rank.
            done, _ = ray.wait(list(pending), num_returns=len(pending), timeout=0.1)
            for reference in done:
                processes, rank = pending.pop(reference)
                try:
                    values[reference] = ray.get(reference)
                except RayError as error:
                    raise processes.failure(rank, error, groups) from None
            if pending and not done and time.monotonic() > deadline:
                answers = {id(processes): processes.statuses() for processes in groups}
                heard = (answer for own in answers.values() for answer in own if isinstance(answer, Status))
                if (idle := min((status.seconds_without_progress for status in heard), default=limit)) >= limit:
                    slow, _ = next(iter(pending.values()))
                    unfinished = sorted(rank for processes, rank in pending.values() if processes is slow)
                    raise slow.hang(unfinished, answers[id(slow)], limit)
                deadline = time.monotonic() + limit - idle
        return [values[reference] for reference in self._owners]


class WorkerGroup(Generic[W]):
    """One worker of type `W` in each process. Colocated groups share their processes."""

    def __init__(self, processes: Processes, kind: type[W] | None = None) -> None:
        self.processes, self._kind = processes, kind

    @property
    def ranks(self) -> range:
        return range(len(self.processes.handles))

    def call(self, method: Callable[Concatenate[W, P], R], /, *args: P.args, **kwargs: P.kwargs) -> Pending[R]:
        return self.call_on(self.ranks, method, *args, **kwargs)

    def call_on(
        self, ranks: Sequence[int], method: Callable[Concatenate[W, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> Pending[R]:
        return Pending(self.processes, ranks, (self._send(rank, method, args, kwargs) for rank in ranks))

    def call_each(self, method: Callable[[W, *Args], R], arguments: Sequence[tuple[*Args]]) -> Pending[R]:
        """Calls `method` on every rank, each with its own arguments."""
        references = (self._send(rank, method, own, {}) for rank, own in zip(self.ranks, arguments, strict=True))
        return Pending(self.processes, self.ranks, references)

    def create(
        self: "WorkerGroup[WorkerProcess]", kind: Callable[[WorkerProcess, *Args], New], *args: *Args
    ) -> "WorkerGroup[New]":
        """Builds a worker of the class `kind` in each of these processes."""
        self.call(WorkerProcess.add, kind, args).result(starting=True)
        return WorkerGroup(self.processes, cast(type[New], kind))

    def _send(self, rank: int, method: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> ray.ObjectRef:
        return self.processes.handles[rank].execute.remote(self._kind, method, args, kwargs)
