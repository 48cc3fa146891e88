"""A run's own checkpoints: a safetensors file per rank, and a JSON manifest of the slices in them."""

import math
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Self

import torch
from pydantic import BaseModel, Field, ValidationError, model_validator
from torch import Tensor

from mm_rl.checkpoint.source import WeightSource, check_names, open_tensors, wrong_shape
from mm_rl.config.settings.run import Planned
from mm_rl.errors import InputError
from mm_rl.models.architecture import Architecture
from mm_rl.models.critic_weights import critic_weights
from mm_rl.models.families import read_json
from mm_rl.models.lora import adapters_of, factors
from mm_rl.models.weight_map import OUTPUT_LAYER, Weight

MANIFEST = "manifest.json"
FORMAT_VERSION = 1
ADAPTERS_VERSION = 2
"""The version of a manifest whose slices are adapters, which a reader of version 1 would take for a damaged model."""
CRITIC_VERSION = 3
"""The version of a manifest that also has a critic's slices, whose names begin with `CRITIC_PREFIX`."""
CRITIC_PREFIX = "critic."

Kind = Literal["weight", "exp_avg", "exp_avg_sq"]
MOMENTS: tuple[Kind, ...] = ("exp_avg", "exp_avg_sq")


class Slice(BaseModel):
    """Entries `start` to `stop` of one flattened TP shard. The file holds them as `<kind>/<name>`."""

    name: str
    shard_shape: tuple[int, ...]
    tp_rank: int
    start: int
    stop: int
    file: str
    trained: bool
    """A trained slice's weight is the fp32 master, and the file also holds Adam's moments."""


class Progress(BaseModel):
    """All that the loop remembers between iterations."""

    iteration: int = 0
    optimizer_steps: int = 0
    critic_steps: int = Field(default=0, exclude_if=lambda steps: not steps)
    """The critic's optimizer steps."""
    draws: int = 0
    """How many groups were requested so far. Each request has its own random streams."""
    data_position: int = 0
    """The sampler's next position. Surplus prompts are pending by lying beyond it."""
    data_sizes: list[int] = []
    keep_rate: float = 1.0
    unkept_streak: dict[str, int] = {}
    """The filter's results for the groups requested since the last kept one."""
    skipped_rows: dict[str, list[int]] = {}
    best_iteration: int | None = None
    best_accuracy: float | None = None


class AdapterRecord(BaseModel):
    rank: int
    scale: float
    modules: list[str]
    """The published HF names of the adapted modules."""
    base_places: list[str]
    """The adapted weights: a hub name, or a path from the checkpoint and then an absolute one."""
    base_digest: str


class Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    progress: Progress
    recipe: dict[str, Any]
    """Every setting, by dotted key."""
    planned: Planned | None = None
    """The keys that the planner chose. Older checkpoints lack it."""
    dtype: Literal["bfloat16", "float32"]
    tp: int
    slices: list[Slice]
    adapters: AdapterRecord | None = None
    """Set with LoRA, where the slices hold only the adapters."""

    @property
    def has_critic(self) -> bool:
        return any(entry.name.startswith(CRITIC_PREFIX) for entry in self.slices)

    @model_validator(mode="after")
    def _version_for_a_critic(self) -> Self:
        if self.has_critic:
            self.format_version = CRITIC_VERSION
        return self


def check_version(path: Path, content: dict[str, Any]) -> None:
    if (version := content.get("format_version")) not in (FORMAT_VERSION, ADAPTERS_VERSION, CRITIC_VERSION):
        raise InputError(f"{path} has format version {version}, which this mm_rl cannot read. Upgrade mm_rl.")


def read_manifest(folder: Path) -> Manifest:
    content = read_json(folder / MANIFEST)
    check_version(folder / MANIFEST, content)
    try:
        return Manifest.model_validate(content)
    except ValidationError as error:
        raise InputError(f"{folder / MANIFEST} is damaged at {error.errors()[0]['loc']}. Restore the file.") from None


class RunCheckpoint(WeightSource):
    def __init__(self, folder: Path, model: Architecture, critic: bool = False) -> None:
        """The checkpoint's actor, or else its critic."""
        self.folder, self.manifest = folder, read_manifest(folder)
        progress = self.manifest.progress
        self.optimizer_steps = progress.critic_steps if critic else progress.optimizer_steps
        self._slices: dict[str, list[Slice]] = {}
        for entry in sorted(self.manifest.slices, key=lambda entry: entry.start):
            if entry.name.startswith(CRITIC_PREFIX) == critic:
                self._slices.setdefault(entry.name.removeprefix(CRITIC_PREFIX), []).append(entry)
        tied_copy = {OUTPUT_LAYER} if model.tied else set()
        record = self.manifest.adapters
        held = factors(adapters_of(model, record.modules, record.rank)) if record else model.weights
        held = critic_weights(model) if critic else held
        check_names(folder, self._slices.keys() - tied_copy, (weight.name for weight in held))
        for weight in held:
            self._check_complete(weight)
        for name in {entry.file for entries in self._slices.values() for entry in entries}:
            with open_tensors(folder / Path(name).name):
                pass

    def read(self, weight: Weight) -> list[Tensor]:
        return [tensor.to(getattr(torch, self.manifest.dtype)) for tensor in self._read_whole(weight, "weight")]

    def read_shard(self, weight: Weight, rank: int, tp: int) -> Tensor:
        return self.read_range(weight, "weight", rank, tp, slice(None)).view(weight.shard_shape(tp))

    def read_range(self, weight: Weight, kind: Kind, rank: int, tp: int, span: slice) -> Tensor:
        """A range of a flattened shard, under any TP size."""
        if tp == self.manifest.tp:
            return self._read_flat(weight, kind, rank if weight.axis is not None else 0, span)
        return weight.shard(self._read_whole(weight, kind), rank, tp).flatten()[span]

    def stored_as(self, name: str, weight: Weight) -> Weight:
        """The weight under its stored name. A pipeline saves the last stage's copy of a tied embedding separately."""
        return replace(weight, name=name) if name == OUTPUT_LAYER and name in self._slices else weight

    def untrained(self, weights: Iterable[Weight]) -> list[str]:
        return [weight.name for weight in weights if not self._slices[weight.name][0].trained]

    def _ranks(self, weight: Weight) -> range:
        return range(self.manifest.tp if weight.axis is not None else 1)

    def _check_complete(self, weight: Weight) -> None:
        shape, entries = weight.shard_shape(self.manifest.tp), self._slices[weight.name]
        if entries[0].shard_shape != shape:
            raise wrong_shape(self.folder, weight.name, entries[0].shard_shape, shape)
        for rank in self._ranks(weight):
            starts, stops = ([getattr(e, end) for e in entries if e.tp_rank == rank] for end in ("start", "stop"))
            if [0, *stops] != [*starts, math.prod(shape)]:
                raise InputError(f"{self.folder / MANIFEST} does not cover all of {weight.name}. Restore the file.")

    def _read_whole(self, weight: Weight, kind: Kind) -> list[Tensor]:
        shape = weight.shard_shape(self.manifest.tp)
        return weight.unshard(
            [self._read_flat(weight, kind, rank, slice(None)).view(shape) for rank in self._ranks(weight)]
        )

    def _read_flat(self, weight: Weight, kind: Kind, rank: int, span: slice) -> Tensor:
        start, stop, _ = span.indices(math.prod(weight.shard_shape(self.manifest.tp)))
        parts = []
        for entry in self._slices[weight.name]:
            if entry.tp_rank == rank and entry.start < stop and start < entry.stop:
                with open_tensors(self.folder / Path(entry.file).name) as file:
                    stored = file.get_tensor(f"{kind}/{entry.name}")
                    parts.append(stored[max(start - entry.start, 0) : stop - entry.start])
        return torch.cat(parts)
