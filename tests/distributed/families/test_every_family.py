"""What every family must do, against Hugging Face's model of it."""

import shutil

import pytest
import torch
from support import oracle
from support.families import FAMILIES, WITH_EXPERTS, WITH_IMAGES, load_whole
from support.runs import assert_engine_agrees, assert_same_run
from support.updates import assert_same_update, fixed_rollout, run_update

TP2 = {"num_npus": 2, "tensor_model_parallel_size": 2, "sequence_parallel": True}
LAYOUTS = {
    "one-rank": {},
    "tp2-sp": TP2,
    "pp2-recompute": {"num_npus": 2, "pipeline_model_parallel_size": 2, "recompute_granularity": "full"},
}
EP2 = {"num_npus": 2, "expert_model_parallel_size": 2}
EXPERT_LAYOUTS = {"ep2": EP2, "ep2-tp2": TP2 | EP2 | {"num_npus": 4}}
# Stages cut only the decoder, and other families have these decoders too.
_SLOW = {(family, "pp2-recompute") for family in ("qwen2_5_vl", "idefics3", "qwen2")}
_SLOW |= {(family, name) for family in ("qwen3_vl_moe", "qwen3_5_moe") for name in (*LAYOUTS, "ep2-tp2")}


def with_layouts(layouts):
    """Each family in each of these, and those with experts also in their own."""
    cases = [(family, name, layouts[name]) for family in FAMILIES for name in layouts]
    cases += [(family, name, layout) for family in WITH_EXPERTS for name, layout in EXPERT_LAYOUTS.items()]
    parameters = [
        pytest.param(family, layout, id=f"{family}-{name}", marks=[pytest.mark.slow] * ((family, name) in _SLOW))
        for family, name, layout in cases
    ]
    return pytest.mark.parametrize(("family", "layout"), parameters)


@with_layouts(LAYOUTS)
def test_the_same_update_as_transformers(workers, tiny, rows_for, family, layout):
    case = fixed_rollout(tiny(family), rows_for(family))
    assert min(case.clipped) > 0
    updates = run_update(workers, case, **layout)
    assert updates[0].metrics["rollout/logprob_gap_max"] < 1e-4
    assert_same_update(updates, case.expected)


@pytest.mark.parametrize("family", ["qwen3", "mistral3", "qwen3_5"])
def test_the_same_update_at_tp2_without_sequence_parallelism(workers, tiny, rows_for, family):
    case = fixed_rollout(tiny(family), rows_for(family))
    assert_same_update(run_update(workers, case, **TP2 | {"sequence_parallel": False}), case.expected)


@with_layouts({"one-rank": {}})
def test_the_engine_agrees_a_resume_is_exact_and_transformers_loads_the_export(
    train, tiny, rows_for, tmp_path, family, layout
):
    run = {"load": tiny(family), "data_path": rows_for(family), "global_batch_size": 2, "max_tokens": 6} | layout
    if family in WITH_IMAGES:
        run |= {"freeze_vision_tower": False, "freeze_projector": False}
    unbroken = train(**run, save=tmp_path / "unbroken", save_interval=1).folder
    assert_engine_agrees(unbroken)

    shutil.copytree(unbroken, tmp_path / "run", ignore=shutil.ignore_patterns("iter_0000002*", "hf"))
    assert_same_run(train(**run).folder, unbroken)

    trained, initial = load_whole(unbroken / "hf", family).state_dict(), oracle.load_model(run["load"]).state_dict()
    moved = [name for name in initial if not torch.equal(trained[name], initial[name])]
    assert len(moved) > 0.9 * len(initial)
