"""Started workers that tests share, since importing the stack takes longer than most tests."""

import contextlib
import gc
import os
from pathlib import Path

from mm_rl.cluster.environment import worker_environment
from mm_rl.cluster.ray_cluster import ray_cluster
from mm_rl.cluster.worker_group import WorkerGroup
from mm_rl.platform.detect import current_platform

TESTS = str(Path(__file__).parents[1])


class SharedWorkers:
    def __init__(self, log_folder):
        self._log_folder, self._groups = log_folder, {}
        self._cluster = contextlib.ExitStack()

    def start_ray(self):
        self._cluster.enter_context(ray_cluster())

    def of(self, config):
        """Configured workers. vLLM keeps its process groups, so each engine TP size has its own."""
        key = config.layout.ranks, config.layout.engine_tp
        if key not in self._groups:
            # On an accelerator a group holds its devices.
            if current_platform().ray_resource:
                self.discard()
            self.start_ray()
            path = os.pathsep.join(filter(None, [TESTS, os.environ.get("PYTHONPATH")]))
            environment = worker_environment(config, current_platform(), print) | {"PYTHONPATH": path}
            self._groups[key] = WorkerGroup(config, environment, self._log_folder / f"{key[0]}x{key[1]}").__enter__()
        group = self.last = self._groups[key]
        group.run_on(range(config.layout.ranks), _empty)
        group.call("configure", config)
        return group

    def discard(self):
        """After a fault, some ranks may still wait in a collective."""
        while self._groups:
            self._groups.popitem()[1].__exit__()

    def close(self):
        self.discard()
        self._cluster.close()


def _empty(worker):
    # Methods among the attributes are a test's replacements.
    for name in [name for name in vars(worker) if name in ("engine", "replica") or hasattr(type(worker), name)]:
        if not name.startswith("_"):
            delattr(worker, name)
    gc.collect()
