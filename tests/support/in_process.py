"""Running `mm-rl` without a new interpreter. An exception that would print a traceback fails the test."""

import contextlib
import io
import sys
from typing import NamedTuple
from unittest import mock

import pytest

from mm_rl.cli.main import main


class Ended(NamedTuple):
    status: int
    out: str
    err: str


def run_command(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["mm-rl", *map(str, arguments)]),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        pytest.raises(SystemExit) as caught,
    ):
        main()
    return Ended(caught.value.code, out.getvalue(), err.getvalue())


def output_of(*arguments):
    ended = run_command(*arguments)
    assert ended.status == 0, ended.err
    return ended.out


def refusal_of(*arguments):
    """The one message of a command that refuses its input."""
    ended = run_command(*arguments)
    assert (ended.status, ended.out, ended.err.count("error: ")) == (2, "", 1), ended
    return ended.err.partition("error: ")[2]
