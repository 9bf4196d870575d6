"""Finds the entries of a library whose videos are gone, or have grown into longer recordings."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from rvit_deploy.encoder import Encoder
from rvit_deploy.errors import FeaturesError
from rvit_deploy.features import USUAL_DISTANCE, Features, unrelated_distance
from rvit_deploy.library.records import Entry
from rvit_deploy.library.writer import LibraryWriter
from rvit_deploy.utils import logger
from rvit_deploy.video import source_name

# As shares of the distance between unrelated pictures: two encodings of one frame, and of one video's rows.
_SAME_FRAME, _SAME_VIDEO = 0.03, 0.1


def prune(library: LibraryWriter, encoder: Encoder, *, removes_gone: bool) -> list[str]:
    """Returns notes for a run's summary.

    With no video file, as a camera's, an entry lasts as long as the feature file that was imported.
    """
    catalog = library.catalog
    catalog.forget_strays()
    absent = [each for each in catalog.entries() if not each.added and not catalog.places.refresh(each)]
    grown = library.remove(
        [each.id for each in absent if _has_grown(each, library, encoder)], unless_added=True
    )
    absent = [each for each in absent if catalog.by_id(each.id)]
    gone = list(catalog.places.surely_gone(absent))
    if removes_gone:
        for entry in library.remove([each.id for each in gone], unless_added=True):
            logger.info("Pruned %s.", source_name(entry.path))
    library.index_waiting()
    away = {each.key for each in absent if each.from_file or each.imported} - {each.key for each in gone}
    counts = {
        "replaced by a longer recording": len(grown),
        "pruned" if removes_gone else "gone, and kept until pruned": len(gone),
        "out of reach, and kept. If they are gone for good, rvit-deploy remove deletes them": len(away),
    }
    return [f"{count} {what}" for what, count in counts.items() if count]


def _has_grown(old: Entry, library: LibraryWriter, encoder: Encoder) -> bool:
    """Whether its path now holds a longer video that begins with it. That one takes over its tags."""
    stored = encoder.pipeline.queries.stored
    distance = unrelated_distance(stored["pictures"]) if stored else USUAL_DISTANCE
    for new in library.catalog.by_path(Path(old.path)) if old.from_file else ():
        if new.added or new.video_stream != old.video_stream or new.end_seconds < old.end_seconds:
            continue
        with suppress(FeaturesError):
            if library.catalog.places.locate(new.place):
                shorter, longer = (next(library.pieces(each, None)) for each in (old, new))
                if _continues(shorter, longer, distance):
                    library.retag(new, old.tags | new.tags)
                    return True
    return False


def _continues(old: Features, new: Features, distance: float) -> bool:
    """By their rows and not their bytes, since a recorder rewrites a file's header as it goes."""
    sizes = [(each.metadata.get("source_file") or {}).get("size_bytes", 0) for each in (old, new)]
    times = old.times_seconds[: max(len(old) - 1, 1)]  # its last frame may have been half written
    _, ours, theirs = np.intersect1d(times.round(3), new.times_seconds.round(3), return_indices=True)
    apart = (1 - np.vecdot(old.features[ours], new.features[theirs])) / distance
    full = (old.kinds[ours] == "I") & (new.kinds[theirs] == "I")
    return bool(
        sizes[0] < sizes[1] and full.any() and apart[full].max() < _SAME_FRAME and apart.mean() < _SAME_VIDEO
    )
