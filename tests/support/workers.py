"""Started worker processes that tests share, since importing the stack takes longer than most tests."""

import contextlib
import ctypes
import gc
import os
import sys
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import ray

from mm_rl.cluster.launcher import LAUNCHER, new_processes
from mm_rl.cluster.process import RankInfo, WorkerProcess
from mm_rl.cluster.ray_cluster import ray_cluster
from mm_rl.cluster.worker_group import Processes, WorkerGroup
from mm_rl.config.roles import ActorConfig, RolloutConfig
from mm_rl.driver.preflight import worker_environment
from mm_rl.driver.startup import process_specs
from mm_rl.models.assets import find_assets
from mm_rl.platform.detect import current_platform
from mm_rl.platform.memory_tracker import ACTOR_STATE, MemoryTracker
from mm_rl.workers.actor import ActorWorker
from mm_rl.workers.rollout import RolloutGroup, RolloutWorker
from mm_rl.workers.weight_sync import load_initial_weights

TESTS = str(Path(__file__).parents[1])
_MOST_RESIDENT_BYTES = 3 * 2**30


def skip_without_devices(ranks):
    """Also for tests that start their own run."""
    if (present := current_platform().device_count()) is not None and present < ranks:
        pytest.skip(f"needs {ranks} devices, and there are {present}")


def _with_shortcuts(process, function, *arguments):
    """Test functions get the process, with `actor` and `engine` set to those of its workers."""
    for kind, name in ((ActorWorker, "actor"), (RolloutWorker, "engine")):
        setattr(process, name, getattr(process.workers.get(kind), name, None))
    return function(process, *arguments)


class Watched(WorkerGroup):
    """Shows each call to `watch(method, rank, *arguments)` in the driver, before it is sent."""

    def __init__(self, processes, kind, watch):
        super().__init__(processes, kind)
        self._watch = watch

    def _send(self, rank, method, args, kwargs):
        self._watch(method, rank, *args)
        return super()._send(rank, method, args, kwargs)


class Ranks(WorkerGroup):
    """Started processes, with the steps of a run's start as single calls."""

    config = None
    after_start = None
    """Called once a run's last worker is built."""
    watchers = ()

    def run_on(self, ranks, function, *arguments):
        return self.call_on(ranks, _with_shortcuts, function, *arguments).result()

    def create(self, kind, *arguments):
        if kind is RolloutWorker:
            self.call(_inspect_models_in_process).result()
        super().create(kind, *arguments)
        if kind is RolloutWorker and self.after_start:
            self.after_start()
        return Watched(self.processes, kind, lambda *call: [watch(*call) for watch in self.watchers])

    def _settings(self, role):
        model = find_assets(self.config.model, weights_may_be_absent=True).architecture
        return role.of(self.config, model.decoder.experts is not None)

    def create_actor(self):
        self.actors = self.create(ActorWorker, self._settings(ActorConfig), ())

    def build_actor(self, checkpoint=None, load_optimizer=False):
        """Returns each rank's DP rank."""
        self.create_actor()
        return self.actors.call(ActorWorker.build, checkpoint, load_optimizer).result()

    def build_rollout(self):
        """Without an actor, the engine stays awake with the recipe's weights. With one, it is left asleep."""
        if self.actors:
            self.actors.call(ActorWorker.offload, ACTOR_STATE).result()
        settings = self._settings(RolloutConfig)
        self.rollout = RolloutGroup(self.create(RolloutWorker, settings, ()), settings)
        if self.actors:
            self.rollout.sleep()
            self.actors.call(ActorWorker.onload).result()
        else:
            self.rollout.workers.call(load_initial_weights).result()

    def emptied(self, config=None):
        self.call(_empty).result()
        self.config, self.actors, self.rollout, self.after_start = config, None, None, None
        return self


def sync_weights(process):
    """In a process with both workers: the engine loads its own actor's weights."""
    process.worker(RolloutWorker).load_weights(process.worker(ActorWorker).hf_tensors(), 0)


class SharedWorkers:
    """One pool of processes, of which each layout takes the first ones, and a disaggregated rollout the next."""

    def __init__(self, log_folder, environment=(), before_setup=lambda _: None):
        self._log_folder, self._environment, self._before_setup = log_folder, dict(environment), before_setup
        self._cluster, self._started = contextlib.ExitStack(), contextlib.ExitStack()
        self._handles, self._groups, self.last = [], {}, None
        self.watchers = []

    def start_ray(self):
        self._cluster.enter_context(ray_cluster())

    def of(self, config):
        """Empty processes for a recipe's actor, or for its engines where it has no actor."""
        environment = worker_environment(config, current_platform(), print)
        return self._lend(process_specs(config, environment, self._log_folder)[0]).emptied(config)

    @contextlib.contextmanager
    def lending(self, after_start=None):
        """Runs and evaluations in here borrow these processes. The actor's run `after_start` once all is built."""

        def launcher(spec):
            before, group = self.last, self._lend(spec).emptied()
            first = before if spec.log_folder.name == "rollout" else group
            group.after_start = after_start and (lambda: first.run_on(first.ranks, after_start))
            return contextlib.nullcontext(group)

        self.start_ray()
        token = LAUNCHER.set(launcher)
        try:
            yield
        finally:
            LAUNCHER.reset(token)

    def _lend(self, spec):
        # vLLM keeps its process groups, so another engine TP size needs new ones.
        shape, beside = (spec.ranks, spec.blocks[1]), spec.log_folder.name == "rollout"
        skip_without_devices(spec.ranks)
        # On an accelerator a group holds its devices, and vLLM allows one sleeping engine per process.
        if current_platform().ray_resource and not beside:
            self.discard()
        first = len(self.last.ranks) if beside else 0
        if (first, shape) not in self._groups:
            for other in [key for key in self._groups if not beside or key[0]]:
                self._groups.pop(other).call(_leave_process_group).result()
            self._groups[first, shape] = self._join(spec, first)
        self.last = self._groups[first, shape]
        self.last.watchers = self.watchers
        return self.last

    def _join(self, spec, first):
        """A new process group of the processes from the `first` on. Starts those that are missing."""
        self.start_ray()
        logs = self._log_folder / f"from_{first}"
        if (missing := first + spec.ranks - len(self._handles)) > 0:
            path = os.pathsep.join(filter(None, [TESTS, self._environment.get("PYTHONPATH"), os.getenv("PYTHONPATH")]))
            environment = spec.environment | self._environment | {"PYTHONPATH": path}
            blocks = spec.blocks if missing == spec.ranks else (1,)
            wanted = replace(spec, ranks=missing, blocks=blocks, environment=environment, log_folder=logs)
            new = self._started.enter_context(new_processes(wanted, self._before_setup))
            self._handles += new.processes.handles
            if missing == spec.ranks:
                return Ranks(new.processes)
            new.call(_leave_process_group).result()
        nodes = [ray.get_runtime_context().get_node_id()] * spec.ranks
        group = Ranks(Processes(self._handles[first : first + spec.ranks], nodes, logs, spec.timeout))
        infos = [(RankInfo(rank, spec.ranks, spec.ranks, str(Path.cwd()), str(logs)),) for rank in group.ranks]
        address = group.call_each(WorkerProcess.setup, infos).result()[0]
        group.call(WorkerProcess.join, address, spec.timeout + 300).result()
        return group

    def discard(self):
        """After a fault, some ranks may still wait in a collective."""
        self._started.close()
        self._handles, self._groups = [], {}

    def discard_if_grown(self):
        """Each engine leaves some memory behind, and the workers of two pytest processes would fill the machine."""
        for child in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                if child.memory_info().rss > _MOST_RESIDENT_BYTES:
                    return self.discard()

    def close(self):
        self.discard()
        self._cluster.close()


def _inspect_models_in_process(process):
    """vLLM starts an interpreter for each new architecture, lest it initialise CUDA. That takes ten seconds."""
    if registry := sys.modules.get("vllm.model_executor.models.registry"):
        registry._run_in_subprocess = lambda function: function()


def _empty(process):
    # Else the next engine would share the last one's rotary tables, and fill them with its dummy weights.
    if rotary := sys.modules.get("vllm.model_executor.layers.rotary_embedding"):
        rotary._ROPE_DICT.clear()
    rollout = process.workers.get(RolloutWorker)
    if hasattr(rollout, "engine"):
        rollout.engine._runner.shutdown()
        # vLLM makes its groups once, and that of the experts only if its first model has any.
        groups = sys.modules["vllm.distributed.parallel_state"]
        groups._EP = groups._EP or groups._TP
    if hasattr(rollout, "servers"):
        rollout.servers.close()
    process.workers, process.memory, process.actor, process.engine, rollout = {}, MemoryTracker(), None, None, None
    _end_megatrons_groups()
    gc.collect()
    # What is left is mostly the stack's modules, which would take each later collection half a second.
    gc.freeze()
    # A worker keeps its freed heap, which the next test's smaller model does not need.
    ctypes.CDLL(None).malloc_trim(0)


def _leave_process_group(process):
    import torch.distributed as dist

    _empty(process)
    if groups := sys.modules.get("vllm.distributed.parallel_state"):
        # `_empty` may have made it another name for the TP group, which must be destroyed only once.
        groups._EP = None if groups._EP is groups._TP else groups._EP
        groups.destroy_model_parallel()
        groups.destroy_distributed_environment()
        # Ranks share memory only where their groups have the same names, which vLLM numbers per process.
        groups._group_name_counter.clear()
    if dist.is_initialized():
        dist.destroy_process_group()


def _end_megatrons_groups():
    """Megatron only forgets its process groups, and the threads of hundreds of them slow the whole machine."""
    import torch.distributed as dist

    if state := sys.modules.get("megatron.core.parallel_state"):
        groups = state._global_process_group_list or []
        state.destroy_model_parallel()
        for group in groups:
            if group in dist.distributed_c10d._world.pg_map:
                dist.destroy_process_group(group)
