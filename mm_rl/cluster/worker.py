"""The process that owns one device. It holds a trainer, an engine or both, and lets them take turns."""

import collections
import datetime
import faulthandler
import os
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
from mm_rl.cluster.rendezvous import Rendezvous
from mm_rl.config.schema import Config
from mm_rl.data.dataset import open_dataset
from mm_rl.data.group import Group, GroupShape
from mm_rl.data.skips import Skip
from mm_rl.errors import DefaultFailed
from mm_rl.models.assets import find_assets, initial_weights_folder, load_prompt_encoder
from mm_rl.planning.batches import RankPlan
from mm_rl.planning.defaults import further_offload, kept_on_device
from mm_rl.planning.fullest import Purpose
from mm_rl.planning.memory import GIB, engine_phases, gib
from mm_rl.platform.detect import current_platform
from mm_rl.platform.turns import MemoryTurns, Resident
from mm_rl.reporting.metrics import Metrics
from mm_rl.rollout.messages import Draw, Orders, Sampled, Tick
from mm_rl.rollout.replica import Generator, Replica
from mm_rl.rollout.weight_link import WeightLink
from mm_rl.training.examples import load_examples

if TYPE_CHECKING:
    from mm_rl.rollout.engine import Engine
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


def _fetch(groups: dict[int, ray.ObjectRef]) -> dict[int, Group]:
    return dict(zip(groups, ray.get(list(groups.values())), strict=True))


class Worker:
    actor: "Actor | None" = None
    engine: "Engine"
    replica: Replica

    def device_index(self) -> int:
        return current_platform().device_index()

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
        return self.open_rendezvous()

    def open_rendezvous(self) -> tuple[str, int]:
        self._rendezvous = Rendezvous(ray.util.get_node_ip_address())
        return self._rendezvous.address

    def join(self, host: str, port: int, timeout: float) -> None:
        seat, patience = self._seat, datetime.timedelta(seconds=timeout)
        self._patience = patience
        os.environ.update(
            RANK=str(seat.rank), LOCAL_RANK="0", WORLD_SIZE=str(seat.ranks), MASTER_ADDR=host, MASTER_PORT=str(port)
        )
        store = self._rendezvous.meet((host, port), seat.rank, seat.ranks, patience)
        dist.init_process_group(
            self._platform.collective_backend, store=store, rank=seat.rank, world_size=seat.ranks, timeout=patience
        )

    def link(self, address: tuple[str, int], rank: int, size: int) -> None:
        """Between the trainer's first rank and all ranks of rollout, after `open_rendezvous`."""
        store = self._rendezvous.meet(address, rank, size, self._patience)
        self._link = WeightLink(store, f"weights{address[1]}", rank, size, self._platform, self._patience)

    def configure(self, config: Config, tools: Sequence[dict[str, Any]] = ()) -> None:
        """`tools` are the schemas that prompts describe."""
        self._config, self._assets = config, find_assets(config.model, weights_may_be_absent=True)
        self._encoder = load_prompt_encoder(config, self._assets, tools)
        self._platform.configure(deterministic=config.run.deterministic)
        if config.model.bf16:
            self._platform.prepare_bf16()
        switches = (config.engine.offload_optimizer, config.engine.offload_gradients, config.engine.offload_parameters)
        self._offloaded = [part for part, switch in zip(_TRAINER_PARTS, switches, strict=True) if switch]
        self.turns = MemoryTurns(never_offloaded=set(_TRAINER_PARTS) - set(self._offloaded))

    def build_trainer(self, checkpoint: Path | None, load_optimizer: bool) -> int:
        """From a checkpoint of this run, or else the recipe's initial weights. Returns the DP rank."""
        from mm_rl.cluster.communicators import warm_up_communicators
        from mm_rl.training.actor import Actor

        model = self._assets.architecture
        config, saved = self._config, RunCheckpoint(checkpoint, model) if checkpoint else None
        weights = self._initial_weights() if saved is None or config.lora.rank else saved
        reference = self._initial_weights() if config.builds_reference else None
        self.actor = Actor(config, model, self._encoder.image_format, self._platform, weights, reference, saved)
        if load_optimizer and isinstance(source := saved or weights, RunCheckpoint):
            self.actor.load_optimizer(source)
        warm_up_communicators(config, model, self._platform.device)
        for part in _TRAINER_PARTS:
            self.turns.enter(part)
        return self.actor.dp_rank

    def kernel_report(self) -> tuple[list[str], list[str]]:
        """The trainer's fused kernels, and this rank's warnings about what failed its start-up check."""
        return self._trainer.kernels.fused, self._trainer.warnings

    def open_data(self) -> tuple[list[int], list[int]]:
        """Returns the sizes of the data files as this node sees them."""
        self._dataset = open_dataset(self._config.data, self._encoder.tokenizer)
        return self._dataset.training.sizes, self._dataset.held_out.sizes

    def build_engine(self) -> tuple[list[int], list[int]]:
        config, sizes = self._config, self.open_data()
        self._offload(*_TRAINER_PARTS)
        if self.actor and (memory := self._platform.device_memory()):
            # vLLM makes its communicators, and then refuses to start unless its whole share is free.
            self._check_room(round(config.engine.memory_share * memory[1]) + GIB)
        self.turns.enter("engine weights")
        self.turns.enter("kv cache")
        generator: Generator
        if config.servers.addresses:
            from mm_rl.rollout.served.engine import ServedEngine

            generator = self.served = ServedEngine(config, self._assets, self._encoder)
        else:
            with self._platform.building_engine():
                from mm_rl.rollout.engine import Engine

                generator = self.engine = Engine(
                    config, self._assets, self._encoder, self._platform, self._seat.ranks_on_node
                )
        self._speaks = self._seat.rank % config.layout.engine_tp == 0
        publish = ray.put if self._speaks else lambda _: None
        self.replica = Replica(generator, self._dataset, self._encoder, config, publish)
        self.end_rollout(())
        return sizes

    def try_worst_case(self, purposes: Sequence[Purpose] = ()) -> None:
        from mm_rl.training.worst_case import try_worst_case

        self.turns.require(*_TRAINER_PARTS)
        try_worst_case(self._trainer, self._config, self._assets.architecture, self._encoder.image_format, purposes)
        self._platform.release_memory()
        # Dropped, so that the first iteration reports its own.
        self._platform.take_peak_memory()

    def try_hand_over(self) -> None:
        """After the first passes, whose kernels and workspaces stay on the device."""
        rollout = engine_phases(self._config, self._assets.architecture, None)["rollout"]
        self._offload(*_TRAINER_PARTS)
        self._check_room(self.engine.sleeping_bytes + rollout.activations + rollout.logits)
        self._restore()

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

    def send_weights(self) -> Path | None:
        """All of the trainer's ranks. For external servers, the first returns the folder that it wrote."""
        config, tensors = self._config, self._trainer.hf_tensors()
        if self._seat.rank:
            collections.deque(tensors, maxlen=0)
        elif config.servers.addresses:
            from mm_rl.rollout.served.weight_folders import write_version

            return write_version(tensors, config, self._assets, self._trainer.weight_version)
        else:
            self._link.send(tensors, config.engine.sync_bucket_mib * 2**20)
        return None

    def receive_weights(self, version: int, folder: Path | None) -> None:
        if folder:
            self.served.load_folder(folder, version)
        else:
            dtype = torch.bfloat16 if self._config.model.bf16 else torch.float32
            self.engine.load_weights(self._link.receive(dtype), version)

    def advance(self, orders: Orders, steps: int) -> Tick:
        self.turns.require("engine weights", "kv cache")
        tick = self.replica.advance(orders, steps)
        return tick if self._speaks else Tick()

    def end_rollout(self, next_rows: Sequence[int], abort: bool = True) -> Metrics:
        if abort:
            self.replica.abort_all()
        seconds = self.replica.timings.pop("timing/generate", 0.0)
        metrics = {"timing/generate": seconds, "memory/rollout": self._platform.take_peak_memory()}
        if self._config.placement.colocated:
            self.engine.sleep()
            self.turns.leave("engine weights", "kv cache")
        self._restore()
        self.replica.load_ahead(next_rows)
        return metrics

    def load_examples(self, draws: Sequence[Draw]) -> list[Sampled | Skip]:
        loaded = load_examples(draws, self._dataset, self._encoder, self._config, self._assets.architecture)
        return [
            one
            if isinstance(one, Skip)
            else Sampled(draw, GroupShape.of(one), [], [one.responses[0].truncated], ray.put(one))
            for draw, one in zip(draws, loaded, strict=True)
        ]

    def update(self, plan: RankPlan, groups: dict[int, ray.ObjectRef]) -> Metrics:
        self.turns.require(*_TRAINER_PARTS)
        learn = self._trainer.imitate if self._config.run.stage == "sft" else self._trainer.update
        metrics = learn(plan, _fetch(groups))
        asleep = self.engine.sleeping_bytes if hasattr(self, "engine") else 0
        return metrics | {"memory/update": self._platform.take_peak_memory() - asleep}

    def answers_logprob(self, plan: RankPlan, groups: dict[int, ray.ObjectRef]) -> float:
        return self._trainer.answers_logprob(plan, _fetch(groups))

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
        file = Path(place.filename)
        # Megatron waits for its asynchronous collectives in its own files.
        waits = "distributed" in file.parts or (place.line or "").endswith(".wait()")
        return waits, f"in {place.name} ({file.name}:{place.lineno})"

    @property
    def _trainer(self) -> "Actor":
        assert self.actor is not None, "this worker holds no trainer"
        return self.actor

    def _initial_weights(self) -> WeightSource:
        return open_weights(initial_weights_folder(self._config.model), self._assets.architecture)

    def _offload(self, *parts: Resident) -> None:
        """Makes room for the engine, also where all parts stay."""
        for part in parts:
            if self.actor is not None and part in self._offloaded:
                self.turns.leave(part)
                self.actor.offload(part)
        self.turns.release_cache(self._platform.release_memory)

    def _restore(self) -> None:
        for part in self._offloaded if self.actor else ():
            self.turns.enter(part)
            self._trainer.restore(part)

    def _check_room(self, needed: int) -> None:
        """Whether the engine fits beside the parts that the planner chose not to offload."""
        if kept_on_device(self._config) and (memory := self._platform.device_memory()) and memory[0] < needed:
            raise DefaultFailed(
                f"The engine needs {gib(needed)}, and {gib(memory[0])} is free beside what the planner kept there.",
                further_offload(self._config, self._assets.architecture, needed - memory[0]),
                True,
            )
