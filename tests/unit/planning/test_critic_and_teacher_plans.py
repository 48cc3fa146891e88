"""The critic and the teachers in plans and in the checks before a run. Sizes are worked out by hand."""

import json
import shutil

import pytest
from support.in_process import output_of
from support.material import ROOT, recipe, settings
from support.published_sizes import write_published_config

from mm_rl.config.inert import keys_without_effect
from mm_rl.config.loading import build_config
from mm_rl.config.resuming import check_resumable
from mm_rl.data.group import GroupShape
from mm_rl.driver.preflight import check_inputs
from mm_rl.errors import InputError
from mm_rl.models.families import read_architecture
from mm_rl.planning.flops import AuxiliaryFlops, Flops
from mm_rl.planning.summary import summarize

TEACHER, CRITIC = "distillation_config.load", "critic_config.load"
LARGE = {"bf16": True, "global_batch_size": 64, "max_prompt_length": 1024, "max_tokens": 2048, "num_npus": 8}
# Qwen2.5-VL-7B: all parameters, those outside the frozen tower and projector, and what a value head saves.
ALL, TRAINED, SAVED = 8_292_166_656, 7_615_616_512, 152064 * 3584 - 3585


@pytest.fixture(scope="module")
def sizes(tmp_path_factory):
    return {size: write_published_config(tmp_path_factory.mktemp(size), size) for size in ("3b", "7b", "32b")}


def plan(model, device=None, **values):
    return summarize(recipe(**LARGE | {"load": model} | values), device)


def test_the_critic_adds_weights_and_optimizer_state_but_no_gradients(sizes):
    plain, found = plan(sizes["7b"]), plan(sizes["7b"], adv_estimator="gae")
    assert found["critic_parameters"] == ALL - SAVED
    for phase in ("values", "update", "critic"):
        parts = found["memory_parts"][phase]
        assert (parts["weights"], parts["gradients"]) == (2 * (2 * ALL - SAVED), 4 * TRAINED)
        assert parts["optimizer"] == pytest.approx(12 * (2 * TRAINED - SAVED) / 8, abs=100)
    assert found["memory"]["critic"] < found["memory"]["update"]
    for part in ("weights", "optimizer", "checkpoint"):
        assert found["host_memory"][part] == pytest.approx(1.93 * plain["host_memory"][part], rel=0.01)


def test_a_teacher_is_on_the_device_for_its_own_pass_alone(sizes):
    plain, found = plan(sizes["3b"]), plan(sizes["3b"], **{TEACHER: sizes["7b"]})
    assert found["teacher_parameters"] == [ALL] and found["host_memory"]["teachers"] == 2 * ALL
    assert found["memory_parts"]["teacher"]["weights"] == plain["memory_parts"]["update"]["weights"] + 2 * ALL
    assert {phase: size for phase, size in found["memory"].items() if phase != "teacher"} == plain["memory"]
    top = plan(sizes["3b"], **{TEACHER: sizes["7b"]}, loss_mode="forward_kl_topk")
    # A rank's 32 samples, with an id and a log-prob for 32 candidates of each token.
    assert top["memory"]["update"] - found["memory"]["update"] == 32 * 2048 * 32 * 8


def test_the_automatic_layout_makes_room_for_the_teacher(sizes):
    plain, found = (plan(sizes["3b"], 64, auto_layout=True, **keys) for keys in ({}, {TEACHER: sizes["32b"]}))
    split = [one["layout"]["tp"] * one["layout"]["pp"] for one in (plain, found)]
    assert found["fit"]["fits"] and split[0] < split[1]
    with pytest.raises(InputError, match=r"distillation_config.load \(.*7b.*\) has the actor's layout.* 28 attention"):
        plan(sizes["32b"], tensor_model_parallel_size=8, **{TEACHER: sizes["7b"]})


def test_flops(sizes):
    model, shape = read_architecture(sizes["7b"]), GroupShape(100, (20, 30), (20, 30))
    forward = Flops(model, recipe(load="unused").model).forward(shape, [])
    config = recipe(load=sizes["7b"], adv_estimator="gae", **{TEACHER: sizes["7b"], "critic_config.epochs": 2})
    critic = forward - 2 * 50 * 3584 * (152064 - 1)
    assert AuxiliaryFlops(config, model)(shape, [], "any") == forward + (1 + 2 * 3) * critic


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"adv_estimator": "gae", "lam": 1.5}, r"lam \(1.5\) must be from 0 to 1"),
        ({"use_task_rewards": False}, "there is no teacher"),
        ({TEACHER: "t", "loss_mode": "k1"}, "k1 needs distillation_config.use_policy_gradient"),
        ({TEACHER: "t", "use_task_rewards": False, "filter_groups_enable": True}, "filter_groups_enable acts on"),
        ({TEACHER: "t", "use_task_rewards": False, "adv_estimator": "gae"}, "gae acts on the rewards"),
        ({TEACHER: "t", "use_task_rewards": False, "val_data_path": "v"}, "no verifier is named"),
        ({"verifier_function": ["none"]}, "is for distillation alone"),
    ],
)
def test_contradictions(keys, message):
    with pytest.raises(InputError, match=message):
        recipe(load="unused", **keys)


def test_without_gae_the_critics_keys_do_nothing_and_may_change():
    config = recipe(load="unused", adv_estimator="group_norm", gamma=0.9, lam=0.95, cliprange_value=0)
    assert keys_without_effect(config).keys() == {f"rl_config.{key}" for key in ("gamma", "lam", "cliprange_value")}
    check_resumable(config, recipe(load="unused", gamma=0.9).by_key())
    with_critic = recipe(load="unused", stage="ray_ppo", gamma=0.9, lam=0.95)
    assert with_critic.loss.needs_critic and not (keys_without_effect(with_critic) or with_critic.filter.enabled)
    with pytest.raises(InputError, match=r"lam: 1.0 then, 0.95 now"):
        check_resumable(with_critic, recipe(load="unused", stage="ray_ppo", gamma=0.9).by_key())


def test_a_resumed_run_may_add_teachers_but_not_replace_one():
    saved = recipe(load="unused", teacher_routes={"a": "one"}).by_key()
    check_resumable(recipe(load="unused", teacher_routes={"a": "one", "b": "two"}, **{TEACHER: "three"}), saved)
    with pytest.raises(InputError, match="teacher_routes"):
        check_resumable(recipe(load="unused", teacher_routes={"a": "two"}), saved)


def swap_two_tokens(tokenizer):
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]


@pytest.mark.parametrize(
    ("key", "file", "change", "message"),
    [
        (TEACHER, "tokenizer.json", swap_two_tokens, r"tokenizer differs in 2 tokens: the actor's token \d+, 'a', has"),
        (
            CRITIC,
            "config.json",
            lambda c: c["vision_config"].update(patch_size=16),
            "patch size is 16, and the actor's 14",
        ),
        (TEACHER, "config.json", lambda c: c.update(image_token_id=9), "its image token is 9"),
        (TEACHER, "config.json", lambda c: c.update(c["text_config"], model_type="qwen2"), "it takes no images"),
    ],
    ids=["tokenizer", "patch", "image-token", "text-only"],
)
def test_a_model_that_reads_other_inputs_is_refused(qwen, mixed_rows, tmp_path, key, file, change, message):
    other = shutil.copytree(qwen(), tmp_path / "other")
    change(content := json.loads((other / file).read_text()))
    (other / file).write_text(json.dumps(content))
    with pytest.raises(InputError, match=f"{key} .*other.* cannot read the actor's samples: .*{message}"):
        check_inputs(recipe(load=qwen(), data_path=mixed_rows, adv_estimator="gae", **{key: other}), print)


def test_each_row_needs_a_teacher_and_an_unused_route_warns(qwen, mixed_rows):
    keys, warnings = {"load": qwen(), "data_path": mixed_rows, "teacher_routes": {"charts": str(qwen(seed=2))}}, []
    with pytest.raises(InputError, match="No teacher is named for the data_source 'rows"):
        check_inputs(recipe(**keys), print)
    check_inputs(recipe(**keys, **{TEACHER: qwen()}), warnings.append)
    assert any("'charts' gives its teacher none of the rows" in warning for warning in warnings)


@pytest.mark.parametrize(
    ("example", "line"), [("ppo", "Critic     3,754,625,025"), ("distil", "Teacher    33,452,718,336")]
)
def test_the_example_recipes_fit(sizes, monkeypatch, example, line):
    monkeypatch.chdir(ROOT)
    models = [f"actor_config.load={sizes['3b']}", *[f"{TEACHER}={sizes['32b']}"] * (example == "distil")]
    output = output_of(
        "plan", f"examples/rl/qwen2.5vl_3b_{example}.yaml", *models, "--device-memory=64", "--platform=cuda"
    )
    assert line in output and "\nFits devices" in output and "without effect" not in output


def test_an_earlier_stages_export_may_be_the_teacher(sizes, tmp_path):
    student = {"actor_config": {"load": str(sizes["3b"])}, "distillation_config": {"load": str(tmp_path / "large/hf")}}
    changes = settings(**LARGE, load=sizes["7b"], save=tmp_path)
    config = build_config({"stages": {"large": None, "small": student}}, changes=changes)
    assert summarize(config)["stages"]["small"]["teacher_parameters"] == [ALL]
    with pytest.raises(InputError, match=r"distillation_config.load: .*large/hf is not a folder"):
        summarize(build_config({"stages": {"small": student, "large": None}}, changes=changes))
