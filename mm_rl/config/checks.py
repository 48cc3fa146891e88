"""Contradictions between keys. Those that need the model's sizes are in `planning.layout`."""

import math
from collections.abc import Iterator, Sequence

from mm_rl.config.algorithm_checks import check_algorithm
from mm_rl.config.auxiliary_checks import check_auxiliary
from mm_rl.config.schema import Config
from mm_rl.config.settings.reward import ENVIRONMENT
from mm_rl.errors import InputError
from mm_rl.platform.detect import platform_name


def refuse(problems: Sequence[str]) -> None:
    """Raise one `InputError` that names all the problems, if there are any."""
    if problems:
        raise InputError("\n".join(problems))


def check_config(config: Config) -> None:
    refuse(
        [
            *_layout(config),
            *_lengths(config),
            *_learning(config),
            *check_algorithm(config),
            *check_auxiliary(config),
            *_placement(config),
            *_episodes(config),
        ]
    )


def _layout(config: Config) -> Iterator[str]:
    layout = config.layout
    ranks = f"rl_config.actor_resource.num_npus ({layout.ranks}) must be a multiple of"
    sizes = {"tensor_model_parallel_size": layout.tp, "pipeline_model_parallel_size": layout.pp}
    sizes |= {"context_parallel_size": layout.cp} if layout.cp > 1 else {}
    if layout.ranks % math.prod(sizes.values()):
        yield f"{ranks} {' x '.join(sizes)} ({' x '.join(map(str, sizes.values()))})."
    if layout.rollout_ranks:
        ranks = f"{layout.key_of('rollout_ranks')} ({layout.rollout_ranks}) must be a multiple of"
    if layout.engine_ranks % layout.engine_tp and config.run.stage != "sft" and not config.servers.addresses:
        yield f"{ranks} generate_config.infer_tensor_parallel_size ({layout.engine_tp})."


def _placement(config: Config) -> Iterator[str]:
    placement = config.disaggregation
    separate = f"Set {placement.key_of('colocated')} to false."
    if placement.colocated and config.servers.addresses:
        yield f"With {config.servers.key_of('addresses')}, the trainer's devices hold no engine. {separate}"
    if placement.colocated and config.run.stage != "sft" and config.layout.rollout_ranks:
        yield f"{config.layout.key_of('rollout_ranks')} asks for devices that only do rollout. {separate}"
    if placement.partial_rollout and not config.placement.staleness:
        yield f"{placement.key_of('partial_rollout')} needs max_staleness above 0."
    if placement.partial_rollout and config.filter.enabled and not config.filter.streaming:
        yield f"{placement.key_of('partial_rollout')} needs {config.filter.key_of('streaming')}."


def _lengths(config: Config) -> Iterator[str]:
    longest = f"max_prompt_length + max_tokens ({config.longest_sample})"
    if (config.engine.max_length or config.longest_sample) < config.longest_sample:
        yield f"generate_config.max_model_len ({config.engine.max_length}) must be at least {longest}."
    if config.batch.token_budgets and config.run.stage != "eval":
        for field in ["update_tokens", "logprob_tokens"] + ["reference_tokens"] * config.has_frozen_pass:
            if (budget := getattr(config.batch, field)) < config.longest_sample:
                yield f"{config.batch.key_of(field)} ({budget}) must be at least {longest}."
    engine = config.engine
    if (engine.max_batched_tokens or engine.max_sequences) < engine.max_sequences:
        yield f"{engine.key_of('max_batched_tokens')} must be at least max_num_seqs ({engine.max_sequences})."
    if engine.async_scheduling and platform_name() == "ascend":
        yield f"{engine.key_of('async_scheduling')} is not supported on Ascend, where it can corrupt responses."
    reward, limit = config.reward, config.sampling.max_tokens
    if reward.overlong_enabled and reward.overlong_limit not in (None, limit):
        yield f"rl_config.rollout_max_tokens ({reward.overlong_limit}) must equal sampling_config.max_tokens ({limit})."
    if reward.overlong_enabled and reward.overlong_buffer >= limit:
        yield f"rl_config.overlong_buffer ({reward.overlong_buffer}) must be below max_tokens ({limit})."
    data = config.data
    for name in ("{}_pixels", "video_{}_pixels", "video_{}_frames"):
        low, high = name.format("min"), name.format("max")
        if (least := getattr(data, low)) and (most := getattr(data, high)) and least > most:
            yield f"rl_config.{low} ({least}) must not exceed {high} ({most})."


def _episodes(config: Config) -> Iterator[str]:
    agent, verifiers = config.agent, config.reward.key_of("verifiers")
    key = agent.key_of("environment" if agent.environment else "tools")
    if agent.environment and agent.tools:
        yield f"{key} answers every turn, so {agent.key_of('tools')} would never run. Give only one of them."
    if agent.tools and config.sampling.ignore_eos:
        yield "With sampling_config.ignore_eos no turn ends, so no tool of agent_config.tools would be called."
    elif (agent.environment or config.sampling.stop) and config.sampling.ignore_eos:
        other = key if agent.environment else config.sampling.key_of("stop")
        yield f"With sampling_config.ignore_eos nothing ends early. Remove it, or {other}."
    if agent.has_episodes and not config.data.chat_template:
        yield f"{key} needs turns. Set {config.data.key_of('chat_template')} to true."
    if ENVIRONMENT in config.reward.verifiers and not agent.environment and config.run.stage != "sft":
        yield f"{verifiers} lists `{ENVIRONMENT}`, but {agent.key_of('environment')} is not set."
    if agent.environment and agent.parallel_episodes < config.validation.samples:
        least = config.validation.key_of("samples")
        yield f"{agent.key_of('parallel_episodes')} must be at least {least}, for one whole group."
    if agent.environment and config.run.stage != "eval":
        if ENVIRONMENT not in config.reward.verifiers:
            yield f"{verifiers} leaves out the environment's rewards. Add `{ENVIRONMENT}`; a weight of 0 ignores them."
        if agent.parallel_episodes < config.batch.samples_per_prompt:
            yield f"{agent.key_of('parallel_episodes')} must be at least n_samples_per_prompt, for one whole group."


def _learning(config: Config) -> Iterator[str]:
    reward, optimizer = config.reward, config.optimizer
    if not (config.model.weights or config.model.tokenizer):
        yield "The recipe names no model. Set actor_config.load to an HF folder, a hub name or a Megatron folder."
    if config.groups_per_step > config.groups_per_iteration:
        yield (
            f"rl_config.mini_batch_size ({config.groups_per_step}) must not exceed the {config.groups_per_iteration} "
            "prompts of an iteration (filter_groups_train_batch_size, or global_batch_size)."
        )
    if reward.weights is not None and len(reward.weights) != len(reward.verifiers):
        yield f"rl_config.verifier_weight needs one weight for each of the {len(reward.verifiers)} verifier_function."
    if config.filter.enabled and config.filter_verifier not in reward.verifiers:
        yield f"rl_config.filter_groups_metric ({config.filter_verifier}) must be one of {list(reward.verifiers)}."
    if optimizer.warmup_share and optimizer.warmup_iterations:
        yield "actor_config.lr_warmup_fraction and lr_warmup_iters say the same. Give only one."
    if optimizer.decay_iterations and optimizer.warmup_iterations >= optimizer.decay_iterations:
        yield "actor_config.lr_decay_iters includes the warm-up, so it must be above lr_warmup_iters."
    if config.lora.adapter and config.run.stage == "eval":
        yield f"{config.lora.key_of('adapter')} only starts training. To score it, merge it with PEFT and load that."
    if optimizer.decay != "constant" and optimizer.min_lr > optimizer.lr:
        yield f"actor_config.min_lr ({optimizer.min_lr}) must not exceed lr ({optimizer.lr})."
    if len({file.weight is None for file in config.data.files}) > 1:
        yield "megatron_training.data_path gives a weight to some files only. Give one to all, or to none."
    if 0 < (validation := config.validation).samples < max(validation.chosen_ks or (0,)):
        yield f"{validation.key_of('chosen_ks')} must not exceed its n ({validation.samples})."
    if "valid" in config.data.validation_sets and config.data.split_shares[1]:
        yield "The validation rows of megatron_training.split are named `valid`. Give val_data_path another name."
