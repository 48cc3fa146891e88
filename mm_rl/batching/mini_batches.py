"""From an iteration's groups to mini-batches, DP ranks and micro-batches. Sees lengths only."""

import heapq
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from mm_rl.algorithms.advantages import BatchRewards
from mm_rl.algorithms.losses import token_weights
from mm_rl.config.roles import ActorConfig
from mm_rl.data.group import GroupShape
from mm_rl.data.sampler import derive_seed
from mm_rl.models.architecture import TransformerSpec

Item = TypeVar("Item")


@dataclass(frozen=True)
class GroupShard:
    """The samples of one group that one DP rank trains on."""

    group: int
    samples: tuple[int, ...]
    advantages: tuple[float, ...]
    token_weights: tuple[float, ...]


@dataclass(frozen=True)
class RankPlan:
    mini_batches: list[list[GroupShard]]
    order: list[int]
    """The mini-batch of each optimizer step."""
    total_weight: float = 1.0
    """The summed token weights of a mini-batch over all ranks, averaged over the mini-batches."""
    rewards: BatchRewards | None = None
    """The rewards of all ranks' groups, for what `WholeBatch` computes."""
    teachers: Sequence[str] = ()
    """With distillation, the teacher of each of all ranks' groups."""


class Splitter:
    """Splits a group into subgroups that fit a token budget, each repeating the prompt."""

    def __init__(self, decoder: TransformerSpec, share_prompt: bool) -> None:
        keys = 2 * decoder.kv_heads * decoder.head_dim
        ffn = decoder.experts.top_k * decoder.experts.ffn if decoder.experts else decoder.ffn
        # The memory of one gathered key and value, in units of a token's activations in a layer.
        self._key_cost = keys / (6 * decoder.hidden + 3 * ffn + keys)
        # A response's recurrent state and the padding of its last chunk take about as much as a chunk of tokens.
        self._state_cost = 64 if decoder.delta_net else 0
        self._share_prompt = share_prompt

    def cost(self, shape: GroupShape, samples: Sequence[int]) -> float:
        gathered = (self._key_cost * shape.prompt_length + self._state_cost) * (len(samples) - 1)
        return shape.prompt_length + sum(map(shape.response_lengths.__getitem__, samples)) + gathered

    def split(self, shape: GroupShape, samples: Sequence[int], budget: float) -> list[tuple[int, ...]]:
        if samples and self._share_prompt and self.cost(shape, samples) <= budget:
            return [tuple(samples)]
        subgroups: list[tuple[int, ...]] = []
        for sample in samples:
            if subgroups and self._share_prompt and self.cost(shape, (*subgroups[-1], sample)) <= budget:
                subgroups[-1] += (sample,)
            else:
                subgroups.append((sample,))
        return subgroups


def fill_bins(items: Sequence[Item], cost: Callable[[Item], float], budget: float) -> list[list[Item]]:
    """Bin packing by first fit, with the largest item first."""
    bins: list[list[Item]] = []
    loads: list[float] = []
    for size, item in sorted(((cost(item), item) for item in items), key=lambda pair: -pair[0]):
        number = next((number for number, load in enumerate(loads) if load + size <= budget), len(bins))
        if number == len(bins):
            bins.append([])
            loads.append(0.0)
        bins[number].append(item)
        loads[number] += size
    return bins


def balance(
    shapes: dict[int, GroupShape],
    ranks: int,
    splitter: Splitter,
    budget: float,
    needed: Callable[[int, int], bool] = lambda group, sample: True,
) -> list[dict[int, tuple[int, ...]]]:
    """For each rank, its samples by group. A group is split only if it exceeds the budget or a rank's mean load."""
    listed = {group: [n for n in range(len(shapes[group].response_lengths)) if needed(group, n)] for group in shapes}
    everything = {group: samples for group, samples in listed.items() if samples}
    mean_load = sum(splitter.cost(shapes[group], samples) for group, samples in everything.items()) / ranks
    subgroups = [
        (splitter.cost(shapes[group], subgroup), group, subgroup)
        for group, samples in everything.items()
        for subgroup in splitter.split(shapes[group], samples, min(budget, mean_load))
    ]
    assigned: list[dict[int, tuple[int, ...]]] = [{} for _ in range(ranks)]
    loads = [(0.0, rank) for rank in range(ranks)]
    for cost, group, subgroup in sorted(subgroups, key=lambda entry: -entry[0]):
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + cost, rank))
        assigned[rank][group] = tuple(sorted(assigned[rank].get(group, ()) + subgroup))
    return assigned


def weigh_samples(loss_tokens: Sequence[Sequence[int]], config: ActorConfig) -> tuple[list[list[float]], float]:
    """The weight of one token of each sample, by group, and the mean of the mini-batches' summed weights."""
    weights, totals, length_scale = [], [], config.loss.length_scale or config.sampling.max_tokens
    for first in range(0, len(loss_tokens), config.groups_per_step):
        groups = loss_tokens[first : first + config.groups_per_step]
        counts = [count for group in groups for count in group]
        per_token = token_weights(counts, config.loss.aggregation, length_scale)
        totals.append(per_token @ counts)
        flat_weights = iter(per_token.tolist())
        weights += [[next(flat_weights) for _ in group] for group in groups]
    return weights, float(np.mean(totals)) or 1.0


def plan_update(
    shapes: Sequence[GroupShape],
    advantages: Sequence[np.ndarray],
    config: ActorConfig,
    decoder: TransformerSpec,
    iteration: int,
) -> list[RankPlan]:
    """One plan per DP rank. Mini-batches are consecutive groups, weighted before any split or skip."""
    splitter = Splitter(decoder, config.batch.share_prompt)
    mini_batches: list[list[list[GroupShard]]] = [[] for _ in range(config.layout.dp)]
    skips = (
        config.loss.skips_zero_advantage
        and not (config.supervised or config.distillation.teachers)
        and not any(config.model.router_loss_weights)
    )

    listed = [np.asarray(group, np.float64).tolist() for group in advantages]

    def needed(group: int, sample: int) -> bool:
        return bool(shapes[group].loss_tokens[sample] and (listed[group][sample] or not skips))

    budget = config.token_budgets["update"]
    weights, total_weight = weigh_samples([shape.loss_tokens for shape in shapes], config)
    for first in range(0, len(shapes), config.groups_per_step):
        members = dict(enumerate(shapes[first : first + config.groups_per_step], start=first))
        for rank, own in enumerate(balance(members, config.layout.dp, splitter, budget, needed)):
            mini_batches[rank].append(
                [
                    GroupShard(
                        group, samples, *(tuple(map(per[group].__getitem__, samples)) for per in (listed, weights))
                    )
                    for group, samples in sorted(own.items())
                ]
            )

    count = len(mini_batches[0])
    shuffler = np.random.RandomState(derive_seed(config.seed, "mini-batches", iteration) % 2**32)
    epochs = (shuffler.permutation(count) if config.batch.shuffle else range(count) for _ in range(config.batch.epochs))
    order = [int(number) for epoch in epochs for number in epoch]
    return [RankPlan(own, order, total_weight) for own in mini_batches]
