"""Loading a stream of HF tensors into the engine, with proof that each one arrived in its place.

vLLM only warns of a missing tensor, and a small update hides below bf16 noise in the log-probs. So each rank compares
the bits of its part of what was sent with the bits that it holds afterwards, by one fingerprint a parameter.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from vllm.config import set_current_vllm_config
from vllm.distributed import get_tp_group

from mm_rl.errors import SelfCheckError
from mm_rl.metrics import note_progress
from mm_rl.models.architecture import Architecture
from mm_rl.sync.engine_shards import engine_shards
from mm_rl.sync.fingerprint import fingerprint


def load_and_verify(runner: Any, tensors: Iterable[tuple[str, Tensor]], architecture: Architecture) -> None:
    group = get_tp_group()
    shards = engine_shards(runner.get_model(), architecture, group.rank_in_group, group.world_size)
    target_of = {name: target for target, shard in shards.items() for name in shard.parts}
    missing = {name for weight in architecture.weights for name in weight.hf}
    arrived: dict[str, dict[str, Tensor]] = defaultdict(dict)
    expected: dict[str, Tensor] = {}

    def recorded() -> Iterator[tuple[str, Tensor]]:
        for name, tensor in tensors:
            note_progress()
            if name not in missing:
                raise SelfCheckError(f"The weight sync sent {name}, which the model lacks or already has.")
            missing.remove(name)
            if target := target_of.get(name):
                arrived[target][name] = tensor
                if len(arrived[target]) == len(shards[target].parts):
                    expected[target] = fingerprint(shards[target].joined(arrived.pop(target)))
            yield name, tensor

    with torch.no_grad(), set_current_vllm_config(runner.vllm_config):
        runner.reload_weights(weights_iterator=recorded())
    if missing:
        raise SelfCheckError(f"The weight sync lost {len(missing)} tensors, such as {min(missing)}.")

    held = dict(runner.get_model().named_parameters())
    found = [(name, fingerprint(view)) for name, shard in shards.items() for view in shard.readings(held[name])]
    equal = torch.stack([value == expected[name] for name, value in found]).tolist()
    right = {name for (name, _), is_equal in zip(found, equal, strict=True) if is_equal}
    if wrong := next((name for name in held if name not in right), None):
        raise SelfCheckError(f"After the weight sync, the engine's {wrong} is not what the trainer sent.")
