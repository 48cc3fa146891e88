"""Tracks what is on the device, so that an order of offloads that would exhaust an accelerator fails on a CPU too."""

from collections.abc import Callable, Iterable
from typing import Literal

Resident = Literal["parameters", "gradients", "optimizer", "engine weights", "kv cache"]
ACTOR_STATE: tuple[Resident, ...] = ("optimizer", "gradients", "parameters")

_EXCLUSIVE: tuple[tuple[Resident, Resident], ...] = (
    ("optimizer", "engine weights"),
    ("gradients", "engine weights"),
    ("parameters", "kv cache"),
)


class PhaseError(RuntimeError):
    """An offload, onload, sleep or wake came out of order."""


class MemoryTracker:
    def __init__(self, never_offloaded: Iterable[Resident] = ()) -> None:
        self._never_offloaded = set(never_offloaded)
        self._present: set[Resident] = set()
        self._cache_is_released = True
        self.sleeping_bytes = 0
        """What the engine's sleep gave back to the device, which torch goes on counting."""

    def release_cache(self, release: Callable[[], None]) -> None:
        """Releases torch's cached memory, which the engine cannot use because it maps its own."""
        release()
        self._cache_is_released = True

    def enter(self, resident: Resident) -> None:
        if resident == "kv cache":
            self._check_present("engine weights")
        for pair in _EXCLUSIVE:
            if resident in pair and self._never_offloaded.isdisjoint(pair):
                for other in self._present.intersection(pair) - {resident}:
                    raise PhaseError(f"No room for the {resident}: offload the {other} first.")
        if resident in ("engine weights", "kv cache") and not self._cache_is_released:
            raise PhaseError(f"No room for the {resident}: release the allocator's cache first.")
        self._present.add(resident)

    def leave(self, *residents: Resident) -> None:
        self.require(*residents)
        self._present.difference_update(residents)

    def require(self, *residents: Resident) -> None:
        """Call this before each step that computes or frees anything."""
        self._cache_is_released = False
        self._check_present(*residents)

    def _check_present(self, *residents: Resident) -> None:
        if absent := [resident for resident in residents if resident not in self._present]:
            raise PhaseError(f"Not on the device: {', '.join(absent)}.")
