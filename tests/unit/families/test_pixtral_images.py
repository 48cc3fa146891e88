"""Mistral3's images against its Hugging Face processor."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from support.material import recipe

from mm_rl.errors import InputError
from mm_rl.models.assets import load_prompt_encoder


def images_of(folder, **values):
    config = recipe(load=folder, **values)
    return load_prompt_encoder(config.model, config.data).image_format


@pytest.mark.parametrize("max_pixels", [None, 100 * 100])
@pytest.mark.parametrize("size", [(5, 3), (28, 56), (29, 223), (225, 224), (640, 97), (301, 1000)])
def test_tokens_and_pixels_are_the_processors_under_the_exported_settings(tiny, size, max_pixels):
    images = images_of(tiny("mistral3"), max_pixels=max_pixels)
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (size[1], size[0], 3), np.uint8))
    processor = transformers.AutoProcessor.from_pretrained(tiny("mistral3"))
    wanted = processor(text="[IMG]", images=[picture], return_tensors="pt", **images.processor_settings())
    (fitted,) = images.fit([size], token_budget=1000)
    assert fitted[0] * fitted[1] <= (max_pixels or 224**2)
    assert images.placeholder(fitted) == wanted["input_ids"][0].tolist()
    torch.testing.assert_close(images.model_inputs(images.resize(picture, fitted))["pixel_values"], wanted.pixel_values)


def test_the_largest_image_gives_way_to_the_token_budget(tiny):
    images = images_of(tiny("mistral3"))
    # Each row of tokens has one more, its break: 4 x 5 and 2 x 3.
    assert images.fit([(500, 500), (56, 56)], token_budget=26) == [(112, 112), (56, 56)]
    assert images.fit([(500, 500), (56, 56)], token_budget=25) == [(84, 84), (56, 56)]
    assert images.fit([(5000, 3)], token_budget=0) == [(28, 28)]


def test_min_pixels_is_refused(tiny):
    with pytest.raises(InputError, match="never enlarges"):
        images_of(tiny("mistral3"), min_pixels=56 * 56)
