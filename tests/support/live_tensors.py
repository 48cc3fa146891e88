"""The bytes of live tensors in the workers during a real update, to hold the planner against."""

import gc
import warnings
import weakref

import numpy as np
import ray
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from mm_rl.batching.mini_batches import plan_update
from mm_rl.config.roles import ActorConfig
from mm_rl.data.group import Group, GroupShape, Prompt, Response
from mm_rl.models.assets import find_assets
from mm_rl.workers.actor import ActorWorker
from support.material import recipe

_PROMPT, _RESPONSE, _SAMPLES, _GROUPS = 62, 82, 3, 8
_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.bmm.default, torch.ops.aten.addmm.default)


def measured_recipe(model_folder, **values):
    """Three mini-batches, for `_rollout`. The responses are made up, so the gap to the engine has no limit."""
    lengths = {"max_prompt_length": _PROMPT, "max_tokens": _RESPONSE, "n_samples_per_prompt": _SAMPLES}
    batches = {"global_batch_size": 3 * _GROUPS, "mini_batch_size": _GROUPS, "micro_batch_size": 2}
    return recipe(**{"load": model_folder, "bf16": True, "logprob_gap_limit": 1e9} | lengths | batches | values)


def _rollout(model):
    """Prompts are nearly all image. A frozen tower runs in the first pass that meets a group, so both the first
    training pass and the log-prob pass get a mini-batch of the shortest responses. The other has the longest."""
    chance, side = np.random.default_rng(0), model.patch * model.merge
    token_ids = np.array([20, *[model.image_token_id] * (_PROMPT - 2), 21], np.int32)
    prompt = Prompt(token_ids, (np.zeros((3, 6 * side, 10 * side), np.uint8),), ((1, _PROMPT - 2),))
    shape = (_GROUPS, _SAMPLES)
    lengths = np.concatenate([np.full(shape, length) for length in (1, _RESPONSE, 1)])

    def response(length):
        return Response(chance.integers(20, 200, length, np.int32), np.zeros(length, np.float32), np.ones(length, bool))

    return [Group(draw, prompt, tuple(map(response, own)), weight_version=0) for draw, own in enumerate(lengths)]


def measure_update(workers, config, groups=None):
    """For each rank, the most bytes in `state` (between passes) and in each phase."""
    model, group, ranks = find_assets(config.model).architecture, workers.of(config), range(config.layout.ranks)
    groups = groups or _rollout(model)
    # None is zero, since such a sample is skipped.
    advantages = [np.linspace(-1, 2.5, len(one.responses)) for one in groups]
    plans = plan_update(
        [GroupShape.of(one) for one in groups], advantages, ActorConfig.of(config), model.decoder, iteration=0
    )
    group.create_actor()
    return group.run_on(ranks, _build_and_update, plans, dict(enumerate(map(ray.put, groups))))


def _storages_now():
    gc.collect()
    with warnings.catch_warnings(action="ignore"):
        tensors = [thing for thing in gc.get_objects() if issubclass(type(thing), torch.Tensor)]
    return {id(storage): storage for storage in (tensor.untyped_storage() for tensor in tensors)}


class LiveBytes(TorchDispatchMode):
    """Counts each storage from the operator that returns it until it is freed. A kernel's own scratch is unseen."""

    def __init__(self, uncounted):
        super().__init__()
        self.live, self.phase, self.peaks, self._known = 0, "state", {}, set(uncounted)

    def count(self, storage):
        if id(storage) not in self._known:
            self._known.add(id(storage))
            self.live += storage.nbytes()
            weakref.finalize(storage, self._freed, id(storage), storage.nbytes())
            self.peaks[self.phase] = max(self.peaks.get(self.phase, 0), self.live)

    def _freed(self, identity, size):
        self._known.remove(identity)
        self.live -= size

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func in _PRODUCTS and args[0].dtype == torch.bfloat16:
            # Many times faster on a CPU without bf16 instructions. The result is the same tensor to the count.
            result = func(*(tensor.float() for tensor in args), **(kwargs or {})).bfloat16()
        else:
            result = func(*args, **(kwargs or {}))
        for tensor in result if isinstance(result, tuple | list) else [result]:
            if isinstance(tensor, torch.Tensor):
                self.count(tensor.untyped_storage())
        return result


def _build_and_update(process, plans, groups):
    worker = process.worker(ActorWorker)
    # What earlier work left in this process is held, so that its identities are not used again.
    leftovers = _storages_now()
    plan = plans[worker.build(None, False)]
    counter, optimizer = LiveBytes(leftovers), worker.actor.optimizer
    for storage in _storages_now().values():
        counter.count(storage)
    clear_gradients = optimizer.clear_gradients

    def begin_step():
        counter.phase = "update"
        clear_gradients()

    counter.phase, optimizer.clear_gradients = "logprob", begin_step
    with counter:
        worker.update(plan, groups, 0)
    return counter.peaks
