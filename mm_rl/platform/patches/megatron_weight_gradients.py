"""fused_weight_gradients: Megatron adds a linear layer's weight gradient to the fp32 buffer only through Apex.

Apex's extension must be compiled for each machine, so a kernel of ours takes its place.
"""

from collections.abc import Callable
from types import SimpleNamespace

from torch import Tensor, nn


def fused_weight_gradients(model: nn.Module, accumulate: Callable[[Tensor, Tensor, Tensor], None]) -> None:
    from megatron.core.tensor_parallel import layers

    layers.fused_weight_gradient_mlp_cuda = SimpleNamespace(wgrad_gemm_accum_fp32=accumulate)
    # Not through the config, with which the layers' constructor looks for Apex.
    for module in model.modules():
        if isinstance(module, layers.ColumnParallelLinear | layers.RowParallelLinear):
            module.gradient_accumulation_fusion = True
