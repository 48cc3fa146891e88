"""Each family's weights through the converter and back."""

import json

import pytest
from support import oracle
from support.families import FAMILIES, WITH_EXPERTS, load_whole
from support.in_process import output_of
from support.weight_files import assert_same_bits

from mm_rl.models.families import read_architecture


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_weights_return_bit_for_bit_through_two_layouts(tiny, tmp_path, family, tied):
    source, ep = tiny(family, tie_word_embeddings=tied), 2 if family in WITH_EXPERTS else 1
    output_of("convert", "hf-to-megatron", source, tmp_path / "a", "--tp", 2, "--ep", ep)
    output_of("convert", "reshard", tmp_path / "a", tmp_path / "b", "--pp", 2, "--ep", ep**2)
    output_of("convert", "megatron-to-hf", tmp_path / "b", tmp_path / "back")
    before, after = oracle.load_model(source), load_whole(tmp_path / "back", family)
    assert_same_bits(after.state_dict(), before.state_dict())
    assert json.loads((tmp_path / "back/config.json").read_text())["tie_word_embeddings"] == tied
    assert read_architecture(source).parameters == before.num_parameters()
