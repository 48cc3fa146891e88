"""Where a critic's weights come from: a run's checkpoint, or a language model that gets a new value head."""

from pathlib import Path

import torch
from torch import Tensor

from mm_rl.checkpoint.formats import open_weights
from mm_rl.checkpoint.run_format import MANIFEST, RunCheckpoint, read_manifest
from mm_rl.checkpoint.source import WeightSource
from mm_rl.config.roles import ActorConfig
from mm_rl.config.schema import Config
from mm_rl.models.architecture import Architecture
from mm_rl.models.auxiliary import find_critic
from mm_rl.models.critic_weights import value_head
from mm_rl.models.weight_map import Weight


class _WithNewHead(WeightSource):
    """The head is zero, so that the first advantages are the rewards' and not noise."""

    def __init__(self, source: WeightSource, head: tuple[Weight, ...]) -> None:
        self._source, self._head = source, head

    def read(self, weight: Weight) -> list[Tensor]:
        return [torch.zeros(weight.shard_shape(1))] if weight in self._head else self._source.read(weight)


def holds_critic(folder: Path) -> bool:
    return (folder / MANIFEST).exists() and read_manifest(folder).has_critic


def open_critic(config: Config | ActorConfig, actor: Architecture, continued: Path | None) -> WeightSource | None:
    """`continued` is the checkpoint that the run goes on from. Its critic wins over the one that the recipe names."""
    if (critic := find_critic(config, actor)) is None:
        return None
    folder = continued if continued and holds_critic(continued) else critic.weights_folder()
    if holds_critic(folder):
        return RunCheckpoint(folder, critic.architecture, critic=True)
    return _WithNewHead(open_weights(folder, critic.architecture), value_head(critic.architecture))
