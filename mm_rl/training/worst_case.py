"""Running the passes on the fullest micro-batches, so that a lack of memory shows at start-up and not hours in."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from mm_rl.batching.mini_batches import GroupShard, RankPlan
from mm_rl.config.roles import ActorConfig
from mm_rl.config.schema import Purpose
from mm_rl.data.group import Group, Prompt, Response
from mm_rl.data.image_format import ImageFormat
from mm_rl.errors import OutOfMemory
from mm_rl.models.architecture import Architecture
from mm_rl.planning.fullest import Fullest

if TYPE_CHECKING:
    from mm_rl.training.actor import Actor

_HUGE_IMAGE = (8192, 8192)
# torch_npu has no exception type of its own for this, and neither have cuBLAS and the collectives.
_OUT_OF_MEMORY = ("out of memory", "alloc_failed")


def try_worst_case(
    actor: "Actor",
    config: ActorConfig,
    model: Architecture,
    images: ImageFormat,
    purpose: Purpose,
    micro_batches: Sequence[Fullest],
) -> None:
    """All ranks run a pass on made-up groups, which takes no optimizer step and uses no random numbers."""
    for fullest in micro_batches:
        groups = _groups(fullest, config, model, images)
        try:
            actor.dry_run(purpose, _plan(groups), dict(enumerate(groups)))
        except RuntimeError as error:
            if any(sign in str(error).lower() for sign in _OUT_OF_MEMORY):
                raise OutOfMemory(str(error)) from None
            raise


def _groups(fullest: Fullest, config: ActorConfig, model: Architecture, images: ImageFormat) -> list[Group]:
    """Enough micro-batches to fill the pipeline."""
    # Many different tokens, since equal tokens would all go to the same experts, and so to the same ranks.
    vocabulary = np.setdiff1d(np.arange(model.vocabulary), model.banned_ids).astype(np.int32)
    groups = []
    for number, shape in enumerate(fullest.groups * min(fullest.count, config.layout.pp)):
        prompt = _prompt(shape.prompt_length, vocabulary, images if config.data.multimodal and model.tower else None)
        responses = tuple(
            Response(np.resize(vocabulary, length), np.zeros(length, np.float32), np.ones(length, bool))
            for length in shape.response_lengths
        )
        groups.append(Group(number, prompt, responses, weight_version=0))
    return groups


def _prompt(length: int, vocabulary: np.ndarray, images: ImageFormat | None) -> Prompt:
    """As many images as fit, each as large as it may be, and then text."""
    token_ids: list[int] = []
    pixels, spans = [], []
    while images and (room := length - len(token_ids)):
        ((width, height),) = images.fit([_HUGE_IMAGE], room)
        if len(placeholder := images.placeholder((width, height))) > room:
            break
        pixels.append(np.zeros((3, height, width), np.uint8))
        spans.append((len(token_ids), len(placeholder)))
        token_ids += placeholder
    token_ids += np.resize(vocabulary, length - len(token_ids)).tolist()
    return Prompt(np.array(token_ids, np.int32), tuple(pixels), tuple(spans))


def _plan(groups: list[Group]) -> RankPlan:
    """One mini-batch, whose loss has no weight."""
    sizes = [len(group.responses) for group in groups]
    shards = [GroupShard(number, tuple(range(size)), (0.0,) * size, (0.0,) * size) for number, size in enumerate(sizes)]
    return RankPlan([shards], order=[0])
