"""The driver's handle on all workers: starting them, calling them and noticing their faults."""

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import ray
from ray._private.state import available_resources_per_node
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from mm_rl.cluster.worker import Seat, Worker
from mm_rl.config.schema import Config
from mm_rl.errors import InputError, RunError
from mm_rl.planning.placement import place_ranks
from mm_rl.platform.detect import VARIABLE, current_platform

_ANSWER_SECONDS = 10
_LEAST_START_SECONDS = 1800


class WorkerLost(RunError):
    """A worker died or hangs. New ones may succeed."""


def _place(nodes: list[str], resource: str | None, config: Config) -> list[str]:
    """Each rank's node. Before a restart, Ray takes a moment to count the old workers' devices as free."""
    deadline = time.monotonic() + _ANSWER_SECONDS
    while True:
        free = available_resources_per_node()
        devices = [int(free.get(node, {}).get(resource, 0)) if resource else None for node in nodes]
        try:
            return [nodes[number] for number in place_ranks(devices, config.layout)]
        except InputError:
            if time.monotonic() > deadline:
                raise
        time.sleep(0.5)


class WorkerGroup:
    def __init__(
        self, config: Config, environment: dict[str, str], log_folder: Path, others: int = 0, devices: bool = True
    ) -> None:
        """`others` are the ranks of another group, with which these share the cores of a CPU."""
        self._log_folder, self.handles = log_folder, []
        self._timeout = config.run.worker_timeout
        platform, own_node = current_platform(), ray.get_runtime_context().get_node_id()
        resource, platform_name = (platform.ray_resource, platform.name) if devices else (None, "cpu")
        # The driver's node first, then in an order that survives a restart.
        nodes = sorted(
            (node for node in ray.nodes() if node["Alive"]),
            key=lambda node: (node["NodeID"] != own_node, node["NodeManagerAddress"], node["NodeID"]),
        )
        self.node_of = _place([node["NodeID"] for node in nodes], resource, config)
        claim = {"num_gpus": 1} if resource == "GPU" else {"resources": {resource: 1} if resource else {}}
        remote = ray.remote(
            num_cpus=0,
            concurrency_groups={"watch": 1},
            runtime_env={"env_vars": {**environment, VARIABLE: platform_name}},
            **claim,
        )(Worker)
        self._seats = []
        for rank, node in enumerate(self.node_of):
            follows_driver = node == own_node or not config.run.separate_disks
            here = str(Path.cwd()) if follows_driver else None
            beside = Counter(self.node_of)[node] + others // len(nodes)
            self._seats.append(Seat(rank, config.layout.ranks, beside, here, str(log_folder)))
            self.handles.append(
                remote.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False)).remote()
            )

    def __enter__(self) -> Self:
        try:
            self._order_by_device()
            addresses = self.wait(self.send_each("take_seat", lambda rank: (self._seats[rank],)), starting=True)
            self.wait(self.send("join", *addresses[0], max(self._timeout, _LEAST_START_SECONDS) + 300), starting=True)
        except BaseException:
            self.__exit__()
            raise
        return self

    def _order_by_device(self) -> None:
        """Ray deals a node's devices in any order, but neighbouring ranks talk most and need neighbouring devices."""
        indices = self.call("device_index", starting=True)
        order = sorted(range(len(indices)), key=lambda rank: (self.node_of.index(self.node_of[rank]), indices[rank]))
        self.handles = [self.handles[rank] for rank in order]

    def __exit__(self, *_: object) -> None:
        for handle in self.handles:
            ray.kill(handle)

    def send(self, method: str, *arguments: Any) -> list[ray.ObjectRef]:
        return self.send_each(method, lambda _: arguments)

    def send_each(self, method: str, arguments_of: Callable[[int], Sequence[Any]]) -> list[ray.ObjectRef]:
        return [getattr(handle, method).remote(*arguments_of(rank)) for rank, handle in enumerate(self.handles)]

    def call(self, method: str, *arguments: Any, starting: bool = False) -> list[Any]:
        return self.wait(self.send(method, *arguments), starting=starting)

    def run_on(self, ranks: Sequence[int], function: Callable[..., Any], *arguments: Any) -> list[Any]:
        """Run `function(worker, *arguments)` in some workers."""
        return self.wait([self.handles[rank].__ray_call__.remote(function, *arguments) for rank in ranks], ranks)

    def wait(
        self, results: list[ray.ObjectRef], ranks: Sequence[int] | None = None, starting: bool = False
    ) -> list[Any]:
        """The results in order. Raises at the first failure, since the other ranks may then wait for ever."""
        return self.wait_beside(results, None, [], ranks, starting)

    def wait_beside(
        self,
        results: list[ray.ObjectRef],
        other: "WorkerGroup | None",
        others_results: list[ray.ObjectRef],
        ranks: Sequence[int] | None = None,
        starting: bool = False,
    ) -> list[Any]:
        """Also for another group, with which these are in one collective."""
        limit = max(self._timeout, _LEAST_START_SECONDS) if starting else self._timeout
        deadline, values = time.monotonic() + limit, {}
        pending = {result: (self, rank) for result, rank in zip(results, ranks or range(len(results)), strict=True)}
        pending |= {result: (other or self, rank) for rank, result in enumerate(others_results)}
        while pending:
            done, _ = ray.wait(list(pending), timeout=max(deadline - time.monotonic(), 0))
            if not done:
                slow, _ = next(iter(pending.values()))
                raise slow._hung(sorted(rank for group, rank in pending.values() if group is slow), limit)
            group, rank = pending.pop(done[0])
            try:
                values[done[0]] = ray.get(done[0])
            except RayError as error:
                failure = group._failed(rank, error)
                if other and not isinstance(failure, WorkerLost):
                    failure = (other if group is self else self)._death() or failure
                raise failure from None
        return [values[result] for result in results]

    @staticmethod
    def are_ready(results: list[ray.ObjectRef]) -> bool:
        return not ray.wait(results, num_returns=len(results), timeout=0)[1]

    def _ask_around(self) -> list[tuple[bool, str] | RayError | None]:
        """Each rank's whereabouts; an error where it is dead, None where it is silent."""
        questions = self.send("whereabouts")
        answered, _ = ray.wait(questions, num_returns=len(questions), timeout=_ANSWER_SECONDS)
        answers: list[tuple[bool, str] | RayError | None] = []
        for question in questions:
            try:
                answers.append(ray.get(question) if question in answered else None)
            except RayError as error:
                answers.append(error)
        return answers

    def _failed(self, rank: int, error: RayError) -> Exception:
        cause = error.cause if isinstance(error, RayTaskError) else error
        if isinstance(cause, InputError) and self.node_of[rank] != ray.get_runtime_context().get_node_id():
            return InputError(f"On the node of rank {rank}: {cause}")
        if isinstance(cause, InputError | RunError):
            return cause
        # A death often shows first as a broken collective on another rank.
        if lost := self._death(rank if isinstance(cause, RayError) else None):
            return lost
        with contextlib.suppress(OSError), self._log(rank).open("a") as log:
            print(getattr(error, "traceback_str", error), file=log)
        return RunError(f"Rank {rank} failed with {cause!r}. The traceback is in {self._log(rank)}.")

    def _death(self, suspect: int | None = None) -> WorkerLost | None:
        dead = next((rank for rank, answer in enumerate(self._ask_around()) if not isinstance(answer, tuple)), suspect)
        return None if dead is None else WorkerLost(f"The worker of rank {dead} died. See {self._log(dead)}.")

    def _log(self, rank: int) -> Path:
        return self._log_folder / f"rank_{rank}.log"

    def _hung(self, unfinished: list[int], limit: float) -> WorkerLost:
        answers = self._ask_around()
        states = {
            rank: answer if isinstance(answer := answers[rank], tuple) else (False, "and does not answer")
            for rank in unfinished
        }
        # The ranks that wait in a collective are the victims, unless all do.
        silent = [rank for rank in unfinished if not isinstance(answers[rank], tuple)]
        culprits = silent or [rank for rank, (waits, _) in states.items() if not waits] or unfinished
        # On an accelerator they wait at their next read from the device instead, so most share one place.
        (usual, _), *others = Counter(states[rank][1] for rank in culprits).most_common()
        if others and sum(count for _, count in others) < len(culprits) / 2:
            culprits = [rank for rank in culprits if states[rank][1] != usual]
        named = "; ".join(f"rank {rank} hangs {states[rank][1]}" for rank in culprits)
        return WorkerLost(f"No result after {limit:g} s (rl_config.worker_timeout): {named}.")
