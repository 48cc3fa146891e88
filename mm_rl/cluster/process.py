"""The Ray process that owns one device. It hosts one worker of each kind, and runs the driver's calls on them."""

import faulthandler
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import psutil
import ray
import torch
import torch.distributed as dist

from mm_rl.metrics import seconds_without_progress
from mm_rl.platform.detect import current_platform
from mm_rl.platform.memory_tracker import MemoryTracker
from mm_rl.platform.patches.ray_signals import ignore_sigterm_in_worker

Address = tuple[str, int]
W = TypeVar("W")


@dataclass(frozen=True)
class RankInfo:
    rank: int
    ranks: int
    ranks_on_node: int
    working_folder: str | None
    """None keeps the node's own."""
    log_folder: str


@dataclass(frozen=True)
class Status:
    waits_for_others: bool
    place: str
    seconds_without_progress: float


class WorkerProcess:
    def __init__(self) -> None:
        ignore_sigterm_in_worker()
        self.workers: dict[type, Any] = {}
        self.memory = MemoryTracker()
        self._thread = 0

    def execute(self, kind: type | None, method: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        return method(self if kind is None else self.workers[kind], *args, **kwargs)

    @ray.method(concurrency_group="background")
    def execute_in_background(
        self, kind: type | None, method: Callable[..., Any], args: tuple, kwargs: dict[str, Any]
    ) -> Any:
        return self.execute(kind, method, args, kwargs)

    def add(self, kind: Callable[..., Any], args: tuple) -> None:
        worker = kind(self, *args)
        self.workers[type(worker)] = worker

    def worker(self, kind: type[W]) -> W:
        """This process's worker of the class `kind`. Colocated workers reach each other through it."""
        return self.workers[kind]

    def device_index(self) -> int:
        return current_platform().device_index()

    def setup(self, info: RankInfo) -> Address:
        """Returns the address at which this rank could host the rendezvous."""
        self.info, self._thread = info, threading.get_ident()
        if info.working_folder:
            os.chdir(info.working_folder)
        Path(info.log_folder).mkdir(parents=True, exist_ok=True)
        with (Path(info.log_folder) / f"rank_{info.rank}.log").open("a") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        faulthandler.enable(sys.__stderr__ or sys.stderr)
        # Before the engine starts, which fixes the count.
        torch.set_num_threads(
            int(os.environ.get("MM_RL_THREADS") or max(len(os.sched_getaffinity(0)) // info.ranks_on_node, 1))
        )
        self.platform = current_platform()
        self.platform.activate()
        host = ray.util.get_node_ip_address()
        for interface, addresses in psutil.net_if_addrs().items():
            if any(address.address == host for address in addresses):
                for backend in ("gloo", self.platform.collective_backend):
                    os.environ.setdefault(f"{backend.upper()}_SOCKET_IFNAME", interface)
        os.environ["VLLM_HOST_IP"] = host
        return self.listen()

    def listen(self) -> Address:
        """Opens the rendezvous socket on this node's address. torch's store would listen on every interface."""
        self._listener = socket.create_server((ray.util.get_node_ip_address(), 0))
        return self._listener.getsockname()[:2]

    def meet(self, first: Address, rank: int, size: int) -> dist.Store:
        """The store of a new process group. All its ranks have called `listen`, and `first` is rank 0's result."""
        listener = self._listener.detach() if rank == 0 else None
        self._listener.close()
        return dist.TCPStore(*first, size, rank == 0, self.timeout, master_listen_fd=listener, use_libuv=False)

    def join(self, first: Address, seconds: float) -> None:
        rank, ranks, self.timeout = self.info.rank, self.info.ranks, timedelta(seconds=seconds)
        os.environ.update(RANK=str(rank), LOCAL_RANK="0", WORLD_SIZE=str(ranks))
        os.environ.update(MASTER_ADDR=first[0], MASTER_PORT=str(first[1]))
        store, backend = self.meet(first, rank, ranks), self.platform.collective_backend
        dist.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=self.timeout)

    def matmul_rate(self, dtype: torch.dtype) -> float:
        """FLOP/s of the best of several products, in sizes that grow until one takes 10 ms."""
        if dtype == torch.bfloat16:
            self.platform.prepare_bf16()
        size, best = 256, 0.0
        while True:
            matrix, seconds = torch.full((size, size), 0.5, dtype=dtype, device=self.platform.device), []
            product = torch.empty_like(matrix)
            for _ in range(5):
                start = time.perf_counter()
                # Reading an entry waits for the device.
                torch.mm(matrix, matrix.T, out=product)[0, 0].item()
                seconds.append(time.perf_counter() - start)
            best = max(best, 2 * size**3 / min(seconds))
            if min(seconds) > 0.01 or size == 8192:
                return best
            size *= 2

    def start_profile(self) -> None:
        self._profiler = self.platform.profiler()
        self._profiler.start()

    def finish_profile(self, folder: Path) -> None:
        self._profiler.stop()
        folder.mkdir(parents=True, exist_ok=True)
        self._profiler.export_chrome_trace(str(folder / f"rank_{self.info.rank}.json"))
        del self._profiler

    @ray.method(concurrency_group="watch")
    def status(self) -> Status:
        """What this rank is doing. Runs in a second thread, so it answers while a call is running."""
        if (frame := sys._current_frames().get(self._thread)) is None:
            return Status(False, "starting", seconds_without_progress())
        place = traceback.extract_stack(frame, limit=1)[0]
        file = Path(place.filename)
        # Megatron waits for its asynchronous collectives in its own files.
        waits = "distributed" in file.parts or (place.line or "").endswith(".wait()")
        return Status(waits, f"in {place.name} ({file.name}:{place.lineno})", seconds_without_progress())
