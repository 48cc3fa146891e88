"""What is refused before workers start: mistakes in a user's estimator or loss, and keys that contradict."""

import math

import pytest
import torch
from support.material import recipe

from mm_rl import InputError
from mm_rl.algorithms.distillation import DistillationLoss
from mm_rl.algorithms.losses import build_loss, example_tokens
from mm_rl.algorithms.trial import check_user_functions
from mm_rl.config.inert import keys_without_effect
from mm_rl.config.loading import build_config
from mm_rl.config.resuming import check_resumable
from mm_rl.config.settings.distillation import DistillationSettings
from mm_rl.rewards.verifier import Reward, parts_of

LOSS = "def own(logprobs, old_logprobs, advantages): return "
ESTIMATOR = "def own(rewards): return "


def checked(tmp_path, key, source, **keys):
    (tmp_path / "mine.py").write_text("import torch\n" + source)
    config = recipe(load="unused", filter_groups_enable=False, **{key: f"{tmp_path}/mine.py:own"}, **keys)
    return config, check_user_functions(config)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (LOSS + "(logprobs * advantages).mean()", r"returned shape \[\] as its loss, for 10 tokens"),
        (LOSS + "logprobs[:, None]", r"shape \[10, 1\]"),
        (LOSS + "None", "returned a NoneType"),
        (LOSS + "logprobs, {'clipped': 0.5}", "a float as its clipped"),
        (LOSS + "logprobs, {'pg_loss': logprobs}", "whose name is taken"),
        (LOSS + "logprobs, {'x': logprobs} if len(logprobs) > 3 else {}", "Keep to one set"),
        (LOSS + "advantages * old_logprobs", "without gradient"),
        (LOSS + "logprobs / advantages", "gives -inf as its loss for a token with .* advantages 0"),
        (LOSS + "(logprobs - old_logprobs).square().sqrt()", "gives nan as its gradient"),
        (LOSS + "logprobs.exp().mul_(2)", "fails in the backward pass"),
        (LOSS + "logprobs * (advantages - advantages.mean())", "would depend on the layout"),
        (LOSS + "logprobs * torch.rand_like(logprobs)", "no random numbers"),
        (LOSS + "missing", r"raised NameError.*\(mine.py, line 2\)"),
        ("def own(log_prob): ...", "missing a required argument: 'log_prob'.*from logprobs, old_logprobs"),
        ("def own(logprobs, ref_logprobs): ...", "Set rl_config.use_reference_model to true"),
        ("def own(logprobs, teacher_logprobs): ...", "takes teacher_logprobs. Set distillation"),
        ("async def own(logprobs): ...", "is `async`"),
        ("def onw(logprobs): ...", "has no function 'own'.*onw"),
        ("def own(", "fails when imported: SyntaxError"),
    ],
)
def test_a_wrong_loss(tmp_path, source, message):
    with pytest.raises(InputError, match=message):
        checked(tmp_path, "policy_loss", source)


@pytest.mark.parametrize(
    ("source", "keys", "message"),
    [
        (ESTIMATOR + "rewards[0]", {}, r"returned shapes \[\(\), .* for groups of \[4, "),
        (ESTIMATOR + "None", {}, "returned None. Return a list"),
        (ESTIMATOR + "[(r - r.mean()) / r.std() for r in rewards]", {}, r"not finite, for the rewards \[0. 0. 0. 0.\]"),
        (ESTIMATOR + "rewards", {"adv_estimator_kwargs": {"alpha": 1}}, "unexpected keyword argument 'alpha'"),
        (ESTIMATOR + "rewards", {"adv_estimator_kwargs": {"rewards": 1}}, "which the trainer fills"),
    ],
)
def test_a_wrong_estimator(tmp_path, source, keys, message):
    with pytest.raises(InputError, match=message):
        checked(tmp_path, "adv_estimator", source, **keys)


def test_a_missing_file(tmp_path):
    with pytest.raises(InputError, match=r"policy_loss: cannot read .*nowhere\.py"):
        check_user_functions(recipe(load="unused", policy_loss=f"{tmp_path}/nowhere.py:own"))


def test_a_loss_runs_without_its_file_and_cannot_change_the_fields(tmp_path):
    source = (
        "def own(logprobs, ref_logprobs, advantages, k): advantages *= k; return advantages * (logprobs - ref_logprobs)"
    )
    config, sources = checked(tmp_path, "policy_loss", source, use_reference_model=True, policy_loss_kwargs={"k": 3})
    (tmp_path / "mine.py").unlink()
    loss, tokens = (
        build_loss(config.loss, sources={name: text + "\n" for name, text in sources.items()}),
        example_tokens(),
    )
    wanted = 3 * tokens["advantages"] * (tokens["logprobs"] - tokens["ref_logprobs"])
    torch.testing.assert_close(loss(tokens)[0], wanted)
    torch.testing.assert_close(tokens, example_tokens())
    assert "ref_logprobs" in loss.needs and config.builds_reference


def test_a_loss_may_take_the_place_of_the_teachers_term(tmp_path):
    keys = {DistillationSettings.key_of("weights"): "teacher", "distillation_loss_coef": 0}
    source = "def own(logprobs, teacher_logprobs): return logprobs * teacher_logprobs.exp()"
    config, sources = checked(tmp_path, "policy_loss", source, **keys)
    loss = DistillationLoss(config.distillation, build_loss(config.loss, sources=sources), config.loss, stale=False)
    tokens = {name: example_tokens()[name] for name in ("logprobs", "entropy", *loss.needs)}
    torch.testing.assert_close(loss(tokens)[0], tokens["logprobs"] * tokens["teacher_logprobs"].exp())


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("policy_loss=cipso", "choose from vanilla, .*perhaps cispo"),
        ("policy_loss=mine.py", "or write file.py:function"),
        ("algorithm=rloo", "that is a value of rl_config.adv_estimator"),
        ("algorithm=gspo policy_loss=sapo", "gspo has its own loss"),
        ("clip_ratio_low=2 clip_ratio_high=3", "must not exceed 1"),
        ("use_reference_model=true", "is for your own loss"),
        ("adv_estimator=reinforce++ n_samples_per_prompt=1", "since rl_config.filter_groups_enable compares"),
        ("adv_estimator=gdpo", "needs rl_config.gdpo_reward_keys"),
        ("adv_estimator=gdpo gdpo_reward_keys=[a,b] gdpo_reward_weights=[1]", "one weight for each of the 2"),
        ("adv_estimator=gdpo gdpo_reward_keys=[a] reward_kl_coef=0.1", "ignores the total reward"),
        ("adv_estimator=gdpo gdpo_reward_keys=[a] overlong_buffer_enable=true", "ignores the total reward"),
        ("importance_weight_bounds=0.5_2", "0.52 of a ratio must enclose 1"),
        ("importance_weight_bounds=[0.5,2] importance_weight_cap=2", "Give only one"),
        ("importance_weight_level=none importance_weight_cap=2", "there are no weights"),
        ("rejection_masks=token_k1", "give each mask its bounds"),
        ("rejection_masks.seq_max_k1=2", "choose from token_k1"),
        ("rejection_masks.token_k3=0.5_2", "takes one upper bound"),
        ("rejection_masks.token_k3=nan", "finite numbers"),
        ("use_engine_logprobs=true importance_weight_normalize=true", "before the first step"),
        ("use_engine_logprobs=true importance_weight_level=sequence", "is the importance weight already"),
    ],
)
def test_keys_that_are_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        build_config({"actor_config": {"load": "unused"}}, [f"rl_config.{one}" for one in overrides.split()])


def test_keys_of_another_estimator_or_loss_are_without_effect():
    config = recipe(load="unused", adv_estimator="rloo", policy_loss="sapo", gamma=0.5, clip_ratio_c=2, tau_pos=2)
    assert keys_without_effect(config).keys() == {"rl_config.gamma", "rl_config.clip_ratio_c"}


def test_a_checkpoint_from_before_these_keys_resumes():
    config = recipe(load="unused", algorithm="gspo", adv_estimator="group_norm", gamma=0.5)
    new = ("rl_config.gamma", "rl_config.adv_estimator", "rl_config.policy_loss")
    saved = {key: value for key, value in config.by_key().items() if key not in new}
    check_resumable(config, saved)
    with pytest.raises(InputError, match="adv_estimator: grpo then, rloo now"):
        check_resumable(recipe(load="unused", algorithm="gspo", adv_estimator="rloo"), saved)


def test_a_failed_reward_has_each_parts_lowest_value_and_an_abstention_none():
    group = [
        Reward(1.0, True, {"mine": 1.0}, {"format": 0.5}),
        Reward(0.5, False, {"mine": 0.5}, {"format": 0.25}),
        Reward(0.0, False, {"mine": 0.0}, failure="timeout"),
        Reward(0.0, False, {"mine": None}),
    ]
    parts = parts_of(group)
    assert parts["format"] == pytest.approx([0.5, 0.25, 0.25, math.nan], nan_ok=True)
    assert parts["mine"] == pytest.approx([1, 0.5, 0, math.nan], nan_ok=True)
