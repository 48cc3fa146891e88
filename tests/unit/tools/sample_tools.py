"""Tools as a user would write them."""

from __future__ import annotations

import asyncio
import enum
import os
import time
from pathlib import Path
from typing import Literal


class Unit(enum.Enum):
    METRE = "m"
    FOOT = "ft"


def convert(length: float, unit: Unit, schema: Literal["short", "long"] = "short", *, extra_info: dict) -> dict:
    """Converts a length to metres.

    It is exact.

    Args:
        length: The number.
        schema: How much to say.
    """
    return {"米": length * (0.3048 if unit is Unit.FOOT else 1), "row": extra_info.get("index")}


async def echo(text: str, times: int = 1) -> str:
    """Repeats."""
    await asyncio.sleep(0)
    return text * times


def give(kind: str, images) -> object:
    """Returns a value of some kind."""
    import numpy

    cmyk = images[0].convert("CMYK")
    return {"none": None, "array": numpy.arange(3), "mixed": ["a", cmyk, {"b": 1}, images[0]], "odd": object()}[kind]


def misbehave(how: str) -> int:
    """Fails in some way, or gives its process id."""
    if how == "raise":
        raise KeyError("no such city")
    if how == "exit":
        raise SystemExit(1)
    if how == "crash":
        os._exit(7)
    if how == "hang":
        time.sleep(60)
    return os.getpid()


def meet(folder: str, name: str, others: int) -> int:
    """Waits until so many others have come, and says how many were there with it."""
    Path(folder, name).touch()
    while len(list(Path(folder).iterdir())) <= others:
        time.sleep(0.01)
    return len(list(Path(folder).iterdir())) - 1
