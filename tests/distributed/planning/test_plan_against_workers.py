"""The plan against live tensors, and the worst-case batch. benchmarks/plan_accuracy.py has more sizes and layouts."""

import pytest
from support.live_tensors import measure_update, measured_recipe
from support.material import recipe
from support.runs import assert_same_run

from mm_rl.errors import InputError
from mm_rl.models.assets import find_assets
from mm_rl.planning.memory import cache_per_sample, engine_weights, passes_by_stage, trainer_state

LAYOUTS = {
    "tp2-sp": {"tensor_model_parallel_size": 2, "sequence_parallel": True},
    "pp2-trained-tower": {"pipeline_model_parallel_size": 2, "freeze_vision_tower": False, "freeze_projector": False},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_ranks_peaks_are_within_15_percent(workers, qwen, layout):
    # With this MLP the budget holds four whole prompts, so that the measured batch is a fullest one.
    config = measured_recipe(qwen(intermediate_size=512), num_npus=2, **LAYOUTS[layout])
    model = find_assets(config.model).architecture
    for rank, measured in enumerate(measure_update(workers, config)):
        stage = rank // config.layout.tp
        assert trainer_state(config, model)[stage].total == pytest.approx(measured["state"], rel=0.02)
        for phase in ("logprob", "update"):
            assert passes_by_stage(config, model, phase)[stage].total == pytest.approx(measured[phase], rel=0.15)


def engine_bytes(worker):
    runner = worker.engine._runner
    tokens = runner.kv_cache_config.num_blocks * runner.cache_config.block_size
    cache = sum(tensor.size for tensor in runner.kv_cache_config.kv_cache_tensors)
    return sum(parameter.nbytes for parameter in runner.get_model().parameters()), cache / tokens


def watch_passes(worker):
    """Notes the tokens and image tokens of each rehearsed batch."""
    from mm_rl.training.actor import Actor

    worker.dry_run, worker.rehearsed = Actor.dry_run, []

    def note(actor, purpose, plan, groups):
        image = actor._architecture.image_token_id
        images = sum(int((group.prompt.token_ids == image).sum()) for group in groups.values())
        responses = sum(len(one.token_ids) for group in groups.values() for one in group.responses)
        prompts = sum(len(group.prompt.token_ids) for group in groups.values())
        worker.rehearsed.append((purpose, prompts + responses, images))
        worker.dry_run(actor, purpose, plan, groups)

    Actor.dry_run = note


def stop_watching(worker):
    type(worker.actor).dry_run = worker.dry_run
    return worker.rehearsed


def test_the_worst_case_is_tried_and_changes_nothing(train, workers, qwen, tmp_path):
    values = {"init_kl_coef": 0.1, "mini_batch_size": 2, "freeze_projector": False, "train_iters": 1}
    plain = train(**values, save=tmp_path / "plain")
    tried = train(**values, save=tmp_path / "tried", try_worst_case_batch=True, sabotage=watch_passes)
    (rehearsed,) = workers.last.run_on([0], stop_watching)
    assert_same_run(tried.folder, plain.folder)
    assert {purpose for purpose, _, _ in rehearsed} == {"reference", "logprob", "update"}
    # The budget is one sample: 192 tokens of prompt, which are three images of the greatest size, and 12 of response.
    assert ("update", 204, 192) in rehearsed

    # These workers have an engine, so its plan is checked here too.
    config = recipe(load=qwen())
    model, ((weights, per_token),) = find_assets(config.model).architecture, workers.last.run_on([0], engine_bytes)
    # vLLM pads the vocabulary.
    assert engine_weights(config, model) == pytest.approx(weights, rel=0.05)
    assert cache_per_sample(config, model) == per_token * config.longest_sample


def test_running_out_of_memory_names_the_pass_and_the_cure(train):
    def on_a_small_device(worker):
        def dry_run(purpose, *_):
            if purpose == "update":
                raise RuntimeError("NPU out of memory. Tried to allocate 2.00 GiB")

        worker.actor.dry_run = dry_run

    with pytest.raises(InputError, match=r"The update pass ran out of memory .* 204 tokens. `mm-rl plan"):
        train(on_a_small_device, mini_batch_size=2, try_worst_case_batch=True)
