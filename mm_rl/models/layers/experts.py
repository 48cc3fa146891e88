"""Megatron's MoE layer with a router that can be told its experts."""

from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.moe.experts import SequentialMLP
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor, nn

from mm_rl.models.architecture import Experts
from mm_rl.platform.detect import current_platform


@dataclass(frozen=True)
class Routing:
    """The experts of one micro-batch, for this rank's tokens and this stage's layers."""

    preferred: Tensor
    """int32 [tokens, layers, top_k], which the routers fill with their own choice."""
    recorded: Tensor
    """The experts that the routers use instead, in the same shape, except where it is -1."""

    def used(self, layer: int | slice = slice(None)) -> Tensor:
        recorded = self.recorded[:, layer]
        return torch.where(recorded < 0, self.preferred[:, layer], recorded)


class Router(nn.Module):
    """Chooses and weights the experts. Replay fixes only the choice, so the router still learns."""

    def __init__(self, config: TransformerConfig, **_: Any) -> None:
        super().__init__()
        shape, device = (config.num_moe_experts, config.hidden_size), current_platform().device
        self.weight = nn.Parameter(torch.empty(shape, dtype=config.params_dtype, device=device))
        vars(self.weight)["sequence_parallel"] = config.sequence_parallel
        self._top_k, self._renormalized = config.moe_router_topk, not config.moe_router_pre_softmax
        self.next_call: tuple[Routing, int] | None = None
        """The routing and the layer's index, set before each forward pass and cleared by it."""

    def set_layer_number(self, number: int) -> None:
        pass

    def forward(self, hidden: Tensor, _padding_mask: None = None) -> tuple[Tensor, Tensor]:
        """[tokens, 1, hidden] -> each expert's weight, and whether it is used: [tokens, experts] both"""
        assert self.next_call
        (routing, layer), self.next_call = self.next_call, None
        # In bf16, many of a token's logits would be equal.
        logits = hidden.flatten(0, 1).float() @ self.weight.float().T
        routing.preferred[:, layer] = logits.topk(self._top_k).indices
        used = torch.zeros_like(logits, dtype=torch.bool).scatter_(1, routing.used(layer).long(), True)
        weights = logits.masked_fill(~used, -torch.inf).softmax(1) if self._renormalized else logits.softmax(1)
        return weights.to(hidden.dtype), used


class ExpertLayer(TransformerLayer):
    def forward(self, *args: Any, packed_seq_params: Any, **kwargs: Any) -> Any:
        # Megatron passes a micro-batch's own data to attention alone. Recompute comes through here too.
        self.mlp.router.next_call = packed_seq_params.routing, self.layer_number - 1 - packed_seq_params.first_layer
        return super().forward(*args, packed_seq_params=packed_seq_params, **kwargs)


def experts_spec(mlp: MLPSubmodules) -> ModuleSpec:
    return ModuleSpec(MoELayer, submodules=MoESubmodules(ModuleSpec(SequentialMLP, submodules=mlp), router=Router))


def expert_options(experts: Experts, ep: int) -> dict[str, Any]:
    """The MoE arguments of a `TransformerConfig`."""
    return {
        "num_moe_experts": experts.count,
        "moe_router_topk": experts.top_k,
        "moe_ffn_hidden_size": experts.ffn,
        "moe_router_pre_softmax": not experts.renormalized,
        "expert_model_parallel_size": ep,
        "expert_tensor_parallel_size": 1,
    }
