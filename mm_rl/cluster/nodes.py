"""Which node this is, of how many, and where node 0 listens: from NNODES and its like, or else from Slurm."""

import contextlib
import os
import re
import socket
from collections.abc import Mapping
from dataclasses import dataclass

from mm_rl.errors import InputError


@dataclass(frozen=True)
class Launch:
    nodes: int
    node_rank: int
    host: str
    port: int

    @classmethod
    def from_environment(cls, environment: Mapping[str, str] = os.environ) -> "Launch":
        variables = _from_slurm(environment) | {name: value for name, value in environment.items() if value}
        numbers = {}
        for name, default in (("NNODES", "1"), ("NODE_RANK", "0"), ("MASTER_PORT", "6766")):
            if not (text := variables.get(name, default)).isdecimal():
                raise InputError(f"{name} is {text!r}, but must be a whole number.")
            numbers[name] = int(text)
        nodes, host = numbers["NNODES"], variables.get("MASTER_ADDR")
        if numbers["NODE_RANK"] >= nodes:
            raise InputError(f"NODE_RANK ({numbers['NODE_RANK']}) must be below NNODES ({nodes}).")
        if nodes > 1 and not (host and variables.get("NODE_RANK")):
            raise InputError(
                "With NNODES above 1, set NODE_RANK on each node, and MASTER_ADDR to the address of node 0."
            )
        try:
            return cls(
                nodes,
                numbers["NODE_RANK"],
                socket.gethostbyname(host) if host and nodes > 1 else "127.0.0.1",
                numbers["MASTER_PORT"],
            )
        except OSError as error:
            raise InputError(f"MASTER_ADDR ({host}) cannot be resolved: {error.strerror}.") from None

    def head_listens(self) -> bool:
        with contextlib.suppress(OSError), socket.create_connection((self.host, self.port), timeout=5):
            return True
        return False


def head_is_up(environment: Mapping[str, str] = os.environ) -> bool:
    """Looks the name up anew. While Kubernetes replaces node 0, it has no address, and then another."""
    with contextlib.suppress(InputError):
        return Launch.from_environment(environment).head_listens()
    return False


def _from_slurm(environment: Mapping[str, str]) -> dict[str, str]:
    """The nodes of the `srun` step, and not of the job: a command in the batch script runs on one node alone."""
    nodes = environment.get("SLURM_STEP_NUM_NODES", "1")
    if nodes == "1" or environment.get("RAY_ADDRESS") or (environment.get("NNODES") or nodes) != nodes:
        return {}
    if (tasks := environment.get("SLURM_STEP_NUM_TASKS", nodes)) != nodes:
        raise InputError(
            f"srun started {tasks} tasks on {nodes} nodes, but one command uses all devices of its node. "
            "Give srun --ntasks-per-node=1."
        )
    # A list such as gpu[01-04,07],cpu3. Each bracket is replaced by its first number.
    first = re.sub(r"\[(\d+)[^]]*]", r"\1", environment.get("SLURM_STEP_NODELIST", "")).partition(",")[0]
    return {"NNODES": nodes, "NODE_RANK": environment.get("SLURM_NODEID", ""), "MASTER_ADDR": first}
