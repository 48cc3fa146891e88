"""The ways in which the actor's weights reach the engines. The engine verifies what arrives in each of them."""

import collections
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

import torch

from mm_rl.checkpoint.convert import hf_tensors
from mm_rl.checkpoint.formats import open_weights
from mm_rl.cluster.process import Address, WorkerProcess
from mm_rl.cluster.worker_group import WorkerGroup
from mm_rl.config.roles import RolloutConfig
from mm_rl.config.settings.learning import LossSettings
from mm_rl.errors import SelfCheckError
from mm_rl.metrics import Metrics
from mm_rl.models.assets import initial_weights_folder
from mm_rl.rollout.messages import Sampled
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


def check_logprobs(actor: ActorGroup, rollout: RolloutGroup, groups: Sequence[Sampled]) -> Metrics:
    """Compares the engines with the actor on the groups of `rollout.probe`, where the batches' samples are stale."""
    if not groups:
        return {}
    if not (gap := actor.logprob_gap(groups)) <= (limit := rollout.config.mismatch_limit):
        raise SelfCheckError(
            f"After the sync of version {actor.weight_version}, engine and trainer disagree: their log-probs differ by "
            f"{gap:.3g} on average, over the limit of {limit:.3g} ({LossSettings.key_of('mismatch_limit')}). "
            "The engine holds the trainer's weights, but computes something else with them."
        )
    return {"rollout/sync_logprob_gap": gap}


class InProcessSync(WeightSync):
    """Colocated: each engine rank reads the stream of the actor's rank in its own process."""

    def _transfer(self, actor: WorkerGroup[ActorWorker], rollout: RolloutGroup, version: int) -> None:
        rollout.workers.call(_load_from_own_actor, version).result()


def _load_from_own_actor(worker: RolloutWorker, version: int) -> None:
    worker.load_weights(worker.process.worker(ActorWorker).hf_tensors(), version)


class BroadcastSync(WeightSync):
    """Disaggregated: each pipeline stage's first rank in turn broadcasts the stage's weights to all engine ranks."""

    def __init__(self, actor: ActorGroup, rollout: RolloutGroup) -> None:
        senders, receivers = (WorkerGroup[WorkerProcess](own.workers.processes) for own in (actor, rollout))
        for sender in actor.stage_first_ranks:
            (address,), size = senders.call_on([sender], WorkerProcess.listen).result(), 1 + len(receivers.ranks)
            receivers.call(WorkerProcess.listen).result()
            joining = receivers.call_each(_join_link, [(address, 1 + rank, size) for rank in receivers.ranks])
            senders.call_on([sender], _join_link, address, 0, size).result(starting=True, together_with=joining)

    def _transfer(self, actor: WorkerGroup[ActorWorker], rollout: RolloutGroup, version: int) -> None:
        actor.call(_send).result(together_with=rollout.workers.call(_receive, version))


class _Links(list[WeightLink]):
    """An engine rank's link to each stage, or a sender's own."""


def _join_link(process: WorkerProcess, first: Address, rank: int, size: int) -> None:
    store, name = process.meet(first, rank, size), f"weights_{first[0]}_{first[1]}"
    link = WeightLink(store, name, rank, size, process.platform, process.timeout)
    process.workers.setdefault(_Links, _Links()).append(link)


def _send(worker: ActorWorker) -> None:
    tensors = worker.hf_tensors(own_stage=True)
    if links := worker.process.workers.get(_Links):
        links[0].send(tensors, worker.config.sync_bucket_bytes)
    else:
        collections.deque(tensors, maxlen=0)


def _receive(worker: RolloutWorker, version: int) -> None:
    dtype = torch.bfloat16 if worker.config.model.bf16 else torch.float32
    worker.load_weights((pair for link in worker.process.worker(_Links) for pair in link.receive(dtype)), version)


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
