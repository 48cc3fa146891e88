"""The rollout: its worker on each rank, and the driver's handle on all of them."""

from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal

import ray
from torch import Tensor

from mm_rl.cluster.process import WorkerProcess
from mm_rl.cluster.worker_group import Pending, WorkerGroup
from mm_rl.config.roles import RolloutConfig
from mm_rl.data.dataset import open_dataset
from mm_rl.metrics import Metrics
from mm_rl.models.assets import find_assets, load_prompt_encoder
from mm_rl.rollout.messages import GroupRequest, Sampled, StepInput, StepOutput
from mm_rl.rollout.replica import Generator, Replica

if TYPE_CHECKING:
    from mm_rl.rollout.engine import Engine
    from mm_rl.rollout.served.engine import ServedEngine

WakeTag = Literal["weights", "kv_cache"]


class RolloutWorker:
    engine: "Engine"
    servers: "ServedEngine"
    """Set in place of `engine` when the recipe names external servers."""

    def __init__(self, process: WorkerProcess, config: RolloutConfig, tools: Sequence[dict[str, Any]]) -> None:
        """Leaves the engine awake and without weights. `tools` are the schemas that prompts describe."""
        self.process, self.config, self._platform, self._memory = process, config, process.platform, process.memory
        self.assets = assets = find_assets(config.model, weights_may_be_absent=True)
        encoder = load_prompt_encoder(config.model, config.data, assets, tools)
        self._platform.configure(deterministic=config.deterministic)
        if config.model.bf16:
            self._platform.prepare_bf16()
        self._dataset = open_dataset(config.data, encoder.tokenizer)
        self._memory.enter("engine weights")
        self._memory.enter("kv cache")
        generator: Generator
        if config.layout.served:
            from mm_rl.rollout.served.engine import ServedEngine

            generator = self.servers = ServedEngine(config, assets, encoder)
        else:
            with self._platform.building_engine():
                from mm_rl.rollout.engine import Engine

                generator = self.engine = Engine(config, assets, encoder, self._platform, process.info.ranks_on_node)
        # All ranks of a replica have the same results, so its first alone reports them.
        self._reports = process.info.rank % config.layout.ranks_per_replica == 0
        publish = ray.put if self._reports else lambda _: None
        self.replica = Replica(generator, self._dataset, encoder, config, publish)

    def data_sizes(self) -> tuple[list[int], list[int]]:
        """The rows of each data file, as this node sees them."""
        return self._dataset.training.sizes, self._dataset.validation.sizes

    def warnings(self) -> list[str]:
        return [] if self.config.layout.served else self.engine.warnings

    def wake(self, tag: WakeTag) -> None:
        self._memory.enter("engine weights" if tag == "weights" else "kv cache")
        self.engine.wake(tag)
        if tag == "kv_cache" and self._platform.engine_sleeps:
            # Dropped, since until now it counted the actor and the sleeping engine together.
            self._platform.take_peak_memory()

    def sleep(self) -> int:
        """Puts the engine to sleep, and returns the bytes that this freed."""
        self.engine.sleep()
        self._memory.leave("engine weights", "kv cache")
        self._memory.sleeping_bytes = self.engine.sleeping_bytes
        return self.engine.sleeping_bytes

    def load_weights(self, tensors: Iterable[tuple[str, Tensor]], version: int) -> None:
        self._memory.require("engine weights")
        self.engine.load_weights(tensors, version)

    def step(self, work: StepInput, steps: int) -> StepOutput:
        self._memory.require("engine weights", "kv cache")
        output = self.replica.advance(work, steps)
        return output if self._reports else StepOutput()

    def probe(self) -> list[Sampled]:
        """A few tokens under the weights that were just loaded, for the actor to compare."""
        self._memory.require("engine weights", "kv cache")
        move_to_front = None if self.config.layout.served else self.engine.move_to_front
        groups = self.replica.probe(self.process.info.rank, move_to_front)
        return groups if self._reports else []

    def end_batch(self, next_rows: Sequence[int], abort: bool) -> Metrics:
        if abort:
            self.replica.abort_all()
        self.replica.clock.pause()
        self.replica.load_ahead(next_rows)
        seconds = self.replica.timings.pop("timing/generate", 0.0)
        return {"timing/generate": seconds, "memory/rollout": self._platform.take_peak_memory()}


class RolloutGroup:
    def __init__(self, workers: WorkerGroup[RolloutWorker], config: RolloutConfig) -> None:
        self.workers, self.config = workers, config
        self.weight_version: int | None = None
        """The actor's version at the last sync."""

    def wake(self, tag: WakeTag) -> None:
        self.workers.call(RolloutWorker.wake, tag).result()

    def sleep(self) -> int:
        """Puts the engines to sleep, and returns the most bytes that a rank freed."""
        return max(self.workers.call(RolloutWorker.sleep).result())

    def step(self, work: StepInput, steps: int) -> Pending[StepOutput]:
        """Each replica takes its part of the work, and then runs so many engine steps."""
        return self.workers.call_each(RolloutWorker.step, [(own, steps) for own in work.by_rank(self.config.layout)])

    def step_replica(self, replica: int, work: StepInput, steps: int) -> Pending[StepOutput]:
        size = self.config.layout.ranks_per_replica
        return self.workers.call_on(range(replica * size, (replica + 1) * size), RolloutWorker.step, work, steps)

    def returning(self, calls: Collection[Pending[StepOutput]]) -> list[Pending[StepOutput]]:
        """Those of the replicas' calls whose results are due."""
        return Pending.returning(calls)

    def probe(self) -> list[Sampled]:
        return [group for own in self.workers.call(RolloutWorker.probe).result() for group in own]

    def end_batch(self, upcoming: Sequence[GroupRequest] = (), abort: bool = True) -> Metrics:
        """Aborts what is unfinished, unless it is to carry over, and starts loading the upcoming rows."""
        parts = StepInput(list(upcoming)).by_rank(self.config.layout)
        arguments = [([request.row for request in own.submit], abort) for own in parts]
        ranks = self.workers.call_each(RolloutWorker.end_batch, arguments).result()
        return {name: max(own[name] for own in ranks) for name in ranks[0]}
