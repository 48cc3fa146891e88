"""The server and its routes. Each route is a public promise, and its docstring is its entry on the OpenAPI page."""

import asyncio
import contextlib
import json
import os
import socket
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Annotated, Any

import jinja2
import uvicorn
from fastapi import APIRouter, Depends, FastAPI, Query, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, Response
from fastapi.security import HTTPBearer
from markupsafe import Markup, escape
from starlette.exceptions import HTTPException

from mm_rl.config.limits import check_overrides
from mm_rl.errors import InputError, RunError
from mm_rl.service.agent import AgentHost
from mm_rl.service.guard import PAGE, SCHEMA, TOKEN_VARIABLE, Guard, Refusal, check_exposure
from mm_rl.service.runs import Runs
from mm_rl.service.shapes import Answer, NewRun, Problem, Question, Run, RunList, RunLog, RunMetrics

_CLOSING_SECONDS = 5


def serve(host: str, port: int, runs: Runs, agent: AgentHost) -> None:
    """Serve until SIGTERM or Ctrl-C."""
    # Taken out, so that no run, reward or tool inherits it.
    token = os.environ.pop(TOKEN_VARIABLE, None)
    check_exposure(host, token)
    with _listen("127.0.0.1" if host.lower() == "localhost" else host, port) as listener, runs:
        address = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        config = uvicorn.Config(
            build_app(runs, agent, token),
            log_level="warning",
            ws="none",
            http="h11",  # it limits the address and the headers at 64 KiB, and httptools does not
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


def build_app(runs: Runs, agent: AgentHost, token: str | None) -> FastAPI:
    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        await asyncio.to_thread(agent.close)
        if active := runs.active():
            print(f"Still running: {', '.join(active)}. Serve the same folder again to reach them.", flush=True)

    # FastAPI's own pages load their scripts from another host.
    app = FastAPI(title="mm_rl", version="1", openapi_url=SCHEMA, docs_url=None, redoc_url=None, lifespan=lifespan)
    app.add_middleware(Guard, token=token)
    for kind in (Refusal, InputError, RunError, OSError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _problem)
    app.include_router(
        _routes(runs, agent),
        prefix="/v1",
        # It only tells the schema: the guard does the checking.
        dependencies=[Depends(HTTPBearer(auto_error=False))] if token else [],
        responses={"default": {"model": Problem, "description": "Any failure"}},
        generate_unique_id_function=lambda route: route.name,
    )

    @app.get(PAGE, include_in_schema=False)
    def page() -> HTMLResponse:
        policy = {"Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'"}
        return HTMLResponse(render_page(app.openapi()), headers=policy)

    return app


def _routes(runs: Runs, agent: AgentHost) -> APIRouter:
    router = APIRouter()

    @router.post("/runs", status_code=201)
    def start_run(body: NewRun) -> Run:
        """Check a recipe and start training. A fault in its model or data shows later, as a failed run."""
        return runs.start(body.recipe, body.overrides)

    @router.get("/runs")
    def list_runs() -> RunList:
        """Every run that was started in the service's folder."""
        return RunList(runs=runs.describe_all())

    @router.get("/runs/{id}")
    def get_run(id: str) -> Run:
        """A run's state."""
        return runs.describe(id)

    @router.get("/runs/{id}/metrics")
    def get_metrics(
        id: str, after: Annotated[int, Query(description="Only iterations after this one")] = -1
    ) -> RunMetrics:
        """A run's metrics, by iteration."""
        return RunMetrics(metrics=[line for line in runs.metrics(id) if line["iteration"] > after])

    @router.get("/runs/{id}/log")
    def get_log(id: str, lines: Annotated[int, Query(ge=1, le=10_000, description="How many")] = 100) -> RunLog:
        """The last lines that a run printed."""
        return RunLog(lines=runs.log(id, lines))

    @router.post("/runs/{id}/pause")
    def pause_run(id: str) -> Run:
        """Save the last whole iteration and free the devices. The run is pausing until that is done."""
        return runs.pause(id)

    @router.post("/runs/{id}/resume")
    def resume_run(id: str) -> Run:
        """Go on from the newest checkpoint of a paused or failed run."""
        return runs.resume(id)

    @router.post("/runs/{id}/cancel")
    def cancel_run(id: str) -> Run:
        """Stop a run for good. Its folder stays."""
        return runs.cancel(id)

    @router.post("/agent/invoke")
    async def invoke_agent(body: Question) -> Answer:
        """Play one episode, with the recipe's tools. The first call starts an engine, which stays for the next."""
        check_overrides(body.overrides)  # now, and not after the calls that came first
        return Answer(**await asyncio.wrap_future(agent.invoke(body.model_dump())))

    @router.delete("/agent", status_code=204)
    async def release_agent() -> None:
        """Stop the agent's engine and free its devices."""
        await asyncio.wrap_future(agent.release())

    return router


def _problem(_: Request, error: Exception) -> Response:
    headers = None
    match error:
        case Refusal():
            status, text = error.status, str(error)
        case InputError():
            status, text = 422, str(error)
        case RequestValidationError():
            status, text = 422, " ".join(map(_fault, error.errors()[:5]))
        case HTTPException():
            status, text, headers = error.status_code, f"{error.detail}. {PAGE} describes the routes.", error.headers
        case RunError() | OSError():
            status, text = 500, str(error)
        case _:
            status, text = 500, f"The service failed with {type(error).__name__}. See its output."
    # As ASCII, since the text may quote a request's half of a surrogate pair.
    return Response(json.dumps({"error": text}), status, headers, "application/json")


def _fault(fault: dict[str, Any]) -> str:
    return f"{'.'.join(map(str, fault['loc']))[:200]}: {fault['msg'].removeprefix('Value error, ')}."


def render_page(schema: dict[str, Any]) -> str:
    """The OpenAPI schema as a page without scripts, which works where there is no internet."""
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"kind": _kind, "prose": _prose}
    return environment.from_string(Path(__file__).with_name("page.html.jinja").read_text()).render(api=schema)


def _kind(schema: dict[str, Any]) -> Markup:
    if "$ref" in schema:
        return Markup('<a href="#{0}">{0}</a>').format(schema["$ref"].rpartition("/")[2])
    if "anyOf" in schema:
        return Markup(" or ").join(map(_kind, schema["anyOf"]))
    if "items" in schema:
        return Markup("list of ") + _kind(schema["items"])
    return escape(", ".join(f'"{value}"' for value in schema.get("enum", ())) or schema.get("type", "any"))


def _prose(text: str) -> Markup:
    parts = enumerate(text.split("`"))
    return Markup().join(Markup("<code>{}</code>").format(part) if index % 2 else part for index, part in parts)
