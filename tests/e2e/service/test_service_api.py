"""The real server and its run supervisors, over HTTP, with light stand-ins for the trainer and the engine."""

import asyncio
import base64
import json
import re
import shutil
import socket
import sys
from pathlib import Path

import psutil
import pytest
from support.served import Service, until
from typer.testing import CliRunner

from mm_rl import InputError
from mm_rl.service.guard import Guard, check_exposure
from mm_rl.service.runs import Runs

TOKEN = "a-token-of-some-length"
RECIPE = {"actor_config": {"load": "model"}}


def light(folder, **options):
    return Service(sys.executable, "-m", "support.light_service", folder, **options)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with light(tmp_path_factory.mktemp("service")) as service:
        yield service


@pytest.fixture
def service(shared):
    yield shared
    shared.cancel_all()


def start(service, folder=None, *overrides, recipe=RECIPE):
    overrides = [*overrides, *([f"actor_config.save={folder}"] if folder else [])]
    response = service.post("/v1/runs", json={"recipe": recipe, "overrides": overrides})
    assert response.status_code == 201, response.text
    return response.json()


def processes(folder):
    """The supervisor, the run and its worker."""
    return [psutil.Process(int(pid)) for pid in until(lambda: _text(folder / "pids")).split()]


def _text(path):
    return path.exists() and path.read_text()


def gone(listed):
    def ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return until(lambda: all(map(ended, listed)))


def refused(response, status, words):
    assert response.status_code == status and words in response.json()["error"], response.text


def test_pause_resume_and_cancel(service, tmp_path):
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text("actor_config: {load: model, lr: 1e-6}")
    run = start(service, recipe=str(recipe))
    assert run["state"] == "running" and run["id"] in Path(run["folder"]).parts
    service.past(run, 1)
    assert service.act(run, "resume").json()["state"] == "running"
    assert service.act(run, "pause").json()["state"] in ("pausing", "paused")
    paused = service.settled(run)
    assert (paused["state"], paused["error"], service.log(run, lines=1)) == ("paused", None, ["saved"])
    assert service.act(run, "pause").json() == paused

    recipe.unlink()
    assert service.act(run, "resume").json()["state"] == "running"
    service.past(run, paused["iteration"])
    service.act(run, "cancel")
    cancelled = service.settled(run)
    assert cancelled["state"] == "cancelled" and cancelled in service.get("/v1/runs").json()["runs"]
    assert service.iterations(run) == list(range(1, cancelled["iteration"] + 1))
    assert service.iterations(run, after=2)[0] == 3
    first, _, second, _ = service.log(run)
    assert first == second and "lr: 1.0e-06" in first
    for action in ("pause", "resume"):
        refused(service.act(run, action), 409, "is cancelled")


def test_a_failed_run_says_why_and_resumes_to_its_end(service, tmp_path):
    (tmp_path / "fail").touch()
    run = start(service, tmp_path, "megatron_training.train_iters=3")
    failed = service.settled(run)
    assert (failed["state"], failed["error"]) == ("failed", "The data is gone.\nBring it back.")
    (tmp_path / "fail").unlink()
    service.act(run, "resume")
    assert service.settled(run) == run | {"state": "finished", "iteration": 3}
    refused(service.act(run, "cancel"), 409, "is finished")


def test_a_pause_during_start_up_leaves_no_worker(service, tmp_path):
    (tmp_path / "slow_start").touch()
    run = start(service, tmp_path)
    started = processes(tmp_path)
    service.act(run, "pause")
    assert service.settled(run)["state"] == "paused" and gone(started)
    assert service.act(run, "cancel").json()["state"] == "cancelled"


def test_a_run_that_does_not_stop_is_waited_for_until_it_is_cancelled(service, tmp_path):
    (tmp_path / "deaf").touch()
    run = start(service, tmp_path)
    service.past(run, 0)
    service.act(run, "pause")
    refused(service.act(run, "resume"), 409, "Wait until it is paused")
    started = processes(tmp_path)
    assert service.act(run, "cancel").json()["state"] == "cancelling"
    assert service.settled(run)["state"] == "cancelled" and gone(started)


@pytest.mark.parametrize(("victim", "words"), [(0, "without a record"), (1, "ended by signal 9")])
def test_a_killed_supervisor_or_run_is_a_failure(service, tmp_path, victim, words):
    run = start(service, tmp_path)
    service.past(run, 0)
    started = processes(tmp_path)
    started[victim].kill()
    assert words in service.settled(run)["error"]
    if victim == 0:
        assert service.log(run)[-1] == "saved"
        started[2].kill()
    assert gone(started)


def test_runs_share_neither_a_folder_nor_more_devices_than_allowed(service, tmp_path):
    first = start(service, tmp_path)
    same_folder = {"recipe": RECIPE, "overrides": [f"actor_config.save={tmp_path}"]}
    refused(service.post("/v1/runs", json=same_folder), 409, f"{first['id']} is using")
    start(service)
    refused(service.post("/v1/runs", json={"recipe": RECIPE}), 409, "--max-runs")


def test_runs_go_on_while_the_service_restarts_and_the_token_guards_them(tmp_path):
    with light(tmp_path / "service", token=TOKEN) as service:
        run = start(service, tmp_path)
        service.past(run, 0)
        with pytest.raises(InputError, match="Another service"), Runs(tmp_path / "service", 1):
            pass
        service.process.kill()
    with light(tmp_path / "service", token=TOKEN) as service:
        service.past(run, service.run(run)["iteration"])
        for wrong in ("", TOKEN, f"Basic {TOKEN}", f"Bearer {TOKEN}x", "Bearer é".encode()):
            refused(service.post(f"/v1/runs/{run['id']}/cancel", headers={"Authorization": wrong}), 401, "Bearer")
        assert "Bearer TOKEN" in service.get("/docs", headers={"Authorization": ""}).text
        assert service.get("/v1/runs", headers={"Host": "trainer.example"}).is_success
        service.act(run, "pause")
        assert service.settled(run)["state"] == "paused" and service.log(run)[0].endswith("token: None")


def test_stored_records_keep_their_meaning_and_a_newer_format_is_refused(tmp_path):
    shutil.copytree(Path(__file__).parents[2] / "service/released/v1", tmp_path, dirs_exist_ok=True)
    with Runs(tmp_path, 1) as runs:
        assert [(run.id, run.state, run.folder) for run in runs.describe_all()] == [("5f3a9c01", "paused", "/runs/a")]
    (tmp_path / "5f3a9c01/order.json").write_text('{"format_version": 2}')
    with pytest.raises(InputError, match="format version 2"), Runs(tmp_path, 1):
        pass


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({}, "body.recipe: Field required"),
        ({"recipe": {}, "override": []}, "body.override: Extra"),
        ({"recipe": "nowhere.yaml"}, "Cannot read the recipe nowhere.yaml"),
        ({"recipe": {"actor_config": {"lrr": 1}}}, "Did you mean actor_config.lr"),
        ({"recipe": {}, "overrides": ["--help"]}, "has no value"),
        ({"recipe": "a\0b"}, "NUL"),
        ({"recipe": {}, "overrides": ["actor_config.load=a\0b"]}, "NUL"),
        ({"recipe": {"actor_config": {"load": "\ud83d"}}}, "surrogate"),
    ],
)
def test_a_bad_request_starts_nothing(service, body, words):
    before = service.get("/v1/runs").json()
    response = service.post("/v1/runs", content=json.dumps(body), headers={"Content-Type": "application/json"})
    refused(response, 422, words)
    assert service.get("/v1/runs").json() == before


def test_what_does_not_exist(service):
    refused(service.get("/v1/runs/%2E%2E"), 404, "no run '..'")
    refused(service.get("/v2/runs"), 404, "/docs")
    refused(service.delete("/v1/runs"), 405, "/docs")


def test_browsers_and_other_formats_are_kept_out(service):
    for host in ("rebound.example", "127.0.0.1.example", "localhost.example:80", "[::1", ""):
        refused(service.get("/v1/runs", headers={"Host": host}), 403, "localhost")
    for origin in ("http://page.example", "null", "http://127.0.0.1:1"):
        refused(service.post("/v1/runs/x/cancel", headers={"Origin": origin}), 403, "Web pages")
    for host in ("localhost:9000", "[::1]:9000"):
        assert service.get("/v1/runs", headers={"Host": host, "Origin": f"http://{host}"}).is_success
    for headers in ({}, {"Content-Type": "text/plain"}, {"Content-Type": "application/x-www-form-urlencoded"}):
        refused(service.post("/v1/runs", content='{"recipe": {}}', headers=headers), 415, "application/json")
    json_type = {"Content-Type": "application/json; charset=utf-8"}
    refused(service.post("/v1/runs", content="{", headers=json_type), 422, "JSON")
    refused(service.post("/v1/runs", content=iter([b"{}"]), headers=json_type), 411, "Content-Length")
    with socket.create_connection((service.base_url.host, service.base_url.port)) as connection:
        connection.sendall(b"POST /v1/runs HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99999999\r\n\r\n")
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_any_address_but_loopback_needs_a_token(monkeypatch, tmp_path):
    import typer

    from mm_rl.cli.runs import serve_command as command

    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("it tried to listen"))
    monkeypatch.delenv("MM_RL_TOKEN", raising=False)
    app = typer.Typer()
    app.command()(command)
    for host in ("0.0.0.0", "::", "", "0", "192.0.2.1", "trainer.example"):
        error = CliRunner().invoke(app, ["--host", host, "--folder", str(tmp_path)]).exception
        assert isinstance(error, InputError) and "needs a token" in str(error)
        check_exposure(host, TOKEN)
    for host in ("127.0.0.1", "::1", "localhost"):
        check_exposure(host, None)
    for weak in ("", "short", "with a space in its middle"):
        with pytest.raises(InputError, match="16 or more"):
            check_exposure("127.0.0.1", weak)


def test_the_page_shows_the_routes_of_the_manual_and_loads_nothing(service):
    schema, page = service.get("/openapi.json").json(), service.get("/docs").text
    routes = {f"{method.upper()} {path}" for path, methods in schema["paths"].items() for method in methods}
    manual = Path(__file__).parents[3].joinpath("docs/serving.md").read_text()
    assert routes == set(re.findall(r"^\| `([A-Z]+ /v1/[^`?]*)", manual, re.MULTILINE))
    assert all(f"<code>{route}</code>" in page for route in routes)
    links = set(re.findall(r'(?:href|src)="([^"]*)"', page))
    assert links == {"openapi.json", *(f"#{name}" for name in schema["components"]["schemas"])}
    assert not re.search(r"<script|<image|url\(|@import|//", page)


def test_the_agent_stays_loaded_and_is_replaced_after_a_fault(service, tmp_path):
    one, other = tmp_path / "one", tmp_path / "other"
    one.mkdir(), other.mkdir()

    def ask(text, model=one, **more):
        question = {"model": str(model), "messages": [{"role": "user", "content": text}]}
        return service.post("/v1/agent/invoke", json=question | more)

    answer = ask("hello", images=[base64.encodebytes(b"picture" * 20).decode()], seed=5).json()
    assert json.loads(answer["response"])[:3] == ["hello", ["picture" * 20], 5]
    refused(ask("hello", images=["not base64!"]), 422, "body.images.0")
    refused(ask("bad"), 422, "Too long.")
    refused(ask("hello", tmp_path / "nothing"), 422, "No such model.")
    assert ask("again").json()["turns"] == 3
    assert ask("hello", other).json()["turns"] == 1 and (one / "released").exists()
    refused(ask("lost"), 500, "A worker died.")
    refused(ask("crash"), 500, "exited with code 9")
    idle = psutil.Process(json.loads(ask("hello").json()["response"])[3])
    idle.kill()
    assert gone([idle])
    last = psutil.Process(json.loads(ask("hello", tmp_path).json()["response"])[3])
    assert service.delete("/v1/agent").status_code == 204
    assert (tmp_path / "released").exists() and not last.is_running()


QUESTION = {"model": "m", "messages": [{"role": "user", "content": "?"}]}


@pytest.mark.parametrize(
    ("route", "body", "status", "words"),
    [
        ("/v1/runs", {"recipe": "x" * 2**20}, 413, "limit of 1 MiB"),
        ("/v1/runs/a/pause", "x" * 2**20, 413, "limit of 1 MiB"),
        ("/v1/runs", {"recipe": RECIPE, "overrides": [0] * 20_000}, 422, "10,000 values"),
        ("/v1/runs", {"recipe": RECIPE, "overrides": ["a=" + "x" * 200_000]}, 422, "100,000 bytes"),
        ("/v1/agent/invoke", QUESTION | {"images": [0] * 200_000}, 413, "100,000 commas"),
        ("/v1/agent/invoke", QUESTION | {"images": [""] * 20_000}, 422, "10,000 values"),
        ("/v1/agent/invoke", QUESTION | {"recipe": "x" * 2**21}, 422, "1,000,000 characters"),
        ("/v1/agent/invoke", QUESTION | {"overrides": ["a=1"] * 2000}, 422, "1,000 settings"),
    ],
)
def test_a_request_past_a_limit(service, route, body, status, words):
    refused(service.post(route, json=body), status, words)


def test_waiting_bodies_are_bounded_together():
    async def statuses():
        answered, answer = [], asyncio.Event()

        async def record(message):
            answered.append(message.get("status"))

        guard = Guard(lambda *_: answer.wait(), None)
        headers = [(b"host", b"localhost"), (b"content-type", b"application/json"), (b"content-length", b"60000000")]
        scope = {"type": "http", "path": "/v1/agent/invoke", "headers": headers}
        for _ in range(2):  # the second round finds the first one's room free again
            answer.clear()
            calls = [asyncio.create_task(guard(scope, None, record)) for _ in range(5)]
            await calls[-1]
            answer.set()
            await asyncio.gather(*calls)
        return list(filter(None, answered))

    assert asyncio.run(asyncio.wait_for(statuses(), 30)) == [429, 429]
