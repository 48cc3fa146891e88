"""A trainer, and engines on devices of their own."""

import contextlib
from collections.abc import Iterator

from mm_rl.cluster.worker_group import WorkerGroup
from mm_rl.reporting.metrics import Metrics, timed
from mm_rl.trainer.preflight import Inputs
from mm_rl.trainer.sampling import Sampling
from mm_rl.trainer.team import Helpers, Team


class SplitTeam(Team):
    def __init__(self, workers: WorkerGroup, engines: WorkerGroup, helpers: Helpers, inputs: Inputs) -> None:
        super().__init__(workers, helpers, inputs)
        self.engines = engines
        self.engine_version: int | None = None
        self._sampling: Sampling | None = None
        engines.call("configure", self._rollout_config, inputs.described_tools, starting=True)

    def build_engine(self) -> None:
        super().build_engine()
        if self._config.servers.addresses:
            return
        sender, size = self.workers.handles[0], 1 + len(self.engines.handles)
        self.peak_flops *= 1 + len(self.engines.handles) / len(self.workers.handles)
        (address,) = self.workers.wait([sender.open_rendezvous.remote()])
        self.engines.call("open_rendezvous")
        linking = self.engines.send_each("link", lambda rank: (address, 1 + rank, size))
        self.workers.wait_beside([sender.link.remote(address, 0, size)], self.engines, linking, starting=True)

    def sync(self, metrics: Metrics) -> None:
        """Give the engines the trainer's weights, which must be between two updates."""
        if self.engine_version == self.weight_version:
            return
        with timed(metrics, "resharding_to_infer"):
            sending = self.workers.send("send_weights")
            if self._config.servers.addresses:
                self.engines.call("receive_weights", self.weight_version, self.workers.wait(sending)[0])
            else:
                receiving = self.engines.send("receive_weights", self.weight_version, None)
                self.workers.wait_beside(sending, self.engines, receiving)
        self.engine_version = self.weight_version

    @contextlib.contextmanager
    def rollout(self, metrics: Metrics, carry_over: bool = False) -> Iterator[Sampling]:
        """With the weights of the last `sync`. What is carried over goes on in the next such turn."""
        sampling = self._sampling = self._sampling or self._new_sampling()
        with self._timed_rollout(metrics):
            yield sampling
            metrics.update(self._end_rollout(abort=False) if carry_over else self.drop_unfinished())

    def drop_unfinished(self) -> Metrics:
        if self._sampling is not None:
            self._sampling.finish()
            self._sampling = None
        return self._end_rollout(abort=True)
