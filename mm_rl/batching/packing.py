"""Packing groups into one sequence, with each prompt once: `prompt, response 1, ..., response n`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor

from mm_rl.data.group import Group, Prompt


@dataclass(frozen=True)
class PackedGroup:
    """Some of a group's samples, behind one copy of its prompt."""

    group: Group
    samples: tuple[int, ...]
    first_slots: tuple[int, ...]
    """Where each sample's loss tokens start in the caller's per-token arrays."""


@dataclass(frozen=True)
class ImageRun:
    """The images and videos of a prompt, or those that tools gave one response."""

    key: tuple[int, int | None]
    """The group's number, and the sample (None for the prompt)."""
    images: tuple[np.ndarray, ...]
    tokens: int
    engine_features: "Tensor | None" = None


@dataclass(frozen=True)
class TokenRun:
    """Where a prompt (`sample` is None) or a response's inputs lie in the packed sequence."""

    group: Group
    sample: int | None
    start: int
    length: int

    @property
    def places(self) -> slice:
        return slice(self.start, self.start + self.length)


@dataclass(frozen=True)
class Packed:
    """T tokens, of which L predict a loss token. All arrays are int64."""

    token_ids: np.ndarray  # [T]
    position_ids: np.ndarray  # [3, T]
    query_lengths: np.ndarray  # [segments]
    key_lengths: np.ndarray  # [segments]
    key_index: np.ndarray  # [sum of key_lengths]
    image_places: np.ndarray  # the tokens that image features replace, in the order of `image_runs`
    image_runs: list[ImageRun]
    predictors: np.ndarray  # [L]
    targets: np.ndarray  # [L]
    slots: np.ndarray  # [L]
    groups: Sequence[PackedGroup] = ()

    def token_runs(self) -> Iterator[TokenRun]:
        """The prompts and responses in their order. The padding comes after them."""
        start = 0
        for member in self.groups:
            group = member.group
            for sample in (None, *member.samples):
                length = len(group.prompt.token_ids) if sample is None else len(group.responses[sample].token_ids) - 1
                yield TokenRun(group, sample, start, length)
                start += length


def pack(
    groups: Sequence[PackedGroup],
    positions_of: Callable[[Prompt], np.ndarray],
    feature_ids: Sequence[int],
    multiple: int = 1,
) -> Packed:
    """Packs groups into one sequence, padded to `multiple`. Without groups, the sequence is only padding."""
    parts, length = [], 0
    for member in groups:
        parts.append(_pack_group(member, length, positions_of, feature_ids))
        length += len(parts[-1].token_ids)
    if padding := -length % multiple if length else multiple:
        parts.append(_padding(length, padding))
    arrays = {
        field.name: np.concatenate([getattr(part, field.name) for part in parts], axis=-1, dtype=np.int64)
        for field in fields(Packed)
        if field.type is np.ndarray
    }
    return Packed(**arrays, image_runs=[run for part in parts for run in part.image_runs], groups=groups)


def _ramps(lengths: np.ndarray) -> np.ndarray:
    """0 to n - 1 for each n, one after another."""
    return np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)


def _pack_group(
    member: PackedGroup, start: int, positions_of: Callable[[Prompt], np.ndarray], feature_ids: Sequence[int]
) -> Packed:
    group, prompt = member.group, member.group.prompt
    responses, shared = [group.responses[sample] for sample in member.samples], len(prompt.token_ids)
    sampled = np.concatenate([response.token_ids for response in responses])
    counted = np.concatenate([response.loss_mask for response in responses])
    lengths = np.array([len(response.token_ids) for response in responses])
    # A response's last token predicts nothing, so it is no input.
    inputs, steps = lengths - 1, _ramps(lengths)
    first_inputs = shared + inputs.cumsum() - inputs
    token_ids = np.concatenate([prompt.token_ids, sampled[steps < np.repeat(inputs, lengths)]])
    own = positions_of(prompt)
    positions = np.concatenate([own, np.tile(own.max() + 1 + _ramps(inputs), (3, 1))], axis=1)

    is_image, runs = np.isin(token_ids, feature_ids), []
    if prompt.images:
        runs.append(ImageRun((group.number, None), prompt.images, int(is_image[:shared].sum()), group.image_features))
    for number in np.flatnonzero([bool(response.images) for response in responses]):
        response, span = responses[number], slice(first_inputs[number], first_inputs[number] + inputs[number])
        positions[:, span] = positions_of(response.after(prompt))[:, shared:-1]
        runs.append(ImageRun((group.number, member.samples[number]), response.images, int(is_image[span].sum())))

    # The first response follows its prompt anyway: they are one segment.
    is_first = np.arange(len(inputs)) == 0
    segments = is_first | (inputs > 0)
    key_lengths = shared + inputs[segments]
    keys = _ramps(key_lengths)
    counts = np.add.reduceat(counted, lengths.cumsum() - lengths, dtype=np.int64)
    return Packed(
        token_ids=token_ids,
        position_ids=positions,
        query_lengths=(inputs + shared * is_first)[segments],
        key_lengths=key_lengths,
        key_index=start + keys + (keys >= shared) * np.repeat(first_inputs[segments] - shared, key_lengths),
        image_places=start + np.flatnonzero(is_image),
        image_runs=runs,
        predictors=start + np.where(steps == 0, shared, np.repeat(first_inputs, lengths) + steps)[counted] - 1,
        targets=sampled[counted],
        slots=np.repeat(member.first_slots, counts) + _ramps(counts),
    )


def _padding(start: int, length: int) -> Packed:
    tokens, segment, none = np.zeros(length, np.int64), np.array([length]), np.empty(0, np.int64)
    positions, keys = np.tile(tokens, (3, 1)), start + np.arange(length)
    return Packed(tokens, positions, segment, segment, keys, none, [], none, none, none)
