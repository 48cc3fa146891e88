"""Real processes are killed, frozen and signalled, and the run still reaches the weights of an unbroken one."""

import os
import random
import secrets
import shutil
import signal
import socket
import time
from pathlib import Path

import pytest
import ray
from support.commands import RUN_DAPO, Command, write_recipe
from support.material import COIN
from support.runs import assert_same_run, column
from support.workers import TESTS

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
    if moment == "save":
        command.until(lambda: any(run.glob("iter_*.partial/rank_*")), pause=0.001)
    else:
        time.sleep(chance.uniform(0, 0.7))


def survive(faults, recipe, unbroken, chance):
    run, flag = recipe.with_name("run"), recipe.with_name("disk_is_full")
    variables = {"PYTHONPATH": Path(TESTS, "support/full_disk"), "FULL_DISK_FLAG": flag}
    faults, outputs = list(faults), ""
    while True:
        with Command(*RUN_DAPO, recipe, **variables) as command:
            victim = None
            while faults and victim != "driver":
                victim, moment = faults.pop(0)
                if victim == "disk":
                    flag.touch()
                    command.until(lambda: not flag.exists())
                    continue
                strike(command, run, moment, chance)
                restarts = command.output.count("Restart")
                command.descendants()
                (command.process if victim == "driver" else chance.choice(command.workers())).kill()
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
            break
    assert status == 0
    assert "Traceback" not in outputs
    assert_same_run(run, unbroken)
    assert [path.name for path in run.glob("iter_*")] == [path.name for path in unbroken.glob("iter_*")]
    return outputs


def test_a_few_faults(recipe_and_unbroken):
    faults = [("disk", None), ("worker", "iteration"), ("driver", "save")]
    outputs = survive(faults, *recipe_and_unbroken(train_iters=12), random.Random(0))
    assert "No space left on device" in outputs
    assert "died" in outputs


@pytest.mark.slow
@pytest.mark.timeout(5400)
def test_twenty_kills_at_random_moments(recipe_and_unbroken):
    chance = random.Random(0)
    moments = ["iteration"] * 5 + ["save"] * 4 + ["start"]
    faults = [(victim, moment) for victim in ("worker", "driver") for moment in moments] + [("disk", None)] * 2
    chance.shuffle(faults)
    recipe, unbroken = recipe_and_unbroken(train_iters=80)
    outputs = survive(faults, recipe, unbroken, chance)
    assert outputs.count("Restart") == 10
    assert column(recipe.with_name("run"), "iteration") == list(range(1, 81))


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
        with Command(*RUN_DAPO, recipe) as rival:
            assert rival.finish() == 2
            assert "Another run is using" in rival.output
        (frozen,) = [one for one in command.workers() if any("rank_1.log" in file.path for file in one.open_files())]
        frozen.suspend()
        assert command.finish() == 1
        assert "rank 1 hangs" in command.output
        assert "rank 0" not in command.output
        assert "Giving up after 0 restarts" in command.output


@pytest.mark.slow
@pytest.mark.parametrize("stop", ["SIGTERM", "SIGINT"])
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
            if interrupted and stop == "SIGTERM":
                for node in (second, first):
                    node.process.terminate()
            elif interrupted:
                # A terminal signals its whole group.
                os.killpg(first.process.pid, signal.SIGINT)
            assert (first.finish(), second.finish()) == (130 if interrupted else 0, 0)
            assert ("Stopped and saved" if interrupted else "Resuming") in first.output
    assert_same_run(disks[0] / "run", unbroken)
    assert [path.name for path in (disks[1] / "run").iterdir()] == ["logs"]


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
