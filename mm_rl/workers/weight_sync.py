"""The ways in which the actor's weights reach the engines. The engine verifies what arrives in each of them."""

from abc import ABC, abstractmethod
from pathlib import Path

import torch

from mm_rl.checkpoint.convert import hf_tensors
from mm_rl.checkpoint.formats import open_weights
from mm_rl.cluster.process import Address, WorkerProcess
from mm_rl.cluster.worker_group import WorkerGroup
from mm_rl.config.roles import RolloutConfig
from mm_rl.models.assets import initial_weights_folder
from mm_rl.sync.broadcast import WeightLink
from mm_rl.sync.folder import write_version
from mm_rl.workers.actor import ActorGroup, ActorWorker
from mm_rl.workers.rollout import RolloutGroup, RolloutWorker


class WeightSync(ABC):
    def update_weights(self, actor: ActorGroup, rollout: RolloutGroup) -> None:
        """Gives the engines the actor's weights and weight version. The actor must be between two updates."""
        self._transfer(actor.workers, rollout, actor.weight_version)
        rollout.weight_version = actor.weight_version

    @abstractmethod
    def _transfer(self, actor: WorkerGroup[ActorWorker], rollout: RolloutGroup, version: int) -> None: ...


class InProcessSync(WeightSync):
    """Colocated: each engine rank reads the stream of the actor's rank in its own process."""

    def _transfer(self, actor: WorkerGroup[ActorWorker], rollout: RolloutGroup, version: int) -> None:
        rollout.workers.call(_load_from_own_actor, version).result()


def _load_from_own_actor(worker: RolloutWorker, version: int) -> None:
    worker.load_weights(worker.process.worker(ActorWorker).hf_tensors(), version)


class BroadcastSync(WeightSync):
    """Disaggregated: the actor's first rank broadcasts to all engine ranks, in a process group of their own."""

    def __init__(self, actor: ActorGroup, rollout: RolloutGroup) -> None:
        senders, receivers = (WorkerGroup[WorkerProcess](own.workers.processes) for own in (actor, rollout))
        (address,), size = senders.call_on([0], WorkerProcess.listen).result(), 1 + len(receivers.ranks)
        receivers.call(WorkerProcess.listen).result()
        joining = receivers.call_each(_join_link, [(address, 1 + rank, size) for rank in receivers.ranks])
        senders.call_on([0], _join_link, address, 0, size).result(starting=True, together_with=joining)

    def _transfer(self, actor: WorkerGroup[ActorWorker], rollout: RolloutGroup, version: int) -> None:
        actor.call(_send).result(together_with=rollout.workers.call(_receive, version))


def _join_link(process: WorkerProcess, first: Address, rank: int, size: int) -> None:
    store = process.meet(first, rank, size)
    process.workers[WeightLink] = WeightLink(store, f"weights{first[1]}", rank, size, process.platform, process.timeout)


def _send(worker: ActorWorker) -> None:
    bucket_bytes = worker.config.sync_bucket_bytes
    worker.export_from_first_rank(lambda tensors: worker.process.worker(WeightLink).send(tensors, bucket_bytes))


def _receive(worker: RolloutWorker, version: int) -> None:
    dtype = torch.bfloat16 if worker.config.model.bf16 else torch.float32
    worker.load_weights(worker.process.worker(WeightLink).receive(dtype), version)


class FolderSync(WeightSync):
    """External servers: the actor's first rank writes a folder, which every server then loads."""

    def _transfer(self, actor: WorkerGroup[ActorWorker], rollout: RolloutGroup, version: int) -> None:
        folder = actor.call(_write_folder, rollout.config, version).result()[0]
        rollout.workers.call(_load_folder, folder, version).result()


def _write_folder(worker: ActorWorker, config: RolloutConfig, version: int) -> Path:
    return worker.export_from_first_rank(lambda tensors: write_version(tensors, config, worker.assets, version))


def _load_folder(worker: RolloutWorker, folder: Path, version: int) -> None:
    worker.servers.load_folder(folder, version)


def load_initial_weights(worker: RolloutWorker) -> None:
    """Loads the recipe's weights from disk, for an evaluation, which has no actor."""
    model = worker.assets.architecture
    worker.load_weights(hf_tensors(open_weights(initial_weights_folder(worker.config.model), model), model), version=0)
