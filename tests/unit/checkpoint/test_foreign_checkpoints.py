"""Megatron folders as other programs write them."""

import argparse
import collections
import enum
import pickle
import random
import re
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from support.in_process import output_of, refusal_of
from support.weight_files import assert_same_bits, hf_state, rank_file, rank_state, write_small_model

from mm_rl.checkpoint.torch_files import read_torch_file
from mm_rl.errors import InputError

RANKS = ("00", "01", "02", "03")
L, V = "text_decoder.decoder.layers.", "image_encoder.encoder.blocks.layers."


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    write_small_model(folder / "hf", layers=5, kv_heads=4, tower=3, vocabulary=24)
    for tp in (1, 2, 4):
        output_of("convert", "hf-to-megatron", folder / "hf", folder / f"tp{tp}", "--tp", tp)
    return folder


@pytest.fixture
def foreign(tmp_path):
    """Writes each rank's content. Like MindSpeed's, the folder has no config."""

    def write(contents, latest="release", subfolder="release"):
        for rank, content in contents.items():
            path = tmp_path / "foreign" / subfolder / f"mp_rank_{rank}" / "model_optim_rng.pt"
            path.parent.mkdir(parents=True)
            torch.save(content, path)
        (tmp_path / "foreign/latest_checkpointed_iteration.txt").write_text(latest)
        return tmp_path / "foreign"

    return write


def export(folder, original):
    return "convert", "megatron-to-hf", folder, folder.parent / "back", "--hf", original / "hf"


def assert_gives_the_original(folder, original):
    output_of(*export(folder, original))
    assert_same_bits(hf_state(folder.parent / "back"), hf_state(original / "hf"))


def at_tp4(original, change=lambda state: state):
    return {rank: {"model": change(rank_state(original / "tp4", rank))} for rank in RANKS}


class Backend(enum.Enum):
    flash = 1


class LeavesMarker:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_training_checkpoint_gives_its_weights_and_runs_no_pickled_code(original, foreign, tmp_path):
    marker = tmp_path / "marker"
    extras = {
        "args": argparse.Namespace(dtype=torch.bfloat16, backend=Backend.flash, hook=LeavesMarker(marker), tags={1}),
        "optimizer": {"state": collections.defaultdict(dict, {0: {"step": torch.tensor(3), "m": torch.empty(0)}})},
        "rng_state": [random.Random(0).getstate(), np.random.RandomState(0).get_state(), torch.get_rng_state()],
    }
    others = {f"{L}0.mlp.linear_fc1._extra_state": torch.ones(3), f"{L}0.mlp.linear_fc2._extra_state": None}
    contents = at_tp4(original, lambda state: collections.OrderedDict(state | others))
    folder = foreign({rank: content | extras for rank, content in contents.items()}, "50\n", "iter_0000050")

    assert_gives_the_original(folder, original)
    assert not marker.exists()
    # The payload is live: an ordinary load of the same file runs it.
    torch.load(folder / "iter_0000050/mp_rank_00/model_optim_rng.pt", weights_only=False)
    assert marker.exists()


def test_parameters_that_are_views_of_one_buffer(original, foreign):
    def as_views(state):
        pieces = torch.cat([tensor.flatten() for tensor in state.values()]).split([t.numel() for t in state.values()])
        return {name: torch.nn.Parameter(p.view(state[name].shape)) for name, p in zip(state, pieces, strict=True)}

    assert_gives_the_original(foreign(at_tp4(original, as_views)), original)


def test_tensors_stored_by_column(original, foreign):
    def by_column(state):
        return {name: tensor.T.contiguous().T if tensor.ndim == 2 else tensor for name, tensor in state.items()}

    assert_gives_the_original(foreign(at_tp4(original, by_column)), original)


def test_transformer_engines_norm_names(original, foreign):
    def fused(name):
        name = name.replace("input_layernorm.weight", "self_attention.linear_qkv.layer_norm_weight")
        return name.replace("pre_mlp_layernorm.weight", "mlp.linear_fc1.layer_norm_weight")

    assert_gives_the_original(foreign(at_tp4(original, lambda state: {fused(n): state[n] for n in state})), original)


def test_virtual_stages_and_a_tower_spread_over_stages(original, foreign):
    state = rank_state(original / "tp1", "00")

    def chunk(decoder, tower, others):
        own = {name: tensor for name, tensor in state.items() if re.search(others, name)}
        for stack, layers in ((L, decoder), (V, tower)):
            for local, layer in enumerate(layers):
                prefix = f"{stack}{layer}."
                own |= {n.replace(prefix, f"{stack}{local}."): state[n] for n in state if n.startswith(prefix)}
        return own

    # The layers run through both ranks' first chunks, and then through their second ones.
    contents = {
        "00_000": {"model0": chunk([], [0, 1], "patch_embed"), "model1": chunk([2], [], "^$")},
        "00_001": {
            "model0": chunk([0, 1], [2], "projector|word_embeddings"),
            "model1": chunk([3, 4], [], "final_layernorm|output_layer"),
        },
    }
    assert_gives_the_original(foreign(contents), original)


def test_a_tower_split_fewer_ways_than_the_decoder(original, foreign):
    contents = at_tp4(original)
    for rank, tower_rank in zip(RANKS, ("00", "01", "00", "01"), strict=True):
        tower = rank_state(original / "tp2", tower_rank)
        contents[rank]["model"] |= {name: tower[name] for name in tower if name.startswith("image_encoder.")}
    assert_gives_the_original(foreign(contents), original)


def test_a_wider_decoder_is_not_taken_for_repeated_shards(original, foreign, tmp_path):
    write_small_model(tmp_path / "wider", layers=5, kv_heads=4, tower=3, vocabulary=48)
    output_of("convert", "hf-to-megatron", tmp_path / "wider", tmp_path / "split", "--tp", 2)
    folder = foreign({rank: {"model": rank_state(tmp_path / "split", rank)} for rank in RANKS[:2]})
    assert "has the shape [24, 64], but the model's config asks for [12, 64]" in refusal_of(*export(folder, original))


def test_a_tensor_that_one_rank_lacks(original, foreign):
    contents = at_tp4(original)
    del contents["01"]["model"][f"{L}0.input_layernorm.weight"]
    assert f"lacks 1 of the model's tensors, such as {L}0.input" in refusal_of(*export(foreign(contents), original))


def cut_short(folder):
    rank_file(folder, "01").write_bytes(rank_file(folder, "01").read_bytes()[:-100])


def flip_a_bit(folder):
    content = bytearray(rank_file(folder, "01").read_bytes())
    content[content.index(rank_state(folder, "01")[f"{L}2.mlp.linear_fc2.weight"].numpy().tobytes())] ^= 1
    rank_file(folder, "01").write_bytes(content)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (cut_short, "mp_rank_01/model_optim_rng.pt is missing or not a torch.save file"),
        (flip_a_bit, "fails its checksum"),
        (lambda folder: shutil.rmtree(folder / "release/mp_rank_01"), "mp_rank_01/model_optim_rng.pt is missing"),
        (lambda folder: shutil.rmtree(folder / "release/mp_rank_03"), "restore the other mp_rank_* folders"),
        (lambda folder: torch.save({"weights": {}}, rank_file(folder, "00")), "has no `model` entry"),
        (lambda folder: (folder / "latest_checkpointed_iteration.txt").write_text("7"), "iter_0000007 has no mp_rank"),
        (lambda folder: (folder / "latest_checkpointed_iteration.txt").write_text("iter_7"), "holds 'iter_7'"),
    ],
)
def test_a_damaged_folder_is_refused_and_leaves_nothing(original, foreign, tmp_path, damage, message):
    folder = foreign(at_tp4(original))
    damage(folder)
    assert message in refusal_of(*export(folder, original))
    assert list(tmp_path.iterdir()) == [folder]


def test_a_tensor_cannot_reach_beyond_its_storage(tmp_path):
    torch.save({"x": torch.ones(7)}, tmp_path / "whole.pt")
    with zipfile.ZipFile(tmp_path / "whole.pt") as whole, zipfile.ZipFile(tmp_path / "short.pt", "w") as short:
        for name in whole.namelist():
            short.writestr(name, whole.read(name)[:-4] if name.endswith("data/0") else whole.read(name))
    assert read_torch_file(tmp_path / "whole.pt")["x"].load().tolist() == [1] * 7
    with pytest.raises(InputError, match="beyond its storage"):
        read_torch_file(tmp_path / "short.pt")


def test_a_bare_pickle_is_refused_without_running(tmp_path):
    (tmp_path / "old.pt").write_bytes(pickle.dumps(LeavesMarker(tmp_path / "marker")))
    with pytest.raises(InputError, match=r"not a torch\.save file"):
        read_torch_file(tmp_path / "old.pt")
    assert not (tmp_path / "marker").exists()
