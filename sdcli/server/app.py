"""The HTTP application, and the process that serves it."""

import asyncio
import gc
import ipaddress
import socket
import sys
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

import uvicorn
from fastapi import FastAPI, Response
from fastapi import Request as Connection
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartParser

from sdcli import __version__
from sdcli.errors import RequestError
from sdcli.files import failing_as
from sdcli.server import commands, openai
from sdcli.server.failures import OpenaiError, WebuiError, documented, failure_of, response_for
from sdcli.server.guard import Guard
from sdcli.server.limits import MAX_BODY
from sdcli.server.resident import Resident
from sdcli.server.waiting import Service
from sdcli.server.webui import controlnet, drawing, extras, lists, options, progress
from sdcli.server.worker import Worker
from sdcli.settings.load import LoadSettings
from sdcli.settings.server import ListenSettings

_MAX_CONNECTIONS = 512
_OBJECTS_PER_COLLECTION = 2000  # fewer than in a command, since garbage here may hold a whole body
_CLOSING_SECONDS = 5  # for clients that are slow to send or to read


def create_app(service: Service, listen: ListenSettings) -> FastAPI:
    async def failed(connection: Connection, error: Exception) -> Response:
        route = getattr(connection.scope.get("route"), "path", "Refused")  # the client's own may hold anything
        failure = failure_of(error, route)
        failure = failure._replace(message=service.resident.without_paths(failure.message))
        return response_for(failure, connection.scope["path"], getattr(error, "headers", None))

    app = FastAPI(title="sdcli", version=__version__, redoc_url=None, redirect_slashes=False)
    app.state.service = service
    for part in (drawing, progress, options, lists, extras, controlnet):
        app.include_router(part.router, tags=["webui"], responses=documented(WebuiError))
    app.include_router(openai.router, tags=["OpenAI"], responses=documented(OpenaiError))
    app.include_router(commands.router, tags=["sdcli --server"], responses=documented(WebuiError))
    app.add_exception_handler(HTTPException, failed)
    app.add_exception_handler(RequestValidationError, failed)
    app.add_middleware(Guard, key=listen.api_key, names=[listen.host, *listen.allow_host], failed=failed)
    MultiPartParser.spool_max_size = MAX_BODY  # or else an uploaded picture goes to a temporary file
    return app


def listening_socket(listen: ListenSettings) -> socket.socket:
    if listen.no_auth and listen.api_key is not None:
        raise RequestError("--no-auth cannot go with --api-key or SDCLI_API_KEY.")
    with failing_as("listen on", f"{listen.host}, port {listen.port}"):
        family, *_, address = socket.getaddrinfo(listen.host or "0.0.0.0", listen.port, type=socket.SOCK_STREAM)[0]
        if not (ipaddress.ip_address(address[0]).is_loopback or listen.api_key or listen.no_auth):
            raise RequestError(
                f"Other machines can reach {address[0]}. Give the server a key with --api-key or SDCLI_API_KEY, or "
                "let them all in with --no-auth."
            )
        listener = socket.create_server(address, family=family)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # asyncio sets it only on sockets of its own making
    return listener


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, worker: Worker, on_ready: Callable[[], None]) -> None:
        super().__init__(config)
        self._worker, self._on_ready = worker, on_ready

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._on_ready()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A signal is this command's usual end, so it is not raised again."""
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._worker.stop_taking()
        await super().shutdown(sockets)


def serve(
    listen: ListenSettings,
    loading: LoadSettings,
    speed: Mapping[str, Any],
    saved: Mapping[str, Any],
    *,
    notify: Callable[[str], None],
    on_ready: Callable[[str, Resident], None],
) -> None:
    """Until SIGINT or SIGTERM. `on_ready` gets the server's URL."""
    with listening_socket(listen) as listener:
        resident = Resident(loading, speed, notify)
        _ = resident.device.backend  # a missing GPU ends the command, and does not fail each request
        worker = Worker(resident)
        try:
            config = uvicorn.Config(
                create_app(Service(resident, worker, dict(saved), resident.first), listen),
                access_log=False,  # a query may hold anything
                log_level="warning",
                lifespan="off",
                ws="none",
                proxy_headers=False,
                server_header=False,
                limit_concurrency=_MAX_CONNECTIONS,
                timeout_graceful_shutdown=_CLOSING_SECONDS,
            )
            host, port = listener.getsockname()[:2]
            url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
            sys.setswitchinterval(0.001)  # the worker gives up the GIL at each launch, and must get it back soon
            gc.freeze()  # so that a full collection is short
            gc.set_threshold(_OBJECTS_PER_COLLECTION)
            asyncio.run(_Server(config, worker, lambda: on_ready(url, resident)).serve([listener]))
        finally:
            worker.close()
