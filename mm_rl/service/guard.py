"""Who may call the service. A recipe can name code to run, so a caller can do whatever the service's user can."""

import re
import secrets

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mm_rl.config.addresses import is_loopback
from mm_rl.errors import InputError


class Refusal(Exception):
    """A request that is well formed but cannot be met."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


TOKEN_VARIABLE = "MM_RL_TOKEN"
PAGE, SCHEMA = "/docs", "/openapi.json"
_SHORTEST_TOKEN = 16
_BODY_MIB, _BODY_WITH_IMAGES_MIB, _ALL_BODIES_MIB = 1, 64, 256
_ROUTE_WITH_IMAGES = "/v1/agent/invoke"
_MOST_SEPARATORS = 100_000
_MAKE_ONE = f"export {TOKEN_VARIABLE}=$(python -c 'import secrets; print(secrets.token_urlsafe())')"


def check_exposure(host: str, token: str | None) -> None:
    if token is None and not is_loopback(host):
        raise InputError(f"Other machines could reach {host!r}, so serving there needs a token. Run: {_MAKE_ONE}")
    if token is not None and not re.fullmatch(rf"[!-~]{{{_SHORTEST_TOKEN},}}", token):
        raise InputError(
            f"{TOKEN_VARIABLE} must have {_SHORTEST_TOKEN} or more ASCII characters and no space. Run: {_MAKE_ONE}"
        )


class Guard:
    """Refuses a request by its headers before its body is read, and by its size before the body is parsed."""

    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app, self._token = app, token
        self._bytes_in_progress = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app, length = self._app, 0
        if scope["type"] == "http":
            headers = Headers(scope=scope)
            try:
                if self._token is None:
                    _keep_browsers_out(headers)
                elif scope["path"] not in (PAGE, SCHEMA):  # a browser cannot send a token, and these hold no secret
                    _check_token(headers, self._token)
                length = self._reserve(_check_body(headers, scope["path"]))
            except Refusal as refusal:
                challenge = {"WWW-Authenticate": "Bearer"} if refusal.status == 401 else None
                app = JSONResponse({"error": str(refusal)}, refusal.status, challenge)
        try:
            await app(scope, _counting_separators(receive), send)
        finally:
            self._bytes_in_progress -= length

    def _reserve(self, length: int) -> int:
        """Count a body against the total. Calls to the agent queue, and each holds its body while it waits."""
        if self._bytes_in_progress + length > _ALL_BODIES_MIB << 20:
            raise Refusal(429, f"The requests in progress would hold over {_ALL_BODIES_MIB} MiB. Try again later.")
        self._bytes_in_progress += length
        return length


def _counting_separators(receive: Receive) -> Receive:
    """Limits a body's commas and opening brackets, which bound its values and so the cost of parsing it."""
    count = 0

    async def counted() -> Message:
        nonlocal count
        message = await receive()
        count += sum(map(message.get("body", b"").count, (b",", b"[", b"{")))
        if count > _MOST_SEPARATORS:
            # FastAPI would answer 400 for any other exception.
            raise HTTPException(413, f"The body is over the limit of {_MOST_SEPARATORS:,} commas and brackets")
        return message

    return counted


def _check_token(headers: Headers, token: str) -> None:
    scheme, _, given = headers.get("authorization", "").partition(" ")
    if not secrets.compare_digest(given.strip().encode(), token.encode()) or scheme.lower() != "bearer":
        raise Refusal(401, "The token is missing or wrong. Send the header `Authorization: Bearer TOKEN`.")


def _keep_browsers_out(headers: Headers) -> None:
    """Refuses calls from web pages, which can reach loopback directly or by pointing their own name there."""
    host = headers.get("host", "")
    name = re.fullmatch(r"(?:\[(.+)\]|([^:]+))(?::\d+)?", host)
    if not name or not is_loopback(name[1] or name[2]):
        raise Refusal(403, f"Without a token, call this service as localhost or 127.0.0.1; or set {TOKEN_VARIABLE}.")
    if headers.get("origin", f"http://{host}") != f"http://{host}":
        raise Refusal(403, "Web pages may not call this service. Use a client such as curl.")


def _check_body(headers: Headers, path: str) -> int:
    """Check the body's length and type, and return the length."""
    if "transfer-encoding" in headers:
        raise Refusal(411, "Send the body whole, with a Content-Length.")
    length = int(headers.get("content-length", 0))  # the server has checked its form
    if path == _ROUTE_WITH_IMAGES and length > _BODY_WITH_IMAGES_MIB << 20:
        raise Refusal(413, f"The body is over {_BODY_WITH_IMAGES_MIB} MiB. Send fewer or smaller images.")
    if path != _ROUTE_WITH_IMAGES and length > _BODY_MIB << 20:
        raise Refusal(413, f"The body is over this route's limit of {_BODY_MIB} MiB. Shorten recipe or overrides.")
    kind = headers.get("content-type", "" if length else "application/json")
    if kind.partition(";")[0].strip().lower() != "application/json":
        raise Refusal(415, "Send JSON, with the header `Content-Type: application/json`.")
    return length
