"""Started workers that tests share, since importing the stack takes longer than most tests."""

import contextlib
import gc
import os
import sys
from pathlib import Path

import pytest

from mm_rl.cluster.environment import worker_environment
from mm_rl.cluster.ray_cluster import ray_cluster
from mm_rl.cluster.worker_group import WorkerGroup
from mm_rl.platform.detect import current_platform

TESTS = str(Path(__file__).parents[1])


def skip_without_devices(ranks):
    """Also for tests that start their own run."""
    if (present := current_platform().device_count()) is not None and present < ranks:
        pytest.skip(f"needs {ranks} devices, and there are {present}")


def _has_engine(worker):
    return hasattr(worker, "engine")


class SharedWorkers:
    def __init__(self, log_folder, **variables):
        self._log_folder, self._variables, self._groups = log_folder, variables, {}
        self._cluster = contextlib.ExitStack()

    def start_ray(self):
        self._cluster.enter_context(ray_cluster())

    def of(self, config, beside=None):
        """Configured workers. vLLM keeps its process groups, so each engine TP size has its own."""
        key = config.layout.ranks, config.layout.engine_tp
        if beside is not None and self._groups.get(key) is beside:
            key = (*key, "rollout")
        skip_without_devices(config.layout.ranks)
        # vLLM allows one sleeping engine per process.
        if current_platform().engine_sleeps and key in self._groups and self._groups[key].run_on([0], _has_engine)[0]:
            self.discard()
        if key not in self._groups:
            # On an accelerator a group holds its devices.
            if current_platform().ray_resource and beside is None:
                self.discard()
            self.start_ray()
            path = os.pathsep.join(filter(None, [TESTS, os.environ.get("PYTHONPATH")]))
            environment = worker_environment(config, current_platform(), print) | {"PYTHONPATH": path} | self._variables
            self._groups[key] = WorkerGroup(config, environment, self._log_folder / "x".join(map(str, key))).__enter__()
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
    # Else the next engine would share the last one's rotary tables, and fill them with its dummy weights.
    if rotary := sys.modules.get("vllm.model_executor.layers.rotary_embedding"):
        rotary._ROPE_DICT.clear()
    if hasattr(worker, "engine"):
        worker.engine._runner.shutdown()
        # vLLM makes its groups once, and that of the experts only if its first model has any.
        groups = sys.modules["vllm.distributed.parallel_state"]
        groups._EP = groups._EP or groups._TP
    if hasattr(worker, "served"):
        vars(worker).pop("served").close()
    # Methods among the attributes are a test's replacements.
    for name in [name for name in vars(worker) if name in ("engine", "replica") or hasattr(type(worker), name)]:
        if not name.startswith("_"):
            delattr(worker, name)
    _end_megatrons_groups()
    gc.collect()


def _end_megatrons_groups():
    """Megatron only forgets its process groups, and the threads of hundreds of them slow the whole machine."""
    import torch.distributed as dist

    if state := sys.modules.get("megatron.core.parallel_state"):
        groups = state._global_process_group_list or []
        state.destroy_model_parallel()
        for group in groups:
            if group in dist.distributed_c10d._world.pg_map:
                dist.destroy_process_group(group)
