"""What a token budget means for a recipe: the fullest micro-batches, and how often a group is split."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import get_args

import numpy as np

from mm_rl.batching.mini_batches import Splitter
from mm_rl.config.schema import Config, Purpose
from mm_rl.data.group import GroupShape
from mm_rl.models.architecture import TransformerSpec

_SIMULATED_GROUPS = 1000


@dataclass(frozen=True)
class Fullest:
    groups: tuple[GroupShape, ...]
    """The groups of one micro-batch. Their prompts are all image tokens, unless the run is text only."""
    count: int
    """How many such micro-batches one rank can meet in a row."""


def passes_of(config: Config) -> list[Purpose]:
    """The kinds of pass, each with its budget. A teacher's is the reference's, and a critic has the actor's."""
    auxiliary = {"reference": config.distillation.teachers, "logprob": config.loss.needs_critic}
    own = actors_passes(config)
    return [purpose for purpose in get_args(Purpose)[::-1] if purpose in own or (own and auxiliary.get(purpose))]


def actors_passes(config: Config) -> list[Purpose]:
    """The actor's passes, in order. With one mini-batch, the training pass itself gives the old log-probs."""
    runs: dict[Purpose, bool] = {
        "reference": config.loss.needs_reference and bool(config.placement.rollout),
        "logprob": config.groups_per_step < config.groups_per_iteration
        or (bool(config.loss.reward_kl_weight) and bool(config.placement.rollout)),
        "update": True,
    }
    return [purpose for purpose in runs if runs[purpose] and config.placement.actor]


def shape_of(prompt: int, responses: list[int]) -> GroupShape:
    return GroupShape(prompt, tuple(responses), tuple(responses))


def groups_of_rank(config: Config, purpose: Purpose) -> tuple[int, int]:
    """The prompts that one DP rank packs together, and the responses that share each."""
    # The passes without gradients pack all of an iteration's mini-batches together.
    groups = config.groups_per_step if purpose == "update" else config.groups_per_iteration
    samples = math.ceil(groups * config.samples_per_group / config.layout.dp)
    per_prompt = min(config.samples_per_group, samples) if config.batch.share_prompt else 1
    return math.ceil(samples / per_prompt), per_prompt


def fullest_micro_batches(config: Config, decoder: TransformerSpec, purpose: Purpose) -> list[Fullest]:
    """Two extremes: the longest responses, and as many prompts as fit, which is the most for the tower."""
    prompts, per_prompt = groups_of_rank(config, purpose)
    prompt, longest = config.data.max_prompt_tokens, config.sampling.max_tokens
    budget, splitter = config.token_budget(purpose), Splitter(decoder, config.batch.share_prompt)
    shortest = min(max((budget - prompts * prompt) // (prompts * per_prompt), 1), longest)

    def packed(length: int) -> Iterator[GroupShape]:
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
            yield (group := shape_of(own_prompt, responses))
            room -= splitter.cost(group, range(len(responses)))

    def count(length: int) -> int:
        group = shape_of(prompt, [length] * per_prompt)
        cost = sum(splitter.cost(group, samples) for samples in splitter.split(group, range(per_prompt), budget))
        return math.ceil(prompts * cost / budget)

    return [Fullest(tuple(packed(length)), count(length)) for length in dict.fromkeys([longest, shortest])]


@dataclass(frozen=True)
class Splitting:
    shortest_response: int
    longest_response: int
    split_share: float
    """The fraction of groups that are split."""
    extra_tokens: float
    """Repeated prompts, as a share of the tokens of whole groups."""


def splitting(config: Config, decoder: TransformerSpec) -> list[Splitting]:
    """Simulates the longest prompts with uniform response lengths in some ranges, since the plan reads no data."""
    splitter, budget = Splitter(decoder, config.batch.share_prompt), config.token_budget("update")
    prompt, limit, samples = config.data.max_prompt_tokens, config.sampling.max_tokens, config.batch.samples_per_prompt
    rows: list[Splitting] = []
    if config.samples_per_group == 1:
        return rows
    for low, high in dict.fromkeys([*((1, math.ceil(limit / part)) for part in (4, 2, 1)), (limit, limit)]):
        lengths = np.random.default_rng(0).integers(low, high + 1, (_SIMULATED_GROUPS, samples))
        passes = np.array(
            [len(splitter.split(shape_of(prompt, own), range(samples), budget)) for own in lengths.tolist()]
        )
        extra = prompt * (passes - 1).mean() / (prompt + lengths.sum(axis=1).mean())
        rows.append(Splitting(low, high, float((passes > 1).mean()), float(extra)))
    return rows


def whole_group_tokens(config: Config, decoder: TransformerSpec) -> int:
    """The least budget that holds any group whole."""
    samples = config.samples_per_group
    longest = shape_of(config.data.max_prompt_tokens, [config.sampling.max_tokens] * samples)
    return math.ceil(Splitter(decoder, share_prompt=True).cost(longest, range(samples)))
