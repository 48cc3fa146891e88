"""The README's first command."""

import io
import json
import sys

import pyarrow.parquet as pq
import pytest
import torch
import transformers
from PIL import Image
from support.commands import RUN_DAPO, Command
from support.runs import assert_engine_agrees, column

from mm_rl import load_config


def run_demo(folder, *overrides):
    with Command(*RUN_DAPO, f"actor_config.save={folder}", *overrides) as command:
        assert command.finish() == 0
        return command.output


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo") / "run"
    return folder, run_demo(folder)


@torch.no_grad()
def plain_transformers_accuracy(model_folder, data):
    rows = pq.read_table(data).to_pylist()
    processor = transformers.AutoProcessor.from_pretrained(model_folder)
    model = transformers.AutoModelForImageTextToText.from_pretrained(model_folder)
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "How many shapes are there?"}]}]
    images = [Image.open(io.BytesIO(row["images"][0]["bytes"])) for row in rows]
    prompts = [processor.apply_chat_template(chat, add_generation_prompt=True)] * len(rows)
    inputs = processor(text=prompts, images=images, return_tensors="pt")
    generated = model.generate(**inputs, do_sample=False)[:, inputs["input_ids"].shape[1] :]
    answers = processor.batch_decode(generated, skip_special_tokens=True)
    return (
        sum(a == f"Answer: {row['reward_model']['ground_truth']}" for a, row in zip(answers, rows, strict=True)) / 200
    )


def test_the_demo_learns_to_count(demo):
    folder, output = demo
    accuracy = column(folder, "val/accuracy")
    assert accuracy[0] <= 0.4
    assert accuracy[-1] >= 0.9
    assert_engine_agrees(folder)
    assert all(line.startswith(("Making", "iteration", "warning: Only", "Done")) for line in output.splitlines())
    config = load_config(folder / "config.yaml")
    assert (config.layout.ranks, config.layout.tp, config.placement.rollout.replicas) == (2, 2, 2)


def test_its_export_scores_the_same_in_plain_transformers_and_at_chance_on_blank_pictures(demo):
    folder, _ = demo
    assert plain_transformers_accuracy(folder / "hf", folder / "demo/val.parquet") == column(folder, "val/accuracy")[-1]
    assert plain_transformers_accuracy(folder / "hf", folder / "demo/blank.parquet") <= 0.25


@pytest.mark.slow
def test_mm_rl_eval_scores_it_at_chance_on_blank_pictures(demo):
    folder, _ = demo
    with Command(
        sys.executable,
        "-m",
        "mm_rl",
        "eval",
        folder,
        "--data",
        folder / "demo/blank.parquet",
        "--out",
        folder / "blank",
        "--json",
    ) as run:
        assert run.finish() == 0
        assert json.loads(run.output[run.output.index("{") :])["accuracy"]["value"] <= 0.25


@pytest.mark.slow
def test_without_a_learning_rate_it_stays_at_chance(tmp_path):
    run_demo(tmp_path / "run", "actor_config.lr=0")
    (accuracy,) = set(column(tmp_path / "run", "val/accuracy"))
    assert accuracy <= 0.4
    assert max(column(tmp_path / "run", "train/accuracy")) <= 0.4


@pytest.mark.slow
def test_the_game_is_learned_and_needs_the_later_images(tmp_path):
    with Command(sys.executable, "-m", "mm_rl", "demo", "--scenario", "game", f"actor_config.save={tmp_path}") as run:
        assert run.finish() == 0
    accuracy = column(tmp_path, "val/accuracy")
    assert accuracy[0] <= 0.1 and accuracy[-1] >= 0.8
    assert_engine_agrees(tmp_path)
    blind = "agent_config.environment_kwargs.dark=true"
    with Command(sys.executable, "-m", "mm_rl", "eval", tmp_path, blind, "--json") as run:
        assert run.finish() == 0
        # Two guesses are both right one time in sixteen.
        assert json.loads(run.output[run.output.index("{") :])["accuracy"]["value"] <= 0.15


ONE_RANK = ("actor_config.tensor_model_parallel_size=1", "rl_config.actor_resource.num_npus=1")
VARIANTS = {
    "grpo": (*ONE_RANK, "rl_config.algorithm=grpo"),
    "gspo": (*ONE_RANK, "rl_config.algorithm=gspo"),
    "rloo": (*ONE_RANK, "rl_config.adv_estimator=rloo"),
    "cispo": (*ONE_RANK, "rl_config.policy_loss=cispo"),
    "lora": (*ONE_RANK, "actor_config.lora_rank=16", "actor_config.lr=3e-3"),
    "one-step-off": ("--scenario", "one-step-off"),
    "tools": ("--scenario", "tools"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", VARIANTS)
def test_the_variants_learn(tmp_path, name):
    with Command(sys.executable, "-m", "mm_rl", "demo", f"actor_config.save={tmp_path}", *VARIANTS[name]) as run:
        assert run.finish() == 0
    accuracy = column(tmp_path, "val/accuracy")
    assert accuracy[0] <= 0.4 and accuracy[-1] >= 0.9
    assert max(column(tmp_path, "rollout/staleness/max"), default=0) == (name == "one-step-off")
