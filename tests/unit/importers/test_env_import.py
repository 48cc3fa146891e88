import pytest
from support.importing import imported, values_of
from support.material import reference

from mm_rl.errors import InputError

LEAST = "RL_BASE_MODEL=/m\n"
KEY = "k3y-Of-The-Judge"
JUDGE = f"LLM_MODEL_ID=grader\nLLM_API_KEY={KEY}\nLLM_BASE_URL=http://127.0.0.1:9/v1\nLLM_TIMEOUT=30\n"


def test_the_tutorials_file(tmp_path):
    result, config = imported(reference("recipes/helloagents.env"), tmp_path)
    assert [stage.run.stage for stage in config.stages.values()][::3] == ["sft", "eval"]
    assert list(config.stages) == ["sft", "sft_eval", "grpo", "grpo_eval"]
    shared = {
        "data_path": [{"path": "openai/gsm8k:main", "weight": None}], "max_samples": 100, "bf16": True, "lora_rank": 8,
        "lora_alpha": 16, "recompute_granularity": "full", "use_tensorboard": True, "use_wandb": False,
        "save_interval": 100, "eval_interval": 100, "megatron_training.seed": 42, "num_workers": 4,
    }  # fmt: skip
    sft = shared | {"load": "Qwen/Qwen3-0.6B", "train_epochs": 3, "lr": 2e-5, "global_batch_size": 16}
    sft |= {"lora_dropout": 0.05, "apply_chat_template": False}
    grpo = shared | {"algorithm": "grpo", "train_epochs": 2, "lr": 1e-5, "global_batch_size": 4, "init_kl_coef": 0.1}
    grpo |= {"n_samples_per_prompt": 4, "lora_dropout": 0, "verifier_function": ["accuracy"], "judge_base_url": None}
    for name, wanted in (("sft", sft), ("grpo", grpo)):
        assert values_of(config.stages[name], wanted) == wanted
        assert config.stages[name].longest_sample == 512
    assert set(result.without_effect) == {
        "LLM_MODEL_ID", "LLM_API_KEY", "LLM_BASE_URL", "LLM_TIMEOUT", "REWARD_LENGTH_PENALTY",
        "REWARD_STEP_PENALTY", "DISTRIBUTED_STRATEGY", "NUM_GPUS", "TENSORBOARD_LOG_DIR", "LOG_LEVEL", "LOGGING_STEPS",
        "HF_TOKEN",
    }  # fmt: skip
    assert any("GRPO_LORA_DROPOUT is not applied" in note for note in result.notes)


@pytest.mark.parametrize(
    ("lines", "wanted"),
    [
        ("REWARD_TYPE=length_penalty\nREWARD_LENGTH_PENALTY=0.02", {"length_penalty_coef": 0.02}),
        (
            "REWARD_TYPE=step_penalty\nREWARD_STEP_PENALTY=.2",
            {"verifier_function": ["step_penalty"], "step_penalty_coef": 0.2},
        ),
        (
            "export MIXED_PRECISION = 'no' # comment\nG=2\nGRPO_NUM_GENERATIONS=${G}",
            {"bf16": False, "global_batch_size": 8},
        ),
        ("RL_MAX_SAMPLES=-1\nRL_DATASET_NAME=rows.jsonl", {"max_samples": None, "split": "90,10,0"}),
        (
            "RL_DATASET_NAME=/data/sums\nRL_DATASET_SPLIT=hard",
            {"data_path": [{"path": "/data/sums@hard", "weight": None}]},
        ),
        ("RL_DATASET_SPLIT=test", {"val_data_path": {}, "split": "90,10,0"}),
        (JUDGE, {"verifier_function": ["accuracy", "llm_judge"], "judge_model": "grader", "judge_timeout": 30}),
        (JUDGE + "LLM_BASE_URL=your-api-base-url", {"verifier_function": ["accuracy"]}),
    ],
)
def test_translations(lines, wanted, tmp_path):
    assert values_of(imported(LEAST + lines, tmp_path)[1].stages["grpo"], wanted) == wanted


def test_deepspeed_becomes_an_automatic_layout(tmp_path):
    lines = "DISTRIBUTED_TRAINING=true\nDISTRIBUTED_STRATEGY=deepspeed_zero3\nDEEPSPEED_CONFIG=z.yaml\nNUM_GPUS=-1"
    result, config = imported(LEAST + lines, tmp_path, "NUM_GPUS=4")
    sft, grpo = config.stages["sft"], config.stages["grpo"]
    assert (sft.layout.ranks, sft.layout.automatic, sft.groups_per_iteration, grpo.groups_per_iteration) == (
        4,
        True,
        64,
        16,
    )
    assert "deepspeed_zero3" in result.notes[0] and "DEEPSPEED_CONFIG" in result.without_effect


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("MIXED_PRECISION=fp16", "MIXED_PRECISION is 'fp16', which is not supported. Use bf16 or no"),
        ("REWARD_TYPE=bleu", "REWARD_TYPE is 'bleu'"),
        ("GRPO_NUM_GENERATIONS=3", "divide the 16 responses"),
        ("SFT_LEARNING_RATE=2,5e-5", "Give a number"),
        ("SFT_LEARNING_RATE=-1", "lr: SFT_LEARNING_RATE"),
        ("SFT_EPOCHS=1", "SFT_EPOCHS is not a key that can be imported"),
        ("MIXED_PRECISON=no", "Did you mean MIXED_PRECISION"),
        ("RL_OUTPUT_DIR=${SCRATCH}/out", r"needs \$SCRATCH"),
        ("\n\nSEED 42", "line 4 is not NAME=value"),
    ],
)
def test_refusals(lines, message, tmp_path):
    with pytest.raises(InputError, match=message):
        imported(LEAST + lines, tmp_path)


def test_secrets_are_not_copied(tmp_path):
    result, config = imported(
        f"{LEAST}{JUDGE}HF_TOKEN={KEY}1\nWANDB_API_KEY={KEY}2\nQDRANT=http://u:{KEY}3@h", tmp_path
    )
    assert KEY not in repr(result) + repr(config)
    assert {"LLM_API_KEY", "HF_TOKEN", "WANDB_API_KEY", "QDRANT"} <= set(result.without_effect)


@pytest.mark.parametrize(
    "slip",
    [
        "LLM_MODEL_ID=${LLM_API_KEY}",
        f"LLM_TIMEOUT={KEY}",
        f"LLM_API_KEY=\nLLM_BASE_URL={KEY}",
        f"LLM_API_KEY=\nLLM_BASE_URL=http://me:{KEY}@127.0.0.1/v1",
        f"LLM_API_KEY=\nLLM_BASE_URL=http://127.0.0.1/v1?key={KEY}",
        f"LLM_API_KEY=\n{KEY}",
        f"LLM_API_KEY=\n{KEY}==",
        f'LLM_API_KEY="{KEY}',
        f"LLM_API_KEY=\nLLM_MODEL_ID=sk-{KEY}",
    ],
)
def test_a_secret_in_the_wrong_place_is_refused_unseen(slip, tmp_path):
    with pytest.raises(InputError) as refusal:
        imported(LEAST + JUDGE + slip, tmp_path)
    assert KEY.lower() not in str(refusal.value).lower()
