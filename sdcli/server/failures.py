"""Failures as each API words them, and as the log may."""

import json
import logging
import traceback
from collections.abc import Mapping
from typing import Any, NamedTuple

from fastapi import Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from sdcli.errors import OUT_OF_MEMORY, Cancelled, NumericError, RequestError
from sdcli.kernels.errors import DeviceError, Error, MemoryShortage
from sdcli.server.orders import Closing, QueueFull

log = logging.getLogger("sdcli.server")


class Unsupported(RequestError):
    """A field that would change the picture. The message names it, and quotes nothing that the client sent."""


_STATUS = {Cancelled: 409, QueueFull: 429, NumericError: 500, DeviceError: 500, Closing: 503, MemoryShortage: 507}
_FIT_TO_LOG = Unsupported, HTTPException, MemoryError, *_STATUS  # any other message may quote a prompt


class WebuiError(BaseModel):
    error: str
    detail: str
    body: str
    errors: str


class _Cause(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class OpenaiError(BaseModel):
    error: _Cause


def documented(model: type[BaseModel]) -> dict[int | str, dict[str, Any]]:
    return {status: {"model": model, "description": "What went wrong"} for status in ("4XX", "5XX")}


class Failure(NamedTuple):
    status: int
    kind: str
    message: str


def failure_of(error: BaseException, route: str) -> Failure:
    """Logs it too, since some front ends hide the message from their users."""
    kind = "RequestError" if isinstance(error, RequestError | RequestValidationError) else type(error).__name__
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    elif isinstance(error, RequestValidationError):  # its own text would echo the body, which may hold a password
        faults = (
            f"{'.'.join(map(str, each['loc'][1:] or each['loc']))[:80]}: {each['msg']}" for each in error.errors()[:5]
        )
        status, message = 422, "; ".join(faults)
    elif isinstance(error, MemoryError):
        status, message = 507, OUT_OF_MEMORY
    elif isinstance(error, Error):
        status, message = next((code for each, code in _STATUS.items() if isinstance(error, each)), 422), str(error)
    else:
        status, message = 500, f"sdcli failed with {kind}. That is a bug, and the server's log shows where."
        log.error("".join(traceback.format_tb(error.__traceback__)).rstrip())
    if status != 404:  # front ends probe for other servers' routes
        told = message if isinstance(error, _FIT_TO_LOG) else f"{kind}, which the client was told of"
        log.warning("%s: %s", route, told)
    return Failure(status, kind, message)


def response_for(failure: Failure, path: str, headers: Mapping[str, str] | None = None) -> Response:
    (status, kind, message), headers = failure, dict(headers or {})
    if status == 429:
        headers["Retry-After"] = "1"
    if not path.startswith("/v1/"):
        return json_response({"error": kind, "detail": message, "body": "", "errors": message}, status, headers)
    if status != 429:  # OpenAI's client would draw it twice more
        headers["x-should-retry"] = "false"
    cause = {"message": message, "type": "invalid_request_error" if status < 500 else "server_error", "param": None}
    return json_response({"error": cause | {"code": kind}}, 400 if status == 422 else status, headers)


def json_response(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """In ASCII, so that no text can fail to encode."""
    return Response(json.dumps(value), status, headers, "application/json")
