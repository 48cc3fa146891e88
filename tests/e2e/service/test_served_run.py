"""`mm-rl serve` with the real trainer and engine."""

import base64
import sys
from pathlib import Path

import psutil
import pytest
from support.commands import write_recipe
from support.material import COIN
from support.served import Service, until
from support.workers import skip_without_devices

pytestmark = pytest.mark.slow


def started_by(service):
    return psutil.Process(service.process.pid).children(recursive=True)


def workers_of(service):
    names = {process.pid: process.info["name"] for process in psutil.process_iter(["name"])}
    return [child for child in started_by(service) if names.get(child.pid, "").startswith("ray::")]


def assert_ended(processes):
    assert not psutil.wait_procs(processes, timeout=60)[1]


def test_a_client_pauses_resumes_and_cancels_a_run_and_invokes_its_agent(qwen, mixed_rows, tmp_path):
    skip_without_devices(1)
    keys = {"verifier_function": [COIN], "n_samples_per_prompt": 8, "global_batch_size": 2, "train_iters": 10_000}
    recipe = write_recipe(tmp_path / "recipe.yaml", load=qwen(), data_path=mixed_rows, num_npus=1, **keys)
    command = [sys.executable, "-m", "mm_rl", "serve", "--port", 0, "--folder", tmp_path / "service"]
    with Service(*command, token="a-token-of-some-length", patience=400) as service:
        run = service.post("/v1/runs", json={"recipe": str(recipe)}).raise_for_status().json()

        def stop(action):
            started = started_by(service)
            service.act(run, action).raise_for_status()
            stopped = service.settled(run)
            assert_ended(started)
            return stopped

        until(lambda: workers_of(service), 400)
        assert stop("pause") == run | {"state": "paused"}, service.log(run)

        service.act(run, "resume")
        service.past(run, 1)
        paused = stop("pause")
        assert paused["state"] == "paused", service.log(run)
        assert Path(run["folder"], f"iter_{paused['iteration']:07d}").is_dir()

        service.act(run, "resume")
        service.past(run, paused["iteration"] + 1)
        cancelled = stop("cancel")
        assert cancelled["state"] == "cancelled"
        assert any(f"after iteration {paused['iteration']}." in line for line in service.log(run, lines=10_000))
        assert [number for number in service.iterations(run) if number] == list(range(1, cancelled["iteration"] + 1))

        def invoke(**changes):
            image = base64.b64encode(mixed_rows.with_name("0.png").read_bytes()).decode()
            messages = [{"role": "user", "content": "<image> Find x."}]
            question = {"model": run["folder"], "messages": messages, "images": [image]}
            return service.post("/v1/agent/invoke", json=question | changes)

        greedy = invoke()
        assert greedy.is_success and greedy.json()["tokens"] > 0, greedy.text
        engine = started_by(service)
        for bad in ({"images": []}, {"images": ["AAAA"]}, {"model": str(tmp_path / "service")}):
            assert invoke(**bad).status_code == 422
        assert invoke().json() == greedy.json()
        assert invoke(seed=1).json() == invoke(seed=1).json() != greedy.json()
        assert set(workers_of(service)) <= set(engine)
        assert service.delete("/v1/agent").status_code == 204
        assert_ended(engine)
