"""What ends a run and what must not: long calls, errors beside busy ranks, network stalls and restarts."""

import ctypes
import itertools
import time
from dataclasses import replace

import pytest
from support.material import recipe
from support.runs import column

from mm_rl.cluster.ray_cluster import wait_for_ending
from mm_rl.cluster.worker_group import Pending, WorkerGroup, WorkerLost
from mm_rl.errors import RunError
from mm_rl.metrics import note_progress, seconds_without_progress
from mm_rl.workers.actor import ActorWorker


@pytest.fixture
def impatient(workers):
    """Two ranks, whose driver waits one second for progress and half a second for a status."""
    return WorkerGroup(replace(workers.of(recipe(load="any", num_npus=2)).processes, timeout=1, answer_seconds=0.5))


def work_for_three_seconds(process, reporting_rank):
    for _ in range(30):
        time.sleep(0.1)
        if process.info.rank == reporting_rank:
            note_progress()
    return process.info.rank


def test_the_timeout_counts_time_without_progress(impatient):
    patient_for_status = WorkerGroup(replace(impatient.processes, answer_seconds=10))
    assert patient_for_status.call(work_for_three_seconds, reporting_rank=1).result() == [0, 1]
    with pytest.raises(WorkerLost, match=r"No progress for 1 s.*rank 0 hangs in work_for_three_seconds"):
        patient_for_status.call(work_for_three_seconds, reporting_rank=None).result()


def test_a_call_that_hangs_beside_one_that_returns_is_found(impatient):
    group = WorkerGroup(replace(impatient.processes, answer_seconds=10))
    quick, hanging = group.call_on([0], lambda _: 7), group.call_on([1], work_for_three_seconds, None)
    while not (first := Pending.returning([quick, hanging])):
        pass
    assert (first[0], quick.result()) == (quick, [7])
    while not Pending.returning([hanging]):
        pass
    with pytest.raises(WorkerLost, match="rank 1 hangs in work_for_three_seconds"):
        hanging.result()


def test_each_micro_batch_of_an_update_is_progress(train, workers):
    def watch(process):
        process.progress = []
        model = process.actor.model
        model.register_forward_hook(lambda *_: process.progress.append(time.monotonic() - seconds_without_progress()))

    train(watch, train_iters=1, micro_batch_size=1)
    (stamps,) = workers.last.run_on([0], lambda process: process.progress)
    assert len(stamps) > 2 and all(later - earlier > 1e-4 for earlier, later in itertools.pairwise(stamps))


def fail_beside_a_rank_that_holds_the_gil(process):
    if process.info.rank == 0:
        time.sleep(0.3)
        raise MemoryError("no room for the activations")
    ctypes.PyDLL(None).sleep(3)


def test_an_error_beside_a_silent_rank_is_no_death_and_keeps_its_traceback(impatient):
    with pytest.raises(RunError, match=r"Rank 0 failed with MemoryError.*The traceback is in") as caught:
        WorkerGroup(replace(impatient.processes, timeout=60)).call(fail_beside_a_rank_that_holds_the_gil).result()
    assert not isinstance(caught.value, WorkerLost)
    assert "in fail_beside_a_rank_that_holds_the_gil" in (impatient.processes.log_folder / "rank_0.log").read_text()


def follow(answers):
    """The answers of node 0, one each half second."""
    now = [0.0]
    return wait_for_ending(iter(answers).__next__, lambda: now[0], lambda seconds: now.append(now.pop() + seconds))


def test_a_node_outlasts_stalls_of_under_a_minute_and_says_why_it_leaves():
    stall = [None] * 110
    assert follow([b"", *stall, b"", *stall, b"normal"]) == b"normal"
    assert follow([b"", b"stopped"]) == b"stopped"
    with pytest.raises(RunError, match="node 0 has not answered for 60 s"):
        follow([b"", *stall, *stall])
    with pytest.raises(RunError, match="The run failed"):
        follow([b"", b"failed"])


def lose_the_worker_in(marks, iterations):
    """Once for each entry of `iterations`."""

    def sabotage(process):
        actor, update = process.worker(ActorWorker).actor, process.actor.update

        def update_or_fail(plan, groups, weight_version):
            if iterations[(done := len(list(marks.iterdir()))) :][:1] == [weight_version + 1]:
                (marks / str(done)).touch()
                raise WorkerLost("The worker of rank 0 died.")
            return update(plan, groups, weight_version)

        actor.update = update_or_fail

    marks.mkdir()
    return sabotage


def test_restarts_are_counted_since_the_last_checkpoint(train, tmp_path):
    keys = {"train_iters": 3, "save_interval": 1, "max_restarts": 1, "global_batch_size": 2}
    run = train(lose_the_worker_in(tmp_path / "apart", [2, 3]), **keys).folder
    assert column(run, "iteration") == [1, 2, 3]
    with pytest.raises(RunError, match="Giving up after 1 restarts"):
        train(lose_the_worker_in(tmp_path / "together", [1, 1]), **keys, save=tmp_path / "other")
