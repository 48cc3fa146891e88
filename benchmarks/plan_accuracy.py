"""The planner's peak tensor memory against the live tensors of real workers in a real update, on the CPU.

Prints a table, and fails if a peak is off by more than 15%. Name sizes or layouts to run those alone.
"""

import argparse
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import numpy as np
from support.families import write_family
from support.live_tensors import measure_update, measured_recipe
from support.workers import SharedWorkers

from mm_rl.config.schema import Config
from mm_rl.data.group import Group, Prompt, Response
from mm_rl.models.assets import find_assets
from mm_rl.planning.memory import training_phases

LIMIT = 0.15
_DECODER = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "vocab_size")
# Activations decide the first, the output head the second, and weights and optimizer the third.
SIZES = {
    "small": dict(zip(_DECODER, (4, 128, 512, 4, 1000), strict=True)),
    "medium": dict(zip(_DECODER, (2, 256, 768, 8, 16000), strict=True), tie_word_embeddings=True),
    "large": dict(zip(_DECODER, (4, 512, 1536, 16, 4000), strict=True)),
    "text": dict(zip(_DECODER, (4, 128, 512, 4, 1000), strict=True)),
    "experts": dict(zip(_DECODER, (4, 128, 512, 4, 1000), strict=True), num_experts_per_tok=4),
}
FAMILIES = {"text": "qwen3", "experts": "qwen3_moe"}
_TP, _PP = {"tensor_model_parallel_size": 2}, {"pipeline_model_parallel_size": 2}
_TRAINED_TOWER = {"freeze_vision_tower": False, "freeze_projector": False}
LAYOUTS = {
    "tp2": _TP,
    "pp2": _PP,
    "dp2": {},
    "tp2-sp-recompute": _TP | {"sequence_parallel": True, "recompute_granularity": "full"},
    "pp2-fp32-trained-tower": _PP | _TRAINED_TOWER | {"bf16": False},
    "cp2": {"context_parallel_size": 2},
    "lora-dp2": {"lora_rank": 8},
    "lora-tp2-sp-recompute": _TP | {"lora_rank": 8, "sequence_parallel": True, "recompute_granularity": "full"},
    "ep2": {"expert_model_parallel_size": 2},
    "ep2-tp2-sp": _TP | {"expert_model_parallel_size": 2, "sequence_parallel": True},
    "ep2-recompute": {"expert_model_parallel_size": 2, "recompute_granularity": "full"},
}
_LAYOUTS_OF = {"text": list(LAYOUTS)[5:8], "experts": ["dp2", *list(LAYOUTS)[8:]]}


def text_rollout(config: Config) -> list[Group]:
    """The longest samples, in random tokens, so that the experts are about in balance."""
    chance, length = np.random.default_rng(0), config.sampling.max_tokens

    def response() -> Response:
        return Response(chance.integers(20, 900, length, np.int32), np.zeros(length, np.float32), np.ones(length, bool))

    prompts = chance.integers(20, 900, (config.groups_per_iteration, config.data.max_prompt_tokens), np.int32)
    samples = range(config.batch.samples_per_prompt)
    return [Group(number, Prompt(ids), tuple(response() for _ in samples), 0) for number, ids in enumerate(prompts)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=SIZES)
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS)
    arguments, worst = parser.parse_args(), 0.0
    print("| Model | Layout | Update: measured MiB | Planned | Error | Error without state | Log-probs: error |")
    print("|---|---|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        workers = SharedWorkers(Path(folder))
        try:
            for size in arguments.sizes:
                weights = write_family(FAMILIES.get(size, "qwen2_5_vl"), Path(folder) / size, **SIZES[size])
                for layout in arguments.layouts or _LAYOUTS_OF.get(size, list(LAYOUTS)[:5]):
                    config = measured_recipe(weights, num_npus=2, **LAYOUTS[layout])
                    model = find_assets(config.model).architecture
                    ranks = measure_update(workers, config, None if model.tower else text_rollout(config))
                    planned = training_phases(config, model)
                    errors = {name: use.total / max(rank[name] for rank in ranks) - 1 for name, use in planned.items()}
                    fullest, update = max(ranks, key=lambda rank: rank["update"]), planned["update"]
                    passing = (update.activations + update.logits) / (fullest["update"] - fullest["state"]) - 1
                    print(
                        f"| {model.parameters / 1e6:.1f}M | {layout} | {fullest['update'] / 2**20:.1f} "
                        f"| {update.total / 2**20:.1f} | {errors['update']:+.1%} | {passing:+.1%} "
                        f"| {errors['logprob']:+.1%} |",
                        flush=True,
                    )
                    worst = max(worst, *map(abs, errors.values()))
        finally:
            workers.close()
    print(f"\nLargest error of a peak: {worst:.1%}")
    sys.exit(worst > LIMIT)


if __name__ == "__main__":
    main()
