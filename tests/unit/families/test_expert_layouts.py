"""Layouts and conversions that a model with experts refuses."""

import pytest
from support.in_process import refusal_of
from support.material import recipe

from mm_rl.errors import InputError
from mm_rl.models.families import read_architecture
from mm_rl.planning.layout import check_layout

EP2 = {"num_npus": 2, "expert_model_parallel_size": 2}


@pytest.mark.parametrize(
    ("family", "flags", "cause"),
    [("qwen3", ("--ep", 2), "has no experts"), ("qwen3_moe", ("--ep", 3), "Choose from [1, 2, 4, 8]")],
)
def test_a_conversion_that_cannot_be_is_refused(tiny, tmp_path, family, flags, cause):
    assert cause in refusal_of("convert", "hf-to-megatron", tiny(family), tmp_path / "out", *flags)


@pytest.mark.parametrize(
    ("family", "values", "cause"),
    [
        ("qwen3", EP2, "expert_model_parallel_size is 2, but the model has no experts"),
        ("qwen3", {"routing_replay": "trainer"}, "routing_replay is trainer, but the model has no experts"),
        ("qwen3", {"moe_z_loss_coeff": 0.1}, "moe_z_loss_coeff is 0.1, but the model has no experts"),
        ("qwen3_moe", {"num_npus": 3, "expert_model_parallel_size": 3}, "does not divide the 8 experts"),
        ("qwen3_moe", EP2 | {"pipeline_model_parallel_size": 2}, "must divide the 1 ranks of a pipeline stage"),
        ("qwen3_moe", EP2 | {"tensor_model_parallel_size": 2}, "need megatron_training.sequence_parallel"),
        ("qwen3_moe", EP2 | {"infer_expert_parallel_size": 2}, "must be 1 or equal generate_config.infer_tensor"),
        ("qwen3_moe", {"routing_replay": "trainer", "use_engine_logprobs": True}, "skips the pass"),
        ("qwen3", {"num_npus": 3, "context_parallel_size": 3}, "does not divide the 4 attention heads"),
        ("qwen3", {"num_npus": 3, "context_parallel_size": 2}, "must be a multiple of"),
    ],
)
def test_a_layout_that_cannot_be_is_refused(tiny, family, values, cause):
    with pytest.raises(InputError, match=cause):
        check_layout(recipe(load=tiny(family), **values), read_architecture(tiny(family)))
