"""The interface through which weights of any format are read, its checks, and safetensors files."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from mm_rl.errors import InputError
from mm_rl.files import flush
from mm_rl.models.weight_map import Weight

TIED_ROWS = 64
"""Training moves every row of an output layer, so a few show whether it is a copy of the embedding."""


class WeightSource(ABC):
    """Opening a source checks it against the architecture, without reading the tensors."""

    @abstractmethod
    def read(self, weight: Weight) -> list[Tensor]:
        """The weight's HF tensors."""

    def read_shard(self, weight: Weight, rank: int, tp: int) -> Tensor:
        return weight.shard(self.read(weight), rank, tp)


def check_names(folder: Path, found: Iterable[str], expected: Iterable[str]) -> None:
    found, expected = set(found), set(expected)
    cure = "Use the config that belongs to it"
    if missing := expected - found:
        raise InputError(f"{folder} lacks {len(missing)} of the model's tensors, such as {min(missing)}. {cure}.")
    if extra := found - expected:
        raise InputError(f"{folder} has {len(extra)} tensors that the model lacks, such as {min(extra)}. {cure}.")


def check_tied(folder: Path, embedding_rows: Tensor, output_rows: Tensor) -> None:
    """Refuses a tied output layer that differs from the embedding, since it is not read and would be lost."""
    if embedding_rows.shape != output_rows.shape or not embedding_rows.allclose(
        output_rows.to(embedding_rows.dtype), rtol=0, atol=0, equal_nan=True
    ):
        raise InputError(
            f"The output layer in {folder} differs from the embedding, but the model's config ties them. "
            "Set every tie_word_embeddings in config.json to false."
        )


def wrong_shape(folder: Path, name: str, found: Iterable[int], expected: Iterable[int]) -> InputError:
    return InputError(
        f"{name} in {folder} has the shape {list(found)}, but the model's config asks for {list(expected)}. "
        "Use the config that belongs to these weights."
    )


@contextlib.contextmanager
def open_tensors(path: Path) -> Iterator[Any]:
    """Open a safetensors file. Close it soon: pages that were read stay in memory while it or its tensors live."""
    try:
        with safe_open(path, "pt") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise InputError(f"{path} is missing or damaged ({error}). Restore the file.") from None


def write_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    try:
        save_file(tensors, path, metadata={"format": "pt"})
    except SafetensorError as error:
        raise OSError(f"{path}: {error}") from None
    # safetensors makes files that only their owner can read.
    path.chmod(path.parent.stat().st_mode & 0o666)
    flush(path)
