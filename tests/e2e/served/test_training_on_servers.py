"""Whole runs against two real vLLM servers."""

import signal
import sys

import pytest
from support.commands import Command, write_recipe
from support.material import COIN, recipe
from support.real_servers import RealServer
from support.runs import assert_engine_agrees, column

pytestmark = pytest.mark.slow
TRAIN = "import sys, mm_rl; mm_rl.train(mm_rl.load_config(sys.argv[1]))"


def test_a_run_survives_the_restart_of_one_of_its_two_servers(closing, qwen, mixed_rows, tmp_path):
    restarted, steady = servers = closing(RealServer()), closing(RealServer())
    run = tmp_path / "run"
    values = {"load": qwen(), "data_path": mixed_rows, "save": run, "verifier_function": [COIN], "lr": 2e-4}
    values |= {"servers": [server.address for server in servers], "use_integrated_worker": False}
    # In turn, so that a sample from any other weights shows in the log-prob gap.
    values |= {"max_staleness": 0, "n_samples_per_prompt": 8, "freeze_vision_tower": False, "max_restarts": 0}
    # Or the model would learn a short winning answer, and starve the run before the server is back.
    values |= {"ignore_eos": True, "filter_groups_enable": False}
    for server in servers:
        server.start(recipe(**values))
    for server in servers:
        server.wait()

    path = write_recipe(tmp_path / "recipe.yaml", **values, train_iters=100_000)
    with Command(sys.executable, "-c", TRAIN, path) as training:

        def iterations():
            return (
                (run / "metrics.jsonl").read_text().count("logprob_gap_max") if (run / "metrics.jsonl").exists() else 0
            )

        def train_on(count):
            wanted = iterations() + count
            training.until(lambda: iterations() >= wanted)

        train_on(3)
        assert all(server.count("request_success") for server in servers)
        training.until(lambda: restarted.count("num_requests_running", suffix=""), pause=0.005)
        restarted.close()
        train_on(3)
        restarted.start(recipe(**values), "--enable-log-requests")
        restarted.wait()
        training.until(lambda: restarted.count("request_success"), pause=0.2)
        train_on(3)
        training.process.send_signal(signal.SIGTERM)
        assert training.finish() == 0

    log = restarted.command.output
    assert (
        log.index("Reloading and processing weights took") < log.index("POST /resume") < log.index("Received request")
    )
    assert_engine_agrees(run)
    print(iterations(), "iterations, largest gap", max(column(run, "rollout/logprob_gap_max")))
    assert len(list((run / "weights").iterdir())) == 2

    # The same servers then take another run, whose weights change under running responses.
    overlapped = {"save": tmp_path / "overlapped", "max_staleness": 2, "partial_rollout": True, "train_iters": 5}
    before = steady.count("request_success")
    with Command(sys.executable, "-c", TRAIN, write_recipe(path, **values | overlapped)) as training:
        assert training.finish() == 0
    assert len(column(tmp_path / "overlapped", "timing/update")) == 5
    assert steady.count("request_success") > before
