"""`auto_layout`: the parallel sizes and recompute that a recipe leaves out."""

from mm_rl.config.schema import Changes, Config
from mm_rl.models.architecture import Architecture
from mm_rl.planning.memory import (
    GIB,
    PREFERRED_SHARE,
    cache_per_sample,
    engine_phases,
    shortages,
    trainer_fits,
    training_phases,
)
from mm_rl.planning.options import (
    KEEP,
    Option,
    by_distance,
    engine_cuts,
    full_recompute,
    trainer_cuts,
)

ASSUMED_DEVICE = 64 * GIB
# Few responses reach the limit, and those of a group share their prompt.
_USUAL_SHARE_OF_LONGEST = 1 / 4


def settle_layout(config: Config, model: Architecture, device_bytes: int | None) -> Config:
    """The cheapest layout that fits, or else the one that comes closest. What the recipe gives stays as it is.

    `device_memory_gib` wins over `device_bytes`. Where the given sizes suit no layout, `check_layout` will say why.
    """
    if not config.layout.automatic:
        return config
    device = round(config.run.device_gib * GIB) if config.run.device_gib else device_bytes or ASSUMED_DEVICE
    candidates = _trainer_candidates(config, model) if config.placement.actor else [config]
    for room in (round(device * PREFERRED_SHARE), device):
        for candidate in candidates:
            if config.placement.actor and not trainer_fits(candidate, model, room):
                continue
            whole = _with_engine(candidate, model, device)
            if not shortages(whole, model, engine_phases(whole, model, device), device):
                return whole

    def peak(candidate: Config) -> int:
        return max((usage.total for usage in training_phases(candidate, model).values()), default=0)

    return _with_engine(min(candidates, key=peak, default=config), model, device)


def _allowed(config: Config, options: list[Option]) -> list[Option]:
    """Those that change nothing that the recipe or its model file has set."""

    def keeps(group: str, field: str, value: object) -> bool:
        settings = getattr(config, group)
        # A size that is null is left out, but null also says: no recompute.
        given = field in settings.model_fields_set or (field == "recompute" and settings.key_of(field) in config.given)
        return not given or getattr(settings, field) == value

    return [option for option in options if all(keeps(*name, value) for name, value in option.changes.items())]


def _trainer_candidates(config: Config, model: Architecture) -> list[Config]:
    layout = config.layout
    if layout.stage_layers and "pp" not in layout.model_fields_set:
        config = config.changed({("layout", "pp"): len(layout.stage_layers)})
    cuts = _allowed(config, trainer_cuts(config, model, layout.ranks))
    axes = ([_with_idle_ranks(config, cut) for cut in cuts], _allowed(config, full_recompute(config)))
    return [config.changed(changes) for changes in by_distance(axes)]


def _with_idle_ranks(config: Config, cut: Option) -> Option:
    """A DP rank without a sample does nothing, which costs more than splitting the model."""
    samples = config.groups_per_step * config.samples_per_group
    return Option(cut.distance + 3 * max(config.changed(cut.changes).layout.dp / samples - 1, 0), cut.changes)


def _with_engine(config: Config, model: Architecture, device: int) -> Config:
    """The most replicas whose caches hold the responses in progress; failing that, the most cache."""
    if not config.placement.engine_ranks:
        return config
    ranks, drawn = config.placement.engine_ranks, config.batch.prompts_per_round * config.samples_per_group

    def merit(changes: Changes) -> tuple[bool, float, int]:
        candidate = config.changed(changes)
        phases, tp = engine_phases(candidate, model, device), candidate.layout.engine_tp
        if shortages(candidate, model, phases, device):
            return False, 0, tp
        cached = phases["rollout"].kv_cache / cache_per_sample(candidate, model)
        wanted = min(drawn * tp / ranks, config.engine.max_sequences) * _USUAL_SHARE_OF_LONGEST
        return True, min(cached / wanted, 1), -tp

    cuts = _allowed(config, engine_cuts(config, model, ranks)) or [KEEP]
    return config.changed(max((cut.changes for cut in cuts), key=merit))
