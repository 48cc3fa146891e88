"""Patches to vLLM's CPU back end. Each public function is one patch, and its docstring gives the reason."""

import functools
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, silu


@functools.cache
def keep_linear_weights() -> None:
    """The back end repacks each linear weight and drops the original.

    The weight sync verifies what the engine holds, so the originals are kept, at the price of a
    second copy of those weights. A convolution's weight, which it repacks in place, is left alone.
    """
    from vllm.model_executor.layers import utils

    repack = utils.dispatch_cpu_unquantized_gemm

    def repack_and_keep(layer: Any, remove_weight: bool) -> None:
        if layer.weight.ndim == 2:
            repack(layer, remove_weight=False)

    utils.dispatch_cpu_unquantized_gemm = repack_and_keep


@functools.cache
def own_shared_memory() -> None:
    """Under an external launcher, every tensor-parallel engine on a machine gives its shared memory the same name.

    A killed one leaves the file behind, and no later one can start. Here the name holds the port of the
    rendezvous, and the file is unlinked once all ranks have mapped it.
    """
    from vllm.distributed.device_communicators.cpu_communicator import _CPUSHMDistributed as SharedMemory

    make_name, attach = SharedMemory.make_group_name, SharedMemory._init_cpu_shm

    def attach_and_unlink(memory: Any) -> int:
        handle = attach(memory)
        Path("/dev/shm", f"{memory.group_name}_{memory.communicator.rank}").unlink(missing_ok=True)
        return handle

    SharedMemory.make_group_name = staticmethod(
        lambda group: os.getenv("MASTER_PORT", "") + make_name(group).lstrip("/")
    )
    SharedMemory._init_cpu_shm = attach_and_unlink


def unpacked_tied_head(model: torch.nn.Module) -> None:
    """A tied head gets no weight in a sync, so its repacked copy would stay as it was built."""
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


def _experts(layer: Any, hidden: Tensor, _grouped: bool, top_k: int, logits: Tensor, *_: Any) -> Tensor:
    """This rank's part of the sum, for a softmax router and SwiGLU."""
    weights, chosen = logits.softmax(1, torch.float32).topk(top_k)
    if layer.renormalize:
        weights /= weights.sum(1, keepdim=True)
    if layer.router.capture_fn is not None:
        layer.router.capture_fn(chosen)
    local = chosen if layer.expert_map is None else layer.expert_map[chosen]
    output = torch.zeros_like(hidden, dtype=torch.float32)
    for expert in local[local >= 0].unique().tolist():
        tokens, places = (local == expert).nonzero(as_tuple=True)
        gate, up = linear(hidden[tokens], layer.w13_weight[expert]).chunk(2, dim=1)
        output.index_add_(0, tokens, linear(silu(gate) * up, layer.w2_weight[expert]) * weights[tokens, places, None])
    return output.to(hidden.dtype)


@functools.cache
def plain_cpu_experts() -> None:
    """The back end's experts repack their weights, which the weight sync must verify, or crash in their activation.

    They also ignore which experts a rank holds, and do not report their routes. Plain torch replaces them.
    """
    from vllm.model_executor.layers.fused_moe import cpu_fused_moe

    cpu_fused_moe.CPUFusedMOE = lambda layer: _experts


def capture_routes(runner: Any) -> None:
    """The CPU worker forgets to start what `enable_return_routed_experts` needs."""
    if runner.model_config.enable_return_routed_experts:
        runner.init_routed_experts_capturer()


def eager_cpu_kernels(model: Any) -> None:
    """vLLM ships CPU kernels for RMSNorm and rotary, but leaves those layers to torch.compile.

    In eager mode each is then a dozen small operations, which cost as much as a small model's products.
    """
    from vllm.model_executor.layers.layernorm import RMSNorm
    from vllm.model_executor.layers.rotary_embedding import MRotaryEmbedding

    for layer in model.modules():
        if type(layer) is RMSNorm and layer.has_weight and layer.variance_size_override is None:
            layer.forward = functools.partial(_rms_norm, layer)
        elif type(layer) is MRotaryEmbedding and not layer.mrope_interleaved:
            layer.forward = rotary = _ThreeAxisRotary(layer)
            model.register_forward_pre_hook(rotary.forget)


def _rms_norm(layer: Any, hidden: Tensor, residual: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
    hidden = hidden.contiguous()
    if residual is None:
        torch.ops._C.rms_norm(normed := torch.empty_like(hidden), hidden, layer.weight, layer.variance_epsilon)
        return normed
    torch.ops._C.fused_add_rms_norm(hidden, residual, layer.weight, layer.variance_epsilon)
    return hidden, residual


class _ThreeAxisRotary:
    """The kernel knows one axis. It is given a table with a row for each token, which all layers of a step share."""

    def __init__(self, layer: Any) -> None:
        self._layer = layer
        self._axis_of_column = torch.arange(3).repeat_interleave(torch.tensor(layer.mrope_section)).repeat(2)
        self._rows_and_table: tuple[Tensor, Tensor] | None = None

    def forget(self, *_: Any) -> None:
        self._rows_and_table = None

    def __call__(self, positions: Tensor, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        layer = self._layer
        if self._rows_and_table is None:
            by_column = positions.expand(3, -1)[self._axis_of_column].T
            self._rows_and_table = torch.arange(len(query)), layer.cos_sin_cache.gather(0, by_column).to(query.dtype)
        rows, table = self._rows_and_table
        torch.ops._C.rotary_embedding(rows, query, key, layer.head_size, table, layer.is_neox_style)
        return query, key
