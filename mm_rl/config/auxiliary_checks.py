"""Contradictions in the keys of the critic and of distillation."""

from collections.abc import Iterator

from mm_rl.config.schema import Config
from mm_rl.config.settings.reward import NO_VERIFIER


def check_auxiliary(config: Config) -> list[str]:
    if config.run.stage == "sft":
        return []
    return [*_critic(config), *_distillation(config), *_without_verifier(config)]


def _critic(config: Config) -> Iterator[str]:
    critic, key = config.critic, config.critic.key_of
    if not config.loss.needs_critic:
        if config.run.stage == "ray_ppo":
            yield f"stage: ray_ppo trains a critic. Set {config.loss.key_of('estimator')} to gae."
        return
    if not 0 <= critic.lam <= 1:
        yield f"{key('lam')} ({critic.lam}) must be from 0 to 1."
    if critic.value_clip <= 0:
        yield f"{key('value_clip')} ({critic.value_clip}) must be above 0."
    if critic.warmup_share and critic.warmup_iterations:
        yield f"{key('warmup_share')} and lr_warmup_iters say the same. Give only one."
    if critic.decay_iterations and critic.warmup_iterations >= critic.decay_iterations:
        yield f"{key('decay_iterations')} includes the warm-up, so it must be above lr_warmup_iters."
    if critic.decay != "constant" and critic.min_lr > critic.lr:
        yield f"{key('min_lr')} ({critic.min_lr}) must not exceed lr ({critic.lr})."


def _distillation(config: Config) -> Iterator[str]:
    settings, key = config.distillation, config.distillation.key_of
    if not settings.teachers:
        if not settings.with_rewards:
            yield f"{key('with_rewards')} is false, but there is no teacher. Set {key('weights')}."
        return
    if settings.mode in ("k1", "kl") and not settings.as_advantage:
        yield (
            f"{key('mode')}: {settings.mode} needs {key('as_advantage')}, since as a loss its gradient does not "
            "depend on the teacher. Set that to true, or take k2."
        )
    of_rewards = {
        config.filter.key_of("enabled"): config.filter.enabled,
        f"{config.loss.key_of('estimator')}: gae": config.loss.needs_critic,
        config.loss.key_of("reward_kl_weight"): config.loss.reward_kl_weight,
    }
    for name in (name for name, given in of_rewards.items() if given and settings.alone):
        yield f"{name} acts on the rewards, which {key('with_rewards')}: false leaves out. Remove one of the two."


def _without_verifier(config: Config) -> Iterator[str]:
    key = config.reward.key_of("verifiers")
    if NO_VERIFIER not in config.reward.verifiers:
        return
    if len(config.reward.verifiers) > 1 or not config.distillation.alone:
        yield f"{key}: [{NO_VERIFIER}] is for distillation alone, and stands by itself. Name a verifier."
    elif config.data.validation_sets or config.data.split_shares[1]:
        yield f"Validation scores the answers, and no verifier is named. Set {key}, such as [acc_for_dapo]."
