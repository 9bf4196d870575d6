"""Pydantic models of the library's requests and replies. Their field names are public."""

from typing import Self

from fastapi import UploadFile
from pydantic import BaseModel, Field, model_validator

from rvit_deploy.service.schemas import Moment, SearchOptions, Strict, Text


class HitOptions(SearchOptions):
    curves: bool = Field(False, description="Also give each found video's match over time.")


class Frame(Strict):
    video_id: Text
    time_seconds: float = Field(ge=0, description="As a player shows it. The nearest sampled frame is used.")


class LibrarySearch(HitOptions):
    """Give `query` or `like`."""

    query: Text | None = Field(None, description="A sentence, or a classifier's label.")
    like: Frame | None = Field(None, description="A frame of the library to look for.")

    @model_validator(mode="after")
    def _one_of_them(self) -> Self:
        if (self.query is None) == (self.like is None):
            raise ValueError("Give either query or like")
        return self


class PictureSearch(HitOptions):
    file: UploadFile = Field(description="The picture to look for.")


class Hit(Moment):
    video_id: str
    missing: bool = Field(description="The file is gone or has changed. `video` is where it was last seen.")
    playable: bool = Field(description="It has a file, a thumbnail and clips. A camera's segment has none.")
    best_seconds: float = Field(description="The moment's best frame, as for a thumbnail.")


class Curve(BaseModel):
    measure: str = Field(description="`confidence`, or `score` where that ranks.")
    start_seconds: float
    end_seconds: float
    values: list[float | None] = Field(description="The highest in each of equal steps. Null is a gap.")


class Hits(BaseModel):
    moments: list[Hit] = Field(description="Best first.")
    warnings: list[str]
    curves: dict[str, Curve] = Field(description="By video id, if they were asked for.")


class Video(BaseModel):
    video_id: str
    video: str = Field(description="Its present path, or the camera or URL that it came from.")
    missing: bool
    playable: bool
    start_seconds: float
    end_seconds: float
    start_utc: str | None


class VideoDetails(Video):
    needs_clips: bool = Field(description="A browser would show another stream of its file, or other times.")


class Videos(BaseModel):
    videos: list[Video] = Field(description="In the order of their paths.")
    total: int
