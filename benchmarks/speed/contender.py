"""Runs one contender in a process of its own, so that start-up and peak memory are its alone."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from speed.record import Record
from speed.workloads import WORKLOADS

OURS, TRL_VLLM, TRL_PLAIN = "mm_rl", "trl_with_vllm", "trl_without_vllm"


def _as_for_our_workers() -> dict[str, str]:
    """Whatever mm_rl gains from its environment variables, TRL gains too."""
    from mm_rl.cluster.environment import worker_environment
    from mm_rl.config.loading import build_config
    from mm_rl.platform.cpu import CpuPlatform

    variables = worker_environment(build_config({"actor_config": {"load": "any"}}), CpuPlatform(), print)
    return variables | {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}


def run(
    contender: str, workload: str, model: Path, rows: Path, steps: int, options: Sequence[str] = (), **variables: str
) -> Record:
    """`options` are overrides for mm_rl, and the micro-batch size for TRL."""
    environment = os.environ | {"MM_RL_PLATFORM": "cpu"} | variables
    if contender != OURS:
        environment |= _as_for_our_workers()
    environment["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w+") as log:
        arguments = map(str, (contender, workload, model, rows, steps, folder, time.time(), *options))
        command = [sys.executable, "-m", "speed.contender", *arguments]
        if subprocess.run(command, env=environment, stdout=log, stderr=log).returncode:
            sys.exit(f"{contender} failed on {workload}:\n{Path(log.name).read_text()[-4000:]}")
        return Record.read(Path(folder, "record.json"))


def _main(
    contender: str, name: str, model: str, rows: str, steps: str, folder: str, started: str, *options: str
) -> None:
    inputs = WORKLOADS[name], Path(model), Path(rows), int(steps)
    if contender == OURS:
        from speed import ours

        record = ours.run(ours.recipe(*inputs, Path(folder, "run"), options), float(started))
    else:
        import socket

        import torch
        import torch.distributed as dist

        torch.set_num_threads(int(os.environ.get("MM_RL_THREADS") or len(os.sched_getaffinity(0))))
        # Made here, since the group that vLLM would make listens on every interface.
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(probe.getsockname()[1]))
        from speed import trl_side

        record = trl_side.run(*inputs, contender == TRL_VLLM, int(options[0]), float(started))
    record.write(Path(folder, "record.json"))


if __name__ == "__main__":
    _main(*sys.argv[1:])
