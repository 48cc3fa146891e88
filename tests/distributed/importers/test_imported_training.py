"""The published recipes train on real GSM8K rows, with only paths and sizes overridden."""

import json
import subprocess
import sys

import pytest
from safetensors.torch import load_file
from support.callers import call
from support.families import write_family
from support.importing import imported
from support.material import ROOT, reference
from support.runs import column
from support.unruly_code import needs_sandbox
from transformers import AutoProcessor

import mm_rl


def overrides(**values):
    return [f"{name.replace('__', '.')}={value}" for name, value in values.items()]


def gsm8k(folder, train, test, answers=("",)):
    """The first rows of each split whose answers end in one of these."""
    folder.mkdir()
    for split, count in (("train", train), ("test", test)):
        rows = reference(f"data/gsm8k/{split}.jsonl").read_text().splitlines(keepends=True)
        chosen = [row for row in rows if json.loads(row)["answer"].endswith(answers)]
        (folder / f"{split}.jsonl").write_text("".join(chosen[:count]))
    return folder


def write_guesser(family, folder, phrases):
    """A narrow random model, a third of whose tokens are whole phrases, so that some of its responses are right."""
    processor = AutoProcessor.from_pretrained(write_family(family, folder, vocab_size=450))
    tokenizer = getattr(processor, "tokenizer", processor)
    tokenizer.add_tokens([f"{phrases[n % len(phrases)]} ({n})" for n in range(450 - len(tokenizer))])
    processor.save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(130, 196))}))
    return folder


def test_the_verl_script_trains_a_narrow_mistral3(on_shared_workers, tmp_path):
    prepare = [
        sys.executable,
        ROOT / "tools/data/gsm8k.py",
        "--source",
        gsm8k(tmp_path / "rows", 16, 2, ("# 5", "# 10")),
    ]
    subprocess.run([*prepare, "--out", tmp_path / "data"], check=True)
    paths_and_sizes = overrides(
        actor_config__load=write_guesser("mistral3", tmp_path / "model", ["#### 5", "#### 10"]),
        actor_config__save=tmp_path / "run",
        megatron_training__data_path=tmp_path / "data/train.parquet",
        megatron_training__val_data_path=tmp_path / "data/test.parquet",
        megatron_training__train_epochs=1,
        rl_config__actor_resource__num_npus=2,
        rl_config__max_prompt_length=48,
        generate_config__infer_tensor_parallel_size=2,
        generate_config__max_num_seqs=16,
        generate_config__sampling_config__max_tokens=6,
    )
    _, config = imported(reference("recipes/verl_magistral_grpo_lora.sh"), tmp_path, overrides=paths_and_sizes)
    on_shared_workers()
    run = mm_rl.train(config)
    assert (run.ending, run.iteration) == ("finished", 2)
    assert column(run.folder, "train/optimizer_steps") == [2, 4]
    assert len(column(run.folder, "val/accuracy")) == 2
    adapter = load_file(next(run.folder.glob("*/adapter_model.safetensors")))
    assert all(tensor.any() for name, tensor in adapter.items() if "language_model" in name)
    assert max(column(run.folder, "rollout/logprob_gap_mean")) < 0.03


@pytest.mark.slow
def test_the_env_trains_smollm2(on_shared_workers, tmp_path):
    rows = gsm8k(tmp_path / "rows", 32, 4)
    paths_and_sizes = overrides(
        actor_config__load="HuggingFaceTB/SmolLM2-135M-Instruct",
        actor_config__save=tmp_path / "run",
        megatron_training__data_path=rows,
        megatron_training__val_data_path=rows,
        megatron_training__max_samples=16,
        generate_config__max_num_seqs=16,
        generate_config__sampling_config__max_tokens=8,
        stages__sft__generate_config__sampling_config__max_tokens=48,
        stages__sft__megatron_training__global_batch_size=4,
        stages__sft__megatron_training__train_epochs=2,
        stages__grpo__generate_config__sampling_config__max_tokens=24,
        stages__grpo__megatron_training__train_iters=1,
    )
    _, config = imported(reference("recipes/helloagents.env"), tmp_path, overrides=paths_and_sizes)
    on_shared_workers()
    assert mm_rl.train(config).ending == "finished"
    losses = column(tmp_path / "run/sft", "val/loss")
    assert losses[-1] < losses[0]
    assert max(column(tmp_path / "run/grpo", "rollout/logprob_gap_mean")) < 0.1
    assert column(tmp_path / "run/grpo", "train/optimizer_steps") == [1]
    for stage in ("sft_eval", "grpo_eval"):
        assert json.loads((tmp_path / "run" / stage / "scores.json").read_text())["scores"]["questions"] == 4


@pytest.mark.slow
@needs_sandbox
def test_the_agent_sdk_config_trains_a_narrow_moe_one_step_off(on_shared_workers, tmp_path):
    phrases = [call("python", code="print(2 + 3)"), *[r"\boxed{5}", r"\boxed{10}"] * 2]
    paths_and_sizes = overrides(
        actor_config__load=write_guesser("qwen3_moe", tmp_path / "model", phrases),
        actor_config__save=tmp_path / "run",
        megatron_training__data_path=gsm8k(tmp_path / "rows", 8, 0, ("# 5", "# 10")) / "train.jsonl",
        megatron_training__train_iters=3,
        megatron_training__global_batch_size=2,
        rl_config__mini_batch_size=1,
        rl_config__n_samples_per_prompt=4,
        rl_config__max_prompt_length=2048,
        rl_config__actor_resource__num_npus=1,
        rl_config__rollout_resource__num_npus=1,
        generate_config__infer_tensor_parallel_size=1,
        generate_config__infer_expert_parallel_size=1,
        generate_config__max_num_seqs=8,
        generate_config__sampling_config__max_tokens=160,
        agent_config__max_turn_tokens=12,
    )
    _, config = imported(reference("recipes/agentsdk_one_step_off.yaml"), tmp_path, overrides=paths_and_sizes)
    on_shared_workers()
    run = mm_rl.train(config)
    assert (run.ending, run.iteration) == ("finished", 3)
    assert column(run.folder, "rollout/staleness/max") == [0, 1, 1]
    assert max(column(run.folder, "episode/tool_calls")) > 0 == max(column(run.folder, "episode/tool_error_share"))
    assert max(column(run.folder, "actor/grad_norm")) > 0
