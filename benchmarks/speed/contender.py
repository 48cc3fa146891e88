"""Runs one contender in a process of its own, so that start-up and peak memory are its alone."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from mm_rl.platform.detect import current_platform
from speed.record import Record
from speed.workloads import WORKLOADS, Workload

OURS, TRL_VLLM, TRL_PLAIN, BARE_VLLM = "mm_rl", "trl_with_vllm", "trl_without_vllm", "vllm_alone"


def _as_for_our_workers() -> dict[str, str]:
    """Whatever mm_rl gains from its environment variables, TRL gains too."""
    from mm_rl.config.loading import build_config
    from mm_rl.driver.preflight import worker_environment
    from mm_rl.platform.cpu import CpuPlatform

    variables = worker_environment(build_config({"actor_config": {"load": "any"}}), CpuPlatform(), print)
    return variables | {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}


def run(
    contender: str,
    workload: str | Workload,
    model: Path,
    rows: Path,
    steps: int,
    options: Sequence[str] = (),
    **variables: str,
) -> Record:
    """`options` are overrides for mm_rl, and the micro-batch size for TRL."""
    work = WORKLOADS[workload] if isinstance(workload, str) else workload
    environment = os.environ | variables
    if not work.on_device:
        environment |= {"MM_RL_PLATFORM": "cpu"} | ({} if contender == OURS else _as_for_our_workers())
    elif contender != OURS:
        # The first visible device, as mm_rl takes.
        mask = current_platform().device_mask
        environment |= {mask: environment.get(mask, "0").split(",")[0], "VLLM_HOST_IP": "127.0.0.1"}
        environment |= {"VLLM_NO_USAGE_STATS": "1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    environment["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w+") as log:
        arguments = map(str, (contender, json.dumps(asdict(work)), model, rows, steps, folder, time.time(), *options))
        command = [sys.executable, "-m", "speed.contender", *arguments]
        if subprocess.run(command, env=environment, stdout=log, stderr=log).returncode:
            sys.exit(f"{contender} failed on {workload}:\n{Path(log.name).read_text()[-4000:]}")
        return Record.read(Path(folder, "record.json"))


def _main(
    contender: str, work: str, model: str, rows: str, steps: str, folder: str, started: str, *options: str
) -> None:
    inputs = Workload(**json.loads(work)), Path(model), Path(rows), int(steps)
    if contender == OURS:
        from speed import ours

        record = ours.run(ours.recipe(*inputs, Path(folder, "run"), options), float(started))
    else:
        import socket

        import torch
        import torch.distributed as dist

        torch.set_num_threads(int(os.environ.get("MM_RL_THREADS") or len(os.sched_getaffinity(0))))
        # Made here, since the group that vLLM would make listens on every interface.
        dist.init_process_group(current_platform().collective_backend, store=dist.HashStore(), rank=0, world_size=1)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(probe.getsockname()[1]))
        if contender == BARE_VLLM:
            from speed import bare_vllm

            os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
            record = bare_vllm.run(*inputs, float(started))
        else:
            from speed import trl_side

            record = trl_side.run(*inputs, contender == TRL_VLLM, int(options[0]), float(started))
    record.write(Path(folder, "record.json"))


if __name__ == "__main__":
    _main(*sys.argv[1:])
