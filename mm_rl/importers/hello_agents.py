"""HelloAgents' `.env`: SFT, evaluation, GRPO and evaluation. A variable that is left out has the tutorial's value."""

import io
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import PurePosixPath

from mm_rl.config.addresses import address_fault
from mm_rl.config.limits import Budget
from mm_rl.errors import InputError
from mm_rl.importers.draft import Draft
from mm_rl.importers.foreign import Foreign, Secrets, names_a_secret
from mm_rl.importers.shell import unknowns

TRAINING_VARIABLE = r"(?:RL|SFT|GRPO|REWARD)_\w+"
_VARIABLE = re.compile(r"[A-Z_][A-Z\d_]*|[a-z_]+")
_PLACEHOLDER = re.compile(r"your[-_ ].*|<.*>|x{3,}|\.{3}|none|null|todo", re.IGNORECASE)
_REWARDS = {name: name for name in ("accuracy", "length_penalty", "step_penalty", "step_bonus")}
_JUDGE_WEIGHT = 0.5


def read_env(
    text: str,
    arguments: Sequence[str],
    environment: Mapping[str, str],
    secrets: Secrets,
    ignored: Sequence[str],
    count_devices: Callable[[], int],
) -> tuple[Foreign, Draft]:
    """The arguments are further `NAME=value` lines."""
    source, draft = Foreign(_variables(text, arguments, environment), secrets, ignored), Draft()
    _model_and_data(source, draft)
    ranks = _layout(source, draft, count_devices)
    _logging(source, draft)
    _sft(source, draft.stage("sft"), ranks)
    draft.stage("sft_eval").set("stage", "eval")
    _grpo(source, draft, ranks)
    draft.stage("grpo_eval").set("stage", "eval")
    _account_for_the_rest(source)
    return source, draft


def _variables(text: str, arguments: Sequence[str], environment: Mapping[str, str]) -> dict[str, str | None]:
    try:
        from dotenv.parser import parse_stream
        from dotenv.variables import parse_variables
    except ModuleNotFoundError:
        raise InputError("reading it needs python-dotenv, which is not installed. Run `mm-rl setup`.") from None

    class Known(dict[str, str | None]):
        def get(self, name: str, default: str | None = None) -> str | None:  # type: ignore[override]
            return super().get(name) or environment.get(name) or default or unknowns.unset(name)

    values, budget = Known(), Budget("it")
    for content in (text, *arguments):
        for binding in parse_stream(io.StringIO(content)):
            if binding.key is None and not binding.error:
                continue
            # The line is not shown: it may be a key that was pasted in the wrong place.
            if binding.error or binding.value is None or not _VARIABLE.fullmatch(binding.key or ""):
                skipped = binding.original.string.removesuffix(binding.original.string.lstrip()).count("\n")
                place = f"line {binding.original.line + skipped}" if content is text else "an argument"
                raise InputError(f"{place} is not NAME=value. Correct it, or put a # before it.")
            value = ""
            budget.spend(2, 0, references=binding.value.count("${"))
            for atom in parse_variables(binding.value):
                budget.spend(0, len(part := atom.resolve(values)))
                value += part
            values[str(binding.key).upper()] = value or None
    return dict(values)


def _model_and_data(source: Foreign, draft: Draft) -> None:
    draft.carry("load", source, "RL_BASE_MODEL", str, "Qwen/Qwen3-0.6B")
    draft.carry("save", source, "RL_OUTPUT_DIR", str, "./outputs")
    name = source.get("RL_DATASET_NAME", str, "openai/gsm8k")
    if PurePosixPath(name).suffix.lower() in (".jsonl", ".json", ".parquet", ".csv", ".tsv"):
        draft.set("data_path", name, "RL_DATASET_NAME")
        draft.set("split", "90,10,0", "one file has no test split, so its last tenth is for validation")
        source.skip("RL_DATASET_CONFIG RL_DATASET_SPLIT", "RL_DATASET_NAME is a file")
    else:
        if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
            subset = source.get("RL_DATASET_CONFIG", str, "main" if name == "openai/gsm8k" else None)
            name += f":{subset}" if subset else ""
        source.skip("RL_DATASET_CONFIG", "RL_DATASET_NAME is a folder")
        split = source.get("RL_DATASET_SPLIT", str, "train")
        if not re.fullmatch(r"[\w.-]+", split):
            source.fault("RL_DATASET_SPLIT", "must be a split's plain name. RL_MAX_SAMPLES takes its first rows")
        draft.set("data_path", name if split == "train" else f"{name}@{split}", "RL_DATASET_NAME, _CONFIG and _SPLIT")
        if re.match(r"val|dev|eval|test", split, re.IGNORECASE):
            draft.set("split", "90,10,0", "the validation split is trained on, so its last tenth is kept apart")
            draft.notes.append(f"Training reads the {split} split, so the evaluations take its last tenth instead.")
        else:
            draft.set("val_data_path", name, "its validation or test split")
    if (rows := source.get("RL_MAX_SAMPLES", int, -1)) >= 0:
        draft.set("max_samples", rows, "RL_MAX_SAMPLES")
        draft.set("max_val_samples", rows)
    draft.set("prompt_template", "Question: {prompt}\n\nLet's solve this step by step:\n")
    draft.set("verifier_function", ["accuracy"])
    draft.set("sampling_config.seed", draft.carry("seed", source, "SEED", int), "SEED")
    draft.set("bf16", source.choice("MIXED_PRECISION", {"bf16": True, "no": False}, "bf16"), "MIXED_PRECISION")
    draft.carry("num_workers", source, "DATALOADER_NUM_WORKERS", int)


def _layout(source: Foreign, draft: Draft, count_devices: Callable[[], int]) -> int:
    """Translate the devices' settings, and return the number of ranks."""
    ranks = 1
    if source.get("DISTRIBUTED_TRAINING", bool, False):
        strategies = {name: name for name in ("ddp", "fsdp", *(f"deepspeed_zero{stage}" for stage in (1, 2, 3)))}
        strategy = source.choice("DISTRIBUTED_STRATEGY", strategies, "ddp")
        if (ranks := source.get("NUM_GPUS", int, -1)) < 0:
            ranks = count_devices()
            draft.notes.append(
                f"NUM_GPUS asks for all devices: {ranks} here. For another count, import with NUM_GPUS=N."
            )
        draft.notes.append(
            f"{strategy} and any DeepSpeed settings became an automatic Megatron layout for {ranks} ranks, with the "
            "optimizer's state sharded: the planner chooses the parallel sizes, and `mm-rl plan` shows them."
        )
        source.skip("DEEPSPEED_CONFIG", "layout: replaced by auto_layout")
    source.skip("DISTRIBUTED_STRATEGY NUM_GPUS DEEPSPEED_CONFIG", "feature off: DISTRIBUTED_TRAINING is false")
    draft.set("actor_resource.num_npus", ranks, "DISTRIBUTED_TRAINING and NUM_GPUS")
    draft.set("auto_layout", True, "in place of DDP or DeepSpeed; `mm-rl plan` shows the layout")
    if source.get("GRADIENT_CHECKPOINTING", bool, False):
        draft.set("recompute_granularity", "full", "GRADIENT_CHECKPOINTING")
    return int(ranks)


def _logging(source: Foreign, draft: Draft) -> None:
    draft.carry("save_interval", source, "SAVE_STEPS", int)
    draft.carry("eval_interval", source, "EVAL_STEPS", int)
    draft.carry("use_tensorboard", source, "ENABLE_TENSORBOARD", bool)
    draft.carry("use_wandb", source, "ENABLE_WANDB", bool)
    source.skip("TENSORBOARD_LOG_DIR", "logging: events go to tensorboard/ in each stage's folder")
    source.skip("LOG_LEVEL LOGGING_STEPS", "logging: every iteration is shown and recorded")


def _samples_per_step(source: Foreign, stage: Draft, name: str, ranks: int) -> int:
    per_device = stage.carry("micro_batch_size", source, f"{name}_BATCH_SIZE", int, 4)
    return int(per_device * source.get(f"{name}_GRADIENT_ACCUMULATION_STEPS", int, 4) * ranks)


def _lengths(source: Foreign, draft: Draft, name: str) -> None:
    tokens = source.get(f"{name}_MAX_SEQ_LENGTH", int, 512)
    draft.set("max_prompt_length", tokens // 2, f"half of {name}_MAX_SEQ_LENGTH")
    draft.set("max_tokens", tokens - tokens // 2, f"half of {name}_MAX_SEQ_LENGTH")


def _lora(source: Foreign, stage: Draft, name: str) -> None:
    if stage.carry("lora_rank", source, f"{name}_LORA_R", int, 8):
        stage.carry("lora_alpha", source, f"{name}_LORA_ALPHA", float, 16)
        stage.set("lora_target_modules", ["q_proj", "v_proj"], "HelloAgents' default")
    else:
        source.skip(f"{name}_LORA_ALPHA {name}_LORA_DROPOUT", f"feature off: {name}_LORA_R is 0")


def _sft(source: Foreign, stage: Draft, ranks: int) -> None:
    stage.set("stage", "sft")
    stage.carry("train_epochs", source, "SFT_NUM_EPOCHS", float, 3)
    stage.carry("lr", source, "SFT_LEARNING_RATE", float, 2e-5)
    rows = _samples_per_step(source, stage, "SFT", ranks)
    stage.set("global_batch_size", rows, "SFT_BATCH_SIZE x SFT_GRADIENT_ACCUMULATION_STEPS x ranks")
    stage.set("apply_chat_template", False, "as in HelloAgents, whose GRPO does apply it")
    stage.set("response_template", "{solution}\n\nFinal Answer: {answer}")
    _lengths(source, stage, "SFT")
    _lora(source, stage, "SFT")
    if stage.value("lora_rank"):
        stage.carry("lora_dropout", source, "SFT_LORA_DROPOUT", float, 0.05)


def _grpo(source: Foreign, draft: Draft, ranks: int) -> None:
    stage = draft.stage("grpo")
    stage.set("algorithm", "grpo")
    stage.carry("train_epochs", source, "GRPO_NUM_EPOCHS", float, 2)
    stage.carry("lr", source, "GRPO_LEARNING_RATE", float, 1e-5)
    group = stage.carry("n_samples_per_prompt", source, "GRPO_NUM_GENERATIONS", int, 4)
    responses = _samples_per_step(source, stage, "GRPO", ranks)
    if group < 2 or responses % group:
        source.fault(
            "GRPO_NUM_GENERATIONS",
            f"must be 2 or more and divide the {responses} responses of a step (batch size x accumulation x ranks)",
        )
    else:
        stage.set("global_batch_size", responses // group, f"prompts; batch size x accumulation x ranks is {responses}")
    stage.carry("init_kl_coef", source, "GRPO_KL_COEF", float, 0.1)
    # Shared, so that the evaluations have GRPO's lengths.
    _lengths(source, draft, "GRPO")
    _lora(source, stage, "GRPO")
    if source.get("GRPO_LORA_DROPOUT", float):
        draft.notes.append("GRPO_LORA_DROPOUT is not applied: the trainer's policy would differ from the engine's.")
    _rewards(source, stage)


def _rewards(source: Foreign, stage: Draft) -> None:
    reward = source.choice("REWARD_TYPE", _REWARDS | {"step": "step_bonus"}, "accuracy")
    stage.set("verifier_function", [reward], "REWARD_TYPE")
    for name, usual in (("length_penalty", 0.01), ("step_penalty", 0.05)):
        if reward == name:
            stage.carry(f"{name}_coef", source, f"REWARD_{name.upper()}", float, usual)
        source.skip(f"REWARD_{name.upper()}", f"feature off: REWARD_TYPE is not {name}")
    address, model = (source.raw(name) for name in ("LLM_BASE_URL", "LLM_MODEL_ID"))
    if not address or not model or _PLACEHOLDER.fullmatch(address) or _PLACEHOLDER.fullmatch(model):
        off = "feature off: LLM_BASE_URL or LLM_MODEL_ID is empty or a placeholder, so there is no judge"
        source.skip("LLM_BASE_URL LLM_MODEL_ID LLM_API_KEY LLM_TIMEOUT", off)
        return
    if fault := address_fault(address):
        source.fault("LLM_BASE_URL", fault)
        source.skip("LLM_BASE_URL", fault)
    else:
        stage.carry("judge_base_url", source, "LLM_BASE_URL", str)
    stage.set("verifier_function", [reward, "llm_judge"], "REWARD_TYPE, and the judge of LLM_*")
    stage.set("verifier_weight", [1.0, _JUDGE_WEIGHT], "the judge cannot outweigh a right answer")
    stage.carry("judge_model", source, "LLM_MODEL_ID", str)
    stage.carry("judge_timeout", source, "LLM_TIMEOUT", float)
    stage.set("verifier_concurrency", 8, "requests to the judge at once")
    stage.notes.append(
        "LLM_* became a judge reward: every GRPO response is sent to that endpoint. Export LLM_API_KEY before you "
        "train, as the recipe does not hold it. For no judge, import with --ignore 'LLM_*'."
    )


def _account_for_the_rest(source: Foreign) -> None:
    for name in source.unread():
        if names_a_secret(name):
            source.skip(name, "a secret, which is never copied: export it where it is needed")
        elif name.startswith(("HF_", "TRANSFORMERS_", "WANDB_")):
            source.skip(name, "an environment variable: export it in the shell that runs mm-rl")
        elif not re.fullmatch(TRAINING_VARIABLE, name) and not source.nearest(name, cutoff=0.85):
            source.skip(name, "not a setting of HelloAgents' training")
    source.refuse_the_rest()
