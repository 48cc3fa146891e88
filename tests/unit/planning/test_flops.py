"""The needed FLOPs against torch's count of Hugging Face's model."""

import pytest
import torch
from support import oracle
from support.families import write_family
from support.material import recipe
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

from mm_rl.data.group import GroupShape
from mm_rl.models.families import read_architecture
from mm_rl.planning.flops import Flops


def test_one_forward_pass(qwen, mixed_rows):
    inputs = oracle.processed_prompts(qwen(), mixed_rows)[2]
    model, architecture = oracle.load_model(qwen()), read_architecture(qwen())
    model.set_attn_implementation("eager")
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model(**inputs, logits_to_keep=1)
    tokens, sizes = inputs["input_ids"].shape[1], [(w * 14, h * 14) for _, h, w in inputs["image_grid_thw"].tolist()]
    # Eager attention also computes the half that its causal mask hides: 2 layers of width 128.
    hidden_half = 4 * 2 * 128 * tokens * (tokens - 1) // 2
    flops, shape = Flops(architecture, recipe(load="unused").model), GroupShape(tokens, (1,), (1,))
    assert flops.forward(shape, sizes) == pytest.approx(counter.get_total_flops() - hidden_half, rel=1e-3)
    assert flops.update(shape, sizes) == 3 * flops.forward(shape, [])
    trained = Flops(architecture, recipe(load="unused", freeze_vision_tower=False).model)
    assert trained.update(shape, sizes) == 3 * flops.forward(shape, sizes)


def test_experts_and_adapters_against_a_backward_pass(tmp_path):
    folder = write_family("qwen3_moe", tmp_path)
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager", experts_implementation="eager")
    shape, settings = GroupShape(40, (1,), (1,)), recipe(load="unused").model
    # Forward and backward, in 2 layers of width 128.
    hidden_half = 3 * 4 * 2 * 128 * 40 * 39 // 2
    for adapted in (False, True):
        model.requires_grad_(not adapted)
        inputs = torch.randn(1, 40, model.config.hidden_size, requires_grad=True)
        with FlopCounterMode(display=False) as counter:
            model(inputs_embeds=inputs, logits_to_keep=1).logits.sum().backward()
        planned = Flops(read_architecture(folder), settings, adapted).update(shape, [])
        assert planned == pytest.approx(counter.get_total_flops() - hidden_half, rel=1e-3)
