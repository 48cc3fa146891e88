"""The fullest micro-batches that a recipe allows. The planner prices them, and the trainer can try them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from mm_rl.batching.mini_batches import Splitter
from mm_rl.config.schema import Config, Purpose
from mm_rl.data.group import GroupShape
from mm_rl.models.architecture import TransformerSpec


@dataclass(frozen=True)
class Fullest:
    pieces: tuple[GroupShape, ...]
    """One micro-batch: each piece is a prompt, all images unless the run is text, and some responses."""
    count: int
    """How many such micro-batches one rank can meet in a row."""


def passes_of(config: Config) -> list[Purpose]:
    """In an iteration's order. With one mini-batch, the training pass itself gives the old log-probs."""
    runs: dict[Purpose, bool] = {
        "reference": config.loss.needs_reference and bool(config.placement.rollout),
        "logprob": config.groups_per_step < config.groups_per_iteration
        or (bool(config.loss.reward_kl_weight) and bool(config.placement.rollout)),
        "update": True,
    }
    return [purpose for purpose in runs if runs[purpose] and config.placement.actor]


def shape_of(prompt: int, responses: list[int]) -> GroupShape:
    return GroupShape(prompt, tuple(responses), tuple(responses))


def rank_share(config: Config, purpose: Purpose) -> tuple[int, int]:
    """The prompts that one DP rank packs together, and the responses that share each."""
    # The passes without gradients pack all of an iteration's mini-batches together.
    groups = config.groups_per_step if purpose == "update" else config.groups_per_iteration
    samples = math.ceil(groups * config.samples_per_group / config.layout.dp)
    per_prompt = min(config.samples_per_group, samples) if config.batch.share_prompt else 1
    return math.ceil(samples / per_prompt), per_prompt


def fullest_micro_batches(config: Config, decoder: TransformerSpec, purpose: Purpose) -> list[Fullest]:
    """Two extremes: the longest responses, and as many prompts as fit, which is the most for the tower."""
    prompts, per_prompt = rank_share(config, purpose)
    prompt, longest = config.data.max_prompt_tokens, config.sampling.max_tokens
    budget, splitter = config.token_budget(purpose), Splitter(decoder, config.batch.share_prompt)
    shortest = min(max((budget - prompts * prompt) // (prompts * per_prompt), 1), longest)

    def pieces(length: int) -> Iterator[GroupShape]:
        room = float(budget)
        for _ in range(prompts):
            # The last prompt and the last response are as long as the budget still allows.
            responses: list[int] = []
            own_prompt = min(prompt, int(room) - 1)
            if own_prompt < 1:
                return
            while len(responses) < per_prompt:
                spare = int(room - splitter.cost(shape_of(own_prompt, [*responses, 0]), range(len(responses) + 1)))
                if spare < 1:
                    break
                responses.append(min(length, spare))
            yield (piece := shape_of(own_prompt, responses))
            room -= splitter.cost(piece, range(len(responses)))

    def count(length: int) -> int:
        group = shape_of(prompt, [length] * per_prompt)
        cost = sum(splitter.cost(group, piece) for piece in splitter.split(group, range(per_prompt), budget))
        return math.ceil(prompts * cost / budget)

    return [Fullest(tuple(pieces(length)), count(length)) for length in dict.fromkeys([longest, shortest])]
