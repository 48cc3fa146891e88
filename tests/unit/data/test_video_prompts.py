"""A row's videos as tokens, pixels and positions, against Hugging Face's processor, and within the prompt limit."""

import functools
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import oracle
from support.material import recipe, reference
from support.videos import noise, processed_prompt, write_video, write_video_rows

from mm_rl.data.dataset import open_dataset
from mm_rl.data.prompts import PromptTooLong
from mm_rl.data.row import Row, Video, VideoOptions
from mm_rl.errors import InputError, RowError
from mm_rl.models.assets import find_assets, load_prompt_encoder
from mm_rl.models.families import read_architecture
from mm_rl.rollout.visual_inputs import cache_key, engine_inputs, pixel_hash

FAMILIES = ["qwen2_5_vl", "qwen3_vl"]


@pytest.fixture(scope="module")
def rows_file(tmp_path_factory):
    return write_video_rows(tmp_path_factory.mktemp("video_rows"))


@pytest.fixture(scope="module")
def film(tmp_path_factory):
    """Twenty seconds, of which 40 frames are wanted."""
    return Video(write_video(tmp_path_factory.mktemp("film") / "a.mkv", noise(100, 224, 224), rate=5))


@pytest.fixture(scope="module")
def encoder(tiny):
    @functools.cache
    def build(family, **values):
        config = recipe(load=tiny(family), **values)
        return load_prompt_encoder(config.model, config.data)

    return build


def row_of(*videos, text=None, **fields):
    content = text or "<video>" * len(videos) + "Find x."
    return Row("row 1", [{"role": "user", "content": content}], "1", videos=videos, **fields)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_tokens_and_pixels_are_the_processors(tiny, encoder, rows_file, family):
    own = encoder(family, max_prompt_length=512)
    rows = open_dataset(recipe(load=tiny(family), data_path=rows_file).data, own.tokenizer).training
    scaling = {key: own.image_format.processor_settings()[key] for key in ("min_pixels", "max_pixels")}
    for number, wanted in enumerate(oracle.processed_prompts(tiny(family), rows_file, **scaling)):
        prompt = own.encode(rows[number])
        assert prompt.token_ids.tolist() == wanted["input_ids"][0].tolist()
        assert len(prompt.image_sizes) == len(prompt.original_sizes) == len(rows[number].images)
        inputs = [engine_inputs(visual, own.image_format, torch.float32) for visual in prompt.visuals]
        for name in wanted.keys() - {"input_ids", "attention_mask", "mm_token_type_ids"}:
            torch.testing.assert_close(torch.cat([one[name] for one in inputs if name in one]), wanted[name])


def test_the_first_timestamp_is_tokenised_with_the_text_before_it(rows_file):
    """In the published vocabulary, a space and `<` are one token."""
    from transformers import AutoProcessor, Qwen3VLProcessor, Qwen3VLVideoProcessor

    from mm_rl.data.prompts import PromptEncoder

    folder = reference("data/model-configs/Qwen2.5-VL-7B-Instruct")
    older, model, settings = AutoProcessor.from_pretrained(folder), read_architecture(folder), recipe(load=folder).data
    frames = Qwen3VLVideoProcessor(patch_size=14)
    processor = Qwen3VLProcessor(older.image_processor, older.tokenizer, frames, older.chat_template)
    tokens = replace(model.video, around_pair=(151652, 151653))
    own = PromptEncoder(processor, model.image_format(processor, settings), model.image_token_id, settings, (), tokens)
    rows = open_dataset(recipe(load=folder, data_path=rows_file).data, own.tokenizer).training
    wanted = processed_prompt(processor, json.loads(rows_file.read_text().splitlines()[2]), rows_file.parent)
    assert own.encode(rows[2]).token_ids.tolist() == wanted["input_ids"][0].tolist()
    assert own.tokenizer.encode(" <")[0] in wanted["input_ids"][0].tolist()


def test_qwen2_5_positions_advance_with_the_time(tiny, encoder, tmp_path):
    video = Video(write_video(tmp_path / "a.mkv", noise(40, 56, 56)))
    prompt = encoder("qwen2_5_vl", video_min_pixels=1).encode(row_of(video))
    model = read_architecture(tiny("qwen2_5_vl"))
    model = replace(model, video=replace(model.video, positions_per_second=2))
    ((start, length),) = prompt.image_spans
    time, row, column = (model.positions(prompt)[:, start : start + length + 1] - start).tolist()
    assert time == [0] * 4 + [2] * 4 + [4] * 4 + [6] * 4 + [7]
    assert (row, column) == ([0, 0, 1, 1] * 4 + [7], [0, 1, 0, 1] * 4 + [7])


def test_the_same_frames_at_another_rate_have_another_cache_key(encoder, rows_file):
    videos = [Video(rows_file.parent / "frames", VideoOptions(fps=fps)) for fps in (1, 2)]
    slow, fast = (encoder("qwen2_5_vl", video_min_pixels=1).encode(row_of(video)) for video in videos)
    np.testing.assert_array_equal(slow.token_ids, fast.token_ids)
    assert len({cache_key(one.visuals[0], pixel_hash(one.images[0])) for one in (slow, fast)}) == 2


@pytest.mark.parametrize(
    ("limit", "frames", "side"), [(2000, 40, 224), (700, 40, 140), (110, 40, 56), (60, 20, 56), (28, 4, 56)]
)
def test_a_long_video_loses_pixels_and_then_frames_and_keeps_both_ends(encoder, film, limit, frames, side):
    own, warnings = encoder("qwen2_5_vl", video_min_pixels=56 * 56, max_prompt_length=2000), []
    text = len(own.encode(row_of(replace(film, options=VideoOptions(nframes=2)))).token_ids) - 64
    own = encoder("qwen2_5_vl", video_min_pixels=56 * 56, max_prompt_length=limit - 20 + text)
    prompt = own.encode(row_of(film), warnings.append)
    (video,) = prompt.videos
    assert prompt.images[0].shape == (frames // 2, 2, 3, side, side)
    assert (video.indices[0], video.indices[-1]) == (0, 99)
    assert ["fewer frames" in warning for warning in warnings] == [True] * (frames < 40)


@pytest.mark.parametrize("family", FAMILIES)
def test_videos_and_an_image_share_the_limit(encoder, film, rows_file, family):
    short = replace(film, options=VideoOptions(nframes=4))
    row = row_of(film, short, text="<video><image><video>Find x.", images=(rows_file.parent / "1.png",))
    prompt = encoder(family, video_min_pixels=56 * 56, min_pixels=56 * 56, max_prompt_length=110).encode(row)
    assert 90 < len(prompt.token_ids) <= 110
    assert [pixels.ndim for pixels in prompt.images] == [5, 3, 5]
    assert 4 == len(prompt.videos[1].indices) <= len(prompt.videos[0].indices) < 40


def test_the_default_sizes_and_a_video_that_cannot_fit(encoder, film):
    # Eight tokens a side become twelve, the first square of at least 128.
    short = replace(film, options=VideoOptions(nframes=4))
    assert encoder("qwen2_5_vl", max_prompt_length=512).encode(row_of(short)).videos[0].resized_size == (336, 336)
    with pytest.raises(PromptTooLong, match="or lower video_min_pixels or video_min_frames"):
        encoder("qwen2_5_vl").encode(row_of(film))
    small = encoder("qwen2_5_vl", video_max_pixels=84 * 84).encode(row_of(short))
    assert small.videos[0].resized_size == (84, 84)


def test_truncation_takes_text_and_leaves_the_video_with_its_timestamps(encoder, film):
    own = encoder("qwen3_vl", video_min_pixels=1, truncation="left", max_prompt_length=60)
    prompt = own.encode(row_of(film, text="<video>" + "Find x." * 40))
    text = own.decode(prompt.token_ids, special_tokens=True)
    assert len(prompt.token_ids) == 60
    assert "<3.3 seconds><|vision_start|><|video_pad|><|vision_end|><16.5 seconds><|vision_start|>" in text


def test_without_a_video_the_marker_is_text(encoder):
    own = encoder("qwen2_5_vl")
    assert "<video></video>" in own.decode(own.encode(row_of(text="<video></video>")).token_ids, special_tokens=True)


@pytest.mark.parametrize("family", ["mistral3", "qwen3"])
def test_other_families_refuse_video_by_name(tiny, encoder, film, family):
    assert find_assets(recipe(load=tiny(family)).model).architecture.video is None
    with pytest.raises(RowError, match=r"only Qwen2\.5-VL, Qwen3-VL and Qwen3\.5 models take video"):
        encoder(family).check(row_of(film), print)


@pytest.mark.parametrize("unit", ["pixels", "frames"])
def test_crossed_limits_are_refused(unit):
    with pytest.raises(InputError, match=rf"video_min_{unit} \(9\) must not exceed video_max_{unit}"):
        recipe(load="model", **{f"video_min_{unit}": 9, f"video_max_{unit}": 8})
