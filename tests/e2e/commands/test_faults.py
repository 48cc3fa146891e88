"""Real processes are killed, frozen and signalled, and the run still reaches the weights of an unbroken one."""

import contextlib
import os
import random
import secrets
import shutil
import signal
import socket
import time
from pathlib import Path

import psutil
import pytest
import ray
from support.commands import RUN_DAPO, Command, write_recipe
from support.material import COIN
from support.runs import assert_same_run, column
from support.workers import TESTS

import mm_rl
from mm_rl.checkpoint.run_folder import checkpoints_in
from mm_rl.platform.detect import current_platform

RUN = {
    "num_npus": 2,
    "tensor_model_parallel_size": 2,
    "verifier_function": [COIN],
    "freeze_vision_tower": False,
    "global_batch_size": 2,
    # With fewer, six rows would now and then give no mixed group in a whole pass.
    "n_samples_per_prompt": 8,
    "lr": 1e-3,
    "save_interval": 1,
    "keep_last_checkpoints": 1,
    "max_restarts": 30,
}


@pytest.fixture
def recipe_and_unbroken(train, workers, qwen, mixed_rows, tmp_path):
    def make(**keys):
        unbroken = train(**RUN | keys, save=tmp_path / "unbroken").folder
        if current_platform().ray_resource:
            # They hold the devices that the command needs.
            workers.discard()
        paths = {"load": qwen(), "data_path": mixed_rows, "save": tmp_path / "run"}
        recipe = write_recipe(tmp_path / "recipe.yaml", **RUN | paths | keys)
        return recipe, unbroken

    return make


def iterations_done(command):
    return [int(line.split()[1].split("/")[0]) for line in command.output.splitlines() if line.startswith("iteration")]


def strike(command, run, moment, chance):
    """Waits for a random moment of the given kind."""
    seen = len(iterations_done(command))
    if moment == "start":
        command.until(command.workers)
        time.sleep(chance.uniform(0, 8))
        return
    command.until(lambda: len(iterations_done(command)) > seen)
    if moment == "slow save":
        run.with_name("disk_is_slow").touch()
        command.until(lambda: files_being_saved(run))
    elif moment == "save":
        command.until(lambda: files_being_saved(run), pause=0.001)
        return
    time.sleep(chance.uniform(0, 0.7))


def files_being_saved(run):
    with contextlib.suppress(FileNotFoundError):
        return list(run.glob("iter_*[0-9].partial/rank_*"))
    return []


def signal_every_process(*commands):
    """As Slurm does."""
    for process in [one for command in commands for one in (*command.descendants(), command.process)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.terminate()


def survive(faults, recipe, chance):
    """Starts the command again until it has met all the faults. Returns its last status and all its output."""
    run, full, slow = (recipe.with_name(name) for name in ("run", "disk_is_full", "disk_is_slow"))
    variables = {"PYTHONPATH": Path(TESTS, "support/full_disk"), "FULL_DISK_FLAG": full, "SLOW_DISK_FLAG": slow}
    faults, outputs = list(faults), ""
    while True:
        with Command(*RUN_DAPO, recipe, **variables) as command:
            victim = None
            while faults and victim != "driver":
                victim, moment = faults.pop(0)
                if victim == "disk":
                    full.touch()
                    command.until(lambda: not full.exists())
                    continue
                strike(command, run, moment, chance)
                restarts = command.output.count("Restart")
                command.descendants()
                if victim == "all":
                    signal_every_process(command)
                else:
                    (command.process if victim == "driver" else chance.choice(command.workers())).kill()
                slow.unlink(missing_ok=True)
                if victim == "worker":
                    command.until(lambda: command.output.count("Restart") > restarts)  # noqa: B023 - used at once
                    time.sleep(1)
            if victim == "driver":
                # Ray's agents go on calling their dead cluster for a minute or two, but hold no device.
                command.process.wait()
                command.outlast(command.workers)
            else:
                status = command.finish()
            outputs += command.output
        if victim != "driver":
            assert "Traceback" not in outputs
            return status, outputs


def assert_same_run_and_checkpoints(run, unbroken):
    assert_same_run(run, unbroken)
    assert [path.name for path in run.glob("iter_*")] == [path.name for path in unbroken.glob("iter_*")]


def test_a_few_faults_and_then_sigterm_to_every_process(recipe_and_unbroken, train):
    recipe, unbroken = recipe_and_unbroken(train_iters=14)
    faults = [("disk", None), ("worker", "iteration"), ("driver", "slow save"), ("all", "slow save")]
    status, outputs = survive(faults, recipe, random.Random(0))
    assert status == 130
    assert "No space left on device" in outputs
    assert (outputs.count("Restart"), "died" in outputs) == (1, True)
    run = recipe.with_name("run")
    assert list(checkpoints_in(run)) == column(run, "iteration")[-1:]
    assert_same_run_and_checkpoints(train(**RUN, train_iters=14).folder, unbroken)


@pytest.mark.slow
@pytest.mark.timeout(5400)
def test_twenty_kills_at_random_moments(recipe_and_unbroken):
    chance = random.Random(0)
    moments = ["iteration"] * 4 + ["save"] * 2 + ["slow save"] * 3 + ["start"]
    faults = [(victim, moment) for victim in ("worker", "driver") for moment in moments] + [("disk", None)] * 2
    chance.shuffle(faults)
    recipe, unbroken = recipe_and_unbroken(train_iters=50)
    status, outputs = survive(faults, recipe, chance)
    assert (status, outputs.count("Restart")) == (0, 10)
    assert_same_run_and_checkpoints(recipe.with_name("run"), unbroken)
    assert column(recipe.with_name("run"), "iteration") == list(range(1, 51))


def test_a_frozen_worker_is_named_and_restarts_are_bounded(qwen, mixed_rows, tmp_path):
    keys = {"load": qwen(), "data_path": mixed_rows, "save": tmp_path / "run", "train_iters": 1000}
    recipe = write_recipe(tmp_path / "recipe.yaml", **RUN | keys | {"worker_timeout": 15, "max_restarts": 0})
    with Command(*RUN_DAPO, recipe) as command:
        command.until(lambda: iterations_done(command))
        listening = {
            connection.laddr.ip.removeprefix("::ffff:")
            for process in (command.process, *command.descendants())
            for connection in process.net_connections("tcp")
            if connection.status == "LISTEN"
        }
        assert listening == {"127.0.0.1"}
        with pytest.raises(mm_rl.InputError, match="Another run is using"):
            mm_rl.train(mm_rl.load_config(recipe))
        (frozen,) = [one for one in command.workers() if any("rank_1.log" in file.path for file in one.open_files())]
        frozen.suspend()
        assert command.finish() == 1
        assert "rank 1 hangs" in command.output
        assert "rank 0" not in command.output
        assert "Giving up after 0 restarts" in command.output


@pytest.mark.slow
@pytest.mark.parametrize("stop", ["SIGTERM to node 1", "SIGTERM to all", "SIGINT"])
def test_two_nodes_with_their_own_disks_stop_and_resume(recipe_and_unbroken, qwen, mixed_rows, tmp_path, stop):
    _, unbroken = recipe_and_unbroken(train_iters=10, tensor_model_parallel_size=1)
    local = {"load": "./model", "data_path": "rows/rows.jsonl", "save": "run", "no_shared_storage": True}
    disks = [tmp_path / "node0", tmp_path / "node1"]
    for disk in disks:
        shutil.copytree(qwen(), disk / "model")
        shutil.copytree(mixed_rows.parent, disk / "rows")
        write_recipe(disk / "recipe.yaml", **RUN | local | {"train_iters": 10, "tensor_model_parallel_size": 1})

    for interrupted in (True, False):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            cluster = {"NNODES": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": probe.getsockname()[1]}
        cluster["RAY_AUTH_TOKEN"] = secrets.token_hex(16)
        with (
            Command(*RUN_DAPO, "recipe.yaml", cwd=disks[0], NODE_RANK=0, **cluster) as first,
            Command(*RUN_DAPO, "recipe.yaml", cwd=disks[1], NODE_RANK=1, **cluster) as second,
        ):
            first.until(lambda: iterations_done(first))
            assert [[worker.cwd() for worker in node.workers()] for node in (first, second)] == [
                [str(d)] for d in disks
            ]
            if interrupted and stop.startswith("SIGTERM"):
                signal_every_process(second, *[first] * (stop == "SIGTERM to all"))
            elif interrupted:
                # A terminal signals its whole group.
                os.killpg(first.process.pid, signal.SIGINT)
            assert (first.finish(), second.finish()) == ((130, 130) if interrupted else (0, 0))
            assert ("Stopped and saved" if interrupted else "Resuming") in first.output
    assert_same_run(disks[0] / "run", unbroken)
    assert [path.name for path in (disks[1] / "run").iterdir()] == ["logs"]


@pytest.mark.slow
def test_joining_a_running_cluster_leaves_it_running(workers, qwen, mixed_rows, tmp_path):
    if current_platform().ray_resource:
        workers.discard()
    workers.start_ray()
    keys = {"load": qwen(), "data_path": mixed_rows, "save": tmp_path / "run", "verifier_function": [COIN]}
    address = ray.get_runtime_context().gcs_address
    with Command(*RUN_DAPO, write_recipe(tmp_path / "recipe.yaml", **keys), RAY_ADDRESS=address) as command:
        command.until(lambda: iterations_done(command))
        assert not command.workers(), "they belong to the cluster"
        assert command.finish() == 0
    assert column(tmp_path / "run", "iteration") == [1, 2]
    assert ray.get(ray.put(1)) == 1
