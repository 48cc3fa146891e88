"""The nearest layout that fits a device, and the least devices. No change here alters what a run learns."""

import json
from collections.abc import Iterator

from mm_rl.config.schema import Changes, Config
from mm_rl.models.architecture import Architecture
from mm_rl.planning.memory import engine_phases, least_state, shortages, trainer_fits
from mm_rl.planning.options import (
    KEEP,
    Option,
    by_distance,
    engine_cuts,
    full_recompute,
    switch,
    trainer_cuts,
)

# Above one node, devices come by the node.
_DEVICE_COUNTS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512)


def nearest_fit(config: Config, model: Architecture, device: int) -> list[str] | None:
    """Overrides with which the recipe fits, on its own devices if it can; None where no count is enough."""
    for ranks in (config.layout.ranks, *(count for count in _DEVICE_COUNTS if count > config.layout.ranks)):
        if (changes := _fit_on(config, model, device, ranks, least=False)) is not None:
            return _overrides(config, changes)
    return None


def least_devices(config: Config, model: Architecture, device: int) -> tuple[int, list[str]] | None:
    """For this model, precision and lengths: the count, with any rollout ranks, and the overrides for it."""
    for ranks in sorted({*_DEVICE_COUNTS, config.layout.ranks}):
        if (changes := _fit_on(config, model, device, ranks, least=True)) is not None:
            apart = config.changed(changes).placement.rollout_only_ranks
            return ranks + apart, _overrides(config, changes)
    return None


def _fit_on(config: Config, model: Architecture, device: int, ranks: int, least: bool) -> Changes | None:
    count: Changes = {("layout", "ranks"): ranks}
    if not config.placement.actor:
        own: Changes = {} if config.disaggregation.colocated else {("layout", "rollout_ranks"): ranks}
        return _engine_fit(config, model, device, count | own, [ranks])
    if least_state(config, model) > ranks * device:
        return None
    engine_counts = [ranks]
    if config.placement.rollout_only_ranks:
        present = config.layout.engine_ranks
        engine_counts = sorted(own for own in {*_DEVICE_COUNTS, present} if least or own >= present)
    for trainer in by_distance(_trainer_options(config, model, ranks)):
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
    yield trainer_cuts(config, model, ranks)
    yield full_recompute(config)
    yield switch(config, 0.25, {("optimizer", "distributed"): True})
    yield list(_smaller_budgets(config))


def _smaller_budgets(config: Config) -> Iterator[Option]:
    yield KEEP
    batch = config.batch
    if batch.token_budgets:
        fields = ["update_tokens", "logprob_tokens", *(["reference_tokens"] if config.loss.needs_reference else [])]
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
    yield engine_cuts(config, model, ranks)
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
