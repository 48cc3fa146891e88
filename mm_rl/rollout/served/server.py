"""One server, kept on the current weights.

Each load leaves a stamp in the server's memory, which a restart wipes. If the stamp is ever missing or
unreadable, its running requests are invalid, and it is loaded again.
"""

import asyncio
import logging
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mm_rl.config.roles import RolloutConfig
from mm_rl.models.assets import Assets
from mm_rl.rollout.served.checks import Facts, UnsuitableServer, examine
from mm_rl.rollout.served.client import Client, Failure

_WATCH_SECONDS = 1.0
_CONTROL_SECONDS = 120.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 30.0

_log = logging.getLogger(__name__)


def pause_after(failures: int) -> float:
    return min(_FIRST_PAUSE * 2.0 ** min(max(failures - 1, 0), 16), _LONGEST_PAUSE)


def control_seconds(config: RolloutConfig) -> float:
    """The time-out of a control call, which waits for one engine step at most."""
    return min(config.servers.timeout, _CONTROL_SECONDS)


@dataclass(frozen=True)
class Weights:
    folder: Path
    stamp: str = field(default_factory=lambda: uuid.uuid4().hex)


class Server:
    facts: Facts
    """Known once it has held weights."""
    _wanted: Weights

    def __init__(
        self, address: str, client: Client, config: RolloutConfig, assets: Assets, on_change: Callable[[], None]
    ) -> None:
        self.address, self._client, self._on_change = address, client, on_change
        self._config, self._assets = config, assets
        self.problem: str | None = None
        self.refusals = 0
        """Tries in a row at which it was unsuitable for the wanted weights."""
        self.invalidated: asyncio.Future[str] = asyncio.Future()
        """Gets the reason when the server may have lost its weights, and is then replaced by a new future."""
        self._holds: Weights | None = None
        self._wants_others: asyncio.Future[None] = asyncio.Future()
        self._lock, self._readings = asyncio.Lock(), 0

    @property
    def is_current(self) -> bool:
        return self._holds is self._wanted

    def want(self, weights: Weights) -> None:
        self._wanted, self.refusals = weights, 0
        self._wants_others.set_result(None)
        self._wants_others = asyncio.Future()

    async def keep_current(self) -> None:
        while True:
            wants_others = self._wants_others
            await (self.confirm() if self.is_current else self._try_load())
            pause = _WATCH_SECONDS if self.is_current else pause_after(self.refusals)
            news: list[asyncio.Future[Any]] = [wants_others, self.invalidated]
            await asyncio.wait(news, timeout=pause, return_when=asyncio.FIRST_COMPLETED)

    async def confirm(self) -> None:
        """Reads the stamp. Any reading that begins after this call will do, so a burst of requests shares one."""
        earlier = self._readings
        async with self._lock:
            if self._readings == earlier and self._holds:
                self._readings += 1
                try:
                    ranks = await self._client.rpc(self.address, "mm_rl_stamp", control_seconds(self._config))
                    if loss := self._loss_of_stamp(ranks):
                        self._exclude(loss)
                except Failure as failure:
                    self._exclude(str(failure))

    async def _try_load(self) -> None:
        async with self._lock:
            weights = self._wanted
            try:
                await self._load(weights)
            except Failure as failure:
                refused = isinstance(failure, UnsuitableServer) and weights is self._wanted
                self.refusals = self.refusals + 1 if refused else 0
                self._exclude(str(failure))
                return
            if self.problem:
                _log.warning("%s holds the current weights, and is in use again.", self.address)
            self._holds, self.problem, self.refusals = weights, None, 0
            self._on_change()

    async def _load(self, weights: Weights) -> None:
        config, seconds = self._config, control_seconds(self._config)

        async def post(path: str) -> None:
            await self._client.call(self.address, path, seconds, b"")

        self.facts = await examine(self._client, self.address, config, self._assets, seconds)
        # A prefill server cannot be forced while it keeps blocks for a request that was dropped.
        interrupts = not config.servers.controlled
        if interrupts:
            # Running requests go back to the queue, and compute their caches anew after the pause.
            await post("/pause?mode=keep")
        arguments = {"folder": str(weights.folder), "stamp": weights.stamp, "truncates": str(config.sampling.truncates)}
        ranks = await self._client.rpc(self.address, "mm_rl_load", config.servers.timeout, **arguments)
        if errors := [rank["error"] for rank in ranks if rank.get("error")]:
            raise UnsuitableServer(f"{self.address} could not load {weights.folder} ({errors[0]})")
        if loss := self._loss_of_stamp(ranks):
            # A restart that no reading saw. The load has fixed it, but what ran meanwhile is invalid.
            self._invalidate(loss)
        await post(f"/reset_prefix_cache?reset_external=true&reset_running_requests={interrupts}")
        await post("/reset_mm_cache")
        await post("/reset_encoder_cache")
        await post("/resume")

    def _loss_of_stamp(self, ranks: list[dict[str, Any]]) -> str | None:
        if self._holds and any(rank.get("stamp") != self._holds.stamp for rank in ranks):
            return f"{self.address} lost this run's weights, by a restart or to another run"
        return None

    def _exclude(self, reason: str) -> None:
        if not self.problem:
            _log.warning("A server is left out until it holds the current weights: %s.", reason)
        self._holds, self.problem = None, reason
        self._invalidate(reason)
        self._on_change()

    def _invalidate(self, reason: str) -> None:
        self.invalidated.set_result(reason)
        self.invalidated = asyncio.Future()
