"""Several turns with tools: what is trained on, the limits, and the engine's agreement across turns."""

import json

import pytest
from support.callers import TOOLS, assert_logprobs_as_in_transformers, call, write_caller
from support.material import ROOT
from support.runs import assert_engine_agrees, assert_same_run, column, logged
from support.unruly_code import ESCAPED, LIMITS, UNRULY, Targets, needs_sandbox

import mm_rl


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    crop = call("crop_and_zoom", box=[0, 0, 60, 45])
    return write_caller(tmp_path_factory.mktemp("caller"), [call("dawdle"), call("flood"), crop, crop, call("nothing")])


EPISODES = {
    "describe_tools": False,
    "max_tokens": 200,
    "max_turns": 3,
    "max_result_tokens": 24,
    "max_pixels": 112 * 112,
}
EPISODES |= {"tools": [f"{TOOLS}:dawdle", f"{TOOLS}:flood", "crop_and_zoom"]}


def test_engine_trainer_and_hugging_face_agree_across_turns_and_images(train, caller, mixed_rows, before_update):
    trained = []
    before_update(lambda _, groups: trained.extend(groups))
    layout = {"num_npus": 2, "infer_tensor_parallel_size": 2, "tensor_model_parallel_size": 2, "micro_batch_size": 4}
    run = train(**EPISODES | layout, load=caller, val_data_path=mixed_rows, freeze_vision_tower=False).folder
    assert_engine_agrees(run)
    assert min(column(run, "episode/turns")) > 1.3 and min(column(run, "episode/outcome/turn_limit")) > 0

    with_images = [(g.prompt, r) for g in trained if not g.weight_version for r in g.responses if r.images]
    assert with_images
    for prompt, response in with_images[:3]:
        assert_logprobs_as_in_transformers(caller, prompt, response)

    page = (run / "report.html").read_text()
    assert (
        '<pre class="tool">' in page and "How episodes ended" in page and "&lt;|im_end|&gt;&lt;|image_pad|&gt;" in page
    )
    turns = [t for n in (1, 2) for g in logged(run, n) for sample in g["samples"] for t in sample["turns"]]
    assert any(turn["thumbnails"] for turn in turns)


def test_with_guaranteed_order_tool_delays_do_not_change_a_run(train, caller, tmp_path):
    keys = EPISODES | {"load": caller, "guarantee_order": True, "max_num_seqs": 4, "global_batch_size": 3}
    whole = train(**keys, save=tmp_path / "whole").folder
    train(**keys, train_iters=1)
    assert_same_run(train(**keys).folder, whole)


def test_a_slow_tool_does_not_hold_up_other_episodes(train, tmp_path):
    """The engine has room for two groups, and the first one's tool waits for the sixth."""
    model, rows = write_caller(tmp_path / "model", [call("wait_for_the_others")], 100), tmp_path / "rows.jsonl"
    infos = [{"place": place, "sign": str(tmp_path / "sign")} for place in ("first", *["middle"] * 4, "last")]
    rows.write_text("".join(json.dumps({"problem": "Find x.", "answer": 1, "extra_info": i}) + "\n" for i in infos))
    keys = EPISODES | {"tools": [f"{TOOLS}:wait_for_the_others"], "max_num_seqs": 4, "global_batch_size": 6}
    run = train(
        **keys, load=model, data_path=rows, no_shuffle=True, algorithm="grpo", train_iters=1, max_parallel_calls=99
    ).folder
    assert any(turn["text"] == "ok" for sample in logged(run, 1)[0]["samples"] for turn in sample["turns"])
    assert column(run, "episode/outcome/tool_timeout") == [0]


@pytest.mark.parametrize("limit", ["tool_timeout", "episode_timeout"])
def test_training_goes_on_after_a_time_out(train, tmp_path, limit):
    model = write_caller(tmp_path / "model", [call("hang")], 20)
    keys = EPISODES | {"tools": [f"{TOOLS}:hang"], limit: 0.3, "algorithm": "grpo", "global_batch_size": 2}
    run = train(**keys, load=model, train_iters=1, n_samples_per_prompt=8).folder
    assert 0 < column(run, f"episode/outcome/{limit}")[0] < 1
    assert_engine_agrees(run)


@needs_sandbox
def test_training_goes_on_beside_unruly_code(train, tmp_path):
    with Targets(tmp_path) as targets:
        pieces = [call("python", code=targets.aim(name)) for name in UNRULY]
        model = write_caller(tmp_path / "model", pieces, 5 * len(pieces))
        keys = EPISODES | LIMITS | {"tools": ["python"], "max_turns": 2, "algorithm": "grpo", "python_timeout": 1.5}
        run = train(**keys, load=model, train_iters=1, n_samples_per_prompt=8, max_parallel_calls=3).folder
    turns = [turn for group in logged(run, 1) for sample in group["samples"] for turn in sample["turns"]]
    assert column(run, "episode/tool_error_share") == [1] and column(run, "train/optimizer_steps") == [1]
    assert len({turn["text"][:30] for turn in turns if turn["speaker"] == "tool"}) > 3
    assert not any(ESCAPED in turn["text"] for turn in turns)


@pytest.mark.parametrize("example", ["reasoning", pytest.param("code_for_reasoning", marks=needs_sandbox)])
def test_the_reasoning_examples_train_from_meta_gt_rows(on_shared_workers, tmp_path, example):
    on_shared_workers()
    model = write_caller(
        tmp_path / "model", [*[call("python", code="6 * 7")] * 3, *[rf"\boxed{{{n}}}" for n in (42, 42, 7)]]
    )
    rows = [{"prompt": [{"role": "user", "content": "Six times seven?"}], "meta": {"gt": "42"}}] * 4
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    sizes = {
        "actor_config": {"load": model, "save": tmp_path / "run"},
        "megatron_training": {"data_path": tmp_path / "rows.jsonl", "val_data_path": "null", "bf16": False}
        | {"train_iters": 1, "global_batch_size": 2},
        "rl_config": {"actor_resource.num_npus": 1, "mini_batch_size": 1},
        "generate_config": {"sampling_config.max_tokens": 60, "max_num_seqs": 16},
    }
    overrides = [f"{section}.{key}={value}" for section, own in sizes.items() for key, value in own.items()]
    run = mm_rl.train(mm_rl.load_config(ROOT / f"examples/rl/{example}.yaml", overrides)).folder
    assert_engine_agrees(run)
    assert 0 < column(run, "train/accuracy")[0] < 1 and column(run, "actor/grad_norm")[0] > 0
    said = [turn["text"] for group in logged(run, 1) for sample in group["samples"] for turn in sample.get("turns", ())]
    assert ("42" in map(str.strip, said)) == (example == "code_for_reasoning")
