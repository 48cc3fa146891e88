"""Which modules get adapters."""

import pytest
from support.families import FAMILIES, WITH_EXPERTS
from support.material import recipe
from support.peft_models import trained_tensors, with_adapters

from mm_rl import InputError
from mm_rl.models.families import read_architecture
from mm_rl.models.lora import adapters
from mm_rl.planning.layout import with_unadapted_parts_frozen

LORA = {"lora_rank": 4, "lora_alpha": 8}


@pytest.mark.parametrize("name", [name for name in FAMILIES if name not in WITH_EXPERTS])
def test_all_linear_is_pefts(tiny, name):
    model = read_architecture(tiny(name))
    config = recipe(load="x", **LORA)
    ours = {name: shape for weight in adapters(model, config.lora, config.model) for name, shape in weight.hf.items()}
    assert ours == {name: tuple(t.shape) for name, t in trained_tensors(with_adapters(tiny(name)), model).items()}


def test_targets_decide_what_counts_as_frozen(qwen):
    model = read_architecture(qwen())

    def frozen(**keys):
        settings = with_unadapted_parts_frozen(recipe(load="x", **LORA | keys), model).model
        return settings.freeze_tower, settings.freeze_projector

    assert frozen() == (False, False)
    assert frozen(lora_rank="0") == (True, True)
    assert frozen(freeze_vision_tower=True) == (True, False)
    assert frozen(lora_target_modules="q_proj,v_proj") == (True, True)
    with pytest.raises(InputError, match=r"names query, which is no linear layer.*q_proj"):
        frozen(lora_target_modules=["query"])
