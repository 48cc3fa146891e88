"""Checking a server's address without repeating it, since a faulty one may hold a secret."""

import contextlib
import ipaddress
from urllib.parse import urlsplit


def is_loopback(host: str) -> bool:
    """`localhost` is the only name that counts, since any other may come to point elsewhere."""
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host.lower() == "localhost"


def address_fault(address: str) -> str | None:
    try:
        parts = urlsplit(address)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or any(char.isspace() for char in address):
        return "is not an HTTP address. Write it as http://host:8000/v1"
    if "@" in parts.netloc or parts.query or parts.fragment:
        return "holds a password or a query. Give the bare address, and the key in an environment variable"
    return None
