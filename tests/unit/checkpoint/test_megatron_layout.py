"""The files against MindSpeed-MM's layout, worked out by hand: a round trip would hide a symmetric error."""

import json

import pytest
import torch
import transformers as hf
from support.in_process import output_of
from support.material import reference
from support.published_sizes import write_published_config
from support.weight_files import hf_state, published_state, rank_file, rank_state, write_small_model

from mm_rl.models.families import read_architecture

L, V = "text_decoder.decoder.layers", "image_encoder.encoder.blocks.layers"
EMBEDDING, OUTPUT = "text_decoder.embedding.word_embeddings.weight", "text_decoder.output_layer.weight"
PROJECTOR = "image_encoder.projector"


def convert(folder, *layout, **sizes):
    output_of("convert", "hf-to-megatron", write_small_model(folder / "hf", **sizes), folder / "megatron", *layout)
    return hf_state(folder / "hf"), folder / "megatron"


@pytest.fixture(scope="module")
def second_rank(tmp_path_factory):
    """Rank 1 of 2. The decoder has 8 query and 4 key/value heads, the tower 4 heads, all of size 8."""
    state, folder = convert(tmp_path_factory.mktemp("layout"), "--tp", 2, kv_heads=4)
    return state, rank_state(folder, "01")


@pytest.mark.parametrize("kind", ["weight", "bias"])
def test_each_key_value_head_follows_its_query_heads(second_rank, kind):
    state, shard = second_rank
    q, k, v = (state[f"model.layers.1.self_attn.{part}_proj.{kind}"] for part in "qkv")
    expected = torch.cat([q[32:48], k[16:24], v[16:24], q[48:64], k[24:32], v[24:32]])
    assert shard[f"{L}.1.self_attention.linear_qkv.{kind}"].equal(expected)


@pytest.mark.parametrize("kind", ["weight", "bias"])
def test_the_towers_fused_attention_is_reordered_by_head(second_rank, kind):
    state, shard = second_rank
    fused = state[f"visual.blocks.1.attn.qkv.{kind}"]
    expected = torch.cat([fused[start : start + 8] for start in (16, 48, 80, 24, 56, 88)])
    assert shard[f"{V}.1.self_attention.linear_qkv.{kind}"].equal(expected)


@pytest.mark.parametrize(
    ("name", "source", "rows"),
    [
        (f"{L}.0.mlp.linear_fc1.weight", "model.layers.0.mlp.{}_proj.weight", slice(6, 12)),
        (f"{V}.0.mlp.linear_fc1.weight", "visual.blocks.0.mlp.{}_proj.weight", slice(8, 16)),
        (f"{V}.0.mlp.linear_fc1.bias", "visual.blocks.0.mlp.{}_proj.bias", slice(8, 16)),
    ],
)
def test_a_rank_holds_its_gate_slice_and_then_its_up_slice(second_rank, name, source, rows):
    state, shard = second_rank
    assert shard[name].equal(torch.cat([state[source.format("gate")][rows], state[source.format("up")][rows]]))


def test_plain_tensors_are_split_by_row_or_column_or_copied(second_rank):
    state, shard = second_rank
    expected = {
        f"{L}.0.self_attention.linear_proj.weight": state["model.layers.0.self_attn.o_proj.weight"][:, 32:],
        f"{L}.0.mlp.linear_fc2.weight": state["model.layers.0.mlp.down_proj.weight"][:, 6:],
        f"{L}.0.input_layernorm.weight": state["model.layers.0.input_layernorm.weight"],
        f"{L}.0.pre_mlp_layernorm.weight": state["model.layers.0.post_attention_layernorm.weight"],
        "text_decoder.decoder.final_layernorm.weight": state["model.norm.weight"],
        f"{V}.0.self_attention.linear_proj.weight": state["visual.blocks.0.attn.proj.weight"][:, 16:],
        f"{V}.0.self_attention.linear_proj.bias": state["visual.blocks.0.attn.proj.bias"],
        f"{V}.0.mlp.linear_fc2.weight": state["visual.blocks.0.mlp.down_proj.weight"][:, 8:],
        f"{V}.0.mlp.linear_fc2.bias": state["visual.blocks.0.mlp.down_proj.bias"],
        f"{V}.0.input_layernorm.weight": state["visual.blocks.0.norm1.weight"],
        f"{V}.0.pre_mlp_layernorm.weight": state["visual.blocks.0.norm2.weight"],
        "image_encoder.encoder.patch_embed.proj.weight": state["visual.patch_embed.proj.weight"],
        f"{PROJECTOR}.layernorm.weight": state["visual.merger.ln_q.weight"],
        f"{PROJECTOR}.encoder.linear_fc1.weight": state["visual.merger.mlp.0.weight"][64:],
        f"{PROJECTOR}.encoder.linear_fc1.bias": state["visual.merger.mlp.0.bias"][64:],
        f"{PROJECTOR}.encoder.linear_fc2.weight": state["visual.merger.mlp.2.weight"][:, 64:],
        f"{PROJECTOR}.encoder.linear_fc2.bias": state["visual.merger.mlp.2.bias"],
        # 21 rows: 11 on rank 0, then 10 and one of padding.
        EMBEDDING: torch.cat([state["model.embed_tokens.weight"][11:], torch.zeros(1, 64)]),
        OUTPUT: torch.cat([state["lm_head.weight"][11:], torch.zeros(1, 64)]),
    }
    assert [name for name, tensor in expected.items() if not shard[name].equal(tensor)] == []


def test_a_file_holds_no_more_than_its_own_shards(second_rank):
    assert all(tensor.untyped_storage().nbytes() == tensor.nbytes for tensor in second_rank[1].values())


def test_stages_count_their_layers_from_zero_and_the_last_copies_a_tied_embedding(tmp_path):
    state, folder = convert(tmp_path, "--pp", 2, layers=5, tied=True)
    first, last = rank_state(folder, "00_000"), rank_state(folder, "00_001")
    for stage, layers in ((first, [0, 1]), (last, [2, 3, 4])):
        norms = [stage.pop(f"{L}.{n}.input_layernorm.weight") for n in range(len(layers))]
        assert not any(name.startswith(f"{L}.{len(layers)}.") for name in stage)
        assert all(map(torch.equal, norms, (state[f"model.layers.{n}.input_layernorm.weight"] for n in layers)))
    assert {name for name in last if not name.startswith(L)} == {OUTPUT, "text_decoder.decoder.final_layernorm.weight"}
    assert last[OUTPUT].equal(first[EMBEDDING])


def test_one_stage_has_short_folder_names_and_no_tied_copy(tmp_path):
    _, folder = convert(tmp_path, "--tp", 2, tied=True)
    assert (folder / "latest_checkpointed_iteration.txt").read_text() == "release"
    assert sorted(path.name for path in (folder / "release").iterdir()) == ["mp_rank_00", "mp_rank_01"]
    content = torch.load(rank_file(folder, "00"), weights_only=True)
    assert OUTPUT not in content.pop("model")
    assert content == {"checkpoint_version": 3.0}


def test_the_real_7b_index_maps_name_for_name():
    folder = reference("data/model-configs/Qwen2.5-VL-7B-Instruct")
    index, model = json.loads((folder / "model.safetensors.index.json").read_text()), read_architecture(folder)
    names = [name for weight in model.weights for name in weight.hf]
    assert len(names) == 729
    assert sorted(names) == sorted(index["weight_map"])
    assert model.parameters == 8_292_166_656 == index["metadata"]["total_size"] // 2


def test_the_7b_sizes_used_by_tests_are_the_real_ones(tmp_path):
    real = read_architecture(reference("data/model-configs/Qwen2.5-VL-7B-Instruct"))
    assert read_architecture(write_published_config(tmp_path, "7b")) == real


def test_the_7b_has_mindspeeds_names_and_shapes_at_tp_4(tmp_path):
    model = read_architecture(write_published_config(tmp_path, "7b"))
    with torch.device("meta"):
        original = hf.AutoModelForImageTextToText.from_config(hf.AutoConfig.from_pretrained(tmp_path))
    state = published_state(original)
    assert {name: shape for w in model.weights for name, shape in w.hf.items()} == {
        n: t.shape for n, t in state.items()
    }

    decoder_layer = {
        "input_layernorm.weight": (3584,),
        "self_attention.linear_qkv.weight": (1152, 3584),
        "self_attention.linear_qkv.bias": (1152,),
        "self_attention.linear_proj.weight": (3584, 896),
        "pre_mlp_layernorm.weight": (3584,),
        "mlp.linear_fc1.weight": (9472, 3584),
        "mlp.linear_fc2.weight": (3584, 4736),
    }
    tower_layer = {
        "input_layernorm.weight": (1280,),
        "self_attention.linear_qkv.weight": (960, 1280),
        "self_attention.linear_qkv.bias": (960,),
        "self_attention.linear_proj.weight": (1280, 320),
        "self_attention.linear_proj.bias": (1280,),
        "pre_mlp_layernorm.weight": (1280,),
        "mlp.linear_fc1.weight": (1710, 1280),
        "mlp.linear_fc1.bias": (1710,),
        "mlp.linear_fc2.weight": (1280, 855),
        "mlp.linear_fc2.bias": (1280,),
    }
    expected = {
        **{f"{L}.{n}.{name}": shape for n in range(28) for name, shape in decoder_layer.items()},
        **{f"{V}.{n}.{name}": shape for n in range(32) for name, shape in tower_layer.items()},
        EMBEDDING: (38016, 3584),
        OUTPUT: (38016, 3584),
        "text_decoder.decoder.final_layernorm.weight": (3584,),
        "image_encoder.encoder.patch_embed.proj.weight": (1280, 3, 2, 14, 14),
        f"{PROJECTOR}.layernorm.weight": (1280,),
        f"{PROJECTOR}.encoder.linear_fc1.weight": (1280, 5120),
        f"{PROJECTOR}.encoder.linear_fc1.bias": (1280,),
        f"{PROJECTOR}.encoder.linear_fc2.weight": (3584, 1280),
        f"{PROJECTOR}.encoder.linear_fc2.bias": (3584,),
    }
    assert {weight.name: weight.shard_shape(4) for weight in model.weights} == expected
    # The cutting itself, on tensors that have the real shapes and no storage.
    assert {w.name: w.shard([state[name] for name in w.hf], 3, 4).shape for w in model.weights} == expected
