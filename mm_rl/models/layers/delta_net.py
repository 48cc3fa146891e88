"""The gated delta net. Megatron's own takes no packed sequences, first state or context parallelism."""

from typing import Any

import torch
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear, copy_to_tensor_model_parallel_region
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.utils.checkpoint import checkpoint

from mm_rl.models.delta_net import DeltaNet
from mm_rl.models.layers.blocks import AttentionMetadata, empty_parameter, parallel_linear, to_own_heads, to_own_tokens
from mm_rl.models.layers.shared_state import SharedState
from mm_rl.platform.delta_inputs import rule_inputs


class GatedDeltaNet(nn.Module):
    """TP splits its heads. Under context parallelism a rank has some of those heads for all tokens, as in attention."""

    def __init__(self, config: TransformerConfig, sizes: DeltaNet, **_: Any) -> None:
        super().__init__()
        self.config, self._sizes = config, sizes
        tp, hidden = config.tensor_model_parallel_size, config.hidden_size
        self._sections = [size // tp for size in sizes.projected]
        self.in_proj = parallel_linear(ColumnParallelLinear, hidden, sum(sizes.projected), config, bias=False)
        self.conv1d = nn.ParameterDict({"weight": empty_parameter(config, sum(sizes.convolved) // tp, 1, sizes.taps)})
        self.dt_bias, self.A_log = (empty_parameter(config, sizes.value_heads // tp) for _ in range(2))
        self.norm = nn.ParameterDict({"weight": empty_parameter(config, sizes.value_dim)})
        self.out_proj = parallel_linear(
            RowParallelLinear, sizes.convolved[2], hidden, config, bias=False, input_is_parallel=True
        )
        recompute = config.recompute_granularity, config.recompute_method, config.recompute_num_layers
        self._recomputed_alone = recompute == ("full", "uniform", 1)

    def forward(self, hidden: Tensor, packed_seq_params: AttentionMetadata, **_: Any) -> tuple[Tensor, None]:
        """[T, 1, hidden] -> the same, and no bias"""
        projected, context = self.in_proj(hidden)[0].squeeze(1), packed_seq_params.context
        weights: tuple[Tensor, Tensor, Tensor] = self.conv1d["weight"], self.A_log, self.dt_bias
        if context is not None:
            projected, weights = to_own_heads(projected.split(self._sections, 1), context), self._own_weights(context)
        # All heads share it, so its gradient is the sum over the TP ranks.
        norm = copy_to_tensor_model_parallel_region(self.norm["weight"].float())
        shared = SharedState.of(packed_seq_params.segments, self._sizes.taps, projected.device)
        if self._recomputed_alone:
            output = self._mix(shared, projected, *weights, norm)
        else:
            # Its fp32 tensors would take several times the memory of the rest of the layer.
            output = checkpoint(
                self._mix, shared, projected, *weights, norm, use_reentrant=False, preserve_rng_state=False
            )
        if context is not None:
            output = to_own_tokens(output, context)
        return self.out_proj(output.reshape(len(output), 1, -1))

    def _own_weights(self, context: ProcessGroup) -> tuple[Tensor, Tensor, Tensor]:
        def own(weight: Tensor) -> Tensor:
            return weight.chunk(context.size())[context.rank()]

        kernel = torch.cat([own(part) for part in self.conv1d["weight"].split(self._sections[:3])])
        return kernel, own(self.A_log), own(self.dt_bias)

    def _mix(
        self, shared: SharedState, projected: Tensor, kernel: Tensor, a_log: Tensor, dt_bias: Tensor, norm: Tensor
    ) -> Tensor:
        """[T, q, k, v, z, b and a of some heads] -> [T, those heads, value size]"""
        sizes, heads, kernels = self._sizes, len(a_log), self.config.kernels
        mixed, z, b_and_a = projected.split([len(kernel), heads * sizes.value_dim, 2 * heads], 1)
        b, a = shared.reorder(b_and_a).chunk(2, 1)
        inputs = rule_inputs(shared.convolve(mixed, kernel), b, a, a_log, dt_bias, sizes.key_dim, sizes.value_dim)
        output = kernels.rms_norm(shared.recur(kernels.delta_rule, inputs).float(), norm, self.config.layernorm_epsilon)
        return (output * nn.functional.silu(z.float()).view_as(output)).to(z.dtype)
