"""Model-written code runs, and is contained."""

import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from support.unruly_code import ESCAPED, LIMITS, UNRULY, Targets, needs_sandbox

from mm_rl import InputError
from mm_rl.config.settings.agent import AgentSettings
from mm_rl.data.row import Row
from mm_rl.tools.calls import ToolCall
from mm_rl.tools.pool import ToolPool, check_tools

ROW = Row("row 1", [], "")


def settings(**keys):
    keys = {"tools": ["python"], **keys}
    return AgentSettings.model_validate({f"agent_config.{name}": value for name, value in keys.items()})


def submit(pool, code, **arguments):
    return pool.submit([ToolCall("python", {"code": code, **arguments})], ROW)


def run(pool, code, **arguments):
    return submit(pool, code, **arguments).result()[0]


def until(condition):
    deadline = time.monotonic() + 30
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def sleepers(parent=None):
    return [child for child in psutil.Process(parent).children(recursive=True) if _name(child) == "sleep"]


def _name(process):
    try:
        return process.name()
    except psutil.NoSuchProcess:
        return None


SLEEP = "import os; os.system('exec sleep 60')"


@pytest.fixture(scope="module")
def roomy():
    with ToolPool(settings(python_timeout=60)) as pool:
        yield pool


@pytest.fixture(scope="module")
def tight():
    with ToolPool(settings(**LIMITS | {"python_timeout": 15})) as pool:
        yield pool


@needs_sandbox
@pytest.mark.parametrize(
    ("code", "text"),
    [
        ("6 * 7", "42"),
        ("print('é'); x = 2\nx ** 10", "é\n1024"),
        ("x = 1", "(no output)"),
        ("import sys; print(1); sys.exit(0)", "1"),
        ("import sys; sys.stdout.buffer.write(b'\\xff'); None", "\ufffd"),
        ("if __name__ == '__main__':\n    print('main')", "main"),
        ("import numpy; numpy.arange(5).sum()", "10"),
        ("open('a', 'w').write('kept'); open('a').read()", "kept"),
        ("import multiprocessing as m\ndef f(x): return x * x\nm.Pool(2).map(f, [2, 3])", "[4, 9]"),
        ("len('" + "x" * 300_000 + "')", "300000"),
    ],
    ids=lambda value: value[:24],
)
def test_output_and_last_value(roomy, code, text):
    result = run(roomy, code)
    assert (result.text, result.failure) == (text, None)


@needs_sandbox
@pytest.mark.parametrize(
    ("code", "start", "end"),
    [
        ("print(1)\n1 / 0", '1\nTraceback (most recent call last):\n  File "<code>", line 2', "division by zero"),
        ("x = (", '  File "<code>", line 1', "was never closed"),
        ("input()", "Traceback", "EOF when reading a line"),
        ("raise SystemExit(3)", "Error", "exited with 3."),
        ("import os; os.abort()", "Error", "ended by SIGABRT."),
    ],
)
def test_errors_show_the_code_alone(roomy, code, start, end):
    result = run(roomy, code)
    assert result.failure == "error"
    assert result.text.startswith(start) and result.text.endswith(end) and "<string>" not in result.text


@needs_sandbox
def test_each_call_is_fresh_and_repeats(roomy, monkeypatch):
    monkeypatch.setenv("MY_KEY", "a secret")
    code = (
        "import glob, os; print(os.path.exists('left'), any(b'a secret' in open(path, 'rb').read() "
        "for path in glob.glob('/proc/*/environ') if os.access(path, os.R_OK)), hash('a')); open('left', 'w').close()"
    )
    first, second = run(roomy, code), run(roomy, code)
    assert first.text == second.text and first.text.startswith("False False ")


@needs_sandbox
def test_only_the_scratch_folder_is_writable_and_the_project_is_unseen(roomy):
    code = f"""
import os
mounts = [line.split() for line in open("/proc/self/mounts")]
print([where for _, where, _, options, *_ in mounts if options.startswith("rw") and os.path.isdir(where)])
print([os.path.exists(path) for path in ({__file__!r}, "/etc/passwd", "/sys")])
print(open("/proc/self/status").read().split("CapEff:")[1].split()[0].strip("0") or "no capability")
"""
    assert run(roomy, code).text == "['/proc', '/tmp']\n[False, False, False]\nno capability"


@needs_sandbox
@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("loops", "stopped after 0.3 s"),
        ("allocates", "MemoryError"),
        ("allocates in many processes", "holding over 128 MiB"),
        ("floods its output", "printing over 16 KiB"),
        ("forks", "BlockingIOError"),
        ("leaves children", "left"),
        ("fills its folder", "No space left"),
        ("writes outside", "FileNotFoundError"),
        ("reads outside", "FileNotFoundError"),
        ("connects", "ConnectionRefusedError"),
    ],
)
def test_unruly_code_is_contained(tight, tmp_path, name, words):
    if name == "fills its folder" and "--size" not in subprocess.getoutput("bwrap --help"):
        pytest.skip("this bubblewrap cannot size a folder")
    with Targets(tmp_path) as targets:
        result = run(tight, targets.aim(name), timeout=0.3 if name == "loops" else 99)
    assert result.failure == "error" and words in result.text and ESCAPED not in result.text
    assert len(result.text) < 17 << 10
    assert run(tight, "1 + 1").text == "2"


def test_the_targets_notice_code_that_is_not_contained(tmp_path):
    names = {"writes outside", "connects", "leaves children"}
    with Targets(tmp_path) as targets:
        for name in names:
            subprocess.run([sys.executable, "-c", targets.aim(name)], stdout=subprocess.DEVNULL, check=False)
        assert targets.reached(patience=0.1) == names
        (tmp_path / "outside/written").unlink()


@needs_sandbox
def test_one_call_at_its_process_limit_leaves_another_its_own(tight):
    code = "import subprocess; [p.wait() for p in [subprocess.Popen(['sleep', '1']) for _ in range(5)]]"
    futures = [submit(tight, code) for _ in range(3)]
    assert [future.result()[0].text for future in futures] == ["[0, 0, 0, 0, 0]"] * 3


@needs_sandbox
def test_calls_that_reach_past_the_limits_are_refused(roomy):
    code = """
import ctypes, os, socket
libc = ctypes.CDLL(None, use_errno=True)
print(libc.unshare(0x10000000), ctypes.get_errno(), libc.shmget(0, 4096, 0o600), ctypes.get_errno())
for call in (lambda: os.memfd_create("x"), lambda: socket.socket(socket.AF_NETLINK, socket.SOCK_RAW)):
    try:
        call()
    except PermissionError:
        print("refused")
"""
    assert run(roomy, code).text == "-1 1 -1 1\nrefused\nrefused"


@pytest.mark.parametrize(("column", "header"), [(0, "x86_64-linux-gnu/asm/unistd_64.h"), (1, "asm-generic/unistd.h")])
def test_system_call_numbers_are_the_kernels(column, header):
    from mm_rl.tools.python.sandbox import _NUMBERS

    if not (path := Path("/usr/include", header)).exists():
        pytest.skip("needs the kernel's headers")
    defined = {words[1]: words[2] for line in path.read_text().splitlines() if len(words := line.split()) == 3}
    known = {name: pair[column] for name, pair in _NUMBERS.items() if f"__NR_{name}" in defined}
    assert len(known) > 12 and known == {name: int(defined[f"__NR_{name}"]) for name in known}


@needs_sandbox
def test_the_model_can_shorten_its_time_and_the_episodes_limit_is_a_timeout():
    with ToolPool(settings(python_timeout=0.2)) as pool:
        result = run(pool, "print('so far');" + SLEEP, timeout=50)
        assert result.failure == "error" and result.text.endswith("stopped after 0.2 s.")
        assert run(pool, "1", timeout=-1).text.startswith("Error: timeout: Input should be greater than 0")
    with ToolPool(settings(tool_timeout=0.2)) as pool:
        assert run(pool, SLEEP).failure == "timeout"


@needs_sandbox
def test_cancelling_and_closing_end_the_code():
    with ToolPool(settings(python_timeout=60)) as pool:
        future = submit(pool, SLEEP)
        running = until(sleepers)
        assert future.cancel()
        assert not psutil.wait_procs(running, timeout=30)[1]
        future = submit(pool, SLEEP)
        running = until(sleepers)
    assert future.result(0)[0].failure == "error"
    assert not psutil.wait_procs(running, timeout=30)[1]


@needs_sandbox
def test_the_code_dies_with_its_driver():
    script = (
        "from mm_rl.config.settings.agent import AgentSettings; from mm_rl.tools.python.tool import PythonTool; "
        f"PythonTool(AgentSettings(python_timeout=60)).call({{'code': {SLEEP!r}}}, lambda: False)"
    )
    with subprocess.Popen([sys.executable, "-c", script]) as driver:
        running = until(lambda: sleepers(driver.pid))
        driver.kill()
    assert not psutil.wait_procs(running, timeout=30)[1]


@needs_sandbox
def test_no_zombie_is_left_to_a_container_without_an_init():
    script = f"""
import ctypes, psutil
from mm_rl.config.settings.agent import AgentSettings
from mm_rl.tools.python.tool import PythonTool
ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)  # PR_SET_CHILD_SUBREAPER: orphans come here
tool = PythonTool(AgentSettings(python_timeout=0.2))
for code in ("1", {SLEEP!r}, "import os; os.system('sleep 60 &')"):
    tool.call({{"code": code}}, lambda: False)
print(psutil.Process().children())
"""
    assert subprocess.check_output([sys.executable, "-c", script]) == b"[]\n"


@needs_sandbox
def test_limits_that_leave_no_room_are_found_at_the_start():
    with pytest.raises(InputError, match=r"Raise agent_config\.python_memory_mib"):
        check_tools(settings(python_memory_mib=1))


@pytest.mark.parametrize("bwrap", ["absent", "forbidden"])
def test_without_isolation_it_refuses_unless_the_recipe_opts_out(tmp_path, monkeypatch, bwrap):
    if bwrap == "forbidden":
        (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: No permissions to create new namespace' >&2; exit 1")
        (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    cause = "no `bwrap`" if bwrap == "absent" else "No permissions to create new namespace"
    for start in (check_tools, ToolPool):
        with pytest.raises(InputError, match=f"{cause}.*agent_config.python_allow_unisolated: true"):
            start(settings())
    with ToolPool(settings(python_allow_unisolated=True, **LIMITS)) as pool:
        assert "MemoryError" in run(pool, UNRULY["allocates"]).text
        scratch = run(pool, "import os; os.getcwd()").text
        assert scratch.startswith("/") and not Path(scratch).exists()
