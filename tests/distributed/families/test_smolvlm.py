"""The Idefics3 family, with SmolVLM's published weights and as a narrow model."""

from pathlib import Path

import numpy as np
import pytest
import ray
import torch
import transformers
from huggingface_hub import snapshot_download
from support import oracle
from support.material import recipe, roughen, write_mixed_rows
from support.runs import assert_engine_agrees
from support.updates import assert_same_update, fixed_rollout, run_update

from mm_rl.batching.mini_batches import GroupShard, RankPlan
from mm_rl.data.dataset import open_dataset
from mm_rl.data.group import Group, Response
from mm_rl.models.assets import ASSET_PATTERNS, load_prompt_encoder
from mm_rl.workers.actor import ActorWorker

NAME = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.fixture(scope="module")
def published():
    try:
        return Path(snapshot_download(NAME, allow_patterns=[*ASSET_PATTERNS, "*.safetensors"]))
    except OSError as error:
        pytest.skip(f"{NAME} cannot be downloaded: {error}")


@pytest.fixture(scope="module")
def narrow(published, tmp_path_factory):
    folder, config = tmp_path_factory.mktemp("idefics3"), transformers.AutoConfig.from_pretrained(published)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
    config.text_config.update(sizes | {"num_key_value_heads": 2, "head_dim": 32})
    # Not a whole number of patches.
    config.vision_config.update(sizes | {"image_size": 134})
    torch.manual_seed(0)
    model = transformers.Idefics3ForConditionalGeneration(config).float()
    roughen(model, seed=0)
    model.save_pretrained(folder)
    processor = transformers.AutoProcessor.from_pretrained(published, image_seq_len=4)
    processor.image_processor.do_image_splitting = False
    processor.image_processor.size = transformers.image_utils.SizeDict(longest_edge=256)
    processor.image_processor.max_image_size = {"longest_edge": 134}
    processor.save_pretrained(folder)
    return folder


def test_log_probs_of_the_published_weights_match_transformers(workers, published, tmp_path):
    rows_file = write_mixed_rows(tmp_path, (1, 0))
    config = recipe(load=published, data_path=rows_file, max_pixels=None, logprob_gap_limit=1.0)
    encoder, model = load_prompt_encoder(config.model, config.data), oracle.load_model(published)
    rows, groups = open_dataset(config.data, encoder.tokenizer).training, {}
    for number, inputs in enumerate(oracle.processed_prompts(published, rows_file, do_image_splitting=False)):
        responses = []
        for text in (" 4.<end_of_utterance>", " The angle x is 35 degrees, since the lines are parallel."):
            ids = encoder.tokenizer.encode(text, add_special_tokens=False)
            with torch.no_grad():
                logprobs = oracle.token_logprobs(model, oracle.Sample(inputs, ids))[0].numpy()
            responses.append(Response(np.array(ids, np.int32), logprobs, np.ones(len(ids), bool)))
        prompt = encoder.encode(rows[number])
        assert prompt.token_ids.tolist() == inputs["input_ids"][0].tolist()
        groups[number] = ray_put(workers, Group(number, prompt, tuple(responses), weight_version=0))

    group = workers.of(config)
    group.build_actor()
    shares = [GroupShard(number, (0, 1), (1.0, -1.0), (0.1, 0.1)) for number in groups]
    (metrics,) = group.actors.call(ActorWorker.update, RankPlan([shares], [0]), groups, 0).result()
    print("largest difference:", metrics["rollout/logprob_gap_max"])
    assert metrics["rollout/logprob_gap_max"] < 1e-3


def ray_put(workers, value):
    workers.start_ray()
    return ray.put(value)


@pytest.mark.parametrize("pp", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_the_same_update_as_transformers_at_tp2(workers, narrow, mixed_rows, pp):
    case = fixed_rollout(narrow, mixed_rows)
    layout = {"num_npus": 2 * pp, "tensor_model_parallel_size": 2, "pipeline_model_parallel_size": pp}
    updates = run_update(workers, case, **layout, sequence_parallel=True)
    assert updates[0].metrics["rollout/logprob_gap_max"] < 1e-4
    assert_same_update(updates, case.expected)


def test_the_engine_agrees_while_the_tower_changes(train, narrow):
    run = train(load=narrow, freeze_vision_tower=False, freeze_projector=False).folder
    assert_engine_agrees(run)
    assert isinstance(oracle.load_model(run / "hf"), transformers.Idefics3ForConditionalGeneration)
