"""Settings of validation."""

from pydantic import NonNegativeInt, PositiveInt

from mm_rl.config.settings.declaration import GENERATE, RL, Settings, key
from mm_rl.config.settings.rollout import SamplingSettings

VALIDATION = GENERATE + "val_sampling_config."
MOST_SAMPLES = 4096


class ValidationSettings(Settings):
    """Validation"""

    samples: int = key(
        VALIDATION + "n", 0, "Sampled responses per validation row, beside the greedy one", ge=0, le=MOST_SAMPLES
    )
    chosen_ks: tuple[PositiveInt, ...] | None = key(
        VALIDATION + "k", None, "The k of pass@k and maj@k, beside `n`; default: the powers of 2 below `n`"
    )
    temperature: float | None = key(VALIDATION + "temperature", None, "Default: that of training", ge=0.01)
    top_p: float | None = key(VALIDATION + "top_p", None, "Default: that of training", gt=0, le=1)
    top_k: int | None = key(VALIDATION + "top_k", None, "Default: that of training", ge=-1)
    min_p: float | None = key(VALIDATION + "min_p", None, "Default: that of training", ge=0, le=1)
    logged_rows: NonNegativeInt | None = key(
        RL + "logged_val_rows", None, "Rows whose responses each validation writes to `validation/`; default: all"
    )

    @property
    def ks(self) -> list[int]:
        powers = (2**power for power in range(1, self.samples.bit_length()))
        chosen = powers if self.chosen_ks is None else self.chosen_ks
        return sorted({k for k in chosen if k < self.samples} | {self.samples})

    def sampling(self, training: SamplingSettings) -> SamplingSettings:
        own = self.model_dump(include={"temperature", "top_p", "top_k", "min_p"}, exclude_none=True)
        return training.model_copy(update=own)
