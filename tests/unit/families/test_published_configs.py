"""The real models' configs, and configs that ask for what is not implemented."""

import json
import shutil

import pytest
from support.in_process import output_of
from support.material import ROOT, reference
from support.weight_files import edit_json

from mm_rl.errors import InputError
from mm_rl.models.families import read_architecture


def plan(tmp_path, model, *overrides):
    (tmp_path / "recipe.yaml").write_text(f"actor_config:\n  load: {reference(f'data/model-configs/{model}')}\n")
    return json.loads(output_of("plan", tmp_path / "recipe.yaml", *overrides, "--json"))


@pytest.mark.parametrize(
    ("model", "file"),
    [
        ("Qwen3-0.6B", "qwen3_0.6b"),
        ("Qwen3-4B", "qwen3_4b"),
        ("Qwen3-30B-A3B", "qwen3_30b_a3b"),
        ("Qwen2.5-VL-3B-Instruct", "qwen2.5vl_3b"),
        ("Qwen2.5-VL-7B-Instruct", "qwen2.5vl_7b"),
        ("Qwen3-VL-4B-Instruct", "qwen3vl_4b"),
        ("Qwen3-VL-8B-Instruct", "qwen3vl_8b"),
        ("Qwen3-VL-30B-A3B-Instruct", "qwen3vl_30b_a3b"),
        ("Qwen3.5-0.8B", "qwen3.5_0.8b"),
        ("Qwen3.5-27B", "qwen3.5_27b"),
        ("Qwen3.5-35B-A3B", "qwen3.5_35b_a3b"),
        ("Mistral-Small-3.1-24B-Instruct-2503", "magistral_small"),
    ],
)
def test_a_published_config_plans_with_its_model_file_to_transformers_count(tmp_path, model, file):
    import torch
    import transformers as hf

    config = hf.AutoConfig.from_pretrained(reference(f"data/model-configs/{model}"))
    has_tower = hasattr(config, "vision_config")
    if config.model_type == "mistral3":
        # transformers learns this only from the weights.
        config.tie_word_embeddings = False
    with torch.device("meta"):
        whole = (hf.AutoModelForImageTextToText if has_tower else hf.AutoModelForCausalLM).from_config(config)
    assert plan(tmp_path, model, f"model={ROOT}/configs/model/{file}.yaml")["parameters"] == whole.num_parameters()


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("qwen2", {"use_sliding_window": True}, "use_sliding_window is True"),
        ("qwen3", {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}, "'yarn' is not supported"),
        ("llama", {"attention_bias": True}, "attention_bias is True"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("qwen3_moe", {"num_experts_per_tok": 9}, "there are 8 experts"),
        ("mistral3", {"vision_feature_layer": -2}, "vision_feature_layer is -2"),
        ("mistral3", {"text_config": {"model_type": "mistral"}}, "sliding_window is 4096"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tiny, tmp_path, family, changes, cause):
    shutil.copy(tiny(family) / "config.json", tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(InputError, match=cause):
        read_architecture(tmp_path)
