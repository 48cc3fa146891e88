"""Placing worker processes on the nodes' devices, starting them and ending them."""

import contextlib
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

import ray
from ray._private.state import available_resources_per_node
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from mm_rl.cluster.process import RankInfo, WorkerProcess
from mm_rl.cluster.worker_group import ANSWER_SECONDS, LEAST_START_SECONDS, Processes, WorkerGroup
from mm_rl.errors import InputError
from mm_rl.platform.detect import VARIABLE, current_platform


@dataclass(frozen=True)
class ProcessSpec:
    ranks: int
    environment: dict[str, str]
    log_folder: Path
    timeout: float
    blocks: tuple[int, ...] = (1,)
    """Sizes of the groups of consecutive ranks that must stay inside a node."""
    ranks_key: str = "The number of ranks"
    """What sets `ranks`, for messages."""
    separate_disks: bool = False
    other_ranks: int = 0
    """The ranks of another group, with which these share the cores of a CPU."""
    uses_devices: bool = True


def place_ranks(devices: Sequence[int | None], spec: ProcessSpec) -> list[int]:
    """Each rank's node, given each node's free devices; None stands for cores, which any number of ranks share."""
    block = math.lcm(*spec.blocks)
    even_share = -(-spec.ranks // block // len(devices)) * block
    room = [even_share if count is None else count // block * block for count in devices]
    if sum(room) < spec.ranks:
        groups = f", and tensor-parallel groups of {block} must stay inside a node" if block > 1 else ""
        raise InputError(
            f"{spec.ranks_key} is {spec.ranks}, but the nodes have {list(devices)} free devices{groups}. "
            "Lower it, or check which devices are visible."
        )
    return [node for node, count in enumerate(room) for _ in range(count)][: spec.ranks]


def _place(nodes: list[str], resource: str | None, spec: ProcessSpec) -> list[str]:
    """Each rank's node. Retries, because after a restart Ray is slow to count the old workers' devices as free."""
    deadline = time.monotonic() + ANSWER_SECONDS
    while True:
        free = available_resources_per_node()
        devices = [int(free.get(node, {}).get(resource, 0)) if resource else None for node in nodes]
        try:
            return [nodes[number] for number in place_ranks(devices, spec)]
        except InputError:
            if time.monotonic() > deadline:
                raise
        time.sleep(0.5)


@contextlib.contextmanager
def new_processes(
    spec: ProcessSpec, before_setup: Callable[[WorkerGroup[WorkerProcess]], None] = lambda _: None
) -> Iterator[WorkerGroup[WorkerProcess]]:
    """Starts the worker processes, and yields them once each has its device and all share a process group."""
    platform, own_node = current_platform(), ray.get_runtime_context().get_node_id()
    resource, platform_name = (platform.ray_resource, platform.name) if spec.uses_devices else (None, "cpu")
    # The driver's node first, then in an order that survives a restart.
    nodes = sorted(
        (node for node in ray.nodes() if node["Alive"]),
        key=lambda node: (node["NodeID"] != own_node, node["NodeManagerAddress"], node["NodeID"]),
    )
    node_of = _place([node["NodeID"] for node in nodes], resource, spec)
    claim = {"num_gpus": 1} if resource == "GPU" else {"resources": {resource: 1} if resource else {}}
    environment = {"env_vars": spec.environment | {VARIABLE: platform_name}}
    threads = {"watch": 1, "background": 1}
    remote = ray.remote(num_cpus=0, concurrency_groups=threads, runtime_env=environment, **claim)(WorkerProcess)
    strategies = (NodeAffinitySchedulingStrategy(node, soft=False) for node in node_of)
    handles = [remote.options(scheduling_strategy=strategy).remote() for strategy in strategies]
    group = WorkerGroup[WorkerProcess](Processes(handles, node_of, spec.log_folder, spec.timeout))
    try:
        before_setup(group)
        # Ray assigns a node's devices in any order, but neighbouring ranks talk most and need neighbouring devices.
        indices = group.call(WorkerProcess.device_index).result(starting=True)
        order = sorted(group.ranks, key=lambda rank: (node_of.index(node_of[rank]), indices[rank]))
        group.processes.handles = [handles[rank] for rank in order]
        on_node, infos = Counter(node_of), []
        for rank, node in enumerate(node_of):
            folder = str(Path.cwd()) if node == own_node or not spec.separate_disks else None
            sharing = on_node[node] + spec.other_ranks // len(nodes)
            infos.append((RankInfo(rank, spec.ranks, sharing, folder, str(spec.log_folder)),))
        first = group.call_each(WorkerProcess.setup, infos).result(starting=True)[0]
        group.call(WorkerProcess.join, first, max(spec.timeout, LEAST_START_SECONDS) + 300).result(starting=True)
        yield group
    finally:
        for handle in handles:
            ray.kill(handle)


Launcher = Callable[[ProcessSpec], contextlib.AbstractContextManager[WorkerGroup[WorkerProcess]]]
LAUNCHER: ContextVar[Launcher] = ContextVar("launcher", default=new_processes)
"""Where the driver gets its processes. Tests set one that reuses processes which are already running."""
