"""Reading Qwen3-VL's configs and processor, and planning its examples."""

import json
import shutil

import pytest
import torch
from support import oracle
from support.in_process import output_of
from support.material import ROOT, recipe, reference

from mm_rl.data.dataset import open_dataset
from mm_rl.errors import InputError
from mm_rl.models.assets import load_prompt_encoder
from mm_rl.models.families import read_architecture


def test_the_rotary_axes_of_the_published_sections():
    model = read_architecture(reference("data/model-configs/Qwen3-VL-8B-Instruct"))
    assert "".join("THW"[axis] for axis in model.rotary_axes) == "THW" * 20 + "TTTT"


def changed(folder, destination, section, **changes):
    config = json.loads((folder / "config.json").read_text())
    entries = config[section[0]] if len(section) == 1 else config[section[0]][section[1]]
    entries.update(changes)
    (destination / "config.json").write_text(json.dumps(config))
    return destination


TEXT, VISION, ROPE = ("text_config",), ("vision_config",), ("text_config", "rope_parameters")


def test_only_the_top_level_says_whether_the_head_is_tied(tiny, tmp_path):
    assert not read_architecture(changed(tiny("qwen3_vl_moe"), tmp_path, TEXT, tie_word_embeddings=True)).tied


@pytest.mark.parametrize(
    ("section", "changes", "cause"),
    [
        (ROPE, {"mrope_interleaved": False}, "mrope_interleaved is false"),
        (ROPE, {"mrope_section": [8, 8, 8]}, "three counts that sum to 16"),
        (ROPE, {"rope_type": "yarn", "factor": 3.0}, "'yarn' is not supported"),
        (VISION, {"deepstack_visual_indexes": [1, 0]}, "must be rising indexes"),
        (VISION, {"deepstack_visual_indexes": [0, 3]}, "the tower's 3 blocks"),
        (TEXT, {"num_hidden_layers": 1}, "the decoder's 1 layers"),
        (VISION, {"num_position_embeddings": 50}, "not a square"),
        (VISION, {"hidden_act": "silu"}, "hidden_act is 'silu'"),
        (TEXT, {"norm_topk_prob": False}, "norm_topk_prob is false"),
        (TEXT, {"moe_intermediate_size": 48}, "would load an export of this model wrongly"),
        (TEXT, {"mlp_only_layers": [0]}, "mlp_only_layers"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tiny, tmp_path, section, changes, cause):
    with pytest.raises(InputError, match=cause):
        read_architecture(changed(tiny("qwen3_vl_moe"), tmp_path, section, **changes))


@pytest.mark.parametrize("platform", ["cuda", "ascend"])
@pytest.mark.parametrize(("size", "name"), [("8b", "8B"), ("30b_a3b", "30B-A3B")])
def test_the_examples_fit_devices_of_64_gb(monkeypatch, size, name, platform):
    monkeypatch.chdir(ROOT)
    load = f"actor_config.load={reference(f'data/model-configs/Qwen3-VL-{name}-Instruct')}"
    plan = output_of("plan", f"examples/rl/qwen3vl_{size}.yaml", load, "--device-memory=64", f"--platform={platform}")
    assert "Fits devices of 64.0 GiB." in plan


@pytest.mark.slow
def test_prompts_are_those_of_the_published_processor_and_template(tmp_path, mixed_rows):
    """With Qwen2.5-VL's tokenizer, which has the same vocabulary and special ids."""
    for name in ("tokenizer_config.json", "vocab.json", "merges.txt"):
        shutil.copyfile(reference(f"data/model-configs/Qwen2.5-VL-7B-Instruct/{name}"), tmp_path / name)
    for path in reference("data/model-configs/Qwen3-VL-8B-Instruct").iterdir():
        shutil.copyfile(path, tmp_path / path.name)
    config = recipe(load=tmp_path, data_path=mixed_rows, max_pixels=None, max_prompt_length=4096)
    encoder = load_prompt_encoder(config.model, config.data)
    rows = open_dataset(config.data, encoder.tokenizer).training
    for row, wanted in enumerate(oracle.processed_prompts(tmp_path, mixed_rows)):
        prompt = encoder.encode(rows[row])
        assert prompt.token_ids.tolist() == wanted["input_ids"][0].tolist()
        inputs = [encoder.image_format.model_inputs(torch.from_numpy(image)) for image in prompt.images]
        for name in ("pixel_values", "image_grid_thw") if inputs else ():
            torch.testing.assert_close(torch.cat([one[name] for one in inputs]), wanted[name])
