"""Pydantic models of the requests and replies. Their field names are public."""

from collections import Counter
from typing import TYPE_CHECKING, Annotated, Any, Literal

from fastapi import Form, Request, UploadFile
from pydantic import BaseModel, ConfigDict, Field, create_model, field_validator
from pydantic_core import PydanticCustomError

from rvit_deploy.grounding import PresetName
from rvit_deploy.options import SourceOptions, among, declared
from rvit_deploy.service.limits import MAX_MOMENTS, MAX_SERVED_FPS, MAX_TEXT_CHARACTERS, MAX_TEXTS, MIN_FPS
from rvit_deploy.service.refusals import Refusal

Text = Annotated[str, Field(min_length=1, max_length=MAX_TEXT_CHARACTERS)]
_REGION = r"^[0-9]{1,6}(, ?[0-9]{1,6}){3}$"


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class _Upload(Strict):
    file: UploadFile
    # A form has no tuples, and a client may ask for less than a local caller.
    fps: float | None = Field(
        None, ge=MIN_FPS, le=MAX_SERVED_FPS, description="Frames to sample each second."
    )
    region: str | None = Field(None, pattern=_REGION, description="X,Y,W,H in displayed pixels.")

    @field_validator("file", mode="before")
    @classmethod
    def _only_uploads(cls, value: object) -> object:
        if isinstance(value, str):
            raise PydanticCustomError("upload", "Send the video itself, as a part with a file name")
        return value

    def options(self) -> SourceOptions:
        region = tuple(map(int, self.region.split(","))) if self.region else None
        return among(SourceOptions, dict(self) | {"region": region})


if TYPE_CHECKING:
    VideoForm = _Upload
else:
    VideoForm = create_model(
        "VideoForm",
        __base__=_Upload,
        __doc__="A video, and the options of `rvit-deploy encode`, which have the same defaults.",
        **{
            name: (hint | None, Field(None, description=option.meaning))
            for name, (hint, option) in declared(SourceOptions).items()
            if option.served and name not in _Upload.model_fields
        },
    )


class SearchOptions(Strict):
    top: int = Field(5, ge=1, le=MAX_MOMENTS, description="The most moments to return.")
    preset: PresetName | None = None
    min_confidence: float | None = Field(None, ge=0, le=1, description="Drop the moments under it.")


class SearchForm(VideoForm, SearchOptions):
    """A video, what to look for in it, and the options of `rvit-deploy search`."""

    query: Text = Field(description="A sentence, or a classifier's label.")


class TextRequest(Strict):
    input: Text | Annotated[list[Text], Field(min_length=1, max_length=MAX_TEXTS)]
    model: str | None = Field(None, description="Ignored: a server has one model, which the reply names.")
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = Field(None, description="If given, it must be the model's own.")
    user: str | None = Field(None, description="Ignored.")

    @field_validator("input", mode="wrap")
    @classmethod
    def _one_message(cls, value: object, validate: Any) -> Any:
        try:
            return validate(value)
        except ValueError:
            raise PydanticCustomError(
                "texts",
                f"Give a string or a list of 1 to {MAX_TEXTS} strings (no token ids), "
                f"each of 1 to {MAX_TEXT_CHARACTERS} characters",
            ) from None


class VideoEmbeddings(BaseModel):
    """The keys of a feature file."""

    features: list[list[float]]
    times_seconds: list[float]
    kinds: list[str]
    metadata: dict[str, Any]


class Moment(BaseModel):
    query: str
    video: str
    start_seconds: float
    end_seconds: float
    score: float
    confidence: float | None = Field(description="From 0 to 1. Null from a bundle of format 1.")
    start_utc: str | None = Field(description="For a camera's recording.")
    end_utc: str | None


class Moments(BaseModel):
    moments: list[Moment] = Field(description="Best first.")
    warnings: list[str]


class Embedding(BaseModel):
    object: Literal["embedding"] = "embedding"
    index: int
    embedding: list[float] | str = Field(description="Numbers, or base64 of little-endian float32.")


class Usage(BaseModel):
    prompt_tokens: int
    total_tokens: int


class TextEmbeddings(BaseModel):
    object: Literal["list"] = "list"
    data: list[Embedding]
    model: str
    usage: Usage
    fingerprint: str = Field(description="Vectors compare only with features of the same fingerprint.")
    warnings: list[str]


class Live(BaseModel):
    status: Literal["live"] = "live"


class Ready(BaseModel):
    status: Literal["ready"] = "ready"


class Error(BaseModel):
    message: str
    type: Literal["invalid_request_error", "server_error"]
    param: str | None
    code: str


class ErrorReply(BaseModel):
    error: Error


Responses = dict[int | str, dict[str, Any]]

MULTIPART = Form(media_type="multipart/form-data")
WORK_ERRORS = (400, 401, 408, 413, 422, 429, 500, 503)


def errors(*statuses: int) -> Responses:
    return {status: {"model": ErrorReply} for status in statuses}


async def refuse_ignored_options(request: Request) -> None:
    """Reject query parameters and repeated form fields, which FastAPI would silently ignore."""
    for name in request.query_params:
        raise Refusal(422, f"{name!r:.80} is in the URL. Send options as form fields.", param=name[:80])
    for name, count in Counter(name for name, _ in (await request.form()).multi_items()).items():
        if count > 1:
            raise Refusal(422, f"{name!r:.80} is given {count} times. Give it once.", param=name[:80])
