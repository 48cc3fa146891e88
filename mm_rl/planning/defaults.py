"""The token budgets and the offloads that a recipe leaves out, chosen from the devices' free memory."""

import bisect
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from mm_rl.batching.mini_batches import Splitter
from mm_rl.config.resuming import needs_other_memory
from mm_rl.config.schema import Changes, Config, Purpose
from mm_rl.config.settings.run import Planned
from mm_rl.models.architecture import Architecture
from mm_rl.planning.fullest import groups_of_rank, passes_of, shape_of
from mm_rl.planning.memory import (
    GIB,
    PREFERRED_SHARE,
    engine_phases,
    fullest_state,
    gib,
    passes_by_stage,
    rollout_room,
    tensor_room,
)

_PURPOSES: tuple[Purpose, ...] = ("update", "logprob", "reference")
_BUDGETS = ("token_budgets", *(f"{purpose}_tokens" for purpose in _PURPOSES))
_OFFLOADS = ("offload_gradients", "offload_parameters", "offload_optimizer")
_BUDGET_STEP = 1024
# A rank's matrix products are at full speed well below this.
_MOST_TOKENS = 32 * 1024
# A pipeline idles for the time of one micro-batch per further stage.
_MICRO_BATCHES_PER_STAGE = 8
# What stays during rollout leaves this much of the device free, beside the reserve.
_SPARE_SHARE = 0.03


def memory_in_use(config: Config, used: Sequence[int]) -> int:
    """What other processes hold on the fullest of the actor's devices, which are the first visible ones.

    It is rounded down to whole GiB, so that idle devices always give the same choice. A size in the recipe is all free.
    """
    return 0 if config.run.device_gib else max(used[: config.layout.ranks], default=0) // GIB * GIB


def choose_defaults(config: Config, model: Architecture, device: int | None, in_use: int = 0) -> Config:
    """Chooses budgets and offloads. Without a device's size, or if nothing better fits, the keys' defaults stay."""
    if not device or not config.placement.actor:
        return config
    changes: Changes = {}
    if config.batch.model_fields_set.isdisjoint({*_BUDGETS, "longest_samples_per_pass"}):
        changes |= _budgets(config, model, device - in_use)
    if config.placement.colocated:
        changes |= _offloads(config, model, device, device - in_use)
    keys = tuple(getattr(config, group).key_of(field) for group, field in changes)
    return config.changed(changes).model_copy(update={"planned": Planned(keys=keys, device_memory=device)})


def repeat_choice(config: Config, saved: Mapping[str, Any], then: Planned | None) -> Config:
    """For a resume: the checkpoint's values, unless the devices or the memory that the recipe needs have changed.

    `then` is None in the checkpoint of a release that chose nothing. Its values are repeated on any device.
    """
    now = config.planned
    if then and (then.device_memory != now.device_memory or not set(now.keys) <= set(then.keys)):
        return config
    if needs_other_memory(config, saved):
        return config
    fields = [*(("batch", f) for f in (*_BUDGETS, "longest_samples_per_pass")), *(("engine", f) for f in _OFFLOADS)]
    keys = {(group, field): getattr(config, group).key_of(field) for group, field in fields}
    return config.changed({name: saved[key] for name, key in keys.items() if key in now.keys and key in saved})


def enlarged_passes(config: Config) -> list[Purpose]:
    """The passes for which the planner chose more than the least budget, which the device must therefore confirm."""
    chosen = config.batch.token_budgets and config.planned.chose(config.batch.key_of("token_budgets"))
    return [one for one in passes_of(config) if chosen and config.token_budget(one) > config.longest_sample]


def kept_on_device(config: Config) -> list[str]:
    """The offload settings that the planner turned off."""
    engine = config.engine
    return [field for field in _OFFLOADS if config.planned.chose(engine.key_of(field)) and not getattr(engine, field)]


def further_offload(config: Config, model: Architecture, missing: int) -> str:
    """The key of the cheapest kept part that frees `missing` bytes, or else of the largest."""
    state = fullest_state(config, model)
    sizes = dict(zip(_OFFLOADS, (state.gradients, state.weights, state.optimizer), strict=True))
    kept = kept_on_device(config)
    return config.engine.key_of(max(kept, key=lambda field: min(sizes[field], missing)))


def describe_choice(config: Config) -> str:
    """One sentence, for a recipe in which the planner chose anything."""
    parts = []
    if config.planned.chose(config.batch.key_of("token_budgets")):
        parts += [f"{config.token_budget(purpose):,} tokens per {purpose} pass" for purpose in passes_of(config)[::-1]]
    if any(config.planned.chose(config.engine.key_of(field)) for field in _OFFLOADS):
        leaving = [field.removeprefix("offload_") for field in _OFFLOADS if getattr(config.engine, field)]
        parts.append(f"offload of {' and '.join(leaving)}" if leaving else "no offload")
    return f"for devices of {gib(config.planned.device_memory or 0)}: {', '.join(parts)}"


def _budgets(config: Config, model: Architecture, free: int) -> Changes:
    budgets = {purpose: _largest_budget(config, model, free, purpose) for purpose in passes_of(config)}
    # A forward pass that only validation runs needs less than a training pass.
    tokens: Changes = {("batch", f"{one}_tokens"): budgets.get(one, budgets["update"]) for one in _PURPOSES}
    return {("batch", "token_budgets"): True, ("batch", "longest_samples_per_pass"): 1} | tokens


def _largest_budget(config: Config, model: Architecture, free: int, purpose: Purpose) -> int:
    least, layout = config.longest_sample, config.layout
    prompts, per_prompt = groups_of_rank(config, purpose)
    prompt, response = config.data.max_prompt_tokens, config.sampling.max_tokens
    group = Splitter(model.decoder, share_prompt=True).cost(
        shape_of(prompt, [response] * per_prompt), range(per_prompt)
    )
    most = min(_MOST_TOKENS * layout.cp, math.ceil(prompts * group))
    if layout.pp > 1:
        usual = prompts * (prompt + per_prompt * response // 4)
        most = min(most, usual // (_MICRO_BATCHES_PER_STAGE * (layout.pp - 1)))
    steps = range(_BUDGET_STEP, most, _BUDGET_STEP)
    candidates = [least, *(budget for budget in (*steps, most) if budget > least)]
    room = tensor_room(config, free) * PREFERRED_SHARE

    def too_large(budget: int) -> bool:
        trial = config.changed({("batch", "token_budgets"): True, ("batch", f"{purpose}_tokens"): budget})
        return any(usage.total > room for usage in passes_by_stage(trial, model, purpose))

    return candidates[bisect.bisect_left(candidates, True, lo=1, key=too_large) - 1]


def _offloads(config: Config, model: Architecture, device: int, free: int) -> Changes:
    """The offloads that fit and copy the fewest bytes, then the fewest parts. Gradients are freed, not copied."""
    fields = [field for field in _OFFLOADS if field not in config.engine.model_fields_set]
    state = fullest_state(config, model)
    copied = {"offload_gradients": 1, "offload_parameters": state.weights, "offload_optimizer": state.optimizer}

    def changes(leaving: tuple[str, ...]) -> Changes:
        return {("engine", field): field in leaving for field in fields}

    def fits(leaving: tuple[str, ...]) -> bool:
        phases = engine_phases(config.changed(changes(leaving)), model, device)
        rooms = {"sync": tensor_room(config, free), "rollout": rollout_room(config, free)}
        return all(usage.total <= rooms[name] - _SPARE_SHARE * device for name, usage in phases.items())

    subsets = (subset for size in range(len(fields) + 1) for subset in itertools.combinations(fields, size))
    cheapest_first = sorted(subsets, key=lambda leaving: sum(copied[field] for field in leaving))
    return changes(next(filter(fits, cheapest_first), tuple(fields)))
