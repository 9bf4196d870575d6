"""Pydantic models of the requests and replies. Their field names are public."""

from typing import TYPE_CHECKING, Annotated, Any, Final, Literal, Self

from fastapi import Form, UploadFile
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    TypeAdapter,
    create_model,
    field_validator,
    model_validator,
)
from pydantic.dataclasses import dataclass
from pydantic_core import PydanticCustomError

from rvit_deploy import grounding
from rvit_deploy.library import LibraryVideo
from rvit_deploy.options import SourceOptions, among, declared

MIN_FPS, MAX_SERVED_FPS = 0.001, 60
MAX_MOMENTS, MAX_OFFSET, MAX_LISTED_VIDEOS = 1000, 100_000, 1000
MAX_TEXTS, MAX_TEXT_CHARACTERS = 256, 2000

Text = Annotated[str, Field(min_length=1, max_length=MAX_TEXT_CHARACTERS)]
Stream = Annotated[int | None, Field(ge=0, description="Which film of a file that has several.")]
_TAGS, _IDS = '{"tenant": "acme"}', '["a", "b"]'
UPLOAD_ADVICE: Final = "Send the file itself, as in: curl -F file=@NAME"
_REGION = r"^[0-9]{1,6}(, ?[0-9]{1,6}){3}$"


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class _Upload(Strict):
    file: UploadFile

    @field_validator("file", mode="before")
    @classmethod
    def _only_uploads(cls, value: object) -> object:
        if isinstance(value, str):
            raise PydanticCustomError("upload", UPLOAD_ADVICE)
        return value


class _Video(_Upload):
    # A form has no tuples, and a client may ask for less than a local caller.
    fps: float | None = Field(None, ge=MIN_FPS, le=MAX_SERVED_FPS, description="Frames sampled a second.")
    region: str | None = Field(None, pattern=_REGION, description="X,Y,W,H in displayed pixels.")

    def options(self) -> SourceOptions:
        region = tuple(map(int, self.region.split(","))) if self.region else None
        return among(SourceOptions, dict(self) | {"region": region})


if TYPE_CHECKING:
    VideoForm = _Video
else:
    VideoForm = create_model(
        "VideoForm",
        __base__=_Video,
        __doc__="A video, and the options of `rvit-deploy encode`, which have the same defaults.",
        **{
            name: (hint | None, Field(None, description=option.meaning))
            for name, (hint, option) in declared(SourceOptions).items()
            if option.served and name not in _Video.model_fields
        },
    )


class SearchOptions(Strict):
    top: int = Field(5, ge=1, le=MAX_MOMENTS, description="The most moments to return.")
    preset: grounding.PresetName | None = None
    min_confidence: float | None = Field(None, ge=0, le=1, description="Drop the moments under it.")

    def rule(self) -> dict[str, Any]:
        return self.model_dump(include=set(SearchOptions.model_fields))


class SearchForm(VideoForm, SearchOptions):
    """A video, what to look for in it, and the options of `rvit-deploy search`."""

    query: Text = Field(description="A sentence, or a classifier's label.")


class TextRequest(Strict):
    model_config = ConfigDict(json_schema_extra={"examples": [{"input": "a dog runs"}]})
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


def _json_of(kind: type, example: str) -> AfterValidator:
    """A form and a URL have only text, so their tags and ids are written as JSON."""
    adapter = TypeAdapter[object](kind)

    def parse(text: str) -> object:
        try:
            return adapter.validate_json(text)
        except ValueError:
            raise PydanticCustomError("json", "Give JSON such as {example}", {"example": example}) from None

    return AfterValidator(parse)


_TagsText = Annotated[str, _json_of(dict[str, str], _TAGS), Field(description=f"As JSON: `{_TAGS}`.")]
_IdsText = Annotated[str, _json_of(list[str], _IDS), Field(description=f"As JSON: `{_IDS}`.")]


class Filters(Strict):
    """A video must pass each one that is given."""

    folder: Text | None = Field(None, description="One within the folder that was indexed.")
    name: Text | None = Field(None, description="A part of the video's name, in either case.")
    after: Text | None = Field(None, description="Recorded at this time or later, in ISO 8601.")
    before: Text | None = Field(None, description="Recorded earlier than this.")


class _TextFilters(Filters):
    tags: _TagsText | None = None
    video_ids: _IdsText | None = None


class Listing(_TextFilters):
    offset: int = Field(0, ge=0, le=1 << 40)
    limit: int = Field(100, ge=1, le=MAX_LISTED_VIDEOS)


class Addition(_Upload):
    tags: _TagsText | None = None
    recorded_utc: Text | None = Field(None, description="In ISO 8601. By default its container's time.")


class HitOptions(SearchOptions, Filters):
    offset: int = Field(0, ge=0, le=MAX_OFFSET, description="How many of the best to leave out.")
    curves: bool = Field(False, description="Also give each found video's match over time.")


class Frame(Strict):
    video_id: str = Field(min_length=1)
    video_stream: Stream = None
    time_seconds: float = Field(ge=0, description="As a player shows it. The nearest sampled frame is used.")


class LibrarySearch(HitOptions):
    """Give `query` or `like`."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"query": "a dog runs", "top": 5}]})
    query: Text | None = Field(None, description="A sentence, or a classifier's label.")
    like: Frame | None = Field(None, description="A frame of the library to look for.")
    tags: dict[str, str] | None = Field(None, description="A video must have all of them.")
    video_ids: list[str] | None = None

    @model_validator(mode="after")
    def _one_of_them(self) -> Self:
        if (self.query is None) == (self.like is None):
            raise ValueError("Give either query or like")
        return self


class PictureSearch(_TextFilters, HitOptions):
    file: UploadFile = Field(description="The picture to look for.")


class VideoEmbeddings(BaseModel):
    """The keys of a feature file."""

    features: list[list[float]]
    times_seconds: list[float]
    kinds: list[str]
    metadata: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Moment(grounding.Moment):
    """A span that matches. `confidence` is from 0 to 1, and only a camera's recording has UTC times."""

    __pydantic_config__ = ConfigDict(json_schema_serialization_defaults_required=True)
    query: str


class Moments(BaseModel):
    moments: list[Moment] = Field(description="Best first.")
    warnings: list[str]


@dataclass(frozen=True, kw_only=True)
class Hit(Moment):
    """`video` and `name` are both its name within the folder that was indexed."""

    video_id: str
    name: str
    tags: dict[str, str]
    recorded_utc: str | None
    video_stream: int | None
    missing: bool = Field(description="The file is gone or has changed.")
    playable: bool = Field(description="It has a file, a thumbnail and clips. A camera's segment has none.")
    best_seconds: float = Field(description="The moment's best frame, as for a thumbnail.")


class Curve(BaseModel):
    measure: str = Field(description="`confidence`, or `score` where that ranks.")
    start_seconds: float
    end_seconds: float
    values: list[float | None] = Field(description="The highest in each of equal steps. Null is a gap.")

    @classmethod
    def of(cls, curve: grounding.Curve) -> Self:
        return cls.model_validate(vars(curve) | {"values": curve.points()})


class Hits(BaseModel):
    moments: list[Hit] = Field(description="Best first.")
    warnings: list[str]
    curves: dict[str, Curve] = Field(description="If asked for. By id, or `ID#STREAM` for a later film.")


@dataclass(frozen=True, kw_only=True)
class VideoDetails(LibraryVideo):
    """A video of the list.

    It `needs_clips` if a browser would show another stream or other times, or lose the sound. Then play its
    playlist, which begins at `offset_seconds`.
    """

    needs_clips: bool
    offset_seconds: float


class Videos(BaseModel):
    videos: list[LibraryVideo] = Field(description="In the order of their names.")
    total: int


class Choices(BaseModel):
    """Each list has at most the first 1,000."""

    folders: list[str]
    tags: dict[str, list[str]]


class Added(BaseModel):
    video_id: str
    warnings: list[str]


class Removed(BaseModel):
    removed: list[str] = Field(description="The ids.")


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


class Health(BaseModel):
    status: Literal["live", "ready"]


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


def content(*kinds: str) -> Responses:
    return {200: {"content": {kind: {} for kind in kinds}}}
