"""A layer of experts: a router that can be told its choice, and stacked weights that a grouped product multiplies."""

from dataclasses import dataclass
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor, nn

from mm_rl.models.architecture import Experts
from mm_rl.models.layers.dispatch import Dispatch
from mm_rl.models.layers.parameters import empty_parameter
from mm_rl.models.layers.router_loss import RouterLoss
from mm_rl.platform.grouped import grouped_linear


@dataclass(frozen=True)
class Routing:
    """The experts of one micro-batch, for this rank's tokens and this stage's layers."""

    preferred: Tensor
    """int32 [tokens, layers, top_k], which the routers fill with their own choice."""
    recorded: Tensor
    """The experts that the routers use instead, in the same shape, except where it is -1."""
    loss: RouterLoss | None = None

    def used(self, layer: int | slice = slice(None)) -> Tensor:
        recorded = self.recorded[:, layer]
        return torch.where(recorded < 0, self.preferred[:, layer], recorded)


class Router(nn.Module):
    """Chooses and weights the experts. Replay fixes only the choice, so the router still learns."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.weight = empty_parameter(config, config.num_moe_experts, config.hidden_size)
        vars(self.weight)["sequence_parallel"] = config.sequence_parallel
        self._top_k, self._renormalized = config.moe_router_topk, not config.moe_router_pre_softmax
        self.next_call: tuple[Routing, int] | None = None
        """The routing and the layer's index, set before each forward pass and cleared by it."""

    def forward(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """[tokens, hidden] -> the weights of each token's experts, and those experts: [tokens, top_k] both"""
        assert self.next_call
        (routing, layer), self.next_call = self.next_call, None
        # In bf16, many of a token's logits would be equal.
        logits = hidden.float() @ self.weight.float().T
        routing.preferred[:, layer] = logits.topk(self._top_k).indices
        chosen = routing.used(layer).long()
        weights = logits.gather(1, chosen).softmax(1) if self._renormalized else logits.softmax(1).gather(1, chosen)
        if routing.loss:
            weights = routing.loss.attach(weights, layer, logits, chosen)
        return weights.to(hidden.dtype), chosen


class _StackedExperts(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        count, ffn = config.num_moe_experts // config.expert_model_parallel_size, config.moe_ffn_hidden_size
        self.linear_fc1 = empty_parameter(config, count, 2 * ffn, config.hidden_size)
        self.linear_fc2 = empty_parameter(config, count, config.hidden_size, ffn)
        self._kernels = config.kernels

    def forward(self, tokens: Tensor, weights: Tensor, dispatch: Dispatch) -> Tensor:
        def linear(rows: Tensor, stack: Tensor) -> Tensor:
            return grouped_linear(rows, stack, dispatch.ends, self._kernels.experts)

        # Weighted here, so that the backward pass keeps these narrow values and not the wide outputs.
        inner = self._kernels.swiglu(linear(dispatch.rows(tokens), self.linear_fc1)) * dispatch.weights(weights)
        return dispatch.combine(linear(inner, self.linear_fc2))


class _SharedExpert(nn.Module):
    """An MLP that every token passes. TP splits it as a dense model's."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        hidden, ffn = config.hidden_size, config.moe_shared_expert_intermediate_size
        options = {"config": config, "init_method": config.init_method, "bias": False, "skip_bias_add": False}
        self.gate_weight = empty_parameter(config, 1, hidden)
        vars(self.gate_weight)["sequence_parallel"] = config.sequence_parallel
        self.linear_fc1 = ColumnParallelLinear(hidden, 2 * ffn, **options)
        self.linear_fc2 = RowParallelLinear(ffn, hidden, input_is_parallel=True, **options)
        self._swiglu = config.kernels.swiglu

    def forward(self, hidden: Tensor) -> Tensor:
        output, _ = self.linear_fc2(self._swiglu(self.linear_fc1(hidden)[0]))
        return output * torch.sigmoid(hidden @ self.gate_weight.T)


class ExpertMLP(nn.Module):
    """Replaces Megatron's `MoELayer`, which reads counts to the host and handles each expert's rows alone."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.router, self.experts = Router(config), _StackedExperts(config)
        self.shared_experts = _SharedExpert(config) if config.moe_shared_expert_intermediate_size else None
        self._count, self._group = config.num_moe_experts, parallel_state.get_expert_model_parallel_group()

    def forward(self, hidden: Tensor, **_: Any) -> tuple[Tensor, None]:
        """[tokens, 1, hidden] -> the same shape, and no bias"""
        tokens = hidden.squeeze(1)
        weights, chosen = self.router(tokens)
        output = self.experts(tokens, weights, Dispatch(chosen, self._count, self._group))[:, None]
        return output if self.shared_experts is None else output + self.shared_experts(hidden), None


class ExpertLayer(TransformerLayer):
    def forward(self, *args: Any, packed_seq_params: Any, **kwargs: Any) -> Any:
        # Megatron passes a micro-batch's own data to attention alone. Recompute comes through here too.
        self.mlp.router.next_call = packed_seq_params.routing, self.layer_number - 1 - packed_seq_params.first_layer
        return super().forward(*args, packed_seq_params=packed_seq_params, **kwargs)


def expert_options(experts: Experts, ep: int) -> dict[str, Any]:
    """The MoE arguments of a `TransformerConfig`."""
    return {
        "num_moe_experts": experts.count,
        "moe_router_topk": experts.top_k,
        "moe_ffn_hidden_size": experts.ffn,
        "moe_shared_expert_intermediate_size": experts.shared_ffn or None,
        "moe_router_pre_softmax": not experts.renormalized,
        "expert_model_parallel_size": ep,
        "expert_tensor_parallel_size": 1,
    }
