"""Prompts against Hugging Face's processor, with the published tokenizer and chat template."""

import dataclasses
import io
import json

import numpy as np
import pytest
import torch
from PIL import Image
from support.material import recipe, reference

from mm_rl.config.settings.data import DataSettings
from mm_rl.data.prompts import PromptEncoder, PromptTooLong
from mm_rl.data.readers import open_rows
from mm_rl.data.row import PixelLimits, Row
from mm_rl.errors import RowError
from mm_rl.models.assets import load_prompt_encoder
from mm_rl.models.families import read_architecture

PUBLISHED = "data/model-configs/Qwen2.5-VL-7B-Instruct"


@pytest.fixture(scope="module")
def processor():
    from transformers import AutoProcessor

    return AutoProcessor.from_pretrained(reference(PUBLISHED))


@pytest.fixture(scope="module")
def encoder(processor):
    """Shares the processor, which is slow to load."""
    model = read_architecture(reference(PUBLISHED))

    def build(**values):
        settings = DataSettings(**values)
        return PromptEncoder(processor, model.image_format(processor, settings), model.image_token_id, settings)

    return build


def noise(width, height):
    return Image.fromarray(np.random.default_rng(width).integers(0, 256, (height, width, 3), np.uint8))


def diagram(name):
    return Image.open(reference(f"data/geometry3k/images/{name}.png")).convert("RGB")


def row(text, *images):
    files = [io.BytesIO() for _ in images]
    for image, file in zip(images, files, strict=True):
        image.save(file, "BMP")
    return Row("rows.jsonl, row 3", [{"role": "user", "content": text}], "1", tuple(f.getvalue() for f in files))


def assert_as_the_processor(processor, encoder, row, images=(), system="You are a helpful assistant.", **scaling):
    user = row.messages[-1]["content"].replace("<image>", "<|vision_start|><|image_pad|><|vision_end|>")
    text = f"<|im_start|>system\n{system}<|im_end|>\n<|im_start|>user\n{user}<|im_end|>\n<|im_start|>assistant\n"
    expected = processor(text=[text], images=list(images) or None, return_tensors="pt", **scaling)
    prompt = encoder.encode(row)
    assert prompt.token_ids.tolist() == expected["input_ids"][0].tolist()
    in_spans = [start + offset for start, length in prompt.image_spans for offset in range(length)]
    assert in_spans == np.flatnonzero(prompt.token_ids == 151655).tolist()
    assert prompt.original_sizes == tuple(image.size for image in images)
    inputs = [encoder.image_format.model_inputs(torch.from_numpy(pixels)) for pixels in prompt.images]
    for name in ("pixel_values", "image_grid_thw") if images else ():
        torch.testing.assert_close(torch.cat([own[name] for own in inputs]), expected[name], atol=1e-6, rtol=0)
    return prompt


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("求 $\\angle A$, in °.\n", ()),
        ("<image>Find x.", ("13",)),
        ("Compare <image> with <image>", ("364", "1898")),
        ("<image><image>", ("52", "52")),
    ],
)
def test_ids_and_pixels(processor, encoder, text, names):
    images = [diagram(name) for name in names]
    assert_as_the_processor(processor, encoder(max_prompt_tokens=4096), row(text, *images), images)


@pytest.mark.parametrize(
    ("limits", "size", "scaled"),
    [
        ({}, (300, 200), (308, 196)),
        ({}, (10, 10), (56, 56)),
        ({"max_pixels": 112 * 112}, (400, 100), (224, 56)),
        ({"min_pixels": 448 * 448}, (100, 400), (224, 896)),
    ],
)
def test_pixel_limits(processor, encoder, limits, size, scaled):
    image, scaling = noise(*size), {"min_pixels": 3136, "max_pixels": 12845056} | limits
    prompt = assert_as_the_processor(processor, encoder(**limits), row("<image>", image), [image], **scaling)
    assert prompt.image_sizes == (scaled,)


def test_the_largest_image_shrinks_until_the_prompt_fits(processor, encoder):
    images = [noise(560, 560), noise(84, 56)]
    both = row("<image><image>Find x.", *images)
    text_tokens = len(encoder().encode(both).token_ids) - 400 - 6
    for image_tokens, side in ((406, 560), (405, 532), (106, 280), (105, 252)):
        limited = encoder(max_prompt_tokens=text_tokens + image_tokens)
        prompt = assert_as_the_processor(processor, limited, both, images, min_pixels=3136, max_pixels=side**2 + 1)
        assert prompt.image_sizes == ((side, side), (84, 56))


def test_a_row_that_cannot_fit_is_too_long_and_never_cut(encoder):
    text = row("Find x.")
    length = len(encoder().encode(text).token_ids)
    assert len(encoder(max_prompt_tokens=length).encode(text).token_ids) == length
    with pytest.raises(PromptTooLong, match=f"rows.jsonl, row 3 needs {length} prompt tokens"):
        encoder(max_prompt_tokens=length - 1).encode(text)
    with pytest.raises(PromptTooLong, match="or lower min_pixels"):
        encoder(max_prompt_tokens=100, min_pixels=280 * 280).encode(row("<image>", noise(560, 560)))


def test_the_system_prompt_replaces_the_templates_own(processor, tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"question": "Why?", "answer": "1"}))
    config = recipe(load=reference(PUBLISHED), system_prompt="Be brief.")
    first = open_rows(str(tmp_path / "rows.jsonl"), config.data)[0]
    assert_as_the_processor(processor, load_prompt_encoder(config.model, config.data), first, system="Be brief.")


def test_seq_length_cuts_prompts_in_text_runs_only(encoder):
    text = row("Find x. " * 20)
    whole = encoder(text_prompt_cut=30).encode(text).token_ids.tolist()
    assert len(whole) > 60
    assert encoder(text_prompt_cut=30, multimodal=False).encode(text).token_ids.tolist() == whole[:30]


def test_finished_ids_get_no_template(encoder):
    assert encoder().encode(dataclasses.replace(row("Why?"), prompt_ids=[5, 6])).token_ids.tolist() == [5, 6]


@pytest.mark.parametrize(
    ("bad", "settings", "message"),
    [
        (row("<image>", noise(28, 28)), {"multimodal": False}, "is_multimodal is false"),
        (row("What is <|image_pad|>?"), {}, "keep the model's own tokens out"),
        (row("<image>", noise(2010, 10)), {}, "Crop or pad it"),
        (row("Half a character: \ud83d"), {}, "not valid Unicode"),
    ],
)
def test_unusable_rows_are_named(encoder, bad, settings, message):
    with pytest.raises(RowError, match=f"rows.jsonl, row 3 .*{message}") as caught:
        encoder(**settings).encode(bad)
    assert not isinstance(caught.value, PromptTooLong)


def test_decoding_skips_ids_that_the_tokenizer_lacks(encoder):
    ids = np.array([9707, 152063, 151645])
    assert encoder().decode(ids, special_tokens=False) == "Hello"
    assert encoder().decode(ids, special_tokens=True) == "Hello<|im_end|>"


@pytest.mark.parametrize(
    ("limits", "settings", "size", "met"),
    [
        # 40 x 30 scaled to 448 x 448 pixels is 517.3 x 388.0, rounded up to multiples of 28.
        (PixelLimits(min_pixels=448 * 448), {}, (532, 392), True),
        (PixelLimits(resized_width=280, resized_height=60), {}, (280, 56), True),
        (PixelLimits(min_pixels=448 * 448), {"max_pixels": 224 * 224}, (252, 168), False),
    ],
)
def test_an_images_own_limits_come_before_the_recipes(encoder, limits, settings, size, met):
    both = row("<image><image>Q", noise(40, 30), noise(112, 84))
    said = []
    prompt = encoder(**settings).encode(dataclasses.replace(both, image_limits=(limits, PixelLimits())), said.append)
    assert [image.shape[:0:-1] for image in prompt.images] == [size, (112, 84)]
    assert ["own pixel limits yield" in warning for warning in said] == ([] if met else [True])


def test_an_images_own_max_pixels(encoder):
    large = dataclasses.replace(row("<image>Q", noise(560, 560)), image_limits=(PixelLimits(max_pixels=112 * 112),))
    assert encoder().encode(large).image_spans[0][1] == 16


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"multimodal": False, "text_prompt_cut": 9}, "seq_length cuts it"),
        ({"truncation": "left", "max_prompt_tokens": 9}, "prompt's left is left out"),
    ],
)
def test_a_cut_prompt_is_warned_of(encoder, settings, cause):
    encoder(**settings).encode(row("Why?"), (said := []).append)
    assert len(said) == 1 and cause in said[0]


def test_a_message_that_the_chat_template_skips_is_warned_of(encoder):
    turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": " Why? "}]
    users_only = "{% for m in messages if m.role == 'user' %}{{ m.content[0].text | trim }}{% endfor %}"
    assert encoder().template_warnings(Row("row 1", turns, "1")) == []
    (warning,) = encoder(template_arguments={"chat_template": users_only}).template_warnings(Row("row 1", turns, "1"))
    assert "leaves out text of a system message" in warning
