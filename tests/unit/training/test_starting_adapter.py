"""A run that starts from an adapter saved by PEFT, and a schedule that is shorter than the run."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.material import recipe
from support.peft_models import saved_adapter

from mm_rl import InputError
from mm_rl.checkpoint.adapters import PeftAdapter
from mm_rl.models.families import read_architecture
from mm_rl.models.lora import adapters
from mm_rl.planning.layout import with_unadapted_parts_frozen


def test_an_adapter_with_the_names_of_an_older_transformers(qwen, tmp_path):
    saved_adapter(qwen(), tmp_path)
    older = {
        name.replace("model.language_model.", "model.").replace("model.model.visual", "model.visual"): t.clone()
        for name, t in load_file(tmp_path / "adapter_model.safetensors").items()
    }
    save_file(older, tmp_path / "adapter_model.safetensors")
    config, model = recipe(load=qwen(), lora_adapter_path=tmp_path), read_architecture(qwen())
    source = PeftAdapter(config.lora, config.model, model)
    found = {
        f"base_model.model.{next(iter(weight.hf))}": source.read(weight)[0]
        for weight in adapters(model, config.lora, config.model)
    }
    torch.testing.assert_close(found, older, atol=0, rtol=0)
    assert (config.lora.rank, config.lora.scale, config.model.freeze_tower) == (4, 1.5, False)


@pytest.mark.parametrize(
    ("saved", "keys", "message"),
    [
        ({"use_dora": True}, {}, "not plain LoRA: it has use_dora"),
        ({"alpha_pattern": {"q_proj": 1}}, {}, "alpha_pattern"),
        ({"init_lora_weights": "pissa"}, {}, "pissa"),
        ({"r": 8}, {}, "has the shape"),
        ({}, {"lora_alpha": 8}, "lora_alpha is 8, but the adapter"),
        ({}, {"lora_target_modules": ["q_proj"]}, "adapt different modules"),
        ({}, {"lora_adapter_path": "absent"}, "absent is not a folder"),
        ({}, {"stage": "eval"}, "only starts training"),
    ],
)
def test_an_adapter_that_would_not_act_as_in_peft_is_refused(qwen, tmp_path, saved, keys, message):
    saved_adapter(qwen(), tmp_path)
    file, model = tmp_path / "adapter_config.json", read_architecture(qwen())
    file.write_text(json.dumps(json.loads(file.read_text()) | saved))
    with pytest.raises(InputError, match=message):
        config = recipe(load=qwen(), **{"lora_adapter_path": tmp_path} | keys)
        PeftAdapter(config.lora, with_unadapted_parts_frozen(config, model).model, model)
