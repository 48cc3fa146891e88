"""A rank's part of reading and writing checkpoints."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core import parallel_state

from mm_rl.checkpoint.background_writer import BackgroundWriter
from mm_rl.checkpoint.run_format import CRITIC_PREFIX, RunCheckpoint, Slice
from mm_rl.checkpoint.source import WeightSource
from mm_rl.config.roles import ActorConfig
from mm_rl.errors import InputError
from mm_rl.metrics import note_progress
from mm_rl.models.layers.model import VisionLanguageModel
from mm_rl.models.layers.value_model import ValueModel
from mm_rl.models.weight_map import OUTPUT_LAYER, Weight
from mm_rl.training.optimizer import Optimizer, OwnedState


def _tp_place() -> tuple[int, int]:
    return parallel_state.get_tensor_model_parallel_rank(), parallel_state.get_tensor_model_parallel_world_size()


def copies_of(weight: Weight) -> dist.ProcessGroup:
    """The ranks that hold the same shard as this one, and over which its optimizer state is split."""
    if weight.expert is None:
        return parallel_state.get_data_parallel_group(with_context_parallel=True)
    return parallel_state.get_expert_data_parallel_group()


@torch.no_grad()
def load_weights(model: VisionLanguageModel, source: WeightSource) -> None:
    for name, parameter in model.named_parameters():
        weight = model.weight_of[name]
        weight = source.stored_as(name, weight) if isinstance(source, RunCheckpoint) else weight
        for part, _, place in weight.parts(slice(None)):
            shard = source.read_shard(part, *_tp_place())
            parameter.view(-1)[place].view(shard.shape).copy_(shard)


@torch.no_grad()
def load_adapters(model: VisionLanguageModel, source: WeightSource) -> None:
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            parameter.copy_(source.read_shard(model.weight_of[name], *_tp_place()))


def load_optimizer(model: VisionLanguageModel, optimizer: Optimizer, checkpoint: RunCheckpoint) -> None:
    trained = (model.weight_of[name] for name, parameter in model.named_parameters() if parameter.requires_grad)
    if untrained := checkpoint.untrained(trained):
        raise InputError(
            f"{checkpoint.folder} has no optimizer state for {untrained[0]}, which was frozen. "
            "Set actor_config.no_load_optim to true."
        )
    for owned in optimizer.owned_state():
        weight = checkpoint.stored_as(owned.name, model.weight_of[owned.name])
        for part, span, place in weight.parts(owned.span):
            for kind, tensor in owned.tensors.items():
                tensor[place].copy_(checkpoint.read_range(part, kind, *_tp_place(), span))
    optimizer.set_steps(checkpoint.optimizer_steps)


def _by_stored_weight(model: VisionLanguageModel, states: Iterable[OwnedState]) -> Iterator[tuple[Weight, OwnedState]]:
    """The states with stacked experts apart, as checkpoints name them."""
    for state in states:
        for weight, span, place in model.weight_of[state.name].parts(state.span):
            tensors = {kind: tensor[place] for kind, tensor in state.tensors.items()}
            yield weight, replace(state, span=span, tensors=tensors)


def save_rank(
    model: VisionLanguageModel, optimizer: Optimizer, config: ActorConfig, folder: Path, writer: BackgroundWriter
) -> list[Slice]:
    """Copies to the host what no other rank writes, and starts writing it. There is no collective here."""

    def is_first_copy(name: str) -> bool:
        return bool(copies_of(model.weight_of[name]).rank() == 0)

    states = [owned for owned in optimizer.owned_state() if config.optimizer.distributed or is_first_copy(owned.name)]
    for name, parameter in model.named_parameters():
        if is_first_copy(name) and not parameter.requires_grad and not config.lora.rank:
            states.append(OwnedState(name, slice(0, parameter.numel()), {"weight": parameter.detach().view(-1)}))

    prefix = CRITIC_PREFIX if isinstance(model, ValueModel) else ""
    (tp_rank, tp), file = _tp_place(), f"{prefix}rank_{dist.get_rank():05d}.safetensors"
    tensors: dict[str, torch.Tensor] = {}
    slices = []
    for weight, state in _by_stored_weight(model, states):
        note_progress()
        if weight.axis is None and weight.expert is None and tp_rank:
            continue
        name = prefix + (OUTPUT_LAYER if state.name == OUTPUT_LAYER else weight.name)
        tensors |= {
            f"{kind}/{name}": tensor.to("cpu", copy=not state.on_host) for kind, tensor in state.tensors.items()
        }
        slices.append(
            Slice(
                name=name,
                shard_shape=weight.shard_shape(tp),
                tp_rank=0 if weight.axis is None else tp_rank,
                start=state.span.start,
                stop=state.span.stop,
                file=file,
                trained=len(state.tensors) > 1,
            )
        )
    if tensors:
        # State that is on the host already is not copied, which halves the host memory of a large model.
        optimizer.host.readers.append(writer.start(tensors, folder / file))
    return slices
