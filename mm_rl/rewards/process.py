"""The process that runs verifiers, seen from its parent."""

from collections.abc import Sequence
from pathlib import Path

from mm_rl.config.settings.reward import RewardSettings
from mm_rl.rewards.verifier import Traits
from mm_rl.runtime.process import ChildProcess


class GradingProcess(ChildProcess):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder, "mm_rl.rewards.worker")

    def load_verifiers(self, names: Sequence[str], settings: RewardSettings, width: int = 0) -> dict[str, Traits]:
        """Waits until the process has these verifiers ready. With a `width`, it runs that many calls at once."""
        loaded = self.load((list(names), settings, width), ", ".join(names))
        return {name: Traits(**traits) for name, traits in loaded.items()}
