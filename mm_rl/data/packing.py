"""Packing groups into one sequence, with each prompt once: `prompt, response 1, ..., response n`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from mm_rl.data.group import Group, Prompt


@dataclass(frozen=True)
class Piece:
    """Some of a group's samples, behind one copy of its prompt."""

    group: Group
    samples: tuple[int, ...]
    first_slots: tuple[int, ...]
    """Where each sample's loss tokens start in the caller's per-token arrays."""


@dataclass(frozen=True)
class Packed:
    """T tokens, of which L predict a loss token. All arrays are int64."""

    token_ids: np.ndarray  # [T]
    position_ids: np.ndarray  # [3, T]
    query_lengths: np.ndarray  # [segments]
    key_lengths: np.ndarray  # [segments]
    key_index: np.ndarray  # [sum of key_lengths]
    image_places: np.ndarray  # the tokens that image features replace, in the order of `image_groups`
    image_groups: list[Group]
    predictors: np.ndarray  # [L]
    targets: np.ndarray  # [L]
    slots: np.ndarray  # [L]


def pack(
    pieces: Sequence[Piece], positions_of: Callable[[Prompt], np.ndarray], image_token_id: int, multiple: int = 1
) -> Packed:
    """The length is padded to `multiple`. No pieces give filler, which predicts nothing."""
    tokens, positions, keys, image_places, predictors, targets, slots = [], [], [], [], [], [], []
    query_lengths: list[int] = []
    length = 0
    for piece in pieces:
        prompt = piece.group.prompt
        prompt_places = length + np.arange(len(prompt.token_ids))
        prompt_positions = positions_of(prompt)
        tokens.append(prompt.token_ids)
        positions.append(prompt_positions)
        image_places.append(prompt_places[prompt.token_ids == image_token_id])
        query_lengths.append(len(prompt_places))
        keys.append(prompt_places)
        length += len(prompt_places)
        for number, (sample, first_slot) in enumerate(zip(piece.samples, piece.first_slots, strict=True)):
            response = piece.group.responses[sample]
            # The last token predicts nothing, so it is no input.
            steps = np.arange(len(response.token_ids) - 1)
            tokens.append(response.token_ids[:-1])
            positions.append(np.broadcast_to(prompt_positions.max() + 1 + steps, (3, len(steps))))
            predictors.append(np.append(prompt_places[-1], length + steps)[response.loss_mask])
            targets.append(response.token_ids[response.loss_mask])
            slots.append(first_slot + np.arange(len(targets[-1])))
            if number == 0:
                # The first response follows its prompt anyway: they are one segment.
                query_lengths[-1] += len(steps)
                keys[-1] = np.append(prompt_places, length + steps)
            elif len(steps):
                query_lengths.append(len(steps))
                keys.append(np.append(prompt_places, length + steps))
            length += len(steps)

    if padding := -length % multiple if length else multiple:
        tokens.append(np.zeros(padding, np.int64))
        positions.append(np.zeros((3, padding), np.int64))
        query_lengths.append(padding)
        keys.append(length + np.arange(padding))
    return Packed(
        token_ids=_join(tokens),
        position_ids=np.concatenate(positions, axis=1, dtype=np.int64),
        query_lengths=np.array(query_lengths),
        key_lengths=np.array([len(run) for run in keys]),
        key_index=_join(keys),
        image_places=_join(image_places),
        image_groups=[piece.group for piece in pieces if piece.group.prompt.images],
        predictors=_join(predictors),
        targets=_join(targets),
        slots=_join(slots),
    )


def _join(arrays: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.empty(0, np.int64), *arrays])
