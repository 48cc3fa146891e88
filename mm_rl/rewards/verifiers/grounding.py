"""Intersection over union for grounding. A row's boxes are in the pixels of its image file."""

import json
import math
import re
import reprlib
from collections.abc import Mapping
from numbers import Real
from typing import Any

from mm_rl.rewards.extraction import after_thinking, only_thinks, reply
from mm_rl.rewards.verifier import RewardInput, VerifierResult

Box = tuple[float, float, float, float]

_NUMBER = r"\s*+(-?(?:\d{1,9}(?:\.\d{0,20})?|\.\d{1,20}))\s*+"
_POINT = rf"[\[(]{_NUMBER},{_NUMBER}[\])]"
_FOUR = ",".join([_NUMBER] * 4)
_NAMED = r"[\s,]*+".join(rf"""["']?{name}["']?\s*+[:=]\s*+["']?{_NUMBER}["']?""" for name in ("x1", "y1", "x2", "y2"))
_BOX = re.compile(rf"{_POINT}\s*+,\s*+{_POINT}|[\[(]{_FOUR}[\])]|(?:<box>|<\|box_start\|>){_FOUR}<|{_NAMED}")

_BOX_KEYS = ("bbox_2d", "bbox", "box", "boxes", "bboxes", "objects")
_CORNERS = ("x1", "y1", "x2", "y2")
_HIT = 0.5


def find_boxes(text: str) -> list[Box]:
    """Each box as written: `[x1, y1, x2, y2]`, `(x1,y1),(x2,y2)`, or four values named `x1` to `y2`."""
    boxes = []
    for found in _BOX.finditer(text):
        x1, y1, x2, y2 = (float(number) for number in found.groups() if number is not None)
        boxes.append((x1, y1, x2, y2))
    return boxes


def box_iou(sample: RewardInput) -> VerifierResult:
    """IoU for models that answer in the pixels of the resized image, as Qwen2.5-VL does."""
    if not sample.resized_image_sizes:
        return _judge(sample, 1.0, 1.0)
    width, height = _size(sample, sample.image_sizes)
    seen_width, seen_height = _size(sample, sample.resized_image_sizes)
    return _judge(sample, width / seen_width, height / seen_height)


def box_iou_1000(sample: RewardInput) -> VerifierResult:
    """IoU for models that answer in thousandths of the image's sides."""
    width, height = _size(sample, sample.image_sizes)
    return _judge(sample, width / 1000, height / 1000)


def _size(sample: RewardInput, sizes: tuple[tuple[int, int], ...]) -> tuple[int, int]:
    index = sample.extra_info.get("image_index") or 0
    if not 0 <= index < len(sizes):
        raise ValueError(f"the boxes are on image {index}, but the row has the sizes of {len(sizes)} images")
    return sizes[index]


def _judge(sample: RewardInput, x_scale: float, y_scale: float) -> VerifierResult:
    wanted = _reference_boxes(sample.answer)
    text = "" if sample.cut_off_in_thinking else sample.raw_response or sample.response
    written = find_boxes(reply(after_thinking(text)))
    given = [(x1 * x_scale, y1 * y_scale, x2 * x_scale, y2 * y_scale) for x1, y1, x2, y2 in written]
    # Dividing by the greater count makes a spare box cost as much as a missing one.
    count = max(len(given), len(wanted))
    if count == 0:
        return VerifierResult.of(not only_thinks(sample))
    overlaps = _pair_off(given, wanted)
    return VerifierResult(sum(overlaps) / count, sum(overlap >= _HIT for overlap in overlaps) == count)


def _pair_off(given: list[Box], wanted: list[Box]) -> list[float]:
    """The overlaps of one-to-one pairs, taking the best remaining pair each time."""
    pairs = sorted(((_iou(a, b), i, j) for i, a in enumerate(given) for j, b in enumerate(wanted)), reverse=True)
    used_given, used_wanted, overlaps = set(), set(), []
    for overlap, i, j in pairs:
        if i not in used_given and j not in used_wanted:
            used_given.add(i)
            used_wanted.add(j)
            overlaps.append(overlap)
    return overlaps


def _iou(a: Box, b: Box) -> float:
    width, height = min(a[2], b[2]) - max(a[0], b[0]), min(a[3], b[3]) - max(a[1], b[1])
    if width <= 0 or height <= 0:
        return 0.0
    return width * height / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - width * height)


def _is_point(item: Any) -> bool:
    return isinstance(item, list | tuple) and len(item) == 2 and all(isinstance(side, Real) for side in item)


def _reference_boxes(answer: Any) -> list[Box]:
    if hasattr(answer, "tolist"):
        answer = answer.tolist()
    if isinstance(answer, str):
        try:
            return _reference_boxes(json.loads(answer))
        except json.JSONDecodeError:
            if boxes := find_boxes(answer):
                return _reference_boxes(boxes)
    elif isinstance(answer, Mapping):
        if all(corner in answer for corner in _CORNERS):
            return _reference_boxes([answer[corner] for corner in _CORNERS])
        for key in _BOX_KEYS:
            if answer.get(key) is not None:
                return _reference_boxes(answer[key])
    elif isinstance(answer, list | tuple):
        if len(answer) == 2 and all(_is_point(item) for item in answer):
            answer = [*answer[0], *answer[1]]
        if not any(isinstance(item, Real) for item in answer):
            return [box for item in answer for box in _reference_boxes(item)]
        if len(answer) == 4 and all(isinstance(item, Real) and math.isfinite(item) for item in answer):
            x1, y1, x2, y2 = map(float, answer)
            if x1 < x2 and y1 < y2:
                return [(x1, y1, x2, y2)]
    raise ValueError(f"the row's answer has {reprlib.repr(answer)} for a box [x1, y1, x2, y2] with x1 < x2 and y1 < y2")
