"""The nearest layout that fits a device, and the least devices. No change here alters what a run learns."""

import contextlib
import itertools
import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from mm_rl.config.schema import Config
from mm_rl.errors import InputError
from mm_rl.models.architecture import Architecture
from mm_rl.planning.layout import check_tensor_parallel
from mm_rl.planning.memory import engine_phases, shortages, training_phases

# Tensor parallelism stays inside a node, and above one node devices come by the node.
_TP_SIZES = (1, 2, 4, 8)
_STAGES = (1, 2, 3, 4, 6, 8, 16)
_DEVICE_COUNTS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512)

Changes = dict[tuple[str, str], object]
"""Values by group of settings and field."""


@dataclass(frozen=True)
class _Option:
    distance: float
    """A guess at the cost in speed, by which the options are ranked. Halving or doubling the TP size is 2."""
    changes: Changes


_KEEP = _Option(0, {})


def nearest_fit(config: Config, model: Architecture, device: int) -> list[str] | None:
    """Overrides with which the recipe fits, on its own devices if it can; None where no count is enough."""
    for ranks in (config.layout.ranks, *(count for count in _DEVICE_COUNTS if count > config.layout.ranks)):
        if (changes := _fit_on(config, model, device, ranks)) is not None:
            return _overrides(config, changes)
    return None


def least_devices(config: Config, model: Architecture, device: int) -> tuple[int, list[str]] | None:
    """For this model, precision and lengths: the count, and the overrides for it."""
    for ranks in sorted({*_DEVICE_COUNTS, config.layout.ranks}):
        if (changes := _fit_on(config, model, device, ranks)) is not None:
            return ranks, _overrides(config, changes)
    return None


def _fit_on(config: Config, model: Architecture, device: int, ranks: int) -> Changes | None:
    # Weights, gradients and optimizer alone take 16 bytes a parameter of the decoder.
    decoder = sum(weight.size for weight in model.weights if weight.name.startswith("text_decoder."))
    if 16 * decoder > ranks * device:
        return None
    count: Changes = {("layout", "ranks"): ranks}
    for trainer in _by_distance(_trainer_options(config, model, ranks)):
        candidate = _changed(config, count | trainer)
        if shortages(candidate, model, training_phases(candidate, model), device):
            continue
        for engine in _by_distance(_engine_options(config, model, ranks)):
            whole = _changed(candidate, engine)
            if not shortages(whole, model, engine_phases(whole, model, device), device):
                return count | trainer | engine
    return None


def _by_distance(axes: Iterable[list[_Option]]) -> Iterator[Changes]:
    for options in sorted(itertools.product(*axes), key=lambda options: sum(option.distance for option in options)):
        yield {name: value for option in options for name, value in option.changes.items()}


def _doublings(size: int, present: int) -> float:
    return abs(math.log2(size / present))


def _tp_sizes(model: Architecture, present: int, copies_kv_heads: bool = False) -> Iterator[int]:
    for tp in sorted({*_TP_SIZES, present}):
        with contextlib.suppress(InputError):
            check_tensor_parallel(model, tp, "", copies_kv_heads)
            yield tp


def _trainer_options(config: Config, model: Architecture, ranks: int) -> Iterator[list[_Option]]:
    layout, cuts = config.layout, []
    for tp, pp in itertools.product(_tp_sizes(model, layout.tp), sorted({*_STAGES, layout.pp})):
        if ranks % (tp * pp) or pp > model.decoder.layers:
            continue
        cut: Changes = {("layout", "tp"): tp, ("layout", "pp"): pp}
        if pp != layout.pp:
            cut |= {("layout", "stage_layers"): None, ("model", "recompute_layers"): 1}
        distance = 2 * _doublings(tp, layout.tp) + 3 * _doublings(pp, layout.pp)
        cuts.append(_Option(distance, cut))
        if tp > 1 and not layout.sequence_parallel:
            cuts.append(_Option(distance + 0.5, cut | {("layout", "sequence_parallel"): True}))
    yield cuts
    recompute = {"recompute": "full", "recompute_method": "uniform", "recompute_layers": 1}
    yield _switch(config, 2.5, {("model", field): value for field, value in recompute.items()})
    yield _switch(config, 0.25, {("optimizer", "distributed"): True})
    yield list(_smaller_budgets(config))


def _smaller_budgets(config: Config) -> Iterator[_Option]:
    yield _KEEP
    batch = config.batch
    if batch.token_budgets:
        fields = ["update_tokens", "logprob_tokens", *(["reference_tokens"] if config.loss.kl_weight else [])]
        least = config.longest_sample
    else:
        fields, least = ["longest_samples_per_pass"], 1
    limit, halvings = max(getattr(batch, field) for field in fields), 0
    while limit > least:
        limit, halvings = max(limit // 2, least), halvings + 1
        yield _Option(1.25 * halvings, {("batch", field): min(getattr(batch, field), limit) for field in fields})


def _engine_options(config: Config, model: Architecture, ranks: int) -> Iterator[list[_Option]]:
    present, share = config.layout.engine_tp, config.engine.memory_share
    sizes = (tp for tp in _tp_sizes(model, present, copies_kv_heads=True) if ranks % tp == 0)
    yield [_Option(2 * _doublings(tp, present), {("layout", "engine_tp"): tp}) for tp in sizes]
    for part in ("gradients", "optimizer", "parameters"):
        yield _switch(config, 0.5, {("engine", f"offload_{part}"): True})
    shares = {share, 0.8, 0.9}
    yield [_Option(10 * abs(other - share), {("engine", "memory_share"): other}) for other in sorted(shares)]


def _switch(config: Config, distance: float, changes: Changes) -> list[_Option]:
    return [_KEEP] if _changed(config, changes) == config else [_KEEP, _Option(distance, changes)]


def _changed(config: Config, changes: Changes) -> Config:
    groups: dict[str, dict[str, object]] = {}
    for (group, field), value in changes.items():
        groups.setdefault(group, {})[field] = value
    return config.model_copy(update={name: getattr(config, name).model_copy(update=groups[name]) for name in groups})


def _overrides(config: Config, changes: Changes) -> list[str]:
    overrides = []
    for (group, field), value in changes.items():
        settings = getattr(config, group)
        # A model file may hold a split for the new number of stages, which was not the one planned.
        if value != getattr(settings, field) or (field == "stage_layers" and config.model.file):
            overrides.append(f"{settings.key_of(field)}={value if isinstance(value, str) else json.dumps(value)}")
    return overrides
