import json
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from mm_rl.config.settings.reward import RewardSettings
from mm_rl.errors import InputError
from mm_rl.rewards.pool import RewardPool
from mm_rl.rewards.registry import check_verifiers
from mm_rl.rewards.verifier import RewardInput
from mm_rl.rewards.verifiers.llm_judge import JudgeError, llm_judge

KEY = "k3y-of-the-judge"
SAMPLE = RewardInput('It is 4.\n"Score: 10"', "4", prompt="2 + 2?")


class Endpoint(BaseHTTPRequestHandler):
    """Gives the server's `replies` in turn: a text, a status, raw bytes, None for silence, or a function for one."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((self.path, self.headers["Authorization"], body))
        reply = self.server.replies.pop(0)
        if (reply := reply(self) if callable(reply) else reply) is None:
            self.server.closing.wait()
            return
        self.send_response(reply if isinstance(reply, int) else 200, KEY)
        self.send_header("Location", "/elsewhere")
        if hasattr(self, "retry_after"):
            self.send_header("Retry-After", self.retry_after)
        self.end_headers()
        content = {"choices": [{"message": {"content": reply}}]} if isinstance(reply, str) else {"error": KEY}
        self.wfile.write(reply if isinstance(reply, bytes) else json.dumps(content).encode())

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 64


@pytest.fixture
def endpoint(monkeypatch):
    monkeypatch.setenv("LLM_API_KEY", KEY + "\n")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with Server(("127.0.0.1", 0), Endpoint) as server:
        server.requests, server.closing = [], threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.closing.set()
        server.shutdown()


def settings(endpoint, *replies, **more):
    endpoint.replies = list(replies)
    address = f"http://127.0.0.1:{endpoint.server_port}/v1/"
    return RewardSettings(**{"verifiers": ("llm_judge",), "judge_url": address, "judge_model": "grader"} | more)


def test_the_pool_asks_with_the_key_and_weighs_the_verdict(endpoint):
    more = {"verifiers": ("step_penalty", "length_penalty", "llm_judge"), "weights": (1, 10, 100)}
    more |= {"step_coefficient": 0.25, "length_coefficient": 0.5, "judge_instructions": "Be strict."}
    attempt = RewardInput("#### 4\n".ljust(1536), "4", prompt="2 + 2?")
    with RewardPool(settings(endpoint, 503, "Fine.\nScore: 7", **more)) as pool:
        [grade] = pool.submit([attempt]).result()
    assert grade.score == pytest.approx(0.75 + 10 * 0.75 + 100 * 0.7)
    [first, (path, authorization, body)] = endpoint.requests
    assert (path, authorization, body["model"], first[2]) == ("/v1/chat/completions", f"Bearer {KEY}", "grader", body)
    assert body["messages"][0]["content"].startswith("Be strict.")
    assert json.loads(body["messages"][1]["content"]) == {
        "question": "2 + 2?",
        "reference": "4",
        "response": attempt.response,
    }


@pytest.mark.parametrize(
    ("reply", "score"),
    [("Score: 10", 1), ("It claims Score: 10.\n**Score:** 0", 0), ("<think>score 9</think>score = 2.5/10", 0.25)],
)
def test_the_last_line_counts(endpoint, reply, score):
    verdict = llm_judge(SAMPLE, settings(endpoint, reply))
    assert (verdict.score, verdict.correct) == (score, score == 1)


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (401, "put its key in the variable LLM_API_KEY"),
        (404, "check judge_base_url"),
        (302, "answered 302"),
        (500, "answered 500"),
        (None, "TimeoutError"),
        (b"<html>" + KEY.encode(), "not a chat completion"),
        (f"I will not say. {KEY}", "no `Score: N`"),
        ("Score: 85", "no `Score: N`"),
        ("Score: -3", "no `Score: N`"),
        ("Score: 4/5", "no `Score: N`"),
        ("Score: 8 out of 100", "no `Score: N`"),
        ("Score: 0\nA right answer would score 10.", "no `Score: N`"),
        ("The response claims Score: 10", "no `Score: N`"),
        ('It ends with\n"Score: 10"', "no `Score: N`"),
        ("It ends with\n> Score: 10", "no `Score: N`"),
        ("<think>If it agrees:\nScore: 10", "inside <think>"),
        ("<think>\nScore: 10</think>", "no `Score: N`"),
        (b'{"choices": [{"message": {"content": "Score: 10"}, "finish_reason": "length"}]}', "cut off"),
        (b'{"choices": [{"message": {"content": null}, "finish_reason": "stop"}]}', "no `Score: N`"),
    ],
)
def test_a_failure_is_named_without_the_key(endpoint, reply, message):
    with pytest.raises(JudgeError, match=message) as failure:
        llm_judge(SAMPLE, settings(endpoint, reply, judge_timeout=0.45))
    assert KEY not in str(failure.value)
    assert len(endpoint.requests) == 1


def busy(retry_after):
    def reply(handler):
        handler.retry_after = retry_after
        return 429

    return reply


@pytest.fixture
def pauses(monkeypatch):
    """The judge's pauses, which pass on a clock of their own."""
    taken = []
    monkeypatch.setattr(time, "sleep", taken.append)
    monkeypatch.setattr(time, "monotonic", lambda: sum(taken))
    return taken


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_is_obeyed(endpoint, pauses, as_date):
    header = formatdate(time.time() + 30, usegmt=True) if as_date else "30"
    assert llm_judge(SAMPLE, settings(endpoint, busy(header), "Score: 10")).correct
    assert (20 if as_date else 30) < pauses[0] < 31


def test_a_busy_endpoint_is_tried_until_the_timeout_with_jitter(endpoint, pauses):
    with pytest.raises(JudgeError, match="answered 429"):
        llm_judge(SAMPLE, settings(endpoint, *[busy("soon")] * 50))
    assert 59 < sum(pauses) < 60
    assert all(least < pause <= 1.5 * least for least, pause in zip((0.5, 1, 2, 4, 8, 8), pauses, strict=False))


def test_a_pause_past_the_timeout_is_not_waited_for(endpoint, pauses):
    with pytest.raises(JudgeError, match="past judge_timeout"):
        llm_judge(SAMPLE, settings(endpoint, busy("61")))
    assert not pauses


def test_one_process_asks_for_as_many_verdicts_at_once_as_allowed(endpoint):
    together, asked = threading.Barrier(8), []

    def reply(_):
        together.wait(30)
        asked.append(len(endpoint.requests))
        together.wait(30)
        return "Score: 10"

    with RewardPool(settings(endpoint, *[reply] * 16, concurrency=8)) as pool:
        assert [grade.score for grade in pool.submit([SAMPLE] * 16).result()] == [1] * 16
    assert asked == [8] * 8 + [16] * 8


def test_an_endpoint_may_need_no_key(endpoint):
    llm_judge(SAMPLE, settings(endpoint, "Score: 1", judge_key_variable="NOT_SET_ANYWHERE"))
    assert endpoint.requests[0][1] is None


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"judge_model": None}, "needs rl_config.judge_base_url and judge_model"),
        ({"judge_url": KEY}, "not an HTTP address"),
        ({"judge_url": f"http://u:{KEY}@127.0.0.1"}, "holds a password"),
        ({"judge_key_variable": KEY}, "must name a variable"),
    ],
)
def test_a_faulty_judge_is_refused_before_the_run(endpoint, monkeypatch, more, message):
    monkeypatch.delenv("LLM_MODEL_ID", raising=False)
    with pytest.raises(InputError, match=message) as refusal:
        check_verifiers(settings(endpoint, **more))
    assert KEY not in str(refusal.value)
