"""Patches to vLLM's CPU back end."""

import functools
from typing import Any

import torch


@functools.cache
def keep_linear_weights() -> None:
    """The back end repacks each linear weight and drops the original.

    The weight sync verifies what the engine holds, so the originals are kept, at the price of a
    second copy of those weights.
    """
    from vllm.model_executor.layers import utils

    repack = utils.dispatch_cpu_unquantized_gemm

    def repack_and_keep(layer: Any, remove_weight: bool) -> None:
        repack(layer, remove_weight=False)

    utils.dispatch_cpu_unquantized_gemm = repack_and_keep


def unpacked_tied_head(model: torch.nn.Module) -> None:
    """A head that borrows the embedding's weight is sent none, so its repacked copy would stay as it was built."""
    from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding

    embeddings = [layer.weight for layer in model.modules() if type(layer) is VocabParallelEmbedding]
    for layer in model.modules():
        if isinstance(layer, ParallelLMHead) and any(layer.weight is weight for weight in embeddings):
            layer.cpu_linear = torch.nn.functional.linear


@functools.cache
def no_eager_warm_up() -> None:
    """The back end runs its largest batch at start-up to compile the model, even when nothing is compiled."""
    from vllm.v1.worker.cpu_model_runner import CPUModelRunner

    warm_up = CPUModelRunner.warming_up_model
    CPUModelRunner.warming_up_model = lambda runner: None if runner.model_config.enforce_eager else warm_up(runner)
