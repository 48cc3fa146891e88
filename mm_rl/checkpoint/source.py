"""The one way in which weights are read, whatever their format and layout."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path

from torch import Tensor

from mm_rl.errors import InputError
from mm_rl.models.weight_map import Weight


class WeightSource(ABC):
    """Opening a source checks it against the architecture, without reading the tensors."""

    @abstractmethod
    def read(self, weight: Weight) -> list[Tensor]:
        """The weight's HF tensors."""

    def read_shard(self, weight: Weight, rank: int, tp: int) -> Tensor:
        return weight.shard(self.read(weight), rank, tp)


def check_names(folder: Path, found: Iterable[str], expected: Iterable[str]) -> None:
    found, expected = set(found), set(expected)
    for names, problem in (
        (expected - found, "lacks {} of the model's tensors"),
        (found - expected, "has {} tensors that the model lacks"),
    ):
        if names:
            raise InputError(
                f"{folder} {problem.format(len(names))}, such as {min(names)}. Use the config that belongs to it."
            )


def wrong_shape(folder: Path, name: str, found: Iterable[int], expected: Iterable[int]) -> InputError:
    return InputError(
        f"{name} in {folder} has the shape {list(found)}, but the model's config asks for {list(expected)}. "
        "Use the config that belongs to these weights."
    )
