"""Error replies and exception handlers, in the JSON format that the `openai` client reads."""

import json
from collections import Counter
from collections.abc import Callable, Iterable

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from rvit_deploy.errors import FeaturesError, OptionError, RvitError, VideoError
from rvit_deploy.service.schemas import UPLOAD_ADVICE, Addition, LibrarySearch, SearchForm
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
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "2"}, 503: {"Retry-After": "2"}}


class Refusal(HTTPException):
    """An HTTP error. `message` goes to the client unchanged, so it must hold no server path."""

    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(status, message, _HEADERS.get(status))
        self.code, self.param = code or _CODES.get(status, "error"), param

    def reply(self) -> Response:
        kind = "server_error" if self.status_code >= 500 else "invalid_request_error"
        error = {"message": self.detail, "type": kind, "param": self.param, "code": self.code}
        return Response(json.dumps({"error": error}), self.status_code, self.headers, "application/json")


def server_failed() -> Refusal:
    return Refusal(500, "The server failed, through no fault of the request. Its log has the cause.")


async def _refuse_ignored_options(request: Request) -> None:
    """Reject query parameters and repeated form fields, which FastAPI would silently ignore."""
    for name in request.query_params:
        raise Refusal(422, f"{name!r:.80} is in the URL. Send options as form fields.", param=name[:80])
    _refuse_repeats((await request.form()).multi_items())


async def _refuse_repeated_parameters(request: Request) -> None:
    _refuse_repeats(request.query_params.multi_items())


def _refuse_repeats(pairs: Iterable[tuple[str, object]]) -> None:
    for name, count in Counter(name for name, _ in pairs).items():
        if count > 1:
            raise Refusal(422, f"{name!r:.80} is given {count} times. Give it once.", param=name[:80])


FORM_CHECKS, URL_CHECKS = [Depends(_refuse_ignored_options)], [Depends(_refuse_repeated_parameters)]


def answer_errors(app: FastAPI, *, recheck: Callable[[], None]) -> None:
    """`recheck` repeats the self-check, since a GPU that has faulted stays so until the process ends."""

    @app.exception_handler(RvitError)
    def failed(request: Request, error: RvitError) -> Response:
        if isinstance(error, VideoError):
            return Refusal(422, _for_client(error), code="unreadable_video", param="file").reply()
        if isinstance(error, OptionError):
            return Refusal(422, _for_client(error)).reply()
        logger.error("%s", error)  # its message may hold server paths
        if not isinstance(error, FeaturesError):  # which is the library's fault
            recheck()
        return server_failed().reply()

    @app.exception_handler(HTTPException)
    async def refused(request: Request, error: HTTPException) -> Response:
        if isinstance(error, Refusal):
            return error.reply()
        if error.status_code == 304:
            return Response(None, 304, error.headers)
        if isinstance(error.__cause__, OSError):  # FastAPI takes a full disk for a malformed body
            logger.error("Cannot spool an upload: %s. Free some space, or set TMPDIR.", error.__cause__)
            return Refusal(503, "The server has no room for the upload. Try again later.").reply()
        if error.status_code == 400 and (refusal := _wrong_type(request)):
            return refusal.reply()
        reply = Refusal(error.status_code, error.detail).reply()
        reply.headers.update(error.headers or {})
        return reply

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


def _for_client(error: RvitError) -> str:
    """Word an error in terms of form fields. A remedy that needs any other option is left out."""
    if error.option not in (
        None,
        *SearchForm.model_fields,
        *Addition.model_fields,
        *LibrarySearch.model_fields,
    ):
        return error.cause
    return error.worded(lambda option, value: f"{option} {value or ''}".strip())


def _wrong_type(request: Request) -> Refusal | None:
    """The error for a wrong Content-Type, in place of the parsers' "Too many fields" or "Field required"."""
    body = getattr(request.scope.get("route"), "body_field", None)
    given = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if body is None or given == (wanted := body.field_info.media_type):
        return None
    remedy = "Send JSON, as curl --json does." if "json" in wanted else f"{UPLOAD_ADVICE}."
    return Refusal(422, f"Content-Type must be {wanted}, not {given!r:.80}. {remedy}")
