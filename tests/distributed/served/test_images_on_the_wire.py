"""vLLM's own decoder reads the images that we pack, and finds what the HF processor gives."""

from types import SimpleNamespace

import torch
from support import oracle
from support.material import recipe

from mm_rl.data.dataset import open_dataset
from mm_rl.models.assets import load_prompt_encoder
from mm_rl.platform.patches.vllm_images import sparse_placeholders
from mm_rl.rollout.served.wire import pack_images

FIELDS = {"pixel_values": ("flat", False), "image_grid_thw": ("batched", True)}


def test_vllm_unpacks_the_processors_pixels(workers, qwen, mixed_rows):
    config = recipe(load=qwen(), data_path=mixed_rows, max_prompt_length=1024)
    encoder = load_prompt_encoder(config.model, config.data)
    prompt = encoder.encode(open_dataset(config.data, encoder.tokenizer).training[2])
    wanted = oracle.processed_prompts(qwen(), mixed_rows, **encoder.image_format.processor_settings())[2]
    packed, salted = (pack_images(prompt, encoder.image_format, FIELDS, torch.float32, salt) for salt in "ab")
    assert len({*packed["mm_hashes"]["image"], *salted["mm_hashes"]["image"]}) == 4

    def unpack(_):
        from vllm.entrypoints.serve.disagg.mm_serde import decode_mm_kwargs_item
        from vllm.multimodal.inputs import MultiModalKwargsItems

        items = MultiModalKwargsItems({"image": list(map(decode_mm_kwargs_item, packed["kwargs_data"]["image"]))})
        torch.testing.assert_close(dict(items.get_data()), {name: wanted[name] for name in FIELDS})

    # In a worker, since vLLM is never imported beside the driver.
    workers.of(config).run_on([0], unpack)


def test_only_image_tokens_of_a_placeholder_take_features(workers, qwen):
    def check(_):
        from vllm.multimodal.inputs import PlaceholderRange

        images = [SimpleNamespace(mm_position=PlaceholderRange(*span)) for span in ((1, 4), (5, 2))]
        request = SimpleNamespace(prompt_token_ids=[1, 9, 8, 9, 7, 9, 9], mm_features=images)
        runner = SimpleNamespace(_update_states=lambda _: [image.mm_position.is_embed for image in images])
        sparse_placeholders(runner, feature_ids=[9])
        sparse, dense = runner._update_states(SimpleNamespace(scheduled_new_reqs=[request]))
        assert (sparse.tolist(), dense) == ([True, False, True, False], None)

    workers.of(recipe(load=qwen())).run_on([0], check)
