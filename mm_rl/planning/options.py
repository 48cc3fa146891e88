"""Ways to change a recipe's machinery, and their ranking. None alters what a run learns."""

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from mm_rl.config.schema import Changes, Config
from mm_rl.errors import InputError
from mm_rl.models.architecture import Architecture
from mm_rl.models.lora import adapted_modules
from mm_rl.planning.layout import check_tensor_parallel

# Tensor and context parallelism stay inside a node.
_NODE_SIZES = (1, 2, 4, 8)
_STAGES = (1, 2, 3, 4, 6, 8, 16)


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


def _doublings(size: int, present: int) -> float:
    return abs(math.log2(size / present))


def _tp_sizes(model: Architecture, present: int, copies_kv_heads: bool = False) -> Iterator[int]:
    for tp in sorted({*_NODE_SIZES, present}):
        with contextlib.suppress(InputError):
            check_tensor_parallel(model, tp, "", copies_kv_heads)
            yield tp


def _can_pipeline(config: Config, model: Architecture) -> bool:
    try:
        adapted_modules(model, config.lora, config.model, stages=2)
    except InputError:
        return False
    return True


def trainer_cuts(config: Config, model: Architecture, ranks: int) -> list[Option]:
    """Every split of the model over so many ranks that it allows."""
    layout, experts, cuts = config.layout, model.decoder.experts, []
    stages = sorted({*_STAGES, layout.pp}) if _can_pipeline(config, model) else [layout.pp]
    for tp, pp, cp in itertools.product(_tp_sizes(model, layout.tp), stages, sorted({*_NODE_SIZES, layout.cp})):
        if ranks % (tp * pp * cp) or pp > model.decoder.layers or model.decoder.heads // tp % cp:
            continue
        cut: Changes = {("layout", "tp"): tp, ("layout", "pp"): pp, ("layout", "cp"): cp}
        if pp != layout.pp:
            cut |= {("layout", "stage_layers"): None, ("model", "recompute_layers"): 1}
        distance = 2 * _doublings(tp, layout.tp) + 3 * _doublings(pp, layout.pp) + 2.75 * _doublings(cp, layout.cp)
        sharers = math.gcd(experts.count, ranks // pp) if experts else 1
        for ep in (size for size in range(1, sharers + 1) if sharers % size == 0):
            own, far = cut | {("layout", "ep"): ep}, distance + 0.25 * _doublings(ep, layout.ep)
            if tp == 1 or layout.sequence_parallel or not experts:
                cuts.append(Option(far, own))
            if tp > 1 and not layout.sequence_parallel:
                cuts.append(Option(far + 0.5, own | {("layout", "sequence_parallel"): True}))
    return cuts


def engine_cuts(config: Config, model: Architecture, ranks: int) -> list[Option]:
    layout, experts, cuts = config.layout, model.decoder.experts, []
    for tp in _tp_sizes(model, layout.engine_tp, copies_kv_heads=True):
        ep = tp if layout.engine_ep > 1 else 1
        if ranks % tp == 0 and not (experts and (experts.count if ep > 1 else experts.ffn) % tp):
            cut: Changes = {("layout", "engine_tp"): tp, ("layout", "engine_ep"): ep}
            cuts.append(Option(2 * _doublings(tp, layout.engine_tp), cut))
    return cuts
