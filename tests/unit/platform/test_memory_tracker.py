"""The order in which the actor and the engine may take a device's memory."""

import pytest

from mm_rl.platform.memory_tracker import MemoryTracker, PhaseError


def test_the_engine_cannot_wake_beside_the_allocators_cache():
    turns = MemoryTracker(never_offloaded=["parameters"])
    turns.enter("parameters")
    for part in ("engine weights", "kv cache"):
        turns.require("parameters")
        with pytest.raises(PhaseError, match="release the allocator's cache"):
            turns.enter(part)
        turns.release_cache(lambda: None)
        turns.enter(part)


def test_waking_the_engine_beside_the_optimizer_is_refused():
    turns = MemoryTracker()
    turns.enter("optimizer")
    with pytest.raises(PhaseError, match="offload the optimizer first"):
        turns.enter("engine weights")
