"""DAPO's overlong penalty, which is added to a verifier's score."""

from mm_rl.config.settings.reward import RewardSettings


def overlong_penalty(length: int, limit: int, settings: RewardSettings) -> float:
    """0 up to `limit` minus the buffer, falling linearly to minus the factor at `limit`."""
    if not settings.overlong_enabled:
        return 0.0
    excess = length - (limit - settings.overlong_buffer)
    return -settings.overlong_factor * min(max(excess / settings.overlong_buffer, 0.0), 1.0)
