"""Searching the parallel sizes, recompute, budgets and offloads, none of which alters what a run learns.

`settle_layout` fills in what a recipe with `auto_layout` leaves out. `nearest_fit` and `least_devices` propose
overrides for a recipe that does not fit.
"""

import contextlib
import itertools
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from mm_rl.config.schema import Changes, Config
from mm_rl.errors import InputError
from mm_rl.models.architecture import Architecture
from mm_rl.models.lora import adapted_modules
from mm_rl.planning.auxiliary import auxiliary_views
from mm_rl.planning.layout import check_tensor_parallel, heads_of_rank
from mm_rl.planning.memory import (
    GIB,
    PREFERRED_SHARE,
    cache_per_sample,
    device_phases,
    device_size,
    engine_phases,
    gib,
    least_state,
    shortages,
    trainer_fits,
    training_phases,
)

# Tensor and context parallelism stay inside a node.
_NODE_SIZES = (1, 2, 4, 8)
_STAGES = (1, 2, 3, 4, 6, 8, 16)
_HOST_SHARES = (0.25, 0.5, 0.75, 1.0)
ASSUMED_DEVICE = 64 * GIB
# Few responses reach the limit, and those of a group share their prompt.
_USUAL_SHARE_OF_LONGEST = 1 / 4
# Above one node, devices come by the node.
_DEVICE_COUNTS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512)


@dataclass(frozen=True)
class Option:
    distance: float
    """A guess at the cost in speed, by which the options are ranked. Halving or doubling the TP size is 2."""
    changes: Changes


KEEP = Option(0, {})


def by_distance(axes: Iterable[list[Option]]) -> Iterator[Changes]:
    for options in sorted(itertools.product(*axes), key=lambda options: sum(option.distance for option in options)):
        yield {name: value for option in options for name, value in option.changes.items()}


def switch(config: Config, distance: float, changes: Changes) -> list[Option]:
    is_on = all(getattr(getattr(config, group), field) == value for (group, field), value in changes.items())
    return [KEEP] if is_on else [KEEP, Option(distance, changes)]


def full_recompute(config: Config) -> list[Option]:
    recompute = {"recompute": "full", "recompute_method": "uniform", "recompute_layers": 1}
    return switch(config, 2.5, {("model", field): value for field, value in recompute.items()})


def optimizer_on_host(config: Config) -> list[Option]:
    """Each greater share of the optimizer on the host. These are tried only where nothing else fits."""
    return [
        Option(2 * share, {("optimizer", "on_host"): True, ("optimizer", "host_fraction"): share})
        for share in _HOST_SHARES
        if share > config.optimizer.host_share
    ]


def _doublings(size: int, present: int) -> float:
    return abs(math.log2(size / present))


def _tp_sizes(model: Architecture, present: int) -> Iterator[int]:
    for tp in sorted({*_NODE_SIZES, present}):
        with contextlib.suppress(InputError):
            check_tensor_parallel(model, tp, "")
            yield tp


def _can_pipeline(config: Config, model: Architecture) -> bool:
    try:
        adapted_modules(model, config.lora, config.model, stages=2)
    except InputError:
        return False
    return True


def trainer_layouts(config: Config, model: Architecture, ranks: int) -> list[Option]:
    """Every split over so many ranks that the actor, the critic and the teachers allow."""
    layout, options = config.layout, []
    models = [model, *(view.model for view in auxiliary_views(config, model))]
    experts = [one.decoder.experts.count for one in models if one.decoder.experts]
    tp_sizes = sorted(set.intersection(*(set(_tp_sizes(one, layout.tp)) for one in models)))
    stages = sorted({*_STAGES, layout.pp}) if _can_pipeline(config, model) else [layout.pp]
    for tp, pp, cp in itertools.product(tp_sizes, stages, sorted({*_NODE_SIZES, layout.cp})):
        heads = math.gcd(*(count for one in models for count in heads_of_rank(one, tp).values()))
        if ranks % (tp * pp * cp) or any(pp > one.decoder.layers for one in models) or heads % cp:
            continue
        sizes: Changes = {("layout", "tp"): tp, ("layout", "pp"): pp, ("layout", "cp"): cp}
        if pp != layout.pp:
            sizes |= {("layout", "stage_layers"): None, ("model", "recompute_layers"): 1}
        distance = 2 * _doublings(tp, layout.tp) + 3 * _doublings(pp, layout.pp) + 2.75 * _doublings(cp, layout.cp)
        largest_ep = math.gcd(*experts, ranks // pp) if experts else 1
        for ep in (size for size in range(1, largest_ep + 1) if largest_ep % size == 0):
            own, far = sizes | {("layout", "ep"): ep}, distance + 0.25 * _doublings(ep, layout.ep)
            if tp == 1 or layout.sequence_parallel or not experts:
                options.append(Option(far, own))
            if tp > 1 and not layout.sequence_parallel:
                options.append(Option(far + 0.5, own | {("layout", "sequence_parallel"): True}))
    return options


def engine_layouts(config: Config, model: Architecture, ranks: int) -> list[Option]:
    layout, experts, options = config.layout, model.decoder.experts, []
    for tp in _tp_sizes(model, layout.engine_tp):
        ep = tp if layout.engine_ep > 1 else 1
        if ranks % tp == 0 and not (experts and (experts.count if ep > 1 else experts.ffn) % tp):
            sizes: Changes = {("layout", "engine_tp"): tp, ("layout", "engine_ep"): ep}
            options.append(Option(2 * _doublings(tp, layout.engine_tp), sizes))
    return options


def settle_layout(config: Config, model: Architecture, device_bytes: int | None) -> Config:
    """The cheapest layout that fits, or else the one that comes closest. What the recipe gives stays as it is.

    `device_memory_gib` wins over `device_bytes`. Where the given sizes suit no layout, `check_layout` will say why.
    """
    if not config.layout.automatic:
        return config
    device = round(config.run.device_gib * GIB) if config.run.device_gib else device_bytes or ASSUMED_DEVICE
    tried: list[Config] = []
    for optimizers in ([KEEP], _allowed(config, optimizer_on_host(config))):
        candidates = _trainer_candidates(config, model, optimizers) if config.placement.actor else [config]
        if found := _first_fit(candidates, model, device):
            return found
        tried = tried or candidates

    def peak(candidate: Config) -> int:
        return max((usage.total for usage in training_phases(candidate, model).values()), default=0)

    return _with_engine(min(tried, key=peak, default=config), model, device)


def _first_fit(candidates: list[Config], model: Architecture, device: int) -> Config | None:
    for room in (round(device * PREFERRED_SHARE), device):
        for candidate in candidates:
            if candidate.placement.actor and not trainer_fits(candidate, model, room):
                continue
            whole = _with_engine(candidate, model, device)
            if not shortages(whole, model, engine_phases(whole, model, device), device):
                return whole
    return None


def _allowed(config: Config, options: list[Option]) -> list[Option]:
    """The options that change nothing that the recipe or its model file has set."""

    def keeps(group: str, field: str, value: object) -> bool:
        settings = getattr(config, group)
        # A size that is null is left out, but null also says: no recompute.
        given = field in settings.model_fields_set or (field == "recompute" and settings.key_of(field) in config.given)
        return not given or getattr(settings, field) == value

    return [option for option in options if all(keeps(*name, value) for name, value in option.changes.items())]


def _trainer_candidates(config: Config, model: Architecture, optimizers: list[Option]) -> list[Config]:
    layout = config.layout
    if layout.stage_layers and "pp" not in layout.model_fields_set:
        config = config.changed({("layout", "pp"): len(layout.stage_layers)})
    options = _allowed(config, trainer_layouts(config, model, layout.ranks))
    axes = ([_with_idle_ranks(config, sizes) for sizes in options], _allowed(config, full_recompute(config)))
    return [config.changed(changes) for changes in by_distance((*axes, optimizers))]


def _with_idle_ranks(config: Config, sizes: Option) -> Option:
    """Adds a penalty for DP ranks without a sample, since idling costs more than splitting the model."""
    samples = config.groups_per_step * config.samples_per_group
    return Option(sizes.distance + 3 * max(config.changed(sizes.changes).layout.dp / samples - 1, 0), sizes.changes)


def _with_engine(config: Config, model: Architecture, device: int) -> Config:
    """The most replicas whose caches hold the responses in progress; failing that, the most cache."""
    if not config.placement.engine_ranks:
        return config
    ranks, requested = config.placement.engine_ranks, config.batch.prompts_per_round * config.samples_per_group

    def merit(changes: Changes) -> tuple[bool, float, int]:
        candidate = config.changed(changes)
        phases, tp = engine_phases(candidate, model, device), candidate.layout.engine_tp
        if shortages(candidate, model, phases, device):
            return False, 0, tp
        cached = phases["rollout"].kv_cache / cache_per_sample(candidate, model)
        wanted = min(requested * tp / ranks, config.engine.max_sequences) * _USUAL_SHARE_OF_LONGEST
        return True, min(cached / wanted, 1), -tp

    options = _allowed(config, engine_layouts(config, model, ranks)) or [KEEP]
    return config.changed(max((sizes.changes for sizes in options), key=merit))


def nearest_fit(config: Config, model: Architecture, device: int) -> list[str] | None:
    """Overrides with which the recipe fits, on its own devices if it can; None where no count is enough."""
    own = config.layout.ranks
    more = ((count, [KEEP]) for count in _DEVICE_COUNTS if count > own)
    for ranks, optimizers in ((own, [KEEP]), (own, optimizer_on_host(config) or [KEEP]), *more):
        if (changes := _fit_on(config, model, device, ranks, optimizers, least=False)) is not None:
            return _overrides(config, changes)
    return None


def least_devices(config: Config, model: Architecture, device: int) -> tuple[int, list[str]] | None:
    """The least count of devices that fits, including any rollout ranks, and the overrides for it."""
    for ranks in sorted({*_DEVICE_COUNTS, config.layout.ranks}):
        if (changes := _fit_on(config, model, device, ranks, [KEEP], least=True)) is not None:
            apart = config.changed(changes).placement.rollout_only_ranks
            return ranks + apart, _overrides(config, changes)
    return None


def _fit_on(
    config: Config, model: Architecture, device: int, ranks: int, optimizers: list[Option], least: bool
) -> Changes | None:
    count: Changes = {("layout", "ranks"): ranks}
    if not config.placement.actor:
        own: Changes = {} if config.disaggregation.colocated else {("layout", "rollout_ranks"): ranks}
        return _engine_fit(config, model, device, count | own, [ranks])
    if least_state(config.changed(optimizers[-1].changes), model) > ranks * device:
        return None
    engine_counts = [ranks]
    if config.placement.rollout_only_ranks:
        present = config.layout.engine_ranks
        engine_counts = sorted(own for own in {*_DEVICE_COUNTS, present} if least or own >= present)
    for trainer in by_distance((*_trainer_options(config, model, ranks), optimizers)):
        if trainer_fits(config.changed(count | trainer), model, device):
            whole = _engine_fit(config, model, device, count | trainer, engine_counts)
            # On devices of its own, an engine that does not fit is no fault of the trainer's layout.
            if whole is not None or config.placement.rollout_only_ranks:
                return whole
    return None


def _engine_fit(config: Config, model: Architecture, device: int, base: Changes, counts: list[int]) -> Changes | None:
    for ranks in counts:
        own = base | ({("layout", "rollout_ranks"): ranks} if config.placement.rollout_only_ranks else {})
        for engine in by_distance(_engine_options(config, model, ranks)):
            whole = config.changed(own | engine)
            if not shortages(whole, model, engine_phases(whole, model, device), device):
                return own | engine
    return None


def _trainer_options(config: Config, model: Architecture, ranks: int) -> Iterator[list[Option]]:
    yield trainer_layouts(config, model, ranks)
    yield full_recompute(config)
    yield switch(config, 0.25, {("optimizer", "distributed"): True})
    yield list(_smaller_budgets(config))


def _smaller_budgets(config: Config) -> Iterator[Option]:
    yield KEEP
    batch = config.batch
    if batch.token_budgets:
        fields = ["update_tokens", "logprob_tokens", *(["reference_tokens"] if config.has_frozen_pass else [])]
        least = config.longest_sample
    else:
        fields, least = ["longest_samples_per_pass"], 1
    limit, halvings = max(getattr(batch, field) for field in fields), 0
    while limit > least:
        limit, halvings = max(limit // 2, least), halvings + 1
        yield Option(1.25 * halvings, {("batch", field): min(getattr(batch, field), limit) for field in fields})


def _engine_options(config: Config, model: Architecture, ranks: int) -> Iterator[list[Option]]:
    if not config.placement.engine_ranks:
        return
    yield engine_layouts(config, model, ranks)
    for part in ("gradients", "optimizer", "parameters") if config.placement.colocated else ():
        yield switch(config, 0.5, {("engine", f"offload_{part}"): True})
    share = config.engine.memory_share
    yield [Option(10 * abs(other - share), {("engine", "memory_share"): other}) for other in sorted({share, 0.8, 0.9})]


def _overrides(config: Config, changes: Changes) -> list[str]:
    overrides = []
    for (group, field), value in changes.items():
        settings = getattr(config, group)
        # A model file may hold a split for the new number of stages, which was not the one planned.
        if value != getattr(settings, field) or (field == "stage_layers" and config.model.file):
            overrides.append(f"{settings.key_of(field)}={value if isinstance(value, str) else json.dumps(value)}")
    return overrides


def device_warnings(config: Config, model: Architecture, reported: Sequence[int]) -> Iterator[str]:
    """A plan is an estimate, so a recipe that does not fit the devices gets a warning and still runs."""
    device = device_size(config, reported)
    if device and (reasons := shortages(config, model, device_phases(config, model, device), device)):
        overrides = nearest_fit(config, model, device)
        advice = f"It fits with: {' '.join(overrides)}" if overrides else "No layout fits: see `mm-rl plan`."
        yield f"By the plan, this recipe does not fit devices of {gib(device)}: {'; '.join(reasons)}. {advice}"
