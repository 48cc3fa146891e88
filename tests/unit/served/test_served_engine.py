"""ServedEngine against mock servers, whose tokens tell which weights they had."""

import asyncio
import time

import numpy as np
import pytest
import torch
from aiohttp import web
from support.mock_servers import INITIAL, MockProxy

from mm_rl.data.group import Prompt
from mm_rl.errors import RunError
from mm_rl.rollout.served import server as keeping
from mm_rl.rollout.served.engine import ServedEngine
from mm_rl.sync.folder import write_version

PROMPT = Prompt(np.array([5, 6, 7], np.int32))
SAMPLE = "/v1/completions"


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr(keeping, "_FIRST_PAUSE", 0.005)
    monkeypatch.setattr(keeping, "_WATCH_SECONDS", 0.02)


@pytest.fixture
def unwatched(monkeypatch, _short_pauses):
    """No look at a server between requests."""
    monkeypatch.setattr(keeping, "_WATCH_SECONDS", None)


@pytest.fixture
def connect(closing, served_recipe, served_model):
    """An engine with version 1 loaded. Its `publish(version)` writes and loads another."""

    def build(*servers, **values):
        config = served_recipe(*servers, **values)
        engine = closing(ServedEngine(config, *served_model))
        engine.write = lambda n: write_version([("number", torch.tensor([n]))], config, served_model[0], n)
        engine.publish = lambda n: engine.load_folder(engine.write(n), n)
        engine.publish(1)
        return engine

    return build


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def finish(engine, count=1):
    finished = {}
    until(lambda: finished.update(engine.step()) or len(finished) >= count)
    return finished


def tokens(finished):
    return {int(token) for responses in finished.values() for response in responses for token in response.token_ids}


def sample(engine, requests=1):
    for request in range(requests):
        engine.submit(request, PROMPT, 2, seed=10)
    return tokens(finish(engine, requests))


def once(action):
    """For `Mock.on`."""
    actions = [action]
    return lambda _: actions.pop()() if actions else None


def test_a_request_carries_the_whole_sampling_definition(server, connect, served_model):
    mock, (assets, encoder) = server(), served_model
    engine = connect(mock, temperature=0.7, top_p=0.9, top_k=5, min_p=0.1)
    engine.submit(0, PROMPT, 3, seed=10)
    responses = finish(engine)[0]
    assert [response.logprobs.tolist() for response in responses] == [[-10, -10], [-11, -11], [-12, -12]]
    assert not any(response.truncated for response in responses)
    body = mock.sampled[0][1]
    wanted = {"prompt": [5, 6, 7], "temperature": 0.7, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "max_tokens": 12}
    assert body.items() >= (wanted | {"repetition_penalty": 1.0}).items()
    assert encoder.tokenizer.eos_token_id in body["stop_token_ids"]
    assert {int(token) for token, bias in body["logit_bias"].items() if bias <= -100} == {
        *assets.architecture.banned_ids
    }

    engine.submit(1, PROMPT, 1, seed=None, max_tokens=2)
    assert finish(engine)[1][0].truncated
    assert mock.sampled[1][1]["temperature"] == 0
    engine.submit(2, Prompt(np.ones(200, np.int32)), 1, seed=1)
    finish(engine)
    assert mock.sampled[2][1]["max_tokens"] == 4


def test_every_server_is_reloaded_and_reset_and_gets_its_share(server, connect):
    mocks = server(), server()
    engine = connect(*mocks)
    assert sample(engine) == {1}
    old_salt = mocks[0].sampled.pop()[1]["cache_salt"]
    for mock in mocks:
        mock.calls.clear()
        mock.may_answer.clear()
    engine.publish(2)
    for request in range(6):
        engine.submit(request, PROMPT, 2, seed=1)
    until(lambda: [mock.running for mock in mocks] == [3, 3])
    for mock in mocks:
        assert [call for call in mock.calls if not call.endswith(("stamp", "facts", SAMPLE))] == [
            "/pause?mode=keep",
            "mm_rl_load",
            "/reset_prefix_cache?reset_external=true&reset_running_requests=True",
            "/reset_mm_cache",
            "/reset_encoder_cache",
            "/resume",
        ]
        assert mock.sampled[0][1]["cache_salt"] != old_salt
        mock.may_answer.set()
    assert (tokens(finish(engine, 6)), engine.weight_version) == ({2}, 2)


def test_a_restart_between_two_requests_is_found_before_the_second(server, connect, unwatched):
    engine = connect(mock := server(), server_retries=0)
    assert sample(engine) == {1}
    mock.forget()
    assert sample(engine, 5) == {1}
    assert {weights for weights, _ in mock.sampled} == {1}


def test_an_answer_from_a_server_that_restarted_at_the_last_moment_is_discarded(server, connect, unwatched):
    engine = connect(mock := server())
    mock.on[SAMPLE] = once(mock.forget)
    assert sample(engine) == {1}
    assert [weights for weights, _ in mock.sampled] == [INITIAL, 1]


def test_such_an_answer_is_discarded_even_if_new_weights_hide_the_restart(server, connect, unwatched):
    engine = connect(mock := server())
    mock.on[SAMPLE] = once(mock.forget)
    mock.may_answer.clear()
    engine.submit(0, PROMPT, 1, seed=1)
    until(lambda: mock.running)
    engine.publish(2)
    mock.may_answer.set()
    assert tokens(finish(engine)) == {2}


def test_running_requests_go_on_under_new_weights(server, connect):
    engine = connect(mock := server())
    mock.may_answer.clear()
    engine.submit(0, PROMPT, 1, seed=1)
    until(lambda: mock.running)
    engine.publish(2)
    mock.may_answer.set()
    assert finish(engine)[0][0].token_ids.tolist() == [1, 2]


def test_the_others_take_over_from_a_dead_server_until_it_is_back(server, connect, caplog):
    dying, other = server(), server()
    engine = connect(dying, other)
    dying.may_answer.clear()
    for request in range(4):
        engine.submit(request, PROMPT, 2, seed=1)
    until(lambda: dying.running)
    dying.stop()
    assert tokens(finish(engine, 4)) == {1}
    engine.publish(2)
    assert sample(engine, 4) == {2}
    assert dying.address in caplog.text

    dying.forget()
    dying.sampled.clear()
    dying.may_answer.set()
    dying.start()
    until(lambda: sample(engine, 2) != {2} or dying.sampled)
    assert {weights for weights, _ in dying.sampled} == {2}


def test_a_hung_server_is_left_and_its_requests_move(server, connect, monkeypatch):
    monkeypatch.setattr(keeping, "_CONTROL_SECONDS", 1.0)
    hung, other = server(), server()
    engine = connect(hung, other)
    hung.may_answer.clear()
    engine.submit(0, PROMPT, 1, seed=1)
    until(lambda: hung.running)
    hung.answer = lambda *_: asyncio.Event().wait()
    assert tokens(finish(engine)) == {1}


def test_abort_closes_the_connection_and_yields_nothing(server, connect):
    engine = connect(mock := server())
    mock.may_answer.clear()
    for request in range(2):
        engine.submit(request, PROMPT, 1, seed=1)
    until(lambda: mock.running == 2)
    engine.abort([0, 17])
    until(lambda: mock.running == 1)
    mock.may_answer.set()
    assert list(finish(engine)) == [1]
    assert engine.step() == []


def answer_with(**changes):
    choice = {"index": 0, "token_ids": [1], "logprobs": {"token_logprobs": [-1.0]}, "finish_reason": "stop"}
    return lambda _: {"choices": [choice | changes]}


@pytest.mark.parametrize(
    ("answer", "tries", "message"),
    [
        (lambda _: web.Response(status=503, text="busy"), 3, "failed 3 times.*503 .busy.*server_retries"),
        (lambda _: web.Response(status=429), 3, "429"),
        (lambda _: web.Response(status=400, text="too long"), 1, "400 .too long"),
        (lambda _: web.Response(text="<html>"), 3, "other than JSON"),
        (lambda _: {"choices": []}, 3, "0 responses for 1"),
        (answer_with(token_ids=None), 3, "no token ids"),
        (answer_with(token_ids=[1, 1]), 3, "one log-prob for each"),
        (answer_with(token_ids=[10**6]), 3, "beyond the vocabulary"),
        (answer_with(logprobs={"token_logprobs": [None]}), 3, "one log-prob for each"),
        (answer_with(finish_reason="abort"), 3, "ended by 'abort'"),
        (answer_with(finish_reason="length"), 3, "after 1 of 12 tokens"),
    ],
)
def test_retries_are_bounded(server, connect, answer, tries, message):
    engine = connect(mock := server(), server_retries=2)
    mock.on[SAMPLE] = answer
    engine.submit(0, PROMPT, 1, seed=1)
    with pytest.raises(RunError, match=message):
        finish(engine)
    assert mock.calls.count(SAMPLE) == tries


def test_a_retry_goes_to_another_server(server, connect):
    failing, other = server(), server()
    engine = connect(failing, other, server_retries=1)
    failing.on[SAMPLE] = lambda _: web.Response(status=500)
    assert sample(engine, 6) == {1}
    assert SAMPLE in failing.calls


def test_the_run_ends_when_no_server_is_usable_in_time(server, connect):
    engine = connect(mock := server(), server_timeout=1)
    mock.stop()
    with pytest.raises(RunError, match=f"No server was usable for 1 s.*server_timeout.*{mock.address}"):
        sample(engine)


def test_a_server_that_cannot_load_is_left_out_and_the_last_ends_the_run(server, connect):
    first, second = server(), server()
    engine = connect(first, second, server_retries=1)
    # In its second rank alone.
    first.on["mm_rl_load"] = lambda _: {"results": [{"stamp": first.stamp}, {"error": "no such folder"}]}
    engine.publish(2)
    assert (sample(engine, 4), first.sampled) == ({2}, [])
    second.facts["logprobs_mode"] = "raw_logprobs"
    with pytest.raises(RunError, match=r"No server can take the weights.*no such folder.*raw_logprobs"):
        engine.publish(3)
    assert engine.weight_version is None
    first.on.clear()
    engine.publish(4)
    assert sample(engine) == {4}


def test_the_folder_in_use_outlives_keep_last(server, connect):
    engine = connect(mock := server(), keep_last_weights=1)
    waiting = engine.write(2)
    newest = engine.write(3)
    mock.forget()
    assert sample(engine) == {1}
    engine.load_folder(waiting, 2)
    engine.load_folder(newest, 3)
    latest = engine.write(4)
    assert sorted(latest.parent.iterdir()) == [newest, latest]


def test_behind_a_proxy_both_servers_are_controlled_and_neither_is_asked_too_early(server, connect, closing, unwatched):
    prefill, decode = server(), server()
    proxy = closing(MockProxy(prefill, decode))
    engine = connect(proxy, behind=(prefill, decode))
    engine.publish(2)
    engine.submit(0, PROMPT, 3, seed=10)
    finished = finish(engine)
    assert (tokens(finished), [response.logprobs[0] for response in finished[0]]) == ({2}, [-10, -11, -12])
    assert proxy.calls == [SAMPLE] * 3
    for mock in (prefill, decode):
        assert sum(call.startswith("/reset_") for call in mock.calls) == 6
        mock.forget()
        assert sample(engine, 2) == {2}
        assert {weights for weights, _ in mock.sampled} == {2}
    prefill.on[SAMPLE] = once(prefill.forget)
    assert sample(engine) == {2}
    assert INITIAL in {weights for weights, _ in prefill.sampled}


def test_a_proxy_that_is_down_is_waited_for_without_using_up_retries(server, connect, closing):
    prefill, decode = server(), server()
    proxy = closing(MockProxy(prefill, decode))
    engine = connect(proxy, behind=(prefill, decode), server_retries=1)
    proxy.stop()
    engine.submit(0, PROMPT, 1, seed=1)
    assert not any(engine.step() for _ in range(20))
    proxy.start()
    assert tokens(finish(engine)) == {1}


def test_requests_and_the_key_go_nowhere_else(server, connect, monkeypatch):
    mock, elsewhere = server(), server()
    for name in ("http_proxy", "HTTP_PROXY", "ALL_PROXY"):
        monkeypatch.setenv(name, elsewhere.address)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("VLLM_API_KEY", "sesame")
    engine = connect(mock)
    assert (sample(engine), mock.headers["Authorization"]) == ({1}, "Bearer sesame")
    moved = {"Location": elsewhere.address + SAMPLE}
    mock.on[SAMPLE] = lambda _: web.Response(status=307, headers=moved, text="moved, dear sesame")
    with pytest.raises(RunError, match=r"307 \(moved, dear \*\*\*\)"):
        sample(engine)
    assert elsewhere.calls == []
