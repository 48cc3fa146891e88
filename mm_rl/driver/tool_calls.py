"""The tool calls that episodes wait for. They run beside the driver, so all ranks of a replica get the same results."""

import time
from collections.abc import Callable, Container
from concurrent import futures
from dataclasses import dataclass

from mm_rl.config.settings.agent import AgentSettings
from mm_rl.data.dataset import Dataset
from mm_rl.errors import RowError
from mm_rl.rollout.messages import GroupRequest, ToolReply, ToolRequest
from mm_rl.tools.pool import ToolPool
from mm_rl.tools.result import ToolResult, failed

_PAUSE_SECONDS = 0.05


@dataclass(frozen=True)
class _Open:
    tick: int
    request: ToolRequest
    results: futures.Future[list[ToolResult]]
    deadline: float


class ToolCalls:
    def __init__(self, pool: ToolPool, dataset: Dataset, settings: AgentSettings) -> None:
        self._pool, self._dataset, self._settings = pool, dataset, settings
        self._open: list[_Open] = []

    def start(self, request: ToolRequest, tick: int) -> None:
        draw, seconds = request.draw, self._settings.episode_timeout - request.age
        results = futures.Future[list[ToolResult]]()
        try:
            if seconds > 0:
                results = self._pool.submit(
                    request.calls, draw.given_row or self._dataset.rows(draw.validation)[draw.row]
                )
        except RowError as error:  # This node's copy of a row may be damaged although the worker's was not.
            results.set_result([failed(str(error))] * len(request.calls))
        self._open.append(_Open(tick, request, results, time.monotonic() + seconds))

    def keep_only(self, draws: Container[GroupRequest]) -> None:
        for call in self._open:
            if call.request.draw not in draws:
                call.results.cancel()
        self._open = [call for call in self._open if call.request.draw in draws]

    def arrived(self, idle: bool) -> list[ToolReply]:
        """Whatever has a result or is out of time. An idle engine waits a moment for the first."""
        if idle and self._open:
            futures.wait([call.results for call in self._open], _PAUSE_SECONDS, futures.FIRST_COMPLETED)
        now = time.monotonic()
        return self._take(lambda call: call.results.done() or call.deadline <= now)

    def made_until(self, tick: int) -> list[ToolReply]:
        """Waits for them."""
        return self._take(lambda call: call.tick <= tick)

    def _take(self, is_due: Callable[[_Open], bool]) -> list[ToolReply]:
        calls, self._open, replies = self._open, [], []
        for call in calls:
            if not is_due(call):
                self._open.append(call)
                continue
            try:
                results = call.results.result(max(call.deadline - time.monotonic(), 0))
            except TimeoutError:
                call.results.cancel()
                results = None
            replies.append(ToolReply(call.request.draw, call.request.sample, results))
        return replies
