"""rvit-deploy remove"""

import os
import sys
from pathlib import Path

import click

from rvit_deploy.cli._filters import folder_flag, tag_flag
from rvit_deploy.cli._options import PATH
from rvit_deploy.errors import OptionError
from rvit_deploy.library import Filter, LibraryReader, LibraryWriter, check_marker
from rvit_deploy.utils import logger
from rvit_deploy.video import source_name


@click.command("remove")
@click.argument("library", type=PATH)
@click.argument("videos", metavar="VIDEO_OR_ID...", nargs=-1)
@tag_flag("Every video that has this tag. May be repeated.")
@folder_flag
def command(library: Path, videos: tuple[str, ...], tags: dict[str, str], folder: str | None) -> None:
    """Delete videos from a library, with their features, tags and paths. Their own files stay.

    It prints the id and the path of each. With --tag or --folder, only the videos that pass are removed.
    Here --folder is always a path, and spares a video that has a copy elsewhere.
    """
    if not (videos or tags or folder):
        raise OptionError("There is nothing to remove. Name videos or their ids, or give --tag or --folder.")
    check_marker(library)
    catalog, ids, unknown = LibraryReader(library).catalog, [], []
    for video in videos:
        entries = catalog.tracks(video) or catalog.by_path(Path(video))
        ids += [entry.id for entry in entries]
        unknown += [video] * (not entries)
    folder = folder and str(Path(folder).absolute())  # a mere name could be that of another's folder too
    chosen = catalog.entries(where=Filter.of(tags=tags, folder=folder, video_ids=ids if videos else None))
    doomed, prefixes = [], catalog.places.prefixes(folder, names_only=False) if folder else None
    for entry in chosen:
        if prefixes and (copy := catalog.places.copy_outside(entry.place, prefixes)):
            logger.warning("%s is kept, since it is also %s.", entry.id, source_name(copy))
        else:
            doomed.append(entry.id)
    removed = LibraryWriter(library).remove(list(dict.fromkeys(doomed)))
    for entry in removed:
        shown = entry.id if entry.id.isprintable() else repr(entry.id)
        click.echo(f"{shown}\t{source_name(entry.path)}")
    logger.info("%d removed.", len(removed))
    for video in unknown:
        hint = " For a folder's videos, use --folder." if os.path.isdir(video) else ""  # noqa: PTH112
        logger.error("The library has no video with the id or the path %.200r.%s", video, hint)
    sys.exit(int(bool(unknown)))
