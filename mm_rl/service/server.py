"""Listening for requests."""

import os
import socket

import uvicorn

from mm_rl.errors import InputError
from mm_rl.service.agent_host import AgentHost
from mm_rl.service.api import build_app
from mm_rl.service.guard import PAGE, TOKEN_VARIABLE, check_exposure
from mm_rl.service.runs import Runs

_CLOSING_SECONDS = 5


def serve(host: str, port: int, runs: Runs, agent: AgentHost) -> None:
    """Until SIGTERM or Ctrl-C."""
    # Taken out, so that no run, reward or tool inherits it.
    token = os.environ.pop(TOKEN_VARIABLE, None)
    check_exposure(host, token)
    with _listen("127.0.0.1" if host.lower() == "localhost" else host, port) as listener, runs:
        address = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        config = uvicorn.Config(
            build_app(runs, agent, token),
            log_level="warning",
            ws="none",
            http="h11",  # it bounds the address and the headers at 64 KiB, and httptools does not
            proxy_headers=False,
            timeout_graceful_shutdown=_CLOSING_SECONDS,
        )
        print(f"Serving at {address} {'with' if token else 'without'} a token. Routes: {address}{PAGE}", flush=True)
        uvicorn.Server(config).run([listener])


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0]
        raise InputError(f"Cannot listen on {host}, port {port}: {cause}. Change --host or --port.") from None
