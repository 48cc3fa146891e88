"""Running the real commands as a user does, and keeping track of the processes that they start."""

import contextlib
import os
import subprocess
import tempfile
import time
from pathlib import Path

import psutil
import yaml

from support.material import ROOT, settings
from support.workers import skip_without_devices

RUN_DAPO = ["bash", str(ROOT / "examples/rl/run_dapo.sh")]


def write_recipe(path, **values):
    path.write_text(yaml.safe_dump(settings(**values)))
    return path


class Command:
    def __init__(self, *arguments, cwd=None, **variables):
        skip_without_devices(2)
        descriptor, name = tempfile.mkstemp(suffix=".log")
        self._log = Path(name)
        environment = os.environ | {name: str(value) for name, value in variables.items()}
        with os.fdopen(descriptor, "w") as log:
            self.process = psutil.Popen(
                list(map(str, arguments)),
                cwd=cwd,
                env=environment,
                stdout=log,
                stderr=subprocess.STDOUT,
                process_group=0,
            )
        self._started = set()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        print(self.output)
        self._log.unlink()
        for process in (*self.descendants(), self.process):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()

    @property
    def output(self):
        return self._log.read_text()

    def descendants(self):
        """Those still running of all that it ever started."""
        with contextlib.suppress(psutil.NoSuchProcess):
            self._started.update(self.process.children(recursive=True))
        return sorted(filter(_is_running, self._started), key=lambda process: process.pid)

    def workers(self):
        def is_worker(process):
            with contextlib.suppress(psutil.Error):
                return process.name().startswith("ray::Worker")

        return list(filter(is_worker, self.descendants()))

    def until(self, condition, pause=0.05):
        """Waits for it, and fails if the command ends first."""
        next_look = 0
        while not condition():
            assert self.process.poll() is None or condition(), f"ended early:\n{self.output}"
            if time.monotonic() > next_look:
                self.descendants()
                next_look = time.monotonic() + 0.5
            time.sleep(pause)

    def finish(self):
        """The exit status, once no process of it is left."""
        self.until(lambda: self.process.poll() is not None)
        self.outlast(self.descendants)
        return self.process.returncode

    def outlast(self, processes):
        deadline = time.monotonic() + 120
        while left := processes():
            assert time.monotonic() < deadline, f"left behind: {[process.cmdline() for process in left]}"
            time.sleep(0.2)


def _is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
