"""Spreads requests over the servers, and takes only answers that are provably from the weights we loaded.

A server's stamp is read before each request and after its answer.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from mm_rl.config.roles import RolloutConfig
from mm_rl.errors import RunError
from mm_rl.models.assets import Assets
from mm_rl.rollout.served.checks import Facts
from mm_rl.rollout.served.client import BadStatus, Client, Failure, Unreachable, read_addresses
from mm_rl.rollout.served.server import Server, Weights, control_seconds, pause_after

_log = logging.getLogger(__name__)
_Answer = TypeVar("_Answer")


@dataclass(eq=False)
class Route:
    """Where a request can go: a server, or a proxy with all servers behind it."""

    address: str
    servers: list[Server]
    samples: int = 0
    problem: str | None = None
    """Why the proxy cannot be reached."""

    @property
    def is_usable(self) -> bool:
        return not self.problem and all(server.is_current for server in self.servers)


class Router:
    """Sends each request to a usable route. Build and use it within one event loop."""

    weights: Weights
    facts: Facts
    """Both are known from the first `load` on."""

    def __init__(self, config: RolloutConfig, assets: Assets) -> None:
        self._config, self._settings = config, config.servers
        addresses, controlled = read_addresses(self._settings)
        self.proxied, self._client = bool(controlled), Client()
        self._servers = [Server(one, self._client, config, assets, self._notify) for one in controlled or addresses]
        self._routes = [
            Route(address, self._servers if controlled else [self._servers[number]])
            for number, address in enumerate(addresses)
        ]
        self._changed: asyncio.Future[None] = asyncio.Future()
        self._watchers: list[asyncio.Task[None]] = []

    async def load(self, folder: Path) -> None:
        """Returns when every server has these weights or is left out, and some route is usable."""
        self.weights = Weights(folder)
        for server in self._servers:
            server.want(self.weights)
        self._watchers = self._watchers or [
            *(asyncio.create_task(server.keep_current()) for server in self._servers),
            *(asyncio.create_task(self._watch_proxy(route)) for route in self._routes if self.proxied),
        ]
        while not all(server.is_current or server.problem for server in self._servers):
            await self._change(None)
        self.facts = (await self._usable_routes(self._deadline()))[0].servers[0].facts

    async def ask(self, path: str, body: bytes, samples: int, read: Callable[[Any], _Answer]) -> _Answer:
        """`read` raises ValueError for an answer that will not do."""
        failed: Counter[Route] = Counter()
        while True:
            route, watched = await self._take_route(samples, failed)
            try:
                return read(await self._post(route, watched, path, body))
            except ValueError as error:
                failure = Failure(f"{route.address} gave an unusable answer to {path} ({error})")
            except Failure as error:
                failure = error
            finally:
                route.samples -= samples
            failed[route] += 1
            if isinstance(failure, BadStatus) and failure.is_final:
                cure = "that the proxy forwards this route" if self.proxied else "how the server was started"
                raise RunError(f"{failure}. Check {cure}.")
            if failed.total() > self._settings.retries:
                raise RunError(
                    f"A request failed {failed.total()} times, last because {failure}. "
                    f"See that server's log, or raise {self._settings.key_of('retries')}."
                )
            _log.warning("Trying a request again: %s.", failure)
            await asyncio.sleep(pause_after(failed.total()))

    async def close(self) -> None:
        """Ends every other task of the loop."""
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._client.close()

    async def _take_route(self, samples: int, failed: Counter[Route]) -> tuple[Route, list[asyncio.Future[str]]]:
        """The least busy of those that failed this request least, and its servers' `invalidated`."""
        deadline = self._deadline()
        while True:
            route = min(await self._usable_routes(deadline), key=lambda route: (failed[route], route.samples))
            watched = [server.invalidated for server in route.servers]
            # Counted at once, or a burst of requests would all choose the same route.
            route.samples += samples
            confirmed = False
            try:
                confirmed = not await self._stale_reason(route, watched)
            finally:
                route.samples -= 0 if confirmed else samples
            if confirmed:
                return route, watched

    async def _post(self, route: Route, watched: list[asyncio.Future[str]], path: str, body: bytes) -> Any:
        call = asyncio.create_task(self._client.call(route.address, path, self._settings.timeout, body))
        ends: list[asyncio.Future[Any]] = [call, *watched]
        try:
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        finally:
            # vLLM aborts a request whose connection closes.
            call.cancel()
        if call.done() and isinstance(failure := call.exception(), Unreachable) and self.proxied:
            route.problem = str(failure)
        if reason := await self._stale_reason(route, watched):
            raise Failure(reason)
        return call.result()

    async def _stale_reason(self, route: Route, watched: list[asyncio.Future[str]]) -> str | None:
        """Why the route's servers may have held other weights at some time since `watched` was taken."""
        if not any(invalidated.done() for invalidated in watched):
            # Shielded, because other requests rely on the same reading.
            await asyncio.shield(asyncio.gather(*(server.confirm() for server in route.servers)))
        return next((invalidated.result() for invalidated in watched if invalidated.done()), None)

    async def _watch_proxy(self, route: Route) -> None:
        while True:
            await asyncio.sleep(pause_after(0))
            if route.problem:
                try:
                    await self._client.ping(route.address, control_seconds(self._config))
                except Failure:
                    continue
                route.problem = None
                self._notify()

    async def _usable_routes(self, deadline: float) -> list[Route]:
        while True:
            left = deadline - asyncio.get_running_loop().time()
            if left > 0 and (usable := [route for route in self._routes if route.is_usable]):
                return usable
            parts: list[Server | Route] = [*self._servers, *self._routes]
            problems = "; ".join(part.problem for part in parts if part.problem) or "none keeps this run's weights"
            retries = self._settings.retries
            if all(any(server.refusals > retries for server in route.servers) for route in self._routes):
                raise RunError(f"No server can take the weights: {problems}.")
            if left <= 0:
                key = self._settings.key_of("timeout")
                raise RunError(f"No server was usable for {self._settings.timeout:g} s ({key}): {problems}.")
            await self._change(left)

    def _deadline(self) -> float:
        return asyncio.get_running_loop().time() + self._settings.timeout

    def _notify(self) -> None:
        self._changed.set_result(None)
        self._changed = asyncio.Future()

    async def _change(self, seconds: float | None) -> None:
        """Waits for the next change of a server or proxy, and passes on a fault in a watching task."""
        ends: list[asyncio.Future[None]] = [self._changed, *self._watchers]
        done, _ = await asyncio.wait(ends, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        for finished in done:
            finished.result()
