"""The policy losses, listed in `POLICY_LOSSES`. Each gives every token's loss, and statistics that are shares."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from mm_rl.algorithms.per_sample import sample_mean
from mm_rl.config.settings.learning import LossSettings

if TYPE_CHECKING:
    from torch import Tensor

    Terms = tuple[Tensor, dict[str, Tensor]]

_DPPO_RATIO_CAP = 3.0


@dataclass(frozen=True)
class PolicyTokens:
    """All tensors are [L]. `log_ratios` are each token's own, or for GSPO its sample's."""

    logprobs: Tensor
    old_logprobs: Tensor
    log_ratios: Tensor
    advantages: Tensor


def token_log_ratios(logprobs: Tensor, old_logprobs: Tensor) -> Tensor:
    # The clamp only keeps the exponential finite.
    return (logprobs - old_logprobs).clamp(-20, 20)


def sequence_log_ratios(
    logprobs: Tensor, old_logprobs: Tensor, samples: Tensor, rejected: Tensor | None = None
) -> Tensor:
    """GSPO: each token has its sample's mean log-ratio as value, and its own gradient."""
    means = sample_mean((logprobs - old_logprobs).detach(), samples, rejected)
    return (means + (logprobs - logprobs.detach())).clamp(max=10)


def clipped_policy_loss(
    log_ratios: Tensor, advantages: Tensor, ratio_range: tuple[float, float], dual_clip: float | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """The loss of each token, whether its clip is active, and whether its dual clip is. All tensors are [L]."""
    ratio = log_ratios.exp()
    free, clipped = -advantages * ratio, -advantages * ratio.clamp(*ratio_range)
    is_clipped = clipped > free
    loss = clipped.where(is_clipped, free)
    if dual_clip is None:
        return loss, is_clipped, is_clipped.new_zeros(is_clipped.shape)
    is_capped = (advantages < 0) & (ratio > dual_clip)
    return (-advantages * dual_clip).where(is_capped, loss), is_clipped, is_capped


def ppo(tokens: PolicyTokens, settings: LossSettings) -> Terms:
    loss, clipped, capped = clipped_policy_loss(
        tokens.log_ratios, tokens.advantages, settings.ratio_range, settings.dual_clip
    )
    return loss, {"pg_clipfrac": clipped} | ({"pg_clipfrac_lower": capped} if settings.dual_clip else {})


def reinforce(tokens: PolicyTokens, settings: LossSettings) -> Terms:
    return -tokens.advantages * tokens.logprobs, {}


def cispo(tokens: PolicyTokens, settings: LossSettings) -> Terms:
    """Clips the ratio as a weight, so that a clipped token keeps a gradient."""
    ratio = tokens.log_ratios.detach().exp()
    weight = ratio.clamp(*settings.ratio_range)
    return -weight * tokens.advantages * tokens.logprobs, {"pg_clipfrac": weight != ratio}


def sapo(tokens: PolicyTokens, settings: LossSettings) -> Terms:
    """A smooth gate in the place of the clip."""
    advantages = tokens.advantages
    tau = advantages.new_full(advantages.shape, settings.tau_negative).masked_fill(
        advantages > 0, settings.tau_positive
    )
    return -advantages * 4 / tau * (tau * tokens.log_ratios.expm1()).sigmoid(), {}


def dppo_tv(tokens: PolicyTokens, settings: LossSettings) -> Terms:
    return _dppo(tokens, (tokens.logprobs.detach().exp() - tokens.old_logprobs.exp()).abs(), settings)


def dppo_kl(tokens: PolicyTokens, settings: LossSettings) -> Terms:
    new, old = tokens.logprobs.detach(), tokens.old_logprobs
    # Rounding can leave a log-prob just above 0.
    others, old_others = ((-logprobs.expm1()).clamp(min=0) for logprobs in (new, old))
    divergence = old.exp() * (old - new) + old_others * ((old_others + 1e-8) / (others + 1e-8)).log()
    return _dppo(tokens, divergence, settings)


def _dppo(tokens: PolicyTokens, divergence: Tensor, settings: LossSettings) -> Terms:
    """Masks a token whose probability has moved too far in the direction of its advantage."""
    (low, high), log_ratios, advantages = settings.clips, tokens.log_ratios.detach(), tokens.advantages
    risen, fallen = (log_ratios > 0) & (divergence > high), (log_ratios < 0) & (divergence > low)
    masked = (risen & (advantages > 0)) | (fallen & (advantages < 0))
    ratio, cap = log_ratios.exp(), settings.dual_clip or _DPPO_RATIO_CAP
    loss = -ratio.clamp(max=cap) * advantages * tokens.logprobs * ~masked
    return loss, {"pg_clipfrac": masked, "pg_clipfrac_lower": (ratio > cap) & (advantages != 0) & ~masked}


POLICY_LOSSES: dict[str, Callable[[PolicyTokens, LossSettings], Terms]] = {
    "vanilla": ppo,
    "gspo": ppo,
    "reinforce": reinforce,
    "cispo": cispo,
    "sapo": sapo,
    "dppo_tv": dppo_tv,
    "dppo_kl": dppo_kl,
}
