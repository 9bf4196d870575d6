"""`watch`: checks the arguments, encodes the queries and prepares a stream for each source."""

import os
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from rvit_deploy.backends import MAX_LANES
from rvit_deploy.batch import Found, Paths, find_files, name_urls_apart
from rvit_deploy.encoder import Encoder
from rvit_deploy.errors import OptionError, mention
from rvit_deploy.features import Query
from rvit_deploy.grounding import MAX_SECONDS, MIN_SECONDS, WEAK, Rule, check_min_confidence
from rvit_deploy.live import Stream, is_live
from rvit_deploy.options import EncoderOptions, Fit, LiveRunOptions, SourceOptions, among, validated
from rvit_deploy.utils import Pixels, check_number, check_writable, logger
from rvit_deploy.video import Source, is_url, source_name
from rvit_deploy.watching.run import Run, Watch
from rvit_deploy.watching.source import WatchedSource
from rvit_deploy.watching.webhook import Webhook

SEGMENT_SECONDS = 60.0
MAX_DELAY_SECONDS = 0.2  # less than a stream's, since it adds to the delay of every alert
_WEEK_SECONDS = 7 * 24 * 3600


def watch(
    sources: Paths,
    query: str | Query | Iterable[str | Query] = (),
    *,
    image: Source | Pixels | Iterable[Source | Pixels] = (),
    min_confidence: float = WEAK,
    min_seconds: float = MIN_SECONDS,
    max_seconds: float = MAX_SECONDS,
    webhook: str | None = None,
    snapshots: str | os.PathLike[str] | None = None,
    output: str | os.PathLike[str] | None = None,
    segment_seconds: float | None = None,
    **options: Unpack[LiveRunOptions],
) -> Watch:
    """Watch cameras or files, and tell when each query starts and ends.

    Args:
        sources: A camera's URL, a video or a folder of videos, or several of these. `gate=rtsp://...` gives
            a camera the name that its events, files and log lines then carry.
        query: A sentence or a `Query`, or several.
        image: A picture file or an RGB array to look for, or several.
        min_confidence: What an event needs in order to start.
        min_seconds: How long a query must match before its event starts.
        max_seconds: An event ends after this long, and what it shows becomes the background.
        webhook: An HTTP or HTTPS URL, to which each event is posted as JSON.
        snapshots: A folder for each event's best frame.
        output: A folder for the features, in segments that `search` reads.
        segment_seconds: Their length. By default 60.
        **options: The arguments of `Encoder`, such as `bundle`, and the options of `Encoder.stream`.

    Returns:
        An iterator of `Event`, with `stop`, `close` and `undelivered`. It is a context manager too.

    Raises:
        OptionError: An argument is not valid, or the bundle has no calibration.
        VideoError: A picture cannot be read, or a folder holds no video. While iterating, and after the last
            event: a source could not be read.
        OutputError: A folder cannot be written. After the last event: a file could not be written.
        FeaturesError: While iterating, if a `Query` is of another model.
        BundleError, BackendError: As from `Encoder`.
    """
    texts, images = _several(query), _several(image)
    if not texts and not images:
        raise OptionError("There is nothing to look for.", f"Give {mention('query')}, or a picture.")
    least = check_number("min_seconds", min_seconds)
    most = check_number("max_seconds", max_seconds, least=max(least, 1), most=_WEEK_SECONDS)
    rule = Rule(check_min_confidence(min_confidence, []), least, most)
    if segment_seconds is None:
        segment_seconds = SEGMENT_SECONDS
    elif output is None:
        raise OptionError("segment_seconds is for writing features.", f"Add {mention('output')}.")
    check_number("segment_seconds", segment_seconds, least=0.001, most=_WEEK_SECONDS)
    receiver = None if webhook is None else Webhook(webhook)
    usual: LiveRunOptions = {"max_delay_seconds": MAX_DELAY_SECONDS}
    options = usual | validated(LiveRunOptions, options)
    found = _find(sources, live := options.get("live"))

    with ExitStack() as on_failure:
        encoder = on_failure.enter_context(Encoder(**among(EncoderOptions, options)))
        pipeline = encoder.pipeline
        settings = pipeline.settings(among(SourceOptions, options))
        settings = replace(settings, video=replace(settings.video, stills=snapshots is not None))
        new_source = partial(
            WatchedSource,
            open_stream=lambda source: Stream(pipeline, source, settings, options),
            queries=_queries(encoder, texts, images, settings.video.fit),
            rule=rule,
            snapshots=_writable(snapshots),
            output=_writable(output),
            segment_seconds=segment_seconds,
        )
        watched = [new_source(name, each, is_live(each.source, live)) for name, each in found.items()]
        if any(each.live for each in watched):
            encoder.encode_image([np.zeros((1, 1, 3), np.uint8)])  # loads the model before frames queue up
        on_failure.pop_all()
    return Watch(Run(encoder, watched, receiver))


def _several(given: object) -> list[Any]:
    is_one = isinstance(given, str | bytes | np.ndarray) or hasattr(given, "read")
    return list(given) if isinstance(given, Iterable) and not is_one else [given]


def _find(sources: Paths, live: bool | None) -> dict[str, Found]:
    """Each source once, under the name that its events carry."""
    given = _several(sources)
    if not given or not all(isinstance(each, str | os.PathLike) for each in given):
        raise OptionError("There is no source, or one is neither a path nor a URL. Give one or more.")
    if any("\0" in os.fsdecode(each) for each in given):
        raise OptionError("A source cannot hold a null character.")
    distinct: dict[str, Found] = {}
    for each in find_files(given):
        distinct.setdefault(each.source if is_url(each.source) else os.path.realpath(each.source), each)
    found = {each.source: each for each in name_urls_apart(list(distinct.values()))}
    cameras = sum(is_live(source, live) for source in found)
    if cameras + (cameras < len(found)) > MAX_LANES:
        raise OptionError(
            f"{len(found)} sources are too many: one model reads {MAX_LANES} at a time. Start several runs."
        )
    # A recorder's channels often differ only in the URL's query, which a name leaves out.
    shared, numbers, named = Counter(map(source_name, found)), Counter[str](), {}
    for place, each in enumerate(found.values(), 1):
        name = source_name(each.source)
        if shared[name] > 1:
            numbers[name] += 1
            name += f"#{numbers[name]}"
            logger.info("Source %d is called %s.", place, name)
        named[name] = each
    return named


def _queries(encoder: Encoder, texts: list[Any], images: list[Any], fit: Fit) -> list[Query]:
    made = [each for each in texts if isinstance(each, Query)]
    encoded = encoder.encode_text(each for each in texts if not isinstance(each, Query))
    sentences = {each.text: each for each in encoded}
    queries = [*sentences.values(), *made, *encoder.encode_image(images, fit=fit)]
    if not all(each.calibration for each in queries):
        raise OptionError(
            "watch needs a confidence, and this query has none, since its bundle has no calibration for it. "
            "Export the bundle again, which keeps its features valid."
        )
    return queries


def _writable(folder: str | os.PathLike[str] | None) -> Path | None:
    if folder is None:
        return None
    check_writable(Path(folder))
    return Path(folder)
