"""Error replies and exception handlers, in the JSON format that the `openai` client reads."""

import json
from collections.abc import Mapping

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from rvit_deploy.service.limits import RETRY_SECONDS
from rvit_deploy.utils import logger

CLIENT_LEFT = 499  # nginx's number for it. Only the log and the metrics see it.

_CODES = {
    400: "malformed_body",
    401: "invalid_api_key",
    403: "forbidden_host",
    404: "not_found",
    405: "method_not_allowed",
    406: "not_acceptable",
    408: "upload_stalled",
    413: "body_too_large",
    422: "invalid_request",
    429: "queue_full",
    500: "server_failed",
    503: "unavailable",
}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": str(RETRY_SECONDS)},
    503: {"Retry-After": str(RETRY_SECONDS)},
}


class Refusal(HTTPException):
    """An HTTP error. `message` goes to the client unchanged, so it must hold no server path."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        code: str | None = None,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(status, message, headers or _HEADERS.get(status))
        self.code, self.param = code or _CODES.get(status, "error"), param

    def reply(self) -> Response:
        kind = "server_error" if self.status_code >= 500 else "invalid_request_error"
        error = {"message": self.detail, "type": kind, "param": self.param, "code": self.code}
        return Response(json.dumps({"error": error}), self.status_code, self.headers, "application/json")


def server_failed() -> Refusal:
    return Refusal(500, "The server failed, through no fault of the request. Its log has the cause.")


def answer_errors(app: FastAPI) -> None:
    @app.exception_handler(HTTPException)
    async def refused(request: Request, error: HTTPException) -> Response:
        if isinstance(error, Refusal):
            return error.reply()
        if isinstance(error.__cause__, OSError):  # FastAPI takes a full disk for a malformed body
            logger.error("Cannot spool an upload: %s. Free some space, or set TMPDIR.", error.__cause__)
            return Refusal(503, "The server has no room for the upload. Try again later.").reply()
        if error.status_code == 400 and (refusal := _wrong_type(request)):
            return refusal.reply()
        return Refusal(error.status_code, error.detail, headers=error.headers).reply()

    @app.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> Response:
        if refusal := _wrong_type(request):
            return refusal.reply()
        first = error.errors()[0]
        param = next((part[:80] for part in first["loc"][1:] if isinstance(part, str)), None)
        cause = first["msg"].removeprefix("Value error, ").rstrip(".")
        if first["type"] == "extra_forbidden":
            cause = "There is no such field. /openapi.json lists them"
        elif first["type"] == "json_invalid":
            cause = f"It is not valid JSON ({first['ctx']['error']}: character {first['loc'][-1]})"
        elif first["type"] != "missing" and isinstance(value := first.get("input"), str | int | float):
            cause += f", not {value!r:.80}"
        return Refusal(422, f"{param or 'The body'}: {cause}.", param=param).reply()


def _wrong_type(request: Request) -> Refusal | None:
    """The error for a wrong Content-Type, in place of the parsers' "Too many fields" or "Field required"."""
    if request.method != "POST":
        return None
    given = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if request.scope["path"].startswith("/v1/videos/"):
        wanted, remedy = "multipart/form-data", "Send the video itself, as in: curl -F file=@talk.mp4"
    elif request.scope["path"].endswith("/image"):
        wanted, remedy = "multipart/form-data", "Send the picture itself, as in: curl -F file=@cat.jpg"
    else:
        field = "query" if request.scope["path"].startswith("/v1/library/") else "input"
        wanted, remedy = "application/json", f'Send JSON, as in: curl --json \'{{"{field}": "a cat"}}\''
    return (
        None
        if given == wanted
        else Refusal(422, f"Content-Type must be {wanted}, not {given!r:.80}. {remedy}")
    )
