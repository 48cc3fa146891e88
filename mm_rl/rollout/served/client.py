"""The servers' addresses, and HTTP to them alone: no proxy from the environment, and no redirect."""

import contextlib
import ipaddress
import json
import os
import re
import socket
from typing import Any
from urllib.parse import urlsplit

import aiohttp

from mm_rl.config.addresses import address_fault
from mm_rl.config.settings.rollout import ServerSettings
from mm_rl.errors import InputError

_HOST = re.compile(r"([\w:-]{1,63}\.)*[\w:-]{1,63}\.?")
_CONNECT_SECONDS = 10.0
# Below the five after which vLLM closes an idle connection.
_IDLE_SECONDS = 2.0
KEY_VARIABLE = "VLLM_API_KEY"


class Failure(Exception):
    """A call gave no usable answer. The message starts with the address."""


class Unreachable(Failure):
    pass


class BadStatus(Failure):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status
        self.is_final = 300 <= status < 500 and status not in (408, 429)


class Client:
    """The HTTP client for the servers. Build, use and close it within one event loop."""

    def __init__(self) -> None:
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(f"{KEY_VARIABLE} holds a character that HTTP cannot carry. Correct it.")
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS),
            headers={"Content-Type": "application/json"}
            | ({"Authorization": f"Bearer {self._key}"} if self._key else {}),
            trust_env=False,
        )

    async def call(self, address: str, path: str, seconds: float, body: bytes | None = None) -> Any:
        """GET without a body, else POST. Returns the answer's JSON, or None for an empty answer."""
        limits = aiohttp.ClientTimeout(total=seconds, connect=_CONNECT_SECONDS)
        method = "GET" if body is None else "POST"
        try:
            async with self._session.request(
                method, address + path, data=body, timeout=limits, allow_redirects=False
            ) as answer:
                status, content = answer.status, await answer.read()
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise Unreachable(f"{address} cannot be reached ({self._quote(str(error))})") from None
        except TimeoutError:
            raise Failure(f"{address} did not answer {path} within {seconds:g} s") from None
        except (aiohttp.ClientError, OSError) as error:
            raise Failure(f"{address} broke off its answer to {path} ({type(error).__name__})") from None
        if status != 200:
            said = self._quote(content.decode(errors="replace"))
            raise BadStatus(f"{address} answered {path} with status {status} ({said or 'no text'})", status)
        try:
            return json.loads(content) if content else None
        except ValueError:
            raise BadStatus(f"{address} answered {path} with something other than JSON", status) from None

    async def rpc(self, address: str, method: str, seconds: float, **arguments: str) -> list[dict[str, Any]]:
        """Calls a method of `extension` in each of the server's ranks."""
        body = json.dumps({"method": method, "kwargs": arguments}).encode()
        match await self.call(address, "/collective_rpc", seconds, body):
            case {"results": [*results]} if results and all(isinstance(result, dict) for result in results):
                return results
        raise BadStatus(f"{address} gave no result for {method}", 200)

    async def ping(self, address: str, seconds: float) -> None:
        """Raises unless the address answers. Any status will do, since proxies differ in their routes."""
        with contextlib.suppress(BadStatus):
            await self.call(address, "/health", seconds)

    async def close(self) -> None:
        await self._session.close()

    def _quote(self, text: str) -> str:
        return " ".join((text.replace(self._key, "***") if self._key else text).split())[:300]


def read_addresses(settings: ServerSettings) -> tuple[list[str], list[str]]:
    """The base URLs that take requests, and those of the servers behind them if they are proxies."""
    return _read(settings, "addresses"), _read(settings, "controlled")


def _read(settings: ServerSettings, field: str) -> list[str]:
    key = settings.key_of(field)
    urls = [_base_url(text, f"Entry {number} of {key}") for number, text in enumerate(getattr(settings, field), 1)]
    if twice := [url for url in urls if urls.count(url) > 1]:
        raise InputError(f"{key} lists {twice[0]} twice. Remove one.")
    return urls


def _base_url(text: str, entry: str) -> str:
    """The checked base URL. Messages name the entry and not its text, which may hold a password."""
    if re.search("[@?#]", text):
        raise InputError(f"{entry} holds a user name or a query. Give the bare address, and a key in {KEY_VARIABLE}.")
    url = text if "://" in text else f"http://{text}"
    if address_fault(url) or not re.fullmatch("[!-~]+", url) or not _HOST.fullmatch(urlsplit(url).hostname or ""):
        raise InputError(f"{entry} is not an address. Write it like http://10.0.0.5:8000.")
    parts = urlsplit(url)
    host = str(parts.hostname)
    if _is_wildcard(host):
        raise InputError(
            f"{entry} has the host {host}, on which a server can listen but not be reached. "
            "Give its node's address, or 127.0.0.1 for this one."
        )
    return f"{parts.scheme}://{parts.netloc.lower()}{parts.path.rstrip('/').removesuffix('/v1')}"


def _is_wildcard(host: str) -> bool:
    with contextlib.suppress(OSError):
        return socket.inet_aton(host.rstrip(".")) == bytes(4)
    with contextlib.suppress(ValueError):
        address = ipaddress.IPv6Address(host)
        return (address.ipv4_mapped or address).is_unspecified
    return False
