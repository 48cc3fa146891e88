"""Parameters of the project's own layers, which loading fills."""

import torch
from megatron.core.transformer import TransformerConfig
from torch import nn

from mm_rl.platform.detect import current_platform


def empty_parameter(config: TransformerConfig, *shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, dtype=config.params_dtype, device=current_platform().device))
