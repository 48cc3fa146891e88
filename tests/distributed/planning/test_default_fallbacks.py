"""The planner's choices are checked on the device at start-up, and fall back where they fail."""

import re
from types import SimpleNamespace

import pytest
from support.material import recipe
from support.runs import assert_same_run, column

from mm_rl import load_config
from mm_rl.checkpoint.run_format import read_manifest
from mm_rl.driver.preflight import check_inputs
from mm_rl.driver.starting_point import find_starting_point
from mm_rl.driver.startup import build_workers
from mm_rl.errors import DefaultFailed
from mm_rl.workers.actor import ActorWorker

GIB = 2**30
UPDATE = "rl_config.update_max_packing_token_size"


def offloads(config):
    return {part for part in ("gradients", "parameters", "optimizer") if getattr(config.engine, f"offload_{part}")}


def small_device(worker):
    """It holds 300 tokens in training, and after the first passes the engine only without the optimizer."""
    dry_run = worker.actor.dry_run

    def device_memory():
        return 8 * GIB * ("optimizer" in worker.worker(ActorWorker).config.offloaded), 8 * GIB

    def rehearse_or_fail(purpose, plan, groups):
        lengths = [len(part.token_ids) for group in groups.values() for part in (group.prompt, *group.responses)]
        if sum(lengths) > 300:
            raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
        dry_run(purpose, plan, groups)
        worker.platform.device_memory = device_memory

    worker.actor.dry_run = rehearse_or_fail


def usual_device(worker):
    vars(worker.platform).pop("device_memory", None)


@pytest.fixture
def last_workers(workers):
    yield workers
    workers.last.run_on([0], usual_device)


def test_a_choice_that_the_device_refutes_falls_back_and_a_resume_repeats_it(train, workers, last_workers, capsys):
    values = {"device_memory_gib": 8, "global_batch_size": 2, "save_interval": 1, "lr_decay_style": "constant"}
    run = train(small_device, **values, train_iters=1).folder
    said = " ".join("".join(capsys.readouterr()).split())
    half = int(re.search(r"ran out of memory at the (\d+) tokens that the planner chose", said)[1]) // 2
    assert "offload_train_optimizer=true" in said
    recorded = load_config(run / "config.yaml")
    assert (recorded.token_budget("update"), offloads(recorded)) == (half, {"optimizer"})

    workers.last.run_on([0], usual_device)
    train(**values, train_iters=2)
    assert f"{half} tokens per update pass, offload of optimizer" in " ".join("".join(capsys.readouterr()).split())
    assert read_manifest(run / "iter_0000002").recipe[UPDATE] == half
    # The start-up checks leave no trace in the results.
    given = {"use_dynamic_bsz": True, "update_max_packing_token_size": half, "device_memory_gib": None}
    assert_same_run(run, train(**values | given, train_iters=2, save=run.with_name("given")).folder)


def test_no_engine_is_built_where_its_share_is_not_free(workers, last_workers, qwen, mixed_rows, tmp_path):
    context = check_inputs(recipe(load=qwen(), data_path=mixed_rows, device_memory_gib=8), print)
    group, console = workers.of(context.config), SimpleNamespace(status=print, note=print, warn=print)
    group.run_on([0], lambda worker: setattr(worker.platform, "device_memory", lambda: (7 * GIB, 8 * GIB)))
    with pytest.raises(DefaultFailed, match=r"needs 7.4 GiB, and 7.0 GiB is free.*offload_train_optimizer to true"):
        build_workers(context, (group, group), find_starting_point(context, None), tmp_path, console)
    assert group.run_on([0], lambda worker: worker.engine is None) == [True]


def test_sft_checks_its_chosen_budget_too(train, capsys):
    run = train(stage="sft", device_memory_gib=8, train_iters=1).folder
    assert "tokens per update pass." in " ".join("".join(capsys.readouterr()).split())
    assert load_config(run / "config.yaml").token_budget("update") > 204 and column(run, "train/loss")
