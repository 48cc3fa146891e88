import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from mm_rl.config.settings.reward import RewardSettings
from mm_rl.errors import InputError, RunError
from mm_rl.rewards.catalog import BUILT_IN
from mm_rl.rewards.pool import RewardPool
from mm_rl.rewards.registry import check_verifiers
from mm_rl.rewards.verifier import RewardInput

REWARDS = """
import asyncio, os, pathlib, sys, time
import numbers_beside
print("imported")

def run(response):
    print("{not json")
    os.write(1, b"noise")
    return eval(response)
run.wrong_score = -2

def stick(path):
    pathlib.Path(path).write_text(str(os.getpid()))
    return 9 ** 9 ** 9 ** 9

def native(resized_image_sizes, answer, image_sizes, raw_response, extra_info, bonus=0.5):
    score = image_sizes[0][0] / resized_image_sizes[0][0] + answer["n"] + extra_info.pop("k") + bonus
    return {"score": score, "correct": False, "raw": len(raw_response), "pred": "text"}

async def compute_score(data_source, solution_str, ground_truth, extra_info=None, **kwargs):
    await asyncio.sleep(0)
    return {"score": -extra_info["k"], "acc": (data_source, solution_str) == ("s", "r"), "n": extra_info["num_turns"]}

def batched(completions, ground_truth, k, **columns):
    return [len(text) + truth["n"] * factor for text, truth, factor in zip(completions, ground_truth, k)]

def misnamed(prediction, label): ...
"""
RUN = "math.py:run"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "math.py").write_text(REWARDS)
    (tmp_path / "numbers_beside.py").touch()
    monkeypatch.chdir(tmp_path)
    return tmp_path


def grade(attempts, *verifiers, **settings):
    with RewardPool(RewardSettings(verifiers=verifiers, **settings)) as pool:
        return pool.submit([RewardInput(item, "3") if isinstance(item, str) else item for item in attempts]).result()


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def stuck_pid():
    wait_for(lambda: Path("pid").exists() and Path("pid").read_text())
    return int(Path("pid").read_text())


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_tower_of_powers_costs_one_deadline_and_its_neighbours_nothing():
    responses = [r"\boxed{\sqrt{9}}", r"\boxed{9^{9^{9^{9^{9}}}}}", r"\boxed{\sqrt{4}}", "Answer: 3"]
    grades = grade(responses, "acc_for_dapo", timeout=2)
    assert [(each.score, each.failure) for each in grades] == [(1, None), (-1, "timeout"), (-1, None), (1, None)]


def test_a_megabyte_of_repeats_reaches_no_deadline():
    floods = [
        "\\boxed{" + "{" * 500_000 + "}" * 500_001,
        "Answer: " + "{" * 1_000_000,
        "<think>" + "</think><answer>\\boxed{" * 40_000,
        "Answer:" + " " * 1_000_000,
        "(" + "1" * 1_000_000,
        "Answer: " + "{" * 400 + "4" + "}" * 400,
    ]
    names = [name for name in BUILT_IN if not name.startswith(("box", "llm"))]
    grades = grade(floods, *names, timeout=60) + grade([RewardInput(text, [0, 0, 1, 1]) for text in floods], "box_iou")
    assert [(each.correct, each.failure_detail) for each in grades] == [(False, "")] * 12


def test_each_failure_is_named_and_scored_as_wrong(capfd):
    failing = {
        "1 / 0": "ZeroDivisionError: division by zero (math.py, line 9)",
        "float('nan')": "returned nan",
        "{'score': float('inf')}": "returned {'score': inf}",
        "None": "returned None",
        "'1'": "returned '1'",
        "sys.exit(3)": "SystemExit",
        "os._exit(7)": "exited with code 7",
        "os.kill(os.getpid(), 9)": "signal 9",
        "len(bytes(3 << 30))": "MemoryError",
    }
    grades = grade([text for bad in failing for text in (bad, "0.75")], RUN)
    for detail, failed, following in zip(failing.values(), grades[::2], grades[1::2], strict=True):
        assert (failed.score, failed.correct, failed.failure) == (-2, False, "error")
        assert detail in failed.failure_detail
        assert (following.score, following.correct, following.failure) == (0.75, True, None)
    printed = capfd.readouterr()
    assert (printed.out, "{not json" in printed.err) == ("", True)


def test_the_deadline_is_per_response_and_excludes_warm_up():
    Path("slow.py").write_text("import time\ntime.sleep(1.2)\ndef f(response): return time.sleep(0.3) or 1")
    assert [each.score for each in grade(["a"] * 4, "slow.py:f", timeout=1)] == [1] * 4


def test_verifiers_that_finished_before_a_time_out_keep_their_scores():
    [result] = grade(["3 and time.sleep(99)"], "first_number", RUN, weights=(3, 0.25), timeout=1)
    assert (result.score, result.scores, result.failure) == (2.5, {"first_number": 1, RUN: -2}, "timeout")


def test_signatures():
    attempt = RewardInput("r", {"n": 10}, "r<end>", "s", {"k": 100}, ((60, 9),), ((30, 9),))
    names = ("math.py:native", "math.py", "math.py:batched")
    [result] = grade([attempt], *names)
    assert result.scores == dict(zip(names, (112.5, -100, 1001), strict=True))
    assert (result.correct, result.extras) == (False, {"raw": 6, "acc": 1, "n": 1})
    assert grade([attempt], "math.py")[0].correct


def test_routes():
    routes = {"count*": "first_number", "count/strict": "strict_format", "aime25": "step"}
    sources = ["count/a", "count/strict", "aime25", "aime24", "openai/gsm8k", "hiyouga/geometry3k", "other"]
    attempts = [RewardInput("3\n#### 4\n- Answer: 5\n\\boxed{3}", "3", data_source=source) for source in sources]
    grades = grade(attempts, "by_data_source", routes=routes)
    assert [each.scores["by_data_source"] for each in grades] == [1, -0.5, 1 / 3, 1, 0, 0.9, -1]
    assert [each.failure_detail for each in grades] == [""] * 6 + ["by_data_source: no route for 'other'"]


def test_many_threads_get_their_own_grades_in_order():
    with RewardPool(RewardSettings(verifiers=("math.py:run",), cores=1.5)) as pool, ThreadPoolExecutor(4) as threads:
        batches = [range(start * 100, start * 110) for start in range(12)]
        futures = threads.map(lambda batch: pool.submit([RewardInput(str(number), "") for number in batch]), batches)
        assert [[each.score for each in future.result()] for future in futures] == [list(batch) for batch in batches]
        assert len([child for child in psutil.Process().children() if "rewards.worker" in str(child.cmdline())]) == 2


def test_a_row_that_cannot_be_sent_spoils_only_itself():
    grades = grade([RewardInput("3", "3", extra_info={"f": lambda: 0}), "3"], "first_number")
    assert [(each.score, each.failure) for each in grades] == [(0, "error"), (1, None)]


def test_a_process_killed_while_idle_costs_no_grade():
    with RewardPool(RewardSettings(verifiers=(RUN,))) as pool:
        pid = int(pool.submit([RewardInput("os.getpid()", "")]).result()[0].score)
        os.kill(pid, signal.SIGKILL)
        wait_for(lambda: gone(pid))
        assert pool.submit([RewardInput("5", "")]).result()[0].score == 5


def test_closing_ends_stuck_work_and_fails_its_future():
    with RewardPool(RewardSettings(verifiers=(RUN,), timeout=3600)) as pool:
        future = pool.submit([RewardInput("stick('pid')", "")])
        pid = stuck_pid()
    assert gone(pid)
    for closed in (future, pool.submit([RewardInput("1", "")])):
        with pytest.raises(RunError, match="closed"):
            closed.result()


def test_an_unguarded_script_that_is_signalled_and_then_killed(folder):
    (folder / "script").mkdir()
    (folder / "script" / "train.py").write_text("""
import os, signal
from mm_rl.config.settings.reward import RewardSettings
from mm_rl.rewards.verifier import RewardInput
from mm_rl.rewards.pool import RewardPool
print("started", file=open("starts", "a"), flush=True)
pool = RewardPool(RewardSettings(verifiers=("math.py:run",), timeout=3600))
score = lambda text: int(pool.submit([RewardInput(text, "")]).result()[0].score)
before = score("os.getpid()")
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, lambda *_: None)
    os.killpg(0, number)
    os.kill(before, number)
print(score("os.getpid()") == before, score("'torch' in sys.modules"), flush=True)
score("stick('pid')")
""")
    with subprocess.Popen(
        [sys.executable, "script/train.py"], stdout=subprocess.PIPE, start_new_session=True
    ) as script:
        try:
            assert script.stdout.readline() == b"True 0\n"
            pid = stuck_pid()
        finally:
            script.kill()
    wait_for(lambda: gone(pid))
    assert Path("starts").read_text() == "started\n"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"verifiers": ["acc_for_dpo"]}, "Did you mean 'acc_for_dapo'"),
        ({"verifiers": ["acc"]}, "`acc` is not supported"),
        ({"verifiers": ["step", "step"]}, "twice"),
        ({"verifiers": ["step"], "weights": [1, 2]}, "one weight for each"),
        ({"verifiers": ["absent.py:f"]}, "no file .*absent.py"),
        ({"verifiers": ["math.py:nativ"]}, "no function 'nativ'.*: native"),
        ({"verifiers": ["math.py:misnamed"]}, "'prediction'.*response, answer"),
        ({"verifiers": ["broken.py:f"]}, r"No module named 'not_there' \(broken.py, line 2\)"),
        ({"verifiers": ["crashing.py:f"]}, "exited with code 5"),
        ({"verifiers": ["step"], "routes": {"a": "step"}}, "used only by the verifier by_data_source"),
        ({"verifiers": ["by_data_source"], "routes": {"*": "geo3"}}, r"routes\['\*'\].*'geo3k'"),
        ({"verifiers": ["by_data_source"], "routes": {"*": "by_data_source"}}, "itself"),
        ({"verifiers": ["by_data_source"], "routes": {"*": "broken.py"}}, "not_there"),
        ({"verifiers": ["by_data_source"]}, "for the data_source 'mine'. Add a route"),
    ],
)
def test_bad_settings_are_refused_with_a_cure(settings, message):
    Path("broken.py").write_text("\nimport not_there")
    Path("crashing.py").write_text("import os\nos._exit(5)")
    with pytest.raises(InputError, match=message):
        check_verifiers(RewardSettings(**settings), ["openai/gsm8k", "mine"])


def test_a_pool_that_cannot_load_fails_its_futures():
    with pytest.raises(InputError, match="no function"):
        grade(["a"], "math.py:absent")
