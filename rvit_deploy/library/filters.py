"""Which videos a search or a list covers, and the checks on the ids, tags and times that callers give."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Self, TypeAlias

from rvit_deploy.errors import OptionError, mention

Time: TypeAlias = str | datetime
Ids: TypeAlias = str | Iterable[str]


@dataclass(frozen=True)
class Filter:
    """A video must pass every part that is given. `of` makes one from a caller's arguments.

    Attributes:
        after, before: As `utc_of` writes them, so that they sort as text.
        names_only: Whether `folder` is only one within an indexed folder, and never a path of this machine.
    """

    tags: Mapping[str, str] = field(default_factory=dict)
    video_ids: list[str] | None = None
    folder: str | None = None
    after: str | None = None
    before: str | None = None
    names_only: bool = False

    @classmethod
    def of(
        cls,
        *,
        tags: Mapping[str, str] | None = None,
        video_ids: Ids | None = None,
        folder: str | os.PathLike[str] | None = None,
        after: Time | None = None,
        before: Time | None = None,
        names_only: bool = False,
    ) -> Self:
        return cls(
            checked_tags(tags),
            None if video_ids is None else checked_ids(video_ids),
            None if folder is None else _checked_folder(folder),
            utc_of("after", after),
            utc_of("before", before),
            names_only,
        )


EVERYTHING = Filter()


def checked_id(video_id: object, name: str = "video_id") -> str:
    if not isinstance(video_id, str) or not video_id:
        raise OptionError(
            f"{mention(name)} cannot be {video_id!r:.80}.", "An id is a text that is not empty."
        )
    return video_id


def checked_ids(video_ids: object) -> list[str]:
    """One string counts as a list of one."""
    several = isinstance(video_ids, Iterable) and not isinstance(video_ids, str | bytes)
    given = video_ids if several and isinstance(video_ids, Iterable) else [video_ids]
    return list(dict.fromkeys(checked_id(each, "video_ids") for each in given))


def checked_tags(tags: object) -> dict[str, str]:
    if tags is None:
        return {}
    if isinstance(tags, Mapping) and all(
        key and isinstance(key, str) and isinstance(value, str) for key, value in tags.items()
    ):
        return dict(tags)
    remedy = "Map texts to texts, with no empty key."
    raise OptionError(f"{mention('tags')} cannot be {tags!r:.80}.", remedy)


def utc_of(name: str, value: object) -> str | None:
    """A time as ISO 8601 in UTC. A text with no offset is in UTC already."""
    if value is None:
        return None
    try:
        time = datetime.fromisoformat(value) if isinstance(value, str) else value
        if isinstance(time, datetime) and (time.tzinfo or isinstance(value, str)):
            return time.replace(tzinfo=time.tzinfo or UTC).astimezone(UTC).isoformat(timespec="microseconds")
    except (OverflowError, ValueError):
        pass
    remedy = "Give an ISO 8601 time such as 2030-01-31T18:00:00Z, or a datetime with a time zone."
    raise OptionError(f"{mention(name)} cannot be {value!r:.80}.", remedy)


def _checked_folder(folder: object) -> str:
    try:
        if isinstance(folder, str | os.PathLike) and (path := os.fsencode(folder)) and b"\0" not in path:
            return os.fsdecode(path)
    except UnicodeError:
        pass
    raise OptionError(f"{mention('folder')} cannot be {folder!r:.80}.", "Give a folder's path.")
