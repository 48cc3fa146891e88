"""How often a group exceeds the token budget of a training pass, so that its prompt is computed again."""

import math
from dataclasses import dataclass

import numpy as np

from mm_rl.batching.mini_batches import Splitter
from mm_rl.config.schema import Config
from mm_rl.models.architecture import TransformerSpec
from mm_rl.planning.fullest import shape_of

_GROUPS_DRAWN = 1000


@dataclass(frozen=True)
class Splitting:
    shortest_response: int
    longest_response: int
    split_share: float
    """Of the groups."""
    extra_tokens: float
    """Repeated prompts, as a share of the tokens of whole groups."""


def splitting(config: Config, decoder: TransformerSpec) -> list[Splitting]:
    """With the longest prompts, and response lengths spread evenly over some ranges, since the plan reads no data."""
    splitter, budget = Splitter(decoder, config.batch.share_prompt), config.token_budget("update")
    prompt, limit, samples = config.data.max_prompt_tokens, config.sampling.max_tokens, config.batch.samples_per_prompt
    rows: list[Splitting] = []
    if config.samples_per_group == 1:
        return rows
    for low, high in dict.fromkeys([*((1, math.ceil(limit / part)) for part in (4, 2, 1)), (limit, limit)]):
        lengths = np.random.default_rng(0).integers(low, high + 1, (_GROUPS_DRAWN, samples))
        pieces = np.array(
            [len(splitter.split(shape_of(prompt, own), range(samples), budget)) for own in lengths.tolist()]
        )
        extra = prompt * (pieces - 1).mean() / (prompt + lengths.sum(axis=1).mean())
        rows.append(Splitting(low, high, float((pieces > 1).mean()), float(extra)))
    return rows


def whole_group_tokens(config: Config, decoder: TransformerSpec) -> int:
    """The least budget that holds any group whole."""
    samples = config.samples_per_group
    longest = shape_of(config.data.max_prompt_tokens, [config.sampling.max_tokens] * samples)
    return math.ceil(Splitter(decoder, share_prompt=True).cost(longest, range(samples)))
