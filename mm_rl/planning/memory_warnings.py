"""What `train` says of memory before it loads anything. A plan is an estimate, so it stops no run."""

from collections.abc import Iterator, Sequence

from mm_rl.config.schema import Config
from mm_rl.models.architecture import Architecture
from mm_rl.planning.host_memory import host_memory
from mm_rl.planning.memory import device_phases, device_size, engine_weights, gib, shortages, training_phases
from mm_rl.planning.proposal import nearest_fit


def device_warnings(config: Config, model: Architecture, reported: Sequence[int]) -> Iterator[str]:
    """Against the recipe's size of a device, or else the smallest one reported."""
    device = device_size(config, reported)
    if device and (reasons := shortages(config, model, device_phases(config, model, device), device)):
        overrides = nearest_fit(config, model, device)
        cure = f"It fits with: {' '.join(overrides)}" if overrides else "No layout fits: see `mm-rl plan`."
        yield f"By the plan, this recipe does not fit devices of {gib(device)}: {'; '.join(reasons)}. {cure}"


def host_warnings(config: Config, model: Architecture, ranks: int, host: int, on_cpu: bool) -> Iterator[str]:
    """For a node of `host` bytes with so many ranks. On a CPU the trainer and the engine are both there at once."""
    if on_cpu:
        trainer = max((usage.total for usage in training_phases(config, model).values()), default=0)
        per_rank = trainer + engine_weights(config, model)
    else:
        per_rank = sum(host_memory(config, model).values())
    if ranks * per_rank > host:
        yield (
            f"By the plan, this node's {ranks} ranks need {gib(ranks * per_rank)} of host memory, and it has "
            f"{gib(host)}. Use more nodes or a smaller model; `mm-rl plan` lists the parts."
        )
