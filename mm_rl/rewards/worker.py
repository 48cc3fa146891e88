"""The program of a reward process. Pickles come in over a socket and JSON lines go back; see `process`."""

import asyncio
import contextlib
import os
import pickle
import threading
import time
from collections.abc import Coroutine, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO

from mm_rl.config.settings.reward import JUDGE, RewardSettings
from mm_rl.errors import InputError
from mm_rl.rewards.catalog import built_in
from mm_rl.rewards.forms.base import Form
from mm_rl.rewards.forms.loading import load_function
from mm_rl.rewards.verifier import Failure, Result, RewardInput, Traits
from mm_rl.runtime.functions import describe, event_loop, split_name
from mm_rl.runtime.process import Send, report_loaded, serving

_THREAD_STACK = 8 << 20
_BEAT_SECONDS = 0.05

_Request = tuple[int, str, bytes, float]


class _BuiltIn:
    def __init__(self, name: str, settings: RewardSettings) -> None:
        self._verifier = built_in(settings)[name]
        self.traits = Traits(self._verifier.wrong_score, concurrent=name == JUDGE)
        if self._verifier.symbolic:
            try:
                from mm_rl.rewards.symbolic import warm_up
            except ModuleNotFoundError as error:
                raise InputError(f"{name} needs {error.name}, which is not installed. Run `mm-rl setup`.") from None
            warm_up()

    async def score(self, samples: Sequence[RewardInput]) -> list[Result]:
        judge, (sample,) = self._verifier.judge, samples
        return [await asyncio.to_thread(judge, sample) if self.traits.concurrent else judge(sample)]


def main(descriptor: int, parent: int) -> None:
    with serving(descriptor, parent) as (requests, send):
        names, settings, width = pickle.load(requests)
        verifiers = {name: _load(name, settings) for name in names}
        report_loaded(send, {name: vars(one.traits) for name, one in verifiers.items()}, width * _THREAD_STACK)
        if width:
            event_loop().run_until_complete(_serve_concurrently(verifiers, requests, send, width))
        while True:
            for _, name, pickled, _ in pickle.load(requests):
                send(_without_loop(_reply(verifiers[name], pickled)))


def _load(name: str, settings: RewardSettings) -> Form | _BuiltIn:
    target = split_name(name)
    return load_function(*target, settings.function_kwargs) if target else _BuiltIn(name, settings)


async def _reply(verifier: Form | _BuiltIn, pickled: bytes) -> dict[str, Any]:
    try:
        return {"results": [vars(result) for result in await verifier.score(pickle.loads(pickled))]}
    except BaseException as error:  # a user's function may call `sys.exit` or be cancelled
        return {"failure": vars(Failure("error", describe(error), "apart"))}


def _without_loop(reply: Coroutine[Any, Any, dict[str, Any]]) -> dict[str, Any]:
    """Runs a coroutine that never suspends. Inside an event loop, a user's `asyncio.run` would fail."""
    try:
        reply.send(None)
    except StopIteration as end:
        return dict(end.value)
    raise AssertionError("a serial verifier suspended")


async def _serve_concurrently(
    verifiers: Mapping[str, Form | _BuiltIn], requests: BinaryIO, send: Send, width: int
) -> None:
    """Runs many calls at once. Time for which one blocks the loop does not count towards the others' deadlines."""
    loop, clock = asyncio.get_running_loop(), 0.0
    threading.stack_size(_THREAD_STACK)
    loop.set_default_executor(ThreadPoolExecutor(width))
    running: dict[asyncio.Task[Any], tuple[int, float, float]] = {}

    async def answer(number: int, name: str, pickled: bytes) -> None:
        task, reply = asyncio.current_task(), await _reply(verifiers[name], pickled)
        if task and running.pop(task, None):
            send({"id": number} | reply)

    def begin(calls: Sequence[_Request]) -> None:
        for number, name, pickled, seconds in calls:
            running[loop.create_task(answer(number, name, pickled))] = number, clock, seconds

    def read() -> None:
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                loop.call_soon_threadsafe(begin, pickle.load(requests))
        os._exit(0)

    threading.Thread(target=read, daemon=True).start()
    while True:
        before = time.monotonic()
        await asyncio.sleep(_BEAT_SECONDS)
        clock += min(time.monotonic() - before, 2 * _BEAT_SECONDS)
        for task, (number, begun, seconds) in list(running.items()):
            if clock > begun + seconds:
                del running[task]
                task.cancel()
                send({"id": number, "failure": vars(Failure.late(seconds))})
        if running:
            send({})
