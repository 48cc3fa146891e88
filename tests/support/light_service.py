"""The real service, with light stand-ins for `mm-rl train` and for the agent's engine.

`python -m support.light_service FOLDER` serves; the service runs this module for the other two parts.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from mm_rl import InputError, RunError


def serve(folder):
    from mm_rl.service.agent import AgentHost
    from mm_rl.service.api import serve
    from mm_rl.service.runs import Runs

    runs = Runs(Path(folder), 2, [sys.executable, "-m", "support.light_service", "train"], cancel_grace=0.5)
    serve("127.0.0.1", 0, runs, AgentHost("support.light_service"))


def train(recipe, *overrides):
    """Like the real one, it dies of SIGTERM while starting, and later saves. Files in its folder steer it."""
    values = dict(override.split("=", 1) for override in overrides)
    folder = Path(values["actor_config.save"])
    folder.mkdir(exist_ok=True)
    worker = subprocess.Popen(["sleep", "120"])
    (folder / "pids").write_text(f"{os.getppid()} {os.getpid()} {worker.pid}")
    print(f"recipe: {json.dumps(Path(recipe).read_text())}, token: {os.environ.get('MM_RL_TOKEN')}")
    while (folder / "slow_start").exists():
        time.sleep(0.01)
    if (folder / "fail").exists():
        sys.exit("error: The data is gone.\nBring it back.")
    asked = []
    signal.signal(signal.SIGTERM, lambda *_: asked.append(True))
    metrics = folder / "metrics.jsonl"
    done = len(metrics.read_text().splitlines()) if metrics.exists() else 0
    for iteration in range(done + 1, int(values.get("megatron_training.train_iters", 2000)) + 1):
        if asked and not (folder / "deaf").exists():
            print("saved" if worker.poll() is None else "the worker was signalled too")
            sys.exit(130)
        with metrics.open("a") as file:
            print(json.dumps({"iteration": iteration, "loss": 1 / iteration}), file=file)
        time.sleep(0.03)


class Parrot(contextlib.AbstractContextManager):
    def __init__(self, model):
        if not Path(model).is_dir():
            raise InputError("No such model.")
        self._model, self._calls = model, 0

    def __exit__(self, *_):
        Path(self._model, "released").touch()

    def invoke(self, messages, images, seed):
        self._calls += 1
        text = messages[-1]["content"]
        if text == "crash":
            os._exit(9)
        if error := {"bad": InputError("Too long."), "lost": RunError("A worker died.")}.get(text):
            raise error
        response = json.dumps([text, [image.decode() for image in images], seed, os.getpid()])
        return {"response": response, "turns": self._calls, "outcome": "answered", "tokens": 3}


def main(descriptor, parent):
    from mm_rl.service.agent import answer_questions

    answer_questions(descriptor, parent, lambda question: question["model"], Parrot)


if __name__ == "__main__":
    train(*sys.argv[2:]) if sys.argv[1] == "train" else serve(sys.argv[1])
