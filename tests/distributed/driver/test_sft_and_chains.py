"""Supervised training against Hugging Face's own loss, and recipes of several stages."""

import json

import pytest
import torch
from support import oracle, rl_oracle
from support.material import COIN, chain_file, settings, write_mixed_rows
from support.runs import assert_engine_agrees, assert_same_run, column, exported
from transformers import AutoTokenizer

import mm_rl
from mm_rl.models.families import read_architecture

ANSWERS = ["1", "Find x. It is 22.", "three shapes", "4", "How many? Five, I think, or six.", "x"]


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    path = write_mixed_rows(tmp_path_factory.mktemp("answered"))
    answered = [
        json.loads(line) | {"response": text} for line, text in zip(path.read_text().splitlines(), ANSWERS, strict=True)
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in answered))
    return path


@pytest.mark.parametrize(
    "layout", [{"num_npus": 2}, {"num_npus": 2, "pipeline_model_parallel_size": 2}], ids=["dp2", "pp2"]
)
def test_the_loss_is_that_of_the_answers_alone(train, qwen, rows, layout):
    keys = {"stage": "sft", "data_path": rows, "val_data_path": rows, "no_shuffle": True, "global_batch_size": 3}
    keys |= {"freeze_vision_tower": False, "freeze_projector": False, "lr": 0.02, "adam_eps": 0.01, "weight_decay": 0}
    # The temperature is RL's, and must not touch this loss.
    run = train(**keys | layout, temperature=0.5, micro_batch_size=3, max_tokens=16).folder

    model, tokenizer = oracle.load_model(qwen()), AutoTokenizer.from_pretrained(qwen())
    prompts = oracle.processed_prompts(qwen(), rows, min_pixels=56 * 56, max_pixels=224 * 224)
    answers = [[*tokenizer.encode(text), tokenizer.eos_token_id] for text in ANSWERS]
    assert max(map(len, answers)) > 16
    samples = [oracle.Sample(prompt, answer[:16]) for prompt, answer in zip(prompts, answers, strict=True)]

    def loss_of(chosen):
        return -torch.cat([oracle.token_logprobs(model, sample)[0] for sample in chosen]).mean()

    optimizer, losses, first = (
        torch.optim.AdamW(model.parameters(), 0.02, eps=0.01, weight_decay=0),
        [],
        loss_of(samples).item(),
    )
    for batch in (samples[:3], samples[3:]):
        optimizer.zero_grad()
        losses.append(loss_of(batch))
        losses[-1].backward()
        losses[-1] = (losses[-1].item(), float(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)))
        optimizer.step()
    found = list(zip(column(run, "train/loss"), column(run, "actor/grad_norm"), strict=True))
    assert found == [pytest.approx(pair, rel=1e-4) for pair in losses]
    assert column(run, "val/loss") == pytest.approx([first, loss_of(samples).item()], rel=1e-4)
    rename = rl_oracle.published(read_architecture(qwen()))
    wanted = {rename(name): weight.detach() for name, weight in model.named_parameters()}
    torch.testing.assert_close(exported(run), wanted, atol=1e-5, rtol=0)
    assert column(run, "response_length/clip_ratio") == [0, pytest.approx(1 / 3)]


def test_rl_takes_only_the_weights_of_an_sft_checkpoint(train, rows, tmp_path):
    checkpoint = train(stage="sft", data_path=rows, save=tmp_path / "sft").folder / "iter_0000002"
    with pytest.raises(mm_rl.InputError, match="may be pruned"):
        train(load=checkpoint, lora_rank=2)
    assert column(train(load=checkpoint, train_iters=1).folder, "train/optimizer_steps") == [1]


def test_adapter_dropout_acts_and_resumes_exactly(train, rows, tmp_path):
    keys = {"stage": "sft", "data_path": rows, "lora_rank": 4, "lr": 0.02, "train_iters": 3, "lora_dropout": 0.3}
    keys |= {"num_npus": 2, "tensor_model_parallel_size": 2}
    whole = train(**keys, save=tmp_path / "whole").folder
    train(**keys | {"train_iters": 2})
    assert_same_run(train(**keys).folder, whole)
    recomputed = train(**keys, recompute_granularity="full", save=tmp_path / "recomputed").folder
    assert column(recomputed, "actor/grad_norm") == pytest.approx(column(whole, "actor/grad_norm"), rel=1e-4)
    without = train(**keys | {"lora_dropout": 0, "train_iters": 1}, save=tmp_path / "without").folder
    assert column(without, "actor/grad_norm")[0] != pytest.approx(column(whole, "actor/grad_norm")[0], rel=1e-3)


EVAL = {"megatron_training": {"stage": "eval"}}


def test_sft_evaluation_rl_and_evaluation_in_one_recipe(on_shared_workers, qwen, rows, tmp_path, capsys):
    on_shared_workers()
    shared = settings(load=qwen(), data_path=rows, val_data_path=rows, save=tmp_path / "run", train_iters=None)
    shared |= settings(verifier_function=[COIN], lora_rank=4, lr=0.02, train_iters=None, max_val_samples=4)
    sft = {"megatron_training": {"stage": "sft", "train_epochs": 2}}
    rl = {"rl_config": {"algorithm": "grpo"}, "megatron_training": {"train_iters": 1, "val_before_train": False}}
    config = mm_rl.load_config(chain_file(tmp_path, shared, {"sft": sft, "first": EVAL, "rl": rl, "last": EVAL}))
    result, run = mm_rl.train(config), tmp_path / "run"

    assert (result.folder, result.iteration, result.ending) == (run / "rl", 1, "finished")
    assert column(run / "sft", "iteration") == [0, 1, 2, 3]
    assert column(run / "sft", "val/loss")[1] < column(run / "sft", "val/loss")[0]
    assert_engine_agrees(run / "rl")
    assert json.loads((run / "rl/adapter/adapter_config.json").read_text())["base_model_name_or_path"] == str(
        run / "sft/hf"
    )
    first, last = (json.loads((run / name / "scores.json").read_text()) for name in ("first", "last"))
    assert (first["recipe"]["actor_config.load"], first["scores"]["questions"]) == (str(run / "sft/hf"), 4)
    assert [last["scores"]["accuracy"]["value"]] == column(run / "rl", "val/accuracy")

    # Run again, it does nothing twice.
    stamps = {path: path.stat().st_mtime_ns for path in run.rglob("*") if path.is_file()}
    assert mm_rl.train(config) == result
    longer = mm_rl.load_config(tmp_path / "chain.yaml", ["stages.sft.megatron_training.train_epochs=3"])
    assert mm_rl.train(longer) == result
    assert stamps == {path: path.stat().st_mtime_ns for path in stamps}
