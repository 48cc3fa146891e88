"""Contradictions between the keys of estimator, loss and rollout correction."""

from collections.abc import Iterator

from mm_rl.config.schema import Config
from mm_rl.config.settings.learning import LossSettings
from mm_rl.config.settings.names import LOSS_NAMES

_key = LossSettings.key_of


def check_algorithm(config: Config) -> list[str]:
    # Scoring uses none of these keys, and may inherit only some of them from a chain or a downloaded recipe.
    if config.run.stage == "eval":
        return []
    return [*_estimator(config), *_loss(config.loss), *_correction(config.loss)]


def _estimator(config: Config) -> Iterator[str]:
    loss, named = config.loss, f"{_key('estimator')}: {config.loss.estimator}"
    compares = loss.uses_groups and (config.distillation.with_rewards or not config.distillation.teachers)
    if config.batch.samples_per_prompt < 2 and (compares or config.filter.enabled):
        cause = named if compares else config.filter.key_of("enabled")
        yield f"{config.batch.key_of('samples_per_prompt')} must be at least 2, since {cause} compares samples."
    if loss.estimator != "gdpo":
        return
    if not loss.gdpo_keys or len(set(loss.gdpo_keys)) < len(loss.gdpo_keys):
        yield f"{named} needs {_key('gdpo_keys')}, which lists each part of the reward once."
    if loss.gdpo_weights is not None and len(loss.gdpo_weights) != len(loss.gdpo_keys):
        yield f"{_key('gdpo_weights')} needs one weight for each of the {len(loss.gdpo_keys)} gdpo_reward_keys."
    if loss.reward_kl_weight:
        yield f"{named} ignores the total reward, and so {_key('reward_kl_weight')}. Use init_kl_coef."
    if config.reward.overlong_enabled:
        key = config.reward.key_of("overlong_enabled")
        yield f"{named} ignores the total reward, and so {key}. Return a length penalty as one of the parts."


def _loss(loss: LossSettings) -> Iterator[str]:
    if loss.algorithm == "gspo" and loss.policy_loss not in ("vanilla", "gspo"):
        yield f"{_key('algorithm')}: gspo has its own loss. For {loss.policy_loss}, set it to grpo or dapo."
    if loss.policy_loss in ("vanilla", "gspo") and loss.clip_higher:
        if loss.clip_low > loss.clip_high:
            yield f"{_key('clip_low')} ({loss.clip_low}) must not exceed clip_ratio_high ({loss.clip_high})."
        elif loss.clip_low > 1:
            yield f"{_key('clip_low')} ({loss.clip_low}) must not exceed 1, which leaves the ratio no lower bound."
    if loss.reference and loss.policy_loss in LOSS_NAMES:
        yield f"{_key('reference')} is for your own loss. For a KL term, set init_kl_coef."


def _correction(loss: LossSettings) -> Iterator[str]:
    fields = ("importance_cap", "importance_bounds", "importance_normalized")
    given = [_key(field) for field in fields if getattr(loss, field)]
    if loss.importance_cap and loss.importance_bounds:
        yield f"{_key('importance_bounds')} takes the place of {_key('importance_cap')}. Give only one."
    if loss.importance_level == "none" and given:
        yield f"{_key('importance_level')} is none, so there are no weights for {given[0]}. Remove one of the two."
    if not loss.rollout_as_old:
        return
    bypass = _key("rollout_as_old")
    if loss.importance_normalized:
        yield f"{_key('importance_normalized')} needs the pass before the first step, which {bypass} skips."
    only_truncates = loss.policy_loss in ("vanilla", "gspo") and loss.importance_level != "sequence"
    if loss.weighs_tokens() and loss.policy_loss != "reinforce" and (loss.importance_bounds or not only_truncates):
        yield (
            f"With {bypass}, the ratio in policy_loss: {loss.policy_loss} is the importance weight already. Remove "
            "the importance_weight_* keys, or set policy_loss to reinforce. rejection_masks work with any loss."
        )
