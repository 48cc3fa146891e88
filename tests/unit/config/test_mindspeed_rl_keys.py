"""The keys that MindSpeed-RL's text recipes have beyond MindSpeed-MM's."""

import pytest
import yaml

from mm_rl import InputError
from mm_rl.config.inert import keys_without_effect
from mm_rl.config.loading import build_config, recipe_yaml

RECIPE = {
    "defaults": [{"model": ["some_7b"]}],
    "megatron_training": {"seq_length": 64, "variable_seq_lengths": True},
    "actor_config": {"load": "model", "no_save_optim": False},
    "rl_config": {"ref_forward_micro_batch_size": 2, "actor_resource": {"num_npus": 4}},
}


def load(overrides):
    return build_config(RECIPE, overrides.split())


def test_keys_with_another_name_act_and_survive_saving():
    config = load(
        "megatron_training.lora_r=4 actor_config.lora_target_modules=[linear_fc1,linear_proj] "
        "rl_config.use_dynamic_bsz=true rl_config.max_packing_token_size=3000 "
        "rl_config.actor_max_packing_token_size=5000 actor_config.pipeline_model_parallel_size=2 "
        "actor_config.num_layer_list=15,15 actor_config.noop_layers=0,1 actor_config.num_layers=30 "
        "generate_config.enable_expert_parallel=true generate_config.infer_tensor_parallel_size=2"
    )
    assert (config.lora.rank, config.lora.scale, config.lora.targets) == (4, 4, ("gate_proj", "up_proj", "o_proj"))
    assert (config.token_budget("update"), config.token_budget("logprob")) == (3000, 5000)
    assert (config.layout.stage_layers, config.layout.engine_ep, config.data.multimodal) == ((13, 15), 2, False)
    assert {name.rpartition(".")[2] for name in keys_without_effect(config)} == {
        *("defaults", "variable_seq_lengths", "no_save_optim", "ref_forward_micro_batch_size"),
        *("noop_layers", "num_layers"),
    }
    assert build_config(yaml.safe_load(recipe_yaml(config))).by_key() == config.by_key()


def test_a_supported_value_may_be_in_quotes():
    quoted = load("generate_config.infer_pipeline_parallel_size='1' actor_config.hidden_dropout='0.0'")
    assert quoted.by_key() == load("").by_key()


def test_megatrons_targets_switch_lora_on():
    assert load("actor_config.lora_target_modules=[linear_qkv]").lora.rank == 8


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("rl_config.multi_turn_enable=true megatron_training.prompt_type=qwen", "(?s)prompt_type: qwen.*multi_turn"),
        ("actor_config.moe_router_load_balancing_type=sinkhorn", "seq_aux_loss"),
        ("actor_config.num_layers=2", "the HF config gives the model's depth"),
        ("megatron_training.lora_r=4", "only with lora_target_modules"),
        ("defaults=[base]", "no other file is merged"),
    ],
)
def test_keys_that_would_train_another_job(overrides, message):
    with pytest.raises(InputError, match=message):
        load(overrides)


def test_all_unknown_keys_are_named_at_once():
    recipe = {"actor_config": {"one": 1}, "two": 2, "stages": {"a": {"rl_config": {"three": 3}}}}
    with pytest.raises(InputError) as refusal:
        build_config(recipe, ["rl_config.four=4", "stages.a.five=5", "rl_config.verifier_routes.known=gsm8k"])
    named = [line.split()[2] for line in str(refusal.value).splitlines()]
    assert named == ["actor_config.one", "two", "rl_config.three", "rl_config.four", "five"]
