"""What SFT learns from a row, and how a recipe's stages are read."""

import json

import pytest
from support.material import chain_file, recipe, settings

import mm_rl
from mm_rl.config.inert import keys_without_effect
from mm_rl.data.readers import open_rows

GSM8K = {"question": "Two and two?", "answer": "2 + 2 = 4\n#### 4"}
CHAT = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi."}]


@pytest.mark.parametrize(
    ("row", "template", "text"),
    [
        (GSM8K, None, "2 + 2 = 4\n#### 4"),
        (GSM8K, "{solution}\n\nFinal Answer: {answer}", "2 + 2 = 4\n\nFinal Answer: 4"),
        ({"messages": CHAT}, None, "Hi."),
        ({"prompt": CHAT[:1], "completion": CHAT[1:]}, None, "Hi."),
        (
            {"problem": "?", "solution": "So \\boxed{3}.", "answer": "3", "level": 2},
            "{solution} ({level})",
            "So \\boxed{3}. (2)",
        ),
    ],
)
def test_the_text_to_learn(tmp_path, row, template, text):
    (path := tmp_path / "rows.jsonl").write_text(json.dumps(row))
    found = open_rows(str(path), recipe(load="x", stage="sft", response_template=template).data)[0]
    assert (found.response, found.messages[-1]["role"]) == (text, "user")


def test_a_row_with_nothing_to_learn_is_named(tmp_path):
    (path := tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "Hello"}))
    with pytest.raises(mm_rl.InputError, match="no text to learn"):
        open_rows(str(path), recipe(load="x", stage="sft").data)[0]


EVAL = {"megatron_training": {"stage": "eval"}}


def test_overrides_reach_all_stages_or_one(tmp_path):
    stages = {"a": {"actor_config": {"lr": 1}, "megatron_training": {"stage": "sft"}}, "b": None}
    path = chain_file(tmp_path, {"actor_config": {"load": "model", "save": "out"}, "rl_config": {"epochs": 3}}, stages)
    a, b = mm_rl.load_config(
        path, ["actor_config.lr=2", "stages.b.actor_config.lr=3", "actor_config.save=new"]
    ).stages.values()
    assert (a.optimizer.lr, a.model.weights, a.run.folder, a.batch.epochs) == (2, "model", "new/a", 1)
    assert (b.optimizer.lr, b.model.weights, b.run.folder, b.batch.epochs) == (3, "new/a/hf", "new/b", 3)
    assert keys_without_effect(a) == {"rl_config.epochs": "feature off: stage is sft"}
    a, b = mm_rl.load_config(
        path, ["stages.a.actor_config.save=big", "rl_config.loss_agg_mode=seq-mean-token-sum"]
    ).stages.values()
    assert (b.model.weights, a.loss.aggregation, b.loss.aggregation) == ("big/hf", "token-mean", "seq-mean-token-sum")
    own = mm_rl.load_config(path, ["stages.b.actor_config.load=other"]).stages["b"].model
    assert (own.weights, own.tokenizer) == ("other", None)
    with pytest.raises(mm_rl.InputError, match="names no stage"):
        mm_rl.load_config(path, ["stages.c.actor_config.lr=3"])
    with pytest.raises(mm_rl.InputError, match=r"In the stage b: actor_config\.lr is -3"):
        mm_rl.load_config(path, ["stages.b.actor_config.lr=-3"])
    with pytest.raises(mm_rl.InputError, match="names a folder"):
        mm_rl.load_config(chain_file(tmp_path, {}, {"../up": None}))


def test_a_fault_of_a_late_stage_shows_before_the_first_runs(qwen, mixed_rows, tmp_path):
    shared = settings(load=qwen(), data_path=mixed_rows, save=tmp_path / "run")
    path = chain_file(tmp_path, shared, {"sft": {"megatron_training": {"stage": "sft"}}, "score": EVAL})
    with pytest.raises(mm_rl.InputError, match="In the stage score: There is nothing to score"):
        mm_rl.train(mm_rl.load_config(path))
    assert not (tmp_path / "run").exists()
