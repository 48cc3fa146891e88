"""Finding bounding boxes in text."""

import re

Box = tuple[float, float, float, float]

_NUMBER = r"\s*+(-?(?:\d{1,9}(?:\.\d{0,20})?|\.\d{1,20}))\s*+"
_POINT = rf"[\[(]{_NUMBER},{_NUMBER}[\])]"
_FOUR = ",".join([_NUMBER] * 4)
_NAMED = r"[\s,]*+".join(rf"""["']?{name}["']?\s*+[:=]\s*+["']?{_NUMBER}["']?""" for name in ("x1", "y1", "x2", "y2"))
_BOX = re.compile(rf"{_POINT}\s*+,\s*+{_POINT}|[\[(]{_FOUR}[\])]|(?:<box>|<\|box_start\|>){_FOUR}<|{_NAMED}")


def find_boxes(text: str) -> list[Box]:
    """Each box as written: `[x1, y1, x2, y2]`, `(x1,y1),(x2,y2)`, or four values named `x1` to `y2`."""
    boxes = []
    for found in _BOX.finditer(text):
        x1, y1, x2, y2 = (float(number) for number in found.groups() if number is not None)
        boxes.append((x1, y1, x2, y2))
    return boxes
