import json
import random
import shutil

import pytest
import torch
import transformers as hf
from safetensors.torch import save_file
from support.in_process import output_of
from support.weight_files import assert_same_bits, edit_json, hf_state, published_state, small_model, write_small_model

from mm_rl.checkpoint.hf_format import write_hf_weights
from mm_rl.models.families import read_architecture

FAMILIES = ("qwen2_5_vl", "idefics3")


def random_layout(dice, layers, heads):
    cuts = sorted(dice.sample(range(1, layers), dice.randrange(min(layers, 3))))
    counts = [stop - start for start, stop in zip([0, *cuts], [*cuts, layers], strict=True)]
    return "--tp", dice.choice([tp for tp in (1, 2, 4, 4) if heads % tp == 0]), "--pp-layers", counts


@pytest.mark.parametrize("seed", range(24))
def test_any_shape_returns_bit_for_bit_through_any_two_layouts(tmp_path, seed):
    dice = random.Random(seed)
    layers, kv_heads = dice.choice([1, 2, 3, 5, 12]), dice.choice([1, 2, 4, 4])
    model = small_model(
        FAMILIES[seed % 2],
        tied=seed % 4 < 2,
        layers=layers,
        kv_heads=kv_heads,
        queries=dice.randint(1, 3),
        ffn=4 * dice.randint(1, 5),
        # With 5 rows on 4 ranks, the last rank holds padding only.
        vocabulary=dice.choice([5, 21, 22, 23, 24]),
        tower=dice.randint(1, 3),
    ).to(dice.choice([torch.bfloat16, torch.float16, torch.float32]))
    heads = model.config.text_config.num_attention_heads
    model.get_input_embeddings().weight[0, :3] = torch.tensor([float("nan"), float("inf"), -0.0])
    model.save_pretrained(tmp_path / "hf", max_shard_size=dice.choice(["1GB", "20KB"]))

    output_of("convert", "hf-to-megatron", tmp_path / "hf", tmp_path / "a", *random_layout(dice, layers, heads))
    output_of("convert", "reshard", tmp_path / "a", tmp_path / "b", *random_layout(dice, layers, heads))
    output_of("convert", "megatron-to-hf", tmp_path / "b", tmp_path / "back")
    assert_same_bits(hf_state(tmp_path / "back"), published_state(model))
    assert read_architecture(tmp_path / "back").parameters == model.num_parameters()


def through_megatron(source, tmp_path):
    output_of("convert", "hf-to-megatron", source, tmp_path / "megatron", "--tp", 2, "--pp", 2)
    output_of("convert", "megatron-to-hf", tmp_path / "megatron", tmp_path / "back")
    return tmp_path / "back"


def logits(model):
    pixels = torch.Generator().manual_seed(0)
    if model.config.model_type == "idefics3":
        image = {"pixel_values": torch.randn(1, 1, 3, 8, 8, generator=pixels)}
    else:
        image = {"pixel_values": torch.randn(16, 24, generator=pixels), "image_grid_thw": torch.tensor([[1, 4, 4]])}
    return model(input_ids=torch.tensor([[4, 3, 1, 1, 1, 1, 7, 20]]), **image).logits


def load_whole(folder):
    model, report = hf.AutoModelForImageTextToText.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_plain_transformers_gets_the_same_logits_from_an_export(tmp_path, family, tied):
    model = small_model(family, tied=tied)
    model.save_pretrained(tmp_path / "hf")
    torch.testing.assert_close(logits(load_whole(through_megatron(tmp_path / "hf", tmp_path))), logits(model))


def test_a_tie_stated_in_the_text_config_alone_reaches_transformers(tmp_path):
    model = small_model(tied=True)
    model.save_pretrained(tmp_path / "hf")
    config = json.loads((tmp_path / "hf/config.json").read_text())
    config["text_config"]["tie_word_embeddings"] = config.pop("tie_word_embeddings")
    (tmp_path / "hf/config.json").write_text(json.dumps(config))
    torch.testing.assert_close(logits(load_whole(through_megatron(tmp_path / "hf", tmp_path))), logits(model))


def test_an_export_carries_tokenizer_processor_and_chat_template(qwen, tmp_path):
    before, after = (hf.AutoProcessor.from_pretrained(f) for f in (qwen(), through_megatron(qwen(), tmp_path)))
    assert after.chat_template == before.chat_template
    assert after.tokenizer.get_vocab() == before.tokenizer.get_vocab()
    assert after.image_processor.to_dict() == before.image_processor.to_dict()


@pytest.mark.parametrize("tied", [False, True])
def test_new_tensor_names_become_the_published_ones(tmp_path, tied):
    model = small_model(tied=tied)
    model.save_pretrained(tmp_path / "hf")
    # The names in memory, with a copy of a tied output layer and the buffers that old versions saved.
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    assert {"model.language_model.norm.weight", "model.visual.merger.ln_q.weight", "lm_head.weight"} <= state.keys()
    shutil.copytree(tmp_path / "hf", tmp_path / "new")
    save_file(state | {"model.visual.rotary_pos_emb.inv_freq": torch.ones(2)}, tmp_path / "new/model.safetensors")

    exported = hf_state(through_megatron(tmp_path / "new", tmp_path))
    assert {"model.norm.weight", "visual.merger.ln_q.weight"} <= exported.keys()
    assert_same_bits(exported, published_state(model))


def test_flat_and_nested_configs_give_one_architecture(tmp_path):
    nested = read_architecture(write_small_model(tmp_path))
    text = json.loads((tmp_path / "config.json").read_text())["text_config"]
    del text["model_type"], text["rope_parameters"]
    rope = {"rope_theta": 1e6, "rope_scaling": {"type": "mrope", "mrope_section": [2, 1, 1]}}
    edit_json(tmp_path / "config.json", text_config=None, **text, **rope)
    assert read_architecture(tmp_path) == nested
    assert (nested.rope_theta, nested.mrope_section) == (1e6, (2, 1, 1))


def test_a_large_export_is_cut_into_indexed_files(tmp_path):
    model = small_model()
    model.save_pretrained(tmp_path / "hf")
    state, cut = hf_state(tmp_path / "hf"), tmp_path / "cut"
    shutil.copytree(tmp_path / "hf", cut, ignore=shutil.ignore_patterns("*.safetensors"))
    write_hf_weights(state.items(), cut, file_bytes=70_000)

    index = json.loads((cut / "model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == 4 * model.num_parameters()
    for name in set(index["weight_map"].values()):
        assert sum(state[key].nbytes for key, file in index["weight_map"].items() if file == name) <= 70_000
    torch.testing.assert_close(logits(load_whole(cut)), logits(model))
