"""verl's estimator, loss, KL terms, rollout correction and distillation."""

from mm_rl.config.settings.learning import ESTIMATOR_NAMES, LOSS_NAMES
from mm_rl.importers.draft import Draft
from mm_rl.importers.foreign import Foreign
from mm_rl.importers.verl_tables import ACTOR

_CORRECTION = "algorithm.rollout_correction."
_TEACHERS, _DISTILLATION_LOSS = "distillation.teacher_models.", "distillation.distillation_loss."


def translate_algorithm(source: Foreign, draft: Draft) -> None:
    """Call this after the batch's keys are read, since the group filter decides which algorithm this is."""
    _estimator(source, draft)
    _policy_loss(source, draft)
    _corrections(source, draft)
    _distillation(source, draft)
    if draft.value("distillation_config.use_task_rewards") is False:
        terms = f"{ACTOR}entropy_coeff {ACTOR}use_kl_loss {ACTOR}kl_loss_* algorithm.use_kl_in_reward algorithm.kl_*"
        source.skip(terms, "in verl too, use_task_rewards: false leaves the teacher's term alone")
    else:
        _entropy_and_kl_terms(source, draft)


def carry_estimator(source: Foreign, draft: Draft, names: dict[str, str], default: str) -> str:
    """The keys that verl and EasyR1 have in common."""
    if (estimator := source.choice("algorithm.adv_estimator", names, default)) != "grpo":
        given = source.given("algorithm.adv_estimator")
        draft.set("adv_estimator", estimator, given or "the default of algorithm.adv_estimator")
    if estimator in ("gae", "reinforce_plus_plus"):
        draft.carry("gamma", source, "algorithm.gamma", float)
    if estimator == "gae":
        draft.carry("lam", source, "algorithm.lam", float)
        draft.carry("critic_warmup", source, "trainer.critic_warmup", int)
    source.only("trainer.critic_warmup", (0,), "only gae has a critic")
    source.skip("algorithm.gamma algorithm.lam", f"feature off: {estimator} does not use it")
    return str(estimator)


def _estimator(source: Foreign, draft: Draft) -> None:
    names = {name: name for name in ESTIMATOR_NAMES} | {"grpo_vectorized": "grpo", "rloo_vectorized": "rloo"}
    estimator = carry_estimator(source, draft, names, "gae")
    source.only("critic.enable", (estimator == "gae",), "gae has a critic, and no other estimator does")
    if estimator in ("grpo", "gdpo"):
        draft.carry("norm_adv_by_std", source, "algorithm.norm_adv_by_std_in_grpo", bool)
    if estimator == "gdpo":
        draft.carry("gdpo_reward_keys", source, "algorithm.gdpo_reward_keys", list[str])
        draft.carry("gdpo_reward_weights", source, "algorithm.gdpo_reward_weights", list[float])
    source.skip("algorithm.norm_adv_by_std_in_grpo algorithm.gdpo_*", f"feature off: {estimator} does not use it")


def _policy_loss(source: Foreign, draft: Draft) -> None:
    modes = {name: name for name in LOSS_NAMES if name != "reinforce"} | {"bypass_mode": "vanilla"}
    loss = source.choice(ACTOR + "policy_loss.loss_mode", modes, "vanilla")
    if source.get(_CORRECTION + "bypass_mode", bool, False):
        # verl replaces the loss that the script names.
        loss = source.choice(_CORRECTION + "loss_type", {"ppo_clip": "vanilla", "reinforce": "reinforce"}, "ppo_clip")
        if source.raw(ACTOR + "policy_loss.loss_mode") not in (None, "vanilla", "bypass_mode"):
            draft.notes.append("As in verl, bypass_mode replaces the loss of policy_loss.loss_mode by its own.")
    draft.set("algorithm", "gspo" if loss == "gspo" else "dapo" if draft.value("filter_groups_enable") else "grpo")
    if loss not in ("vanilla", "gspo"):
        draft.set("policy_loss", loss, "rollout_correction.loss_type" if loss == "reinforce" else "loss_mode")
    draft.carry("mini_batch_size", source, ACTOR + "ppo_mini_batch_size", int, 256)
    draft.carry("epochs", source, ACTOR + "ppo_epochs", int)
    draft.carry("shuffle_mini_batch", source, ACTOR + "shuffle", bool)
    if loss not in ("sapo", "reinforce"):
        for side in ("clip_ratio_low", "clip_ratio_high"):
            # Only a side that is set to null falls back on clip_ratio.
            nulled = source.is_null(ACTOR + side)
            draft.carry(side, source, f"{ACTOR}{side} {ACTOR}clip_ratio" if nulled else ACTOR + side, float, 0.2)
        source.skip(ACTOR + "clip_ratio", "in verl too, clip_ratio_low and clip_ratio_high decide, even by default")
    if loss in ("vanilla", "dppo_tv", "dppo_kl"):
        draft.carry("clip_ratio_c", source, ACTOR + "clip_ratio_c", float, 3.0)
    source.skip(ACTOR + "clip_ratio*", f"feature off: {loss} has no such clip")
    if loss == "sapo":
        for name in ("tau_pos", "tau_neg"):
            draft.carry(name, source, ACTOR + name, float)
            source.skip(f"{ACTOR}policy_loss.{name}", f"in verl too, the loss reads actor.{name}")
    if loss in ("gspo", "sapo"):
        if source.get(ACTOR + "loss_agg_mode", str, "token-mean") != "seq-mean-token-mean":
            name = loss.upper()
            draft.notes.append(
                f"{name} averages each sample first. Here its KL and entropy terms do too, unlike verl's."
            )
        draft.set("loss_agg_mode", "seq-mean-token-mean" if loss == "sapo" else None, "as always in verl's SAPO")
    else:
        by_token = source.get(ACTOR + "use_token_level_loss", bool, True)
        usual = "token-mean" if by_token else "seq-mean-token-mean"
        draft.carry("loss_agg_mode", source, ACTOR + "loss_agg_mode", str, usual)
    draft.carry("loss_scale_factor", source, ACTOR + "loss_scale_factor", float)


def _entropy_and_kl_terms(source: Foreign, draft: Draft) -> None:
    if source.get(ACTOR + "entropy_coeff", float):
        draft.carry("entropy_coeff", source, ACTOR + "entropy_coeff", float)
    if source.get(ACTOR + "use_kl_loss", bool, False):
        draft.carry("init_kl_coef", source, ACTOR + "kl_loss_coef", float, 0.001)
        draft.carry("kl_penalty", source, ACTOR + "kl_loss_type", str)
    source.skip(ACTOR + "kl_loss_*", "feature off: use_kl_loss is false")
    if source.get("algorithm.use_kl_in_reward", bool, False):
        draft.carry("reward_kl_coef", source, "algorithm.kl_ctrl.kl_coef", float, 0.001)
        draft.carry("reward_kl_penalty", source, "algorithm.kl_penalty", str)
        source.only("algorithm.kl_ctrl.type", ("fixed",), "the KL weight is constant")
        source.skip("algorithm.kl_ctrl.*", "feature off: the KL weight is fixed")
    source.skip("algorithm.kl_ctrl.* algorithm.kl_penalty", "feature off: use_kl_in_reward is false")


def _corrections(source: Foreign, draft: Draft) -> None:
    bypass = draft.carry("use_engine_logprobs", source, _CORRECTION + "bypass_mode", bool)
    level = source.choice(_CORRECTION + "rollout_is", {"token": "token", "sequence": "sequence", "null": None}, "null")
    if bypass and not (level and draft.value("policy_loss") == "reinforce"):
        draft.set("importance_weight_level", "none", "in bypass_mode, verl weighs only the loss `reinforce`")
    elif level:
        draft.set("importance_weight_level", level, "rollout_correction.rollout_is")
        # As text, since Python reads 0.5_2 as the number 0.52.
        if "_" in (threshold := source.get(_CORRECTION + "rollout_is_threshold", str, "2.0")):
            draft.set("importance_weight_bounds", threshold, "rollout_correction.rollout_is_threshold")
        else:
            draft.carry("importance_weight_cap", source, _CORRECTION + "rollout_is_threshold", float, 2.0)
        draft.carry("importance_weight_normalize", source, _CORRECTION + "rollout_is_batch_normalize", bool)
    elif source.get(ACTOR + "tis_imp_ratio_cap", float, -1) > 0:
        draft.carry("importance_weight_cap", source, ACTOR + "tis_imp_ratio_cap", float)
    if masks := source.get(_CORRECTION + "rollout_rs", str, "").replace(",", " ").split():
        bounds = source.get(key := _CORRECTION + "rollout_rs_threshold", str, "").replace(",", " ").split()
        if len(bounds) in (1, len(masks)):
            paired = dict(zip(masks, bounds * (len(masks) // len(bounds)), strict=True))
            draft.set("rejection_masks", paired, "rollout_correction.rollout_rs and rollout_rs_threshold")
        else:
            source.fault(key, f"must give one bound, or one for each of the {len(masks)} masks")
    source.refuse(_CORRECTION + "rollout_token_veto_threshold", "use the mask seq_max_k2 or seq_max_k3")
    unused = f"{_CORRECTION}*threshold* {_CORRECTION}rollout_is_batch_normalize {_CORRECTION}loss_type"
    source.skip(unused, "feature off: no correction uses it")


def _distillation(source: Foreign, draft: Draft) -> None:
    if not source.get("distillation.enabled", bool, False):
        return
    names = dict.fromkeys(key.split(".")[2] for key in source.unread() if key.startswith(_TEACHERS))
    # verl drops its default entry where the script adds others.
    teachers = [name for name in names if name != "teacher_model"] or ["teacher_model"]
    paths = [source.get(key := f"{_TEACHERS}{name}.model_path", str) or _missing(source, key) for name in teachers]
    if len(teachers) == 1:
        draft.set("distillation_config.load", paths[0], f"{_TEACHERS}{teachers[0]}.model_path")
    else:
        keys = [source.get(key := f"{_TEACHERS}{name}.key", str) or _missing(source, key) for name in teachers]
        draft.set("distillation_config.teacher_routes", dict(zip(keys, paths, strict=True)), _TEACHERS + "*.key")
        column = source.get("data.reward_fn_key", str, "data_source")
        if source.get("distillation.teacher_key", str, "data_source") != column:
            source.fault("distillation.teacher_key", f"must be {column}, since a row's data source chooses its teacher")
    kinds = dict.fromkeys(("use_policy_gradient", "use_task_rewards"), bool) | {"loss_mode": str, "topk": int}
    numbers = "distillation_loss_coef loss_max_clamp log_prob_min_clamp clip_ratio_low clip_ratio_high"
    for name, kind in (kinds | dict.fromkeys(numbers.split(), float)).items():
        draft.carry(f"distillation_config.{name}", source, _DISTILLATION_LOSS + name, kind)
    source.only(_DISTILLATION_LOSS + "policy_loss_mode", ("vanilla",), "its policy gradient is the clipped one")
    source.skip(
        f"{_DISTILLATION_LOSS}clip_ratio {_DISTILLATION_LOSS}*chunk*", "the two clips decide; logits are chunked"
    )
    source.refuse(_TEACHERS + "*.inference.*quant*", "the teacher holds its folder's own weights")
    placed = f"distillation.n* {_TEACHERS}*.num_replicas {_TEACHERS}*.inference.*"
    source.skip(placed, "layout: teachers run on the actor's devices, in its layout")
    source.skip(f"{_TEACHERS}*.key {_TEACHERS}teacher_model.* distillation.teacher_key", "no row chooses by it")
    for key in source.unread():
        if key.startswith("distillation."):
            source.refuse(key, "it is not known here")


def _missing(source: Foreign, key: str) -> str:
    if not source.given(key):
        source.fault(key, "is not set, and distillation needs it")
    return ""
