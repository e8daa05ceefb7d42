"""What every request must pass before any route sees it."""

import base64
import ipaddress
import secrets
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sdcli.server.limits import MAX_BODY

Handler = Callable[[Request, Exception], Awaitable[Response]]
_OWN_NAMES = "localhost", "host.docker.internal"  # no public name server answers for these
_TOO_LARGE = f"The body is past this server's limit of {MAX_BODY >> 20} MiB."


class Guard:
    def __init__(self, app: ASGIApp, key: str | None, names: Collection[str], failed: Handler) -> None:
        """`failed` answers for all errors. Starlette would also pass them to the log, with their messages."""
        self._failed = failed
        self._app, self._key, self._names = app, key, {name.lower() for name in (*_OWN_NAMES, *names)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        received = 0

        async def capped() -> Message:
            """A body may come in chunks, with no stated length."""
            nonlocal received
            received += len((message := await receive()).get("body", b""))
            if received > MAX_BODY:
                raise HTTPException(413, _TOO_LARGE)
            return message

        try:
            if refusal := self._refusal(Headers(scope=scope)):
                raise refusal
            await self._app(scope, capped, send)
        except Exception as error:  # noqa: BLE001
            await (await self._failed(Request(scope), error))(scope, receive, send)

    def _refusal(self, headers: Headers) -> HTTPException | None:
        host, origin = headers.get("host", ""), headers.get("origin")
        if not self._is_own(host):
            return HTTPException(403, "This server does not answer to that name. Start it with --allow-host NAME.")
        if origin is not None and origin.lower().partition("://")[2] != host.lower():
            return HTTPException(403, "Web pages of other origins may not call this server.")
        if self._key is not None and not _has_key(headers.get("authorization", ""), self._key):
            challenge = {"WWW-Authenticate": 'Basic realm="sdcli", charset="UTF-8"'}
            return HTTPException(401, "The server's API key is missing or wrong.", challenge)
        if int(headers.get("content-length", 0)) > MAX_BODY:
            return HTTPException(413, _TOO_LARGE)
        return None

    def _is_own(self, host: str) -> bool:
        """A web page can point its own name at this machine, but it cannot come from one of its addresses."""
        with suppress(ValueError):
            name = urlsplit(f"//{host}").hostname or ""
            return name in self._names or bool(ipaddress.ip_address(name))
        return False


def _has_key(authorization: str, key: str) -> bool:
    """Basic may hold the key as the password, or as the whole of user:password."""
    scheme, _, token = authorization.partition(" ")
    offered = [token.strip().encode("latin-1")] if scheme.lower() == "bearer" else []
    if scheme.lower() == "basic":
        with suppress(ValueError):
            offered = [both := base64.b64decode(token), both.partition(b":")[2]]
    return any(secrets.compare_digest(each, key.encode()) for each in offered)
