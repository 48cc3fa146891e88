import errno
import itertools
import runpy
import shutil
import sys

import huggingface_hub
import pytest
import torch
from safetensors.torch import save_file
from support.in_process import output_of, refusal_of, run_command
from support.material import ROOT
from support.weight_files import assert_same_bits, edit_json, hf_state, rank_state, write_small_model

from mm_rl.checkpoint.run_folder import claim_run_folder
from mm_rl.checkpoint.run_format import Manifest, Progress, Slice


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_small_model(tmp_path_factory.mktemp("model"), layers=3)


@pytest.fixture(autouse=True)
def here(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(model, "hf")


def test_the_three_scripts(tmp_path, monkeypatch):
    for script, arguments in (
        ("hf_to_megatron", "hf a --tp 2"),
        ("reshard", "a b --pp-layers 2,1"),
        ("megatron_to_hf", "b back"),
    ):
        monkeypatch.setattr(sys, "argv", [script, *arguments.split()])
        with pytest.raises(SystemExit) as ended:
            runpy.run_path(str(ROOT / f"tools/convert/{script}.py"), run_name="__main__")
        assert ended.value.code == 0
    assert sorted(path.name for path in tmp_path.glob("b/release/*")) == ["mp_rank_00_000", "mp_rank_00_001"]
    assert_same_bits(hf_state(tmp_path / "back"), hf_state(tmp_path / "hf"))


def test_progress_the_layout_and_a_missing_tokenizer_are_reported(tmp_path):
    (tmp_path / "empty").mkdir()
    ended = run_command("convert", "hf-to-megatron", "hf", "empty", "--tp", 2, "--pp", 2)
    assert ended.out == "Wrote empty: TP 2, layers per stage [1, 2].\n"
    assert "Converting: 100%" in ended.err
    assert "hf has no tokenizer" in ended.err


def test_a_hub_name_is_downloaded_with_its_weights(tmp_path, monkeypatch):
    def download(name, allow_patterns):
        if name != "owner/model" or "*.safetensors" not in allow_patterns:
            raise OSError("404 Not Found\nmore detail")
        return tmp_path / "hf"

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    output_of("convert", "hf-to-megatron", "owner/model", "out")
    assert "neither a folder nor a hub model" in refusal_of("convert", "hf-to-megatron", "owner/other", "second")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("hf-to-megatron absent out", "SRC: absent is not a folder"),
        ("hf-to-megatron hf/absent out", "SRC: hf/absent is not a folder"),
        ("hf-to-megatron . out", "Give the model's HF folder with --hf"),
        ("hf-to-megatron . out --hf hf", "holds no weights"),
        ("hf-to-megatron hf hf", "hf exists and is not an empty folder"),
        ("hf-to-megatron hf hf/config.json", "is not an empty folder"),
        ("hf-to-megatron hf out --tp 8", "--tp (8) does not divide the model's 4 attention heads or 12 MLP units or"),
        ("hf-to-megatron hf out --pp 4", "more than the model's 3 layers"),
        ("hf-to-megatron hf out --pp-layers 1,1", "2 positive counts that sum to 3"),
        ("hf-to-megatron hf out --pp-layers 0,3", "2 positive counts"),
        ("hf-to-megatron hf out --pp 3 --pp-layers 1,2", "3 positive counts"),
        ("hf-to-megatron hf out --pp-layers 1;2", "one count per stage"),
        ("megatron-to-hf hf out --tp 2", "describe a Megatron DST"),
    ],
)
def test_bad_arguments(tmp_path, arguments, message):
    assert message in refusal_of("convert", *arguments.split())
    assert [path.name for path in tmp_path.iterdir()] == ["hf"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "llava"}, "Supported: qwen2_5_vl"),
        ({"model_type": ["qwen2_5_vl"]}, "Supported: qwen2_5_vl"),
        ({"quantization_config": {"bits": 4}}, "quantized"),
        ({"text_config": {}}, "lacks the entry 'num_attention_heads'"),
        ({"vision_config": None}, "cannot be used"),
        ({"vision_config": {"hidden_size": 32, "num_heads": 0}}, "cannot be used"),
        ({"vision_config": {"hidden_size": 32, "intermediate_size": "16"}}, "not positive integers"),
        ({"vision_config": {"hidden_size": 32, "depth": 2}}, "but the model's config asks for"),
        ({"rope_scaling": {"type": "yarn"}}, "'yarn' is not supported"),
        ({"tie_word_embeddings": True}, "differs from the embedding"),
    ],
)
def test_a_config_that_is_broken_or_another_models(tmp_path, changes, message):
    edit_json(tmp_path / "hf/config.json", **changes)
    assert message in refusal_of("convert", "hf-to-megatron", "hf", "out")


def test_a_tie_in_the_config_never_discards_a_megatron_output_layer(tmp_path):
    output_of("convert", "hf-to-megatron", "hf", "megatron", "--tp", 2, "--pp", 2)
    edit_json(tmp_path / "megatron/config.json", tie_word_embeddings=True)
    assert "differs from the embedding" in refusal_of("convert", "megatron-to-hf", "megatron", "out")


def test_missing_extra_and_damaged_tensors(tmp_path):
    def refusal():
        return refusal_of("convert", "hf-to-megatron", "hf", "out")

    path, state = tmp_path / "hf/model.safetensors", {n: t.clone() for n, t in hf_state(tmp_path / "hf").items()}
    save_file(state | {"value_head.weight": torch.ones(1)}, path)
    assert "has 1 tensors that the model lacks, such as value_head.weight" in refusal()
    del state["lm_head.weight"]
    save_file(state, path)
    assert "lacks 1 of the model's tensors, such as lm_head.weight" in refusal()
    path.write_bytes(path.read_bytes()[:-1])
    assert "model.safetensors is missing or damaged" in refusal()
    path.unlink()
    (tmp_path / "hf/model.safetensors.index.json").write_text('{"weight_map": {"lm_head.weight": "a.safetensors"}}')
    assert "a.safetensors is missing or damaged" in refusal()
    (tmp_path / "hf/model.safetensors.index.json").write_text('{"weight_map": []}')
    assert "has no weight_map" in refusal()


def test_a_full_disk_leaves_no_half_checkpoint(tmp_path, monkeypatch):
    save = torch.save

    def fail_on_the_second_rank(content, path):
        save(content, path)
        if "mp_rank_01" in str(path):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(torch, "save", fail_on_the_second_rank)
    ended = run_command("convert", "hf-to-megatron", "hf", "out", "--tp", 2)
    assert ended.status == 1
    assert "Cannot write out: [Errno 28] No space left" in ended.err
    assert [path.name for path in tmp_path.iterdir()] == ["hf"]


def test_a_run_folder_converts_from_its_newest_checkpoint(tmp_path):
    output_of("convert", "hf-to-megatron", "hf", "megatron", "--tp", 2)
    with claim_run_folder(tmp_path / "run") as run:
        run.checkpoint(9).mkdir()
        (newest := run.checkpoint(10)).mkdir()
    slices = []
    # Two DP ranks hold unequal parts of each TP rank's shard.
    for rank, part in itertools.product(range(2), repeat=2):
        file, tensors = f"{rank}_{part}.safetensors", {}
        for name, shard in rank_state(tmp_path / "megatron", f"{rank:02d}").items():
            start, stop = (3, shard.numel()) if part else (0, 3)
            tensors[f"weight/{name}"] = shard.flatten()[start:stop]
            place = {"tp_rank": rank, "start": start, "stop": stop, "file": file}
            slices.append(Slice(name=name, shard_shape=shard.shape, trained=False, **place))
        save_file(tensors, newest / file)
    manifest = Manifest(progress=Progress(), recipe={}, dtype="float32", tp=2, slices=slices)
    (newest / "manifest.json").write_text(manifest.model_dump_json())

    output_of("convert", "megatron-to-hf", "run", "direct", "--hf", "hf")
    output_of("convert", "reshard", "run", "stages", "--pp", 3, "--hf", "hf")
    output_of("convert", "megatron-to-hf", "stages", "indirect")
    for export in ("direct", "indirect"):
        assert_same_bits(hf_state(tmp_path / export), hf_state(tmp_path / "hf"))
