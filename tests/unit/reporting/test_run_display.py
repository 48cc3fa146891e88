import io
import os
import re
import subprocess
import sys

import pytest

from mm_rl.reporting.console import RunDisplay
from mm_rl.reporting.terminal import duration, number

METRICS = {"reward/mean": 0.25, "train/accuracy": 0.625, "e2e_tps": 1234.4, "timing/all": 30.0}


class Terminal(io.StringIO):
    def isatty(self):
        return True


def terminal(monkeypatch, kind="xterm"):
    for name in ("TTY_COMPATIBLE", "TTY_INTERACTIVE", "FORCE_COLOR", "NO_COLOR"):
        monkeypatch.delenv(name, raising=False)
    for name, value in {"TERM": kind, "COLUMNS": "100", "LINES": "30"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(sys, "stdout", Terminal())
    return sys.stdout


def visible(screen):
    return re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", screen.getvalue())


def test_plain_lines(capsys):
    with RunDisplay(2) as display:
        display.status("rollout")
        display.note("[bold]ready\x1b[2J")
        display.warn("slow")
        display.iteration({"iteration": 0, "val/accuracy": 0.2, "timing/validation": 99.0})
        display.iteration({"iteration": 1.0, **METRICS})
        display.iteration({"iteration": 2, "reward/mean": float("nan"), "timing/all": 2.0})
    out, err = capsys.readouterr()
    assert out.splitlines() == [
        "[bold]ready\\x1b[2J",
        "iteration 0/2  validation 20.0%",
        "iteration 1/2  reward +0.250  accuracy 62.5%  tokens/s 1,234  took 30s  30s left",
        "iteration 2/2  took 2.0s",
    ]
    assert err == "warning: slow\n"


def test_time_left_counts_only_iterations_to_come_and_their_validation(capsys):
    with RunDisplay(100) as display:
        display.iteration({"iteration": 91, "timing/all": 10.0})
        display.iteration({"iteration": 92, "timing/all": 10.0, "timing/validation": 20.0})
    assert re.findall(r"s  (.*) left", capsys.readouterr().out) == ["1m 30s", "2m 40s"]


def test_a_terminal_keeps_the_last_validation_and_shows_text_as_text(monkeypatch):
    screen = terminal(monkeypatch)
    with RunDisplay(10) as display:
        display.iteration({"iteration": 0, "val/accuracy": 0.2})
        display.iteration({"iteration": 1, **METRICS})
        display.status("reading [/a] :smile:")
        display.warn("[/red]\x1b]0;title\x07")
    text = visible(screen)
    assert "reading [/a] :smile:" in text
    assert "warning: [/red]\\x1b]0;title\\x07" in text
    assert "iteration 0/10  validation 20.0%" in text
    assert "iteration 1/10" not in text
    bar, figures = (line.strip() for line in text.splitlines()[-2:])
    assert bar.endswith("1/10  30s each  4m 30s left")
    assert figures == "reward +0.250  accuracy 62.5%  validation 20.0%  tokens/s 1,234"
    assert sys.stdout is screen


def test_a_resumed_display_starts_where_the_run_stood(monkeypatch):
    screen = terminal(monkeypatch)
    with RunDisplay(100) as display:
        display.resume([{"iteration": 0, "val/accuracy": 0.5}, {"iteration": 90, "timing/all": 6, "e2e_tps": None}])
    assert "90/100  6.0s each  1m 00s left\nvalidation 50.0%" in visible(screen)


def test_a_dumb_terminal_gets_plain_lines(monkeypatch):
    screen = terminal(monkeypatch, "dumb")
    with RunDisplay(3) as display:
        display.iteration({"iteration": 1})
    assert screen.getvalue() == "iteration 1/3\n"


def test_lines_are_flushed_in_any_encoding(monkeypatch):
    sink = io.BytesIO()
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(sink, encoding="ascii"))
    with RunDisplay(1) as display:
        display.note("四")
        assert sink.getvalue() == b"\\u56db\n"


def test_a_closed_pipe_does_not_end_the_run():
    program = """
from mm_rl.reporting.console import RunDisplay
with RunDisplay(2) as display:
    display.iteration({"iteration": 1})
    display.warn("unread")
    print("another library's line", flush=True)
"""
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe:
        assert subprocess.run([sys.executable, "-c", program], stdout=pipe, stderr=pipe).returncode == 0


@pytest.mark.parametrize(("seconds", "text"), [(9.96, "10s"), (59.7, "1m 00s"), (3600, "1h 00m"), (93600, "1d 02h")])
def test_durations(seconds, text):
    assert duration(seconds) == text


@pytest.mark.parametrize(("value", "text"), [(-0.0, "0"), (999.7, "1000"), (2.54e-6, "2.5e-6"), (0.12345, "0.123")])
def test_numbers(value, text):
    assert number(value) == text
