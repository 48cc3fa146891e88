"""A layer's experts as two tensors in either orientation, or as one tensor for each matrix."""

import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file
from support import oracle
from support.in_process import output_of, refusal_of
from support.updates import _by_expert
from support.weight_files import assert_same_bits, hf_state

from mm_rl.checkpoint.convert import hf_tensors
from mm_rl.checkpoint.formats import open_weights
from mm_rl.checkpoint.fused_experts import with_published_experts
from mm_rl.models.families import read_architecture

LAYOUTS = {
    "fused": lambda state: state,
    "fused_transposed": lambda state: {name: t.mT if ".experts." in name else t for name, t in state.items()},
    "separate": lambda state: dict(pair for name, tensor in state.items() for pair in _by_expert(name, tensor)),
}


@pytest.fixture
def source(tiny):
    return tiny("qwen3_vl_moe")


@pytest.fixture
def state(source):
    """As transformers holds it."""
    return oracle.load_model(source).state_dict()


def write(tensors, source, folder):
    shutil.copytree(source, folder)
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_is_read_and_the_published_one_is_written(source, state, tmp_path, layout):
    folder, model = write(LAYOUTS[layout](state), source, tmp_path / "in"), read_architecture(source)
    assert_same_bits(dict(hf_tensors(open_weights(folder, model), model)), LAYOUTS["separate"](state))
    output_of("convert", "hf-to-megatron", folder, tmp_path / "megatron", "--ep", 2)
    output_of("convert", "megatron-to-hf", tmp_path / "megatron", tmp_path / "out")
    written = hf_state(tmp_path / "out")
    assert written["model.language_model.layers.0.mlp.experts.gate_up_proj"].shape == (8, 96, 128)
    assert_same_bits(written, LAYOUTS["fused_transposed"](state))


@pytest.mark.parametrize("layout", ["fused", "fused_transposed"])
@pytest.mark.parametrize("ffn", [48, 96])
def test_a_square_tensor_takes_its_orientation_from_the_other(source, state, tmp_path, layout, ffn):
    model = read_architecture(source)
    model = replace(model, decoder=replace(model.decoder, experts=replace(model.decoder.experts, ffn=ffn)))
    shapes = {"gate_up_proj": (8, 2 * ffn, 96), "down_proj": (8, 96, ffn)}
    state |= {name: torch.randn(shapes[name.rpartition(".")[2]]) for name in state if ".experts." in name}
    folder = write(LAYOUTS[layout](state), source, tmp_path / "in")
    assert_same_bits(dict(hf_tensors(open_weights(folder, model), model)), LAYOUTS["separate"](state))


def test_the_experts_may_arrive_in_any_order(source, state):
    backwards = reversed(LAYOUTS["separate"](state).items())
    fused = dict(with_published_experts(backwards, read_architecture(source)))
    assert_same_bits(fused, LAYOUTS["fused_transposed"](state))


DOWN = "model.language_model.layers.1.mlp.experts.down_proj"


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda state: state | {DOWN: state[DOWN][:4]}, "[4, 96, 64], but the model's config asks for [8, 96, 64]"),
        (lambda state: state | {DOWN: state[DOWN].mT}, "[8, 64, 96], but the model's config asks for [8, 96, 64]"),
        (lambda state: {name: state[name] for name in state if name != DOWN}, "layers.1.mlp.experts.0.down_proj"),
        (lambda state: state | dict(_by_expert(DOWN, state[DOWN])), "8 tensors that the model lacks"),
    ],
)
def test_damaged_experts_are_refused(source, state, tmp_path, damage, cause):
    folder = write(damage(state), source, tmp_path / "in")
    assert cause in refusal_of("convert", "hf-to-megatron", folder, tmp_path / "out")
