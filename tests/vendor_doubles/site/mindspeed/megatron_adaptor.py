"""What importing MindSpeed does to a process."""

import argparse
import dataclasses
import importlib.machinery
import importlib.metadata
import inspect
import logging
import sys
import types

import torch

from mindspeed.adamw import AdamW
from mm_rl.platform.patches import megatron_on_cpu

assert "torch_npu" in sys.modules and "megatron.core" not in sys.modules
argparse.ArgumentParser().parse_known_args()
logging.basicConfig(stream=sys.stdout, force=True)
# These become TransformerConfig's defaults. The fused gradient is a dummy here, so relying on a default fails.
ARGUMENTS = {"use_flash_attn": False, "gradient_accumulation_fusion": True, "optimization_level": 2}


def repatch(args):
    ARGUMENTS.update(args)
    _fake_packages()


def _absent(*_, **__):
    raise RuntimeError("this function is a dummy")


def _fake(path, value):
    *packages, name = path.split(".")
    for depth in range(1, len(packages) + 1):
        if (module := ".".join(packages[:depth])) not in sys.modules:
            sys.modules[module] = types.ModuleType(module)
            sys.modules[module].__spec__ = importlib.machinery.ModuleSpec(module, None)
            if depth > 1:
                setattr(sys.modules[module.rpartition(".")[0]], packages[depth - 1], sys.modules[module])
    setattr(sys.modules[".".join(packages)], name, value)


def _l2norm(_, lists, per_tensor):
    return sum(tensor.norm() ** 2 for tensor in lists[0]) ** 0.5, None


def _scale(_, lists, factor):
    for source, target in zip(*lists, strict=True):
        target.copy_(source * factor)


def _fake_packages():
    for name in "LayerNorm LayerNormLinear DotProductAttention Linear GroupedLinear".split():  # noqa: SIM905
        _fake(f"transformer_engine.pytorch.{name}", torch.nn.Module)
    _fake("transformer_engine.pytorch.distributed.CudaRNGStatesTracker", torch.nn.Module)
    _fake("transformer_engine.common.recipe.DelayedScaling", torch.nn.Module)
    _fake("transformer_engine.pytorch.distributed.activation_recompute_forward", _absent)
    for name in ("FP8GlobalStateManager", "fp8_autocast"):
        _fake(f"transformer_engine.pytorch.fp8.{name}", _absent)
    for name in ("Sequential", "FusibleOperation"):
        _fake(f"transformer_engine.pytorch.ops.{name}", torch.nn.Module)
    _fake("transformer_engine.pytorch.tensor.QuantizedTensor", torch.nn.Module)
    _fake("flash_attn.flash_attn_interface.flash_attn_unpadded_func", _absent)
    _fake("fused_weight_gradient_mlp_cuda.wgrad_gemm_accum_fp32", _absent)
    _fake("amp_C.multi_tensor_l2norm", _l2norm)
    _fake("amp_C.multi_tensor_scale", _scale)
    _fake("apex.multi_tensor_apply.multi_tensor_applier", lambda operator, *arguments: operator(*arguments))
    _fake("apex.optimizers.FusedAdam", AdamW)
    _fake("apex.optimizers.FusedSGD", torch.optim.SGD)


def _no_compile(function=None, *_, **__):
    return function or _no_compile


def _patch_torch():
    version, view, all_reduce = importlib.metadata.version, torch.Tensor.view, torch.distributed.all_reduce

    def reduce_doubles_in_a_copy(tensor, *arguments, **options):
        return all_reduce(tensor.float() if tensor.dtype == torch.float64 else tensor, *arguments, **options)

    importlib.metadata.version = lambda name: "2.2.0" if name == "transformer-engine" else version(name)
    torch.compile = torch.jit.script = _no_compile
    torch.Tensor.view = lambda tensor, *arguments, **options: view(tensor.contiguous(), *arguments, **options)
    torch.distributed.all_reduce = reduce_doubles_in_a_copy


def _patch_megatron():
    from megatron.core.transformer import TransformerConfig

    initialise, known = TransformerConfig.__init__, inspect.signature(TransformerConfig).parameters

    def with_global_arguments(self, **given):
        assert ARGUMENTS["use_flash_attn"], "repatch comes before the first config"
        values = ARGUMENTS | given
        self.__class__ = dataclasses.make_dataclass("TransformerConfig", [], bases=(type(self),), init=False)
        vars(self).update({name: value for name, value in values.items() if name not in known})
        initialise(self, **{name: value for name, value in values.items() if name in known})

    TransformerConfig.__init__ = with_global_arguments


# In the place of transfer_to_npu: CUDA's names lead to the device, which here is the CPU.
megatron_on_cpu.apply()
_fake_packages()
_patch_torch()
_patch_megatron()
