"""The process that owns one device. It holds a trainer, an engine or both, and lets them take turns."""

import datetime
import faulthandler
import os
import socket
import sys
import threading
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil
import ray
import torch
import torch.distributed as dist

from mm_rl.checkpoint.convert import hf_tensors
from mm_rl.checkpoint.formats import open_weights
from mm_rl.checkpoint.run_format import RunCheckpoint, Slice
from mm_rl.checkpoint.source import WeightSource
from mm_rl.cluster.gauges import Profile, matmul_rate
from mm_rl.config.schema import Config
from mm_rl.data.dataset import open_dataset
from mm_rl.models.assets import find_assets, initial_weights_folder, load_prompt_encoder
from mm_rl.planning.batches import RankPlan
from mm_rl.platform.detect import current_platform
from mm_rl.platform.turns import MemoryTurns, Resident
from mm_rl.reporting.metrics import Metrics
from mm_rl.rollout.messages import Draw

if TYPE_CHECKING:
    from mm_rl.rollout.engine import Engine
    from mm_rl.rollout.replica import Replica
    from mm_rl.training.actor import Actor

_TRAINER_PARTS: tuple[Resident, ...] = ("optimizer", "gradients", "parameters")


@dataclass(frozen=True)
class Seat:
    rank: int
    ranks: int
    ranks_on_node: int
    working_folder: str | None
    """None keeps the node's own."""
    log_folder: str


class Worker:
    actor: "Actor | None" = None
    engine: "Engine"
    replica: "Replica"

    def take_seat(self, seat: Seat) -> tuple[str, int]:
        """Returns the address at which this rank could host the rendezvous."""
        self._seat, self._thread = seat, threading.get_ident()
        if seat.working_folder:
            os.chdir(seat.working_folder)
        Path(seat.log_folder).mkdir(parents=True, exist_ok=True)
        with (Path(seat.log_folder) / f"rank_{seat.rank}.log").open("a") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        faulthandler.enable(sys.__stderr__ or sys.stderr)
        # Before the engine starts, which fixes the count.
        torch.set_num_threads(
            int(os.environ.get("MM_RL_THREADS") or max(len(os.sched_getaffinity(0)) // seat.ranks_on_node, 1))
        )
        self._platform = current_platform()
        self._platform.activate()
        host = ray.util.get_node_ip_address()
        for interface, addresses in psutil.net_if_addrs().items():
            if any(address.address == host for address in addresses):
                for backend in ("gloo", self._platform.collective_backend):
                    os.environ.setdefault(f"{backend.upper()}_SOCKET_IFNAME", interface)
        os.environ["VLLM_HOST_IP"] = host
        # Our own socket, because torch's store would listen on every interface.
        self._listener = socket.create_server((host, 0))
        return host, self._listener.getsockname()[1]

    def join(self, host: str, port: int, timeout: float) -> None:
        seat, patience = self._seat, datetime.timedelta(seconds=timeout)
        os.environ.update(
            RANK=str(seat.rank), LOCAL_RANK="0", WORLD_SIZE=str(seat.ranks), MASTER_ADDR=host, MASTER_PORT=str(port)
        )
        listener = self._listener.detach() if seat.rank == 0 else None
        self._listener.close()
        store = dist.TCPStore(
            host, port, seat.ranks, seat.rank == 0, patience, master_listen_fd=listener, use_libuv=False
        )
        dist.init_process_group(
            self._platform.collective_backend, store=store, rank=seat.rank, world_size=seat.ranks, timeout=patience
        )

    def configure(self, config: Config) -> None:
        self._config, self._assets = config, find_assets(config.model, weights_may_be_absent=True)
        self._encoder = load_prompt_encoder(config, self._assets)
        self._platform.configure(deterministic=config.run.deterministic)
        switches = (config.engine.offload_optimizer, config.engine.offload_gradients, config.engine.offload_parameters)
        self._offloaded = [part for part, switch in zip(_TRAINER_PARTS, switches, strict=True) if switch]
        self.turns = MemoryTurns(never_offloaded=set(_TRAINER_PARTS) - set(self._offloaded))

    def build_trainer(self, checkpoint: Path | None, load_optimizer: bool) -> int:
        """From a checkpoint of this run, or else the recipe's initial weights. Returns the DP rank."""
        from mm_rl.training.actor import Actor

        model = self._assets.architecture
        weights = RunCheckpoint(checkpoint, model) if checkpoint else self._initial_weights()
        reference = self._initial_weights() if self._config.loss.kl_weight else None
        self.actor = Actor(self._config, model, self._encoder.image_format, self._platform, weights, reference)
        if load_optimizer and isinstance(weights, RunCheckpoint):
            self.actor.load_optimizer(weights)
        for part in _TRAINER_PARTS:
            self.turns.enter(part)
        return self.actor.dp_rank

    def build_engine(self) -> tuple[list[int], list[int]]:
        """Returns the sizes of the data files as this node sees them."""
        dataset = open_dataset(self._config.data, self._encoder.tokenizer)
        self._offload(*_TRAINER_PARTS)
        self.turns.enter("engine weights")
        self.turns.enter("kv cache")
        with self._platform.building_engine():
            from mm_rl.rollout.engine import Engine
            from mm_rl.rollout.replica import Replica

            self.engine = Engine(self._config, self._assets, self._encoder, self._platform, self._seat.ranks_on_node)
        self._speaks = self._seat.rank % self._config.layout.engine_tp == 0
        self.replica = Replica(
            self.engine, dataset, self._encoder, self._config, ray.put if self._speaks else lambda _: None
        )
        self.end_rollout(())
        return dataset.training.sizes, dataset.held_out.sizes

    def try_worst_case(self) -> None:
        from mm_rl.training.worst_case import try_worst_case

        self.turns.require(*_TRAINER_PARTS)
        try_worst_case(self._trainer, self._config, self._assets.architecture, self._encoder.image_format)
        self._platform.release_memory()
        # Dropped, so that the first iteration reports its own.
        self._platform.take_peak_memory()

    def begin_rollout(self) -> None:
        self._offload("optimizer", "gradients")
        self.turns.enter("engine weights")
        self.engine.wake("weights")
        self.sync_weights()
        self._offload("parameters")
        self.turns.enter("kv cache")
        self.engine.wake("kv_cache")
        if self._platform.engine_sleeps:
            # Dropped, since until now it counted the trainer and the sleeping engine together.
            self._platform.take_peak_memory()

    def sync_weights(self) -> None:
        if self.actor is None:
            self.engine.load_weights(hf_tensors(self._initial_weights(), self._assets.architecture), version=0)
        else:
            self.turns.require("parameters", "engine weights")
            self.engine.load_weights(self.actor.hf_tensors(), self.actor.weight_version)

    def advance(self, admit: Sequence[Draw], abort_from: int | None, steps: int) -> list[Any]:
        self.turns.require("engine weights", "kv cache")
        finished = self.replica.advance(admit, abort_from, steps)
        return finished if self._speaks else []

    def end_rollout(self, next_rows: Sequence[int]) -> Metrics:
        self.replica.advance((), abort_from=0, steps=0)
        seconds = self.replica.timings.pop("timing/generate", 0.0)
        metrics = {"timing/generate": seconds, "memory/rollout": self._platform.take_peak_memory()}
        self.engine.sleep()
        self.turns.leave("engine weights", "kv cache")
        for part in self._offloaded if self.actor else ():
            self.turns.enter(part)
            self._trainer.restore(part)
        self.replica.load_ahead(next_rows)
        return metrics

    def update(self, plan: RankPlan, groups: dict[int, ray.ObjectRef]) -> Metrics:
        self.turns.require(*_TRAINER_PARTS)
        metrics = self._trainer.update(plan, dict(zip(groups, ray.get(list(groups.values())), strict=True)))
        asleep = self.engine.sleeping_bytes if hasattr(self, "engine") else 0
        return metrics | {"memory/update": self._platform.take_peak_memory() - asleep}

    def save(self, folder: Path) -> list[Slice] | OSError:
        """A failure is returned, not raised, so that the driver waits for all ranks before it cleans up."""
        self.turns.require(*_TRAINER_PARTS)
        try:
            return self._trainer.save(folder)
        except OSError as error:
            return error

    def matmul_rate(self) -> float:
        return matmul_rate(self._platform, torch.bfloat16 if self._config.model.bf16 else torch.float32)

    def start_profile(self) -> None:
        self._profile = Profile(self._platform)

    def finish_profile(self, folder: Path) -> None:
        self._profile.finish(folder / f"rank_{self._seat.rank}.json")
        del self._profile

    @ray.method(concurrency_group="watch")
    def whereabouts(self) -> tuple[bool, str]:
        """Answers while the worker is busy: whether it waits for other ranks, and in which function."""
        frame = sys._current_frames().get(getattr(self, "_thread", 0))
        if frame is None:
            return False, "starting"
        place = traceback.extract_stack(frame, limit=1)[0]
        return "distributed" in Path(
            place.filename
        ).parts, f"in {place.name} ({Path(place.filename).name}:{place.lineno})"

    @property
    def _trainer(self) -> "Actor":
        assert self.actor is not None, "this worker holds no trainer"
        return self.actor

    def _initial_weights(self) -> WeightSource:
        return open_weights(initial_weights_folder(self._config.model), self._assets.architecture)

    def _offload(self, *parts: Resident) -> None:
        for part in parts:
            if self.actor is not None and part in self._offloaded:
                self.turns.leave(part)
                self.actor.offload(part)
