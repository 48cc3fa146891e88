"""megatron_on_cpu: megatron-core names CUDA in many places that work as well on a CPU.

Its modules are given a stand-in for the name `torch` as they are imported. torch itself stays as
it is, because vLLM shares the process and must keep seeing that there is no GPU.
"""

import contextlib
import functools
import importlib.abc
import importlib.machinery
import logging
import sys
from collections.abc import Callable, Sequence
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_PACKAGE = "megatron.core"
_CPU = torch.device("cpu")


class _Overlay:
    def __init__(self, module: ModuleType, **replacements: Any) -> None:
        vars(self).update(replacements, _module=module)

    def __getattr__(self, name: str) -> Any:
        vars(self)[name] = found = getattr(self._module, name)
        return found


def _without_cuda(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def create(*args: Any, **kwargs: Any) -> torch.Tensor:
        if kwargs.get("device") == "cuda":
            kwargs["device"] = _CPU
        return factory(*args, **kwargs)

    return create


def _generator_state(*_: Any, **__: Any) -> torch.Tensor:
    return torch.get_rng_state()


class _Stream:
    """A CPU has nothing to wait for. It serves as its own event."""

    def wait_stream(self, other: Any) -> None:
        pass

    def synchronize(self) -> None:
        pass

    def record_event(self) -> "_Stream":
        return self


_TORCH = _Overlay(
    torch,
    cuda=_Overlay(
        torch.cuda,
        current_device=lambda: _CPU,
        synchronize=lambda *_: None,
        stream=contextlib.nullcontext,
        Stream=_Stream,
        current_stream=_Stream,
        manual_seed=torch.default_generator.manual_seed,
        get_rng_state=_generator_state,
        random=SimpleNamespace(get_rng_state=_generator_state),
    ),
    **{name: _without_cuda(getattr(torch, name)) for name in ("tensor", "zeros", "ones", "empty")},
)


class _TensorsClaimCuda(TorchFunctionMode):
    """For `.cuda()` and comparisons of `.type()`, which a stand-in for the module cannot reach."""

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.cuda:
            return args[0]
        if func is torch.Tensor.type and len(args) == 1 and not kwargs:
            return "torch.cuda." + func(*args).removeprefix("torch.")
        return func(*args, **(kwargs or {}))


# The mode slows every torch call, so it is on only inside these.
_CLAIMING_CUDA = {
    "models.common.language_module.language_module": ("LanguageModule", "setup_embeddings_and_output_layer"),
    "optimizer.optimizer": ("Float16OptimizerWithFloat16Params", "__init__"),
    "optimizer.distrib_optimizer": ("DistributedOptimizer", "__init__"),
}


def _claiming_cuda(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with _TensorsClaimCuda():
            return function(*args, **kwargs)

    return call


def _adapt(module: Any) -> None:
    name = module.__name__.removeprefix(_PACKAGE + ".")
    if vars(module).get("torch") is torch:
        module.torch = _TORCH
    if name in _CLAIMING_CUDA:
        class_name, function = _CLAIMING_CUDA[name]
        owner = getattr(module, class_name)
        setattr(owner, function, _claiming_cuda(getattr(owner, function)))
    elif name == "jit":
        # Otherwise later modules bind torch.compile, which takes longer than a small run.
        module.disable_jit_fuser()
    elif name == "transformer.moe.moe_utils":
        # The original converts only a device's tensors, and all-to-all takes no tensor for its sizes.
        module.maybe_move_tensor_to_cpu = lambda sizes, as_numpy=False, **_: (
            sizes.numpy() if as_numpy and sizes is not None else sizes
        )
    elif name == "tensor_parallel.random":
        # The original queues the call for a CUDA start-up that never comes.
        module._set_cuda_rng_state = lambda state, *_, **__: torch.set_rng_state(state)
        logging.getLogger(module.__name__).addFilter(lambda record: "CPU RNG state" not in record.getMessage())


class _Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _adapt(module)


class _Finder(importlib.abc.MetaPathFinder):
    def find_spec(self, name: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name.startswith(_PACKAGE) else None
        if spec and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path)
        return spec


@functools.cache
def apply() -> None:
    if _PACKAGE in sys.modules:
        raise RuntimeError("megatron.core was imported before the platform was activated.")
    sys.meta_path.insert(0, _Finder())
