"""Batches of text, image and video rows, against Hugging Face's model and against the engine."""

import json
import math

import pytest
import torch
from support import oracle
from support.runs import assert_engine_agrees, column
from support.updates import assert_same_update, fixed_rollout, run_update
from support.videos import write_video_rows

from mm_rl.reporting.history import read_rollouts, rollout_files

FAMILIES = ["qwen2_5_vl", "qwen3_vl", pytest.param("qwen3_5", marks=pytest.mark.slow)]
TP2 = {"num_npus": 2, "tensor_model_parallel_size": 2, "sequence_parallel": True}
CP2 = {"num_npus": 2, "context_parallel_size": 2}


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return write_video_rows(tmp_path_factory.mktemp("video_rows"))


@pytest.mark.parametrize(
    "layout", [{}, *(pytest.param(one, marks=pytest.mark.slow) for one in (TP2, CP2))], ids=["one-rank", "tp2", "cp2"]
)
@pytest.mark.parametrize("family", FAMILIES)
def test_the_same_update_as_transformers(workers, tiny, rows, family, layout):
    case = fixed_rollout(tiny(family), rows)
    assert min(case.clipped) > 0
    updates = run_update(workers, case, **layout)
    assert updates[0].metrics["rollout/logprob_gap_max"] < 1e-4
    assert_same_update(updates, case.expected)


@pytest.mark.parametrize("frozen", [pytest.param(False, marks=pytest.mark.slow), True], ids=["trained", "frozen"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_engine_agrees_and_the_report_shows_frames(train, before_update, tiny, rows, family, frozen):
    groups = []
    before_update(lambda _, sent: groups.extend(sent))
    freezing = {"freeze_vision_tower": frozen, "freeze_projector": frozen}
    folder = train(load=tiny(family), data_path=rows, global_batch_size=6, algorithm="grpo", **freezing).folder
    assert_engine_agrees(folder)
    with_video = [group for group in groups if group.prompt.videos]
    assert len(with_video) >= 4 and len(groups) > len(with_video)
    # A frozen encoder's features come from the engine, and in the second iteration from its cache.
    assert {group.image_features is not None for group in with_video} == {frozen}

    logged = [group for path in rollout_files(folder).values() for group in read_rollouts(path)]
    video = next(video for group in logged for video in group.videos if video.size == (60, 66))
    assert (video.frame_count, [frame.seconds for frame in video.frames]) == (4, [0, 0.12, 0.2, 0.32])
    assert video.frames[-1].thumbnail in (folder / "report.html").read_text()


def test_sft_has_transformers_loss(train, tiny, rows):
    folder, model = tiny("qwen2_5_vl"), oracle.load_model(tiny("qwen2_5_vl"))
    run = train(load=folder, data_path=rows, stage="sft", global_batch_size=6, train_iters=1).folder
    vocabulary = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    answer = [vocabulary["1"], vocabulary["<|im_end|>"]]
    with torch.no_grad():
        logprobs = [
            oracle.token_logprobs(model, oracle.Sample(one, answer))[0]
            for one in oracle.processed_prompts(folder, rows)
        ]
    assert math.isclose(column(run, "train/loss")[0], -torch.cat(logprobs).mean(), rel_tol=1e-5)
