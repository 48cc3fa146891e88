"""How the driver steps the replicas: all together, which repeats exactly, or each at its own pace.

Each call runs a few engine steps. A second call is queued behind the running one, so that no replica waits for the
driver.
"""

from collections import defaultdict, deque
from typing import Protocol

from mm_rl.cluster.worker_group import Pending
from mm_rl.config.placement import EngineLayout
from mm_rl.rollout.messages import StepInput, StepOutput
from mm_rl.workers.rollout import RolloutGroup

_QUEUED_CALLS = 2


def steps_per_call(layout: EngineLayout) -> int:
    """More above 128 ranks, so that the driver's calls a second do not grow with the cluster."""
    return max(8, layout.ranks // 16)


class Stepper(Protocol):
    @property
    def idle(self) -> bool:
        """No replica has work, and none is on its way to one."""

    def advance(self, work: StepInput, more: bool) -> list[StepOutput]:
        """Hands out the work, and returns what the next finished calls gave. `more` says that groups are unfinished."""

    def drain(self) -> None:
        """Waits for the calls that were sent, and drops their results and any work that was not sent."""


class Lockstep:
    """Every replica gets every call, and the driver waits for the slowest."""

    def __init__(self, rollout: RolloutGroup) -> None:
        self._rollout, self._steps, self.idle = rollout, steps_per_call(rollout.config.layout), False
        self._calls: deque[Pending[StepOutput]] = deque()

    def advance(self, work: StepInput, more: bool) -> list[StepOutput]:
        work_is_queued = bool(self._calls and (work.submit or work.replies))
        self._calls.append(self._rollout.step(work, self._steps))
        if more and len(self._calls) < _QUEUED_CALLS:
            self._calls.append(self._rollout.step(StepInput(needs=work.needs), self._steps))
        outputs = self._calls.popleft().result()
        self.idle = all(output.idle for output in outputs) and not work_is_queued
        return outputs

    def drain(self) -> None:
        while self._calls:
            self._calls.popleft().result()
        self.idle = False


class Independent:
    """A replica gets its next call when its own last one returns, and none while it has nothing to do."""

    def __init__(self, rollout: RolloutGroup) -> None:
        self._rollout, self._steps = rollout, steps_per_call(rollout.config.layout)
        self._calls: defaultdict[int, deque[Pending[StepOutput]]] = defaultdict(deque)
        self._unsent: dict[int, StepInput] = {}
        """What waits for a place in a replica's queue. It is merged, so a slow replica builds up no calls."""
        self._busy: set[int] = set()

    @property
    def idle(self) -> bool:
        return not (self._calls or self._unsent or self._busy)

    def advance(self, work: StepInput, more: bool) -> list[StepOutput]:
        for replica, part in work.by_replica(self._rollout.config.layout).items():
            self._unsent[replica] = self._unsent[replica].followed_by(part) if replica in self._unsent else part
        nothing = StepInput(needs=work.needs)
        for replica in self._busy | self._unsent.keys():
            calls = self._calls[replica]
            while len(calls) < _QUEUED_CALLS:
                calls.append(self._rollout.step_replica(replica, self._unsent.pop(replica, nothing), self._steps))
        outputs, running = [], {calls[0]: replica for replica, calls in self._calls.items()}
        for call in self._rollout.returning(running):
            outputs.append(output := call.result()[0])
            (self._busy.discard if output.idle else self._busy.add)(replica := running[call])
            self._calls[replica].popleft()
            if not self._calls[replica]:
                del self._calls[replica]
        return outputs

    def drain(self) -> None:
        while self._calls:
            for call in self._calls.popitem()[1]:
                call.result()
        self._unsent, self._busy = {}, set()
