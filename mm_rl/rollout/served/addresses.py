"""The servers' addresses, checked without connecting to them."""

import contextlib
import ipaddress
import re
import socket
from urllib.parse import urlsplit

from mm_rl.config.settings.rollout import ServerSettings
from mm_rl.errors import InputError

KEY_VARIABLE = "VLLM_API_KEY"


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
    """Messages name the entry and not its text, which may hold a password."""
    if re.search("[@?#]", text):
        raise InputError(f"{entry} holds a user name or a query. Give the bare address, and a key in {KEY_VARIABLE}.")
    malformed = InputError(f"{entry} is not an address. Write it like http://10.0.0.5:8000.")
    try:
        parts = urlsplit(text if "://" in text else f"http://{text}")
        host, port = parts.hostname or "", parts.port
        host.encode("idna")
    except ValueError:
        raise malformed from None
    plain = re.fullmatch("[!-~]+", text) and re.fullmatch(r"[\w.:-]+", host)
    if parts.scheme not in ("http", "https") or not plain or port == 0:
        raise malformed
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
