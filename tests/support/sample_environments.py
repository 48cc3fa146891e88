"""Environments that do what an action or a row tells them, and write down what is called."""

import asyncio
import os
import random
import signal
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image

RED = Image.new("RGB", (56, 56), "red")


def _deaf():
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR1})
    time.sleep(60)


def _spin():
    while True:
        pass


FAULTS = {
    "raise": lambda: 1 / 0,
    "exit": lambda: sys.exit(3),
    "crash": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "sleep": lambda: time.sleep(60),
    "spin": _spin,
    "deaf": _deaf,
}
RESULTS = {
    "mixed": (["a", "b", RED, {"n": 1}, np.zeros((28, 28, 3), np.uint8)], np.float32(0.5), np.False_),
    "info": (None, 2, True, {"correct": np.True_, "gold": 3, "note": "text", "lost": float("nan")}),
    "bare": "only text",
    "five": ("", 0, False, False, {}),
    "nan": ("", float("nan"), False),
    "object": (object(), 0, False),
}


class Obedient:
    """The first instance that reaches the row's `reset` or `close` fault has it."""

    def __init__(self, folder):
        self.folder, self.steps = Path(folder), 0

    def note(self, event):
        with (self.folder / "events").open("a") as file:
            file.write(f"{event} {os.getpid()}\n")

    def once(self, method):
        if fault := self.faults.get(method):
            try:
                (self.folder / method).mkdir()
            except FileExistsError:
                return None
            return "other" if fault == "differ" else FAULTS[fault]()

    def reset(self, seed, extra_info):
        self.note("reset")
        self.faults = extra_info
        return self.once("reset") or f"{seed} {random.random()} {np.random.rand()}"

    def step(self, action):
        self.note("step")
        self.steps += 1
        FAULTS.get(action, int)()
        return RESULTS.get(action, (f"step {self.steps}", 0.25, action == "end"))

    def close(self):
        self.note("close")
        self.once("close")


class Waiting(Obedient):
    async def reset(self, seed, extra_info):
        self.loop = asyncio.get_running_loop()
        return super().reset(seed, extra_info)

    async def step(self, action):
        assert self.loop is asyncio.get_running_loop()
        if action == "sleep":
            try:
                await asyncio.sleep(60)
            finally:
                self.note("unwound")
        return super().step(action)

    async def close(self):
        super().close()


class Flaky(Obedient):
    """Pays each turn by its text, after a random while. One action in `one_in` has the fault."""

    def __init__(self, folder, fault="raise", one_in=10**9):
        super().__init__(folder)
        self.fault, self.one_in = fault, one_in

    def reset(self, seed, extra_info):
        super().reset(seed, extra_info)
        return [f"Level {seed}. <image><|im_end|>", RED]

    def step(self, action):
        time.sleep(random.SystemRandom().random() ** 4 * 0.02)
        number = sum(action.encode())
        if number % self.one_in == 1:
            FAULTS[self.fault]()
        return "Go on.", number % 7 / 4, number % 3 == 0
