"""Who holds the device's memory. A wrong order would run an accelerator out of memory, but pass on a CPU."""

from collections.abc import Iterable
from typing import Literal

Resident = Literal["parameters", "gradients", "optimizer", "engine weights", "kv cache"]

_RIVALS: tuple[tuple[Resident, Resident], ...] = (
    ("optimizer", "engine weights"),
    ("gradients", "engine weights"),
    ("parameters", "kv cache"),
)


class TurnError(RuntimeError):
    """A step of the memory hand-over came out of order."""


class MemoryTurns:
    def __init__(self, never_offloaded: Iterable[Resident] = ()) -> None:
        self._never_offloaded = set(never_offloaded)
        self._present: set[Resident] = set()

    def enter(self, resident: Resident) -> None:
        if resident == "kv cache":
            self.require("engine weights")
        for pair in _RIVALS:
            if resident in pair and self._never_offloaded.isdisjoint(pair):
                for rival in self._present.intersection(pair) - {resident}:
                    raise TurnError(f"No room for the {resident}: offload the {rival} first.")
        self._present.add(resident)

    def leave(self, *residents: Resident) -> None:
        self.require(*residents)
        self._present.difference_update(residents)

    def require(self, *residents: Resident) -> None:
        if absent := [resident for resident in residents if resident not in self._present]:
            raise TurnError(f"Not on the device: {', '.join(absent)}.")
