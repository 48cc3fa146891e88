"""LoRA on Megatron's parallel linear layers, as hooks, so that the layers keep their names and weights."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from megatron.core import tensor_parallel as parallel
from megatron.core.transformer.transformer_block import TransformerBlock
from torch import Tensor, nn

from mm_rl.config.roles import ActorConfig
from mm_rl.data.sampler import derive_seed
from mm_rl.models.layers.model import VisionLanguageModel
from mm_rl.models.lora import Adapter
from mm_rl.models.weight_map import Weight


def _initial_down(weight: Weight, seed: int) -> Tensor:
    """The initial A, distributed as in PEFT. B starts as zero."""
    ((rank, inputs),) = weight.hf.values()
    uniform = torch.rand(rank, inputs, generator=torch.Generator().manual_seed(seed))
    return (2 * uniform - 1) / math.sqrt(inputs)


class _AdaptedLayer:
    def __init__(self, layer: Any, adapters: Sequence[Adapter], config: ActorConfig) -> None:
        self._layer = layer
        self._base, self._scale, tp = adapters[0].base, config.lora.scale, config.layout.tp
        # In RL, dropout would make the trainer's policy differ from the engine's.
        self._dropout = config.lora.dropout if config.supervised else 0.0
        self._rows = [shape[0] // (tp if self._base.axis == 0 else 1) for shape in self._base.hf.values()]
        self._groups = self._base.head_groups // tp or 1
        self.enabled = True
        layer.lora_A, layer.lora_B = nn.ParameterDict(), nn.ParameterDict()
        for adapter in adapters:
            for held, weight in ((layer.lora_A, adapter.down), (layer.lora_B, adapter.up)):
                held[str(adapter.part)] = parameter = nn.Parameter(self._layer.weight.new_zeros(weight.shard_shape(tp)))
                vars(parameter)["tensor_model_parallel"] = weight.axis is not None
                # Makes Megatron sum these gradients over the TP ranks, which each saw a part of the sequence.
                vars(parameter)["sequence_parallel"] = weight.axis is None and self._layer.sequence_parallel
            down = _initial_down(adapter.down, derive_seed(config.seed, adapter.down.name))
            layer.lora_A[str(adapter.part)].data.copy_(adapter.down.shard([down], self._layer.tp_group.rank(), tp))
        # Before the hook by which ranks complete a key/value head that they share.
        layer.register_forward_hook(self._add, prepend=True)

    def merged(self) -> Tensor:
        """This rank's shard of the weight with its adapters added."""
        layer = self._layer
        changes = {part: (layer.lora_B[part].float() @ down.float()).T for part, down in layer.lora_A.items()}
        return (layer.weight + self._scale * self._fused(changes).T).to(layer.weight.dtype)

    def _add(self, layer: Any, arguments: tuple[Tensor, ...], result: tuple[Tensor, Any]) -> tuple[Tensor, Any]:
        if not self.enabled:
            return result
        change = self._column(arguments[0]) if self._base.axis == 0 else self._row(arguments[0])
        return result[0] + change, result[1]

    def _column(self, inputs: Tensor) -> Tensor:
        layer = self._layer
        low = self._down(inputs, inputs_are_split=layer.sequence_parallel)
        if layer.sequence_parallel:
            low = parallel.gather_from_sequence_parallel_region(low)
        else:
            low = parallel.copy_to_tensor_model_parallel_region(low)
        change = self._up(low)
        return parallel.gather_from_tensor_model_parallel_region(change) if layer.gather_output else change

    def _row(self, inputs: Tensor) -> Tensor:
        if not self._layer.input_is_parallel:
            inputs = parallel.scatter_to_tensor_model_parallel_region(inputs)
        low = self._down(inputs, inputs_are_split=True)
        if self._layer.sequence_parallel:
            return self._up(parallel.reduce_scatter_to_sequence_parallel_region(low))
        return self._up(parallel.reduce_from_tensor_model_parallel_region(low))

    def _down(self, inputs: Tensor, inputs_are_split: bool) -> Tensor:
        """[..., inputs] -> [..., parts x rank]"""
        downs = list(self._layer.lora_A.values())
        if not (self._dropout and self._layer.training):
            return inputs @ torch.cat(downs).T * self._scale
        # TP ranks that hold the same input must drop the same entries, and others must not.
        with parallel.get_cuda_rng_tracker().fork() if inputs_are_split else contextlib.nullcontext():
            lows = [nn.functional.dropout(inputs, self._dropout) @ down.T for down in downs]
        return torch.cat(lows, -1) * self._scale

    def _up(self, low: Tensor) -> Tensor:
        ups = self._layer.lora_B
        return self._fused({part: own @ ups[part].T for part, own in zip(ups, low.chunk(len(ups), -1), strict=True)})

    def _fused(self, parts: dict[str, Tensor]) -> Tensor:
        """The parts joined along the last dimension, in the order of the layer's outputs."""
        some = next(iter(parts.values()))
        if len(self._rows) == 1:
            return some
        filled = (
            parts[str(part)] if str(part) in parts else some.new_zeros(*some.shape[:-1], rows)
            for part, rows in enumerate(self._rows)
        )
        return torch.cat([tensor.unflatten(-1, (self._groups, -1)) for tensor in filled], -1).flatten(-2)


def _require_gradient(_: nn.Module, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
    """Makes a layer's input need a gradient, without which a recomputed layer gives its parameters none."""
    hidden = arguments[0] if arguments else named["hidden_states"]
    if isinstance(hidden, Tensor) and torch.is_grad_enabled():
        hidden.requires_grad_()


class Lora:
    """Freezes a stage's model and gives it new adapters, which become parameters of it."""

    def __init__(self, model: VisionLanguageModel, adapters: Sequence[Adapter], config: ActorConfig) -> None:
        model.requires_grad_(False)
        by_base = defaultdict(list)
        for adapter in adapters:
            by_base[adapter.base.name].append(adapter)
        self._layers: dict[str, _AdaptedLayer] = {}
        for name, weight in list(model.weight_of.items()):
            if own := by_base.get(weight.name):
                layer = name.removesuffix(".weight")
                self._layers[name] = _AdaptedLayer(model.get_submodule(layer), own, config)
                model.weight_of |= {f"{layer}.lora_A.{adapter.part}": adapter.down for adapter in own}
                model.weight_of |= {f"{layer}.lora_B.{adapter.part}": adapter.up for adapter in own}
        for name, block in model.named_modules():
            if isinstance(block, TransformerBlock) and (
                name.startswith("text_decoder") or any(weight.requires_grad for weight in block.parameters())
            ):
                block.register_forward_pre_hook(_require_gradient, with_kwargs=True)

    @contextlib.contextmanager
    def switched_off(self) -> Iterator[None]:
        for layer in self._layers.values():
            layer.enabled = False
        try:
            yield
        finally:
            for layer in self._layers.values():
                layer.enabled = True

    @torch.no_grad()
    def merged(self, name: str, shard: Tensor) -> Tensor:
        return self._layers[name].merged() if name in self._layers else shard
