"""Stopping, resuming, branching and keeping checkpoints."""

import itertools
import json
import os
import shutil
import signal
import threading

import pytest
import torch
from support.material import recipe
from support.runs import assert_same_run, column, exported, metrics_of

from mm_rl import InputError, RunError
from mm_rl.checkpoint.formats import open_weights
from mm_rl.checkpoint.run_folder import checkpoints_in
from mm_rl.checkpoint.run_format import read_manifest
from mm_rl.driver.statistics import RewardsFailed
from mm_rl.models.families import read_architecture
from mm_rl.workers.actor import ActorWorker

RUN = {
    "train_iters": 5,
    "global_batch_size": 2,
    "mini_batch_size": 1,
    "shuffle_mini_batch": True,
    "lr_decay_style": "cosine",
    "lr_warmup_fraction": 0.5,
    "freeze_vision_tower": False,
    "freeze_projector": False,
}


@pytest.fixture
def signal_after(before_update):
    """A map of iteration to the signal that this process gets during that iteration's update."""
    plan = {}
    before_update(lambda iteration, _: iteration in plan and os.kill(os.getpid(), plan.pop(iteration)))
    return plan


LAYOUTS = {
    "tp2": {"num_npus": 2, "tensor_model_parallel_size": 2},
    "cp2": {"num_npus": 2, "context_parallel_size": 2},
    "dp2-bf16-kl": {"num_npus": 2, "bf16": True, "init_kl_coef": 0.1},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_stopped_run_resumes_bit_for_bit(train, tmp_path, mixed_rows, signal_after, layout):
    run = RUN | LAYOUTS[layout] | {"val_data_path": mixed_rows, "eval_interval": 2}
    unbroken = train(**run, save=tmp_path / "unbroken").folder
    assert sum(column(unbroken, "filter/all_wrong")) > 0, "the filter must act"
    rates = column(unbroken, "actor/lr")
    assert rates[0] < rates[1] < rates[2] > rates[4], "the stops must fall within the warm-up and after it"
    signal_after |= {1: signal.SIGTERM, 3: signal.SIGINT}
    results = [train(**run) for _ in range(3)]
    assert [(one.iteration, one.ending) for one in results] == [(1, "interrupted"), (3, "interrupted"), (5, "finished")]
    assert_same_run(results[-1].folder, unbroken)


def test_resume_exactly_at_the_end_of_a_pass_over_the_data(train, tmp_path, signal_after):
    # With the filter on, one round of six prompts an iteration: each iteration is one whole pass.
    run = RUN | {"train_iters": 3, "global_batch_size": 6, "filter_groups_max_batches": 1}
    unbroken = train(**run, save=tmp_path / "unbroken").folder
    signal_after[1] = signal.SIGTERM
    assert read_manifest(train(**run).folder / "iter_0000001").progress.data_position == 6
    assert_same_run(train(**run).folder, unbroken)


def test_a_time_budget_that_no_iteration_fits_is_an_error_and_not_a_requeue(train):
    with pytest.raises(RunError, match=r"No iteration ended within the 0.0001 minutes of .*exit_duration_in_mins"):
        train(exit_duration_in_mins=0.0001)


def test_sigterm_during_start_up_ends_as_interrupted(train, workers):
    def signal_at_the_build(method, *_):
        if method is ActorWorker.kernel_report:
            signal.raise_signal(signal.SIGTERM)

    workers.watchers.append(signal_at_the_build)
    try:
        result = train()
    finally:
        workers.watchers.clear()
    assert (result.ending, result.iteration, checkpoints_in(result.folder)) == ("interrupted", 0, {})


def optimizer_state(checkpoint):
    source = open_weights(checkpoint, model := read_architecture(checkpoint))
    return {
        (weight.name, kind): source.read_range(weight, kind, 0, 1, slice(None))
        for weight in model.weights
        for kind in ("weight", "exp_avg", "exp_avg_sq")
    }


def test_a_checkpoint_loads_whole_into_other_layouts(train, workers, qwen, tmp_path):
    from mm_rl.files import write_json

    model = {"load": qwen(tied=True, num_hidden_layers=5), "bf16": True}
    first = train(**RUN | model | {"train_iters": 1}, num_npus=2, tensor_model_parallel_size=2).folder / "iter_0000001"
    wanted, manifest, checkpoint = optimizer_state(first), read_manifest(first), first
    assert all(tensor.any() for tensor in wanted.values())
    for number, (ranks, tp, pp) in enumerate([(2, 1, 2), (2, 1, 1), (4, 2, 2), (1, 1, 1)]):
        layout = {"num_npus": ranks, "tensor_model_parallel_size": tp, "pipeline_model_parallel_size": pp}
        group = workers.of(recipe(**RUN | model | layout))
        group.build_actor(checkpoint, True)
        assert group.run_on([0], lambda worker: worker.actor.optimizer.steps) == [2]
        checkpoint = tmp_path / f"copy{number}"
        slices = [entry for own in group.actors.call(ActorWorker.save, checkpoint).result() for entry in own]
        write_json(checkpoint / "manifest.json", manifest.model_copy(update={"tp": tp, "slices": slices}).model_dump())
        (checkpoint / "config.json").write_bytes((first / "config.json").read_bytes())
        torch.testing.assert_close(optimizer_state(checkpoint), wanted, atol=0, rtol=0)


def test_what_may_change_on_resume(train, tmp_path, mixed_rows):
    folder = train(train_iters=1).folder
    with pytest.raises(InputError, match=r"(?s)n_samples_per_prompt: 4 then, 6 now.*temperature: 1.0 then, 0.5 now"):
        train(n_samples_per_prompt=6, temperature=0.5)
    train(train_iters=2, lr=5e-4, num_npus=2, pipeline_model_parallel_size=2, data_path=[str(mixed_rows)] * 2)
    assert column(folder, "actor/lr") == [1e-3, 5e-4]
    assert column(folder, "train/optimizer_steps") == [1, 2]
    assert read_manifest(folder / "iter_0000002").progress.data_sizes == [6, 6]


def test_branching_from_a_kept_iteration(train, tmp_path):
    run = RUN | {"train_iters": 3, "save_interval": 1}
    trunk = train(**run).folder
    start = trunk / "iter_0000002"

    def branch(name, **keys):
        folder = train(**run | keys, load=start, save=tmp_path / name).folder
        same = all(torch.equal(tensor, exported(trunk)[name]) for name, tensor in exported(folder).items())
        last = metrics_of(folder)[-1]
        return same, last["iteration"], last["train/optimizer_steps"], last["train/prompts_drawn"]

    drawn = column(trunk, "train/prompts_drawn")
    assert branch("whole") == (True, 3, 6, drawn[2])
    assert branch("no-optimizer", no_load_optim=True) == (False, 3, 2, drawn[2])
    fresh_streams = branch("no-streams", no_load_rng=True)
    assert fresh_streams[:3] == (False, 3, 6)
    assert fresh_streams[3] < drawn[2]
    assert branch("weights-only", finetune=True, train_iters=1)[:3] == (False, 1, 2)


RANKED_ROWS = "".join(json.dumps({"problem": "Find x.", "answer": f"rank{n}"}) + "\n" for n in range(10))
STEERED = """
import zlib
from pathlib import Path

def reward(response, answer):
    state = Path(__file__).with_name("state").read_text()
    if state == "outage":
        raise ConnectionError(state)
    if answer.startswith("rank"):
        return float(int(answer[4:]) < int(state))
    return float(zlib.crc32(response.encode()) % 4 == 0)
"""


@pytest.fixture
def steered(tmp_path, before_update):
    """steered(states) is a verifier that is in `states[n]` from the update of iteration n on.

    A number is how many of the answers "rank0" to "rank9" are right. Other answers get a coin.
    """

    def write(states):
        (tmp_path / "steered.py").write_text(STEERED)
        (tmp_path / "state").write_text(str(states[0]))
        before_update(lambda iteration, _: (tmp_path / "state").write_text(str(states[iteration])))
        return [f"{tmp_path / 'steered.py'}:reward"]

    return write


def test_the_last_ones_and_the_best_are_kept(train, steered, tmp_path):
    (rows := tmp_path / "ranks.jsonl").write_text(RANKED_ROWS)
    keys = {"val_data_path": rows, "verifier_function": steered([1, 3, 9, 5, 9, 2, 1])}
    run = train(train_iters=6, save_interval=1, eval_interval=1, keep_last_checkpoints=2, **keys).folder
    assert column(run, "val/accuracy") == pytest.approx([0.1, 0.3, 0.9, 0.5, 0.9, 0.2, 0.1])
    assert list(checkpoints_in(run)) == [2, 5, 6]


def block_a_file_of_iteration_2(worker):
    save = worker.actor.save

    def save_where_the_file_cannot_be(folder):
        if "iter_0000002" in folder.name and worker.info.rank == 1:
            (folder / "rank_00001.safetensors/in the way").mkdir(parents=True)
        return save(folder)

    worker.actor.save = save_where_the_file_cannot_be


def test_a_failed_write_costs_no_checkpoint_and_is_not_the_best(train, tmp_path, steered, capfd):
    (rows := tmp_path / "ranks.jsonl").write_text(RANKED_ROWS)
    run = {"val_data_path": rows, "verifier_function": steered([1, 3, 9, 2]), "eval_interval": 1, "train_iters": 3}
    run |= {"save_interval": 1, "keep_last_checkpoints": 1, "num_npus": 2}
    folder = train(block_a_file_of_iteration_2, **run).folder
    assert column(folder, "val/accuracy") == pytest.approx([0.1, 0.3, 0.9, 0.2])
    assert sorted(path.name for path in folder.glob("iter_*")) == ["iter_0000001", "iter_0000003"]
    assert read_manifest(folder / "iter_0000003").progress.best_iteration == 1
    assert "Could not save iteration 2: " in capfd.readouterr().err


def hold_the_first_write_for_two_updates(worker):
    updated, update, updates = threading.Event(), worker.actor.update, itertools.count(1)
    worker.actor.writer._thread.submit(updated.wait, 120)

    def update_and_count(*arguments):
        metrics = update(*arguments)
        if next(updates) == 4:
            updated.set()
        return metrics

    worker.actor.update = update_and_count


def test_training_goes_on_during_a_save_and_does_not_change_it(train, tmp_path, before_update):
    run = RUN | {"train_iters": 4, "save_interval": 2, "num_npus": 2}
    plain = train(**run, async_save=False, save=tmp_path / "plain").folder
    listings = []
    before_update(lambda *_: listings.append([path.name for path in (tmp_path / "run").glob("iter_*")]))
    folder = train(hold_the_first_write_for_two_updates, **run).folder
    assert listings == [[], [], ["iter_0000002.partial"], ["iter_0000002.partial"]]
    assert_same_run(folder, plain)
    found, wanted = folder / "iter_0000002", plain / "iter_0000002"
    assert read_manifest(found).progress == read_manifest(wanted).progress
    torch.testing.assert_close(optimizer_state(found), optimizer_state(wanted), atol=0, rtol=0)


def test_a_branch_outlives_the_checkpoint_it_started_from(train, tmp_path, before_update):
    start = train(train_iters=1, save=tmp_path / "trunk").folder / "iter_0000001"
    before_update(lambda *_: shutil.rmtree(start, ignore_errors=True))
    assert train(load=start, train_iters=2).iteration == 2
    assert column(train(load=start, train_iters=3).folder, "train/optimizer_steps") == [2, 3]


def test_a_grader_outage_saves_the_iterations_before_it(train, tmp_path, steered):
    with pytest.raises(RewardsFailed):
        train(train_iters=5, verifier_function=steered([0, 0, "outage"]))
    assert list(checkpoints_in(tmp_path / "run")) == [2]
