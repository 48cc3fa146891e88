"""Loading a stream of HF tensors into the engine, with proof that each one arrived.

vLLM only warns of a missing tensor, and a small update hides below bf16 noise in the log-probs. So the
bits sent are compared with the bits that the engine holds afterwards.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from vllm.config import set_current_vllm_config
from vllm.distributed import get_tp_group

from mm_rl.errors import SelfCheckError
from mm_rl.metrics import note_progress
from mm_rl.models.architecture import Architecture

_CHUNK = 2**18
_ODD = 0x9E3779B1
_EXPERT = re.compile(r"(.+\.experts)\.\d+\.(gate|up|down)_proj\.weight")


def fingerprint(tensor: Tensor) -> Tensor:
    """A wrapping int64 sum over the entries' bits, 0 for zeros: it adds up over shards, fusions and padding."""
    bits = tensor.detach().reshape(-1).view(torch.int16 if tensor.element_size() == 2 else torch.int32)
    # Small chunks stay in a CPU's cache; a device wants few launches.
    wide = (chunk.long() for chunk in bits.split(_CHUNK if tensor.is_cpu else _CHUNK * 128))
    return torch.stack([(chunk + _ODD).mul_(chunk).sum() for chunk in wide]).sum()


def _engine_name(name: str, model: Any, known: dict[str, Tensor]) -> str:
    if mapper := getattr(model, "hf_to_vllm_mapper", None):
        (name,) = mapper.apply_list([name])
    if expert := _EXPERT.fullmatch(name):
        return f"{expert[1]}.{'w2' if expert[2] == 'down' else 'w13'}_weight"
    candidates = [
        name.replace(f".{part}.", f".{fused}.")
        for fused, parts in model.packed_modules_mapping.items()
        for part in parts
    ]
    return next((candidate for candidate in (name, *candidates) if candidate in known), name)


def load_and_verify(runner: Any, tensors: Iterable[tuple[str, Tensor]], architecture: Architecture) -> None:
    sent: dict[str, Tensor] = {}

    def recorded() -> Iterator[tuple[str, Tensor]]:
        for name, tensor in tensors:
            note_progress()
            # vLLM holds a delta net's decay rates in fp32, whatever the engine's precision is.
            tensor = tensor.float() if name.endswith(".A_log") else tensor
            sent[name] = fingerprint(tensor)
            yield name, tensor

    with torch.no_grad(), set_current_vllm_config(runner.vllm_config):
        runner.reload_weights(weights_iterator=recorded())
    if missing := {name for weight in architecture.weights for name in weight.hf} - sent.keys():
        raise SelfCheckError(f"The weight sync lost {len(missing)} tensors, such as {min(missing)}.")

    model = runner.get_model()
    held = dict(model.named_parameters())
    expected: dict[str, int] = defaultdict(int)
    for name, value in zip(sent, torch.stack(list(sent.values())).tolist(), strict=True):
        target = _engine_name(name, model, held)
        if target not in held:
            raise SelfCheckError(f"The engine has no place for {name}.")
        # With more TP ranks than key/value heads, several ranks hold the same head.
        layer = model.get_submodule(target.rpartition(".")[0])
        copies = getattr(layer, "num_kv_head_replicas", 1) if ".k_proj." in name or ".v_proj." in name else 1
        expected[target] += value * copies

    own = torch.stack([fingerprint(parameter) for parameter in held.values()]).cpu()
    summed = own.clone()
    dist.all_reduce(summed, group=get_tp_group().cpu_group)
    for name, *found in zip(held, own.tolist(), summed.tolist(), strict=True):
        # Each rank has all of a replicated parameter; the ranks together have a sharded one.
        if name not in expected or all((value - expected[name]) % 2**64 for value in found):
            raise SelfCheckError(f"After the weight sync, the engine's {name} is not what the trainer sent.")
