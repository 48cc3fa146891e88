"""keep_linear_weights: vLLM's CPU back end repacks each linear weight and drops the original.

The weight sync verifies what the engine holds, so the originals are kept, at the price of a second
copy of those weights.
"""

import functools
from typing import Any


@functools.cache
def keep_linear_weights() -> None:
    from vllm.model_executor.layers import utils

    repack = utils.dispatch_cpu_unquantized_gemm

    def repack_and_keep(layer: Any, remove_weight: bool) -> None:
        repack(layer, remove_weight=False)

    utils.dispatch_cpu_unquantized_gemm = repack_and_keep
