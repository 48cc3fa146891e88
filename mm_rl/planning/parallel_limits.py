"""What a model allows of expert and context parallelism."""

from collections.abc import Iterator

from mm_rl.config.schema import Config
from mm_rl.errors import InputError
from mm_rl.models.architecture import Architecture


def check_parallel_limits(config: Config, model: Architecture) -> None:
    """For a layout whose TP sizes suit the model."""
    if problems := [*_context(config, model), *_experts(config, model)]:
        raise InputError("\n".join(problems))


def check_stored_experts(model: Architecture, tp: int, ep: int) -> None:
    """For the flags of a conversion to a Megatron folder."""
    if problems := [*_expert_split(model, ep, "--ep"), *_expert_width(model, tp, "--tp")]:
        raise InputError("\n".join(problems))


def _divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]


def _context(config: Config, model: Architecture) -> Iterator[str]:
    layout = config.layout
    if (heads := model.decoder.heads // layout.tp) % layout.cp:
        yield (
            f"{layout.key_of('cp')} ({layout.cp}) does not divide the {heads} attention heads of a TP rank. "
            f"Choose from {_divisors(heads)}."
        )
    if layout.ranks % (layout.tp * layout.pp * layout.cp):
        yield (
            f"{layout.key_of('ranks')} ({layout.ranks}) must be a multiple of the tensor, pipeline and context "
            f"parallel sizes ({layout.tp} x {layout.pp} x {layout.cp})."
        )


def _expert_split(model: Architecture, ep: int, what: str) -> Iterator[str]:
    experts = model.decoder.experts
    if experts is None and ep > 1:
        yield f"{what} is {ep}, but the model has no experts. Set it to 1."
    elif experts and experts.count % ep:
        yield f"{what} ({ep}) does not divide the {experts.count} experts. Choose from {_divisors(experts.count)}."


def _expert_width(model: Architecture, tp: int, what: str) -> Iterator[str]:
    if (experts := model.decoder.experts) and experts.ffn % tp:
        yield f"{what} ({tp}) does not divide an expert's {experts.ffn} MLP units. Choose a size that does."


def _experts(config: Config, model: Architecture) -> Iterator[str]:
    layout, experts, replay = config.layout, model.decoder.experts, config.model.key_of("routing_replay")
    yield from _expert_split(model, layout.ep, layout.key_of("ep"))
    yield from _expert_split(model, layout.engine_ep, layout.key_of("engine_ep"))
    if experts is None:
        if config.model.routing_replay != "none":
            yield f"{replay} is {config.model.routing_replay}, but the model has no experts. Set it to none."
        return
    # Experts are not split by TP, so any ranks of a stage can share them.
    if (stage := layout.ranks // layout.pp) % layout.ep:
        yield f"{layout.key_of('ep')} ({layout.ep}) must divide the {stage} ranks of a pipeline stage."
    if layout.tp > 1 and not layout.sequence_parallel:
        yield f"Experts with {layout.key_of('tp')} above 1 need {layout.key_of('sequence_parallel')}. Set it to true."
    if layout.engine_ep not in (1, layout.engine_tp):
        yield (
            f"{layout.key_of('engine_ep')} ({layout.engine_ep}) must be 1 or equal {layout.key_of('engine_tp')} "
            f"({layout.engine_tp}): the engine spreads experts over the ranks of one replica."
        )
    if layout.engine_ep == 1:
        yield from _expert_width(model, layout.engine_tp, layout.key_of("engine_tp"))
    if config.model.routing_replay == "trainer" and config.loss.rollout_as_old:
        yield (
            f"{replay} is trainer, but {config.loss.key_of('rollout_as_old')} skips the pass that would record the "
            "routes. Set it to engine."
        )
    if config.model.routing_replay == "engine" and (config.servers.addresses or config.servers.controlled):
        yield f"{replay} is engine, but routes are not taken from external servers. Set it to trainer."
    if config.model.routing_replay == "engine" and experts.top_k == 1:
        yield f"{replay} is engine, but with one expert a token, missing routes would go unnoticed. Set it to trainer."
    if config.model.routing_replay != "none" and experts.count > 256:
        yield f"{replay} stores an expert in a byte, and this model has {experts.count}. Set it to none."
