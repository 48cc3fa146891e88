"""MindSpeed-MM's own recipe for Qwen2.5-VL-7B, with nothing but its paths replaced."""

import json

import pytest
import yaml
from support.in_process import output_of, refusal_of
from support.material import ROOT, reference

from mm_rl import load_config
from mm_rl.config.inert import ONLY_VALUE
from mm_rl.config.schema import SETTING_KEYS


@pytest.fixture
def arguments():
    return [
        reference("recipes/mindspeed_dapo_qwen25vl_7b.yaml"),
        f"model={ROOT}/configs/model/qwen2.5vl_7b.yaml",
        f"megatron_training.tokenizer_name_or_path={reference('data/model-configs/Qwen2.5-VL-7B-Instruct')}",
    ]


def dotted(tree, prefix=""):
    for name, value in tree.items():
        yield from dotted(value, f"{prefix}{name}.") if isinstance(value, dict) else [(prefix + name, value)]


def test_the_plan(arguments):
    plan = json.loads(output_of("plan", *arguments, "--json"))
    assert plan["samples_per_iteration"] == 2560
    assert plan["optimizer_steps_per_iteration"] == 16
    assert (plan["data_parallel_size"], plan["rollout_replicas"]) == (2, 8)
    assert plan["parameters"] == 8_292_166_656
    assert "2560 samples, 16 optimizer steps" in output_of("plan", *arguments)


def test_typed_settings(arguments):
    config = load_config(arguments[0], arguments[1:])
    assert (config.optimizer.lr, config.loss.ratio_range) == (1e-6, (0.8, 1.28))
    assert (config.model.freeze_tower, config.model.freeze_projector) == (True, True)
    assert (config.longest_sample, config.token_budget("update")) == (3072, 3072)
    assert (config.data.split_shares, config.data.keep_file_order) == ((1, 0), True)


def test_each_key_is_read_or_has_no_effect_for_an_allowed_reason(arguments):
    plan = json.loads(output_of("plan", *arguments, "--json"))
    written = dict(dotted(yaml.safe_load(arguments[0].read_bytes())))
    # The same label stands in both merged sections. PyYAML reads 1e-6 as text.
    del written["actor_config.model"]
    written |= {
        "actor_config.lr": 1e-6,
        "rl_config.adv_estimator": "grpo",
        "megatron_training.data_path": [{"path": "/path/dataset/rl_data", "weight": None}],
    }
    written |= dict(override.split("=") for override in arguments[1:])

    resolved = dict(dotted(plan["config"]))
    assert {name: resolved[name] for name in written} == written
    assert written.keys() - {*SETTING_KEYS, *ONLY_VALUE, *plan["no_effect"]} == set()
    kinds = {reason.partition(":")[0] for reason in plan["no_effect"].values()}
    assert kinds <= {"transport", "label", "architecture", "kernel", "feature off"}
    # Settings that this recipe switches off, worked out from its values.
    assert {name.rpartition(".")[2] for name in plan["no_effect"].keys() & {*SETTING_KEYS}} >= {
        *("ref_max_packing_token_size", "actor_max_packing_token_size", "update_max_packing_token_size"),
        *("kl_penalty", "clip_ratio", "seq_length", "min_lr"),
    }
    acting = {"rl_config.clip_ratio_high", "rl_config.overlong_buffer", "actor_config.micro_batch_size"}
    assert not acting & plan["no_effect"].keys()


def test_the_7b_cannot_be_cut_eight_ways(arguments):
    message = refusal_of("plan", *arguments, "actor_config.tensor_model_parallel_size=8")
    assert "28 attention heads or 3420 tower MLP units. Choose from [1, 2, 4]" in message
