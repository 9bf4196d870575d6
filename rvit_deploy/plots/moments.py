"""Confidence or similarity over time, with the moments and thumbnails, after the paper's Figure 11."""

from itertools import islice, takewhile
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes

from rvit_deploy.errors import RvitError, VideoError
from rvit_deploy.grounding import (
    PLOTTED_VIDEOS,
    WEAK,
    Answer,
    Grounded,
    Similarity,
    is_weak,
    merit,
    threshold,
)
from rvit_deploy.plots.figure import saved_figure
from rvit_deploy.utils import Pixels, logger
from rvit_deploy.video import VideoOptions, VideoReader, describe_source_file

_THUMBNAILS = 12
_THUMBNAIL_PIXELS = 96
_MOST_CURVES = 60
_MOST_MOMENTS = 50  # on one curve
_LONGEST_QUERY = 90
_WIDTH_INCHES, _STRIP_INCHES, _CURVE_INCHES, _LEGEND_INCHES = 10, 1.0, 1.35, 0.6
_SIDE_INCHES, _TITLE_INCHES, _TICKS_INCHES = 0.55, 0.27, 0.25


def plot_moments(answers: list[Answer], path: Path) -> None:
    """For each of the best videos, a strip of thumbnails and under it one curve for each query."""
    shown = _choose_curves(answers)
    strips = {at: _thumbnails(answers[0].videos[at].similarity) for at in islice(shown, PLOTTED_VIDEOS)}
    curves = [answer.videos[video].similarity.cosines for video in shown for answer in shown[video]]
    cosines = float(min(map(np.min, curves))) - 0.01, float(max(map(np.max, curves))) + 0.01
    height = _STRIP_INCHES * sum(map(bool, strips.values())) + _CURVE_INCHES * len(curves) + _LEGEND_INCHES
    with saved_figure(path, _WIDTH_INCHES, height) as figure:
        figure.set_layout_engine("none")  # its solver takes minutes over many rows
        top, side = height, _SIDE_INCHES / _WIDTH_INCHES

        def add_row(inches: float, above: float, below: float) -> Axes:
            nonlocal top
            top -= inches
            box = side, (top + below) / height, 1 - 1.4 * side, (inches - above - below) / height
            return figure.add_axes(box)

        for video, its_answers in shown.items():
            if strip := strips.get(video):
                axes = add_row(_STRIP_INCHES, 0.1, 0)
                axes.imshow(np.hstack(strip), aspect="auto")
                axes.set_axis_off()
            for answer in its_answers:
                axes = add_row(_CURVE_INCHES, _TITLE_INCHES, _TICKS_INCHES)
                _draw_curve(axes, answer, answer.videos[video], cosines)
        axes.set_xlabel("seconds")
        figure.legend(*axes.get_legend_handles_labels(), loc="lower center", ncols=4, frameon=False)


def _choose_curves(answers: list[Answer]) -> dict[int, list[Answer]]:
    """The queries to draw for each video's place: all of them, or if that is too many, each in its best."""
    if len(answers) > _MOST_CURVES:
        logger.warning("The plot shows the first %d of the %d queries.", _MOST_CURVES, len(answers))
        answers = answers[:_MOST_CURVES]
    if len(answers) * min(len(answers[0].videos), PLOTTED_VIDEOS) <= _MOST_CURVES:
        return dict.fromkeys(_best_videos(answers), answers)
    logger.info("The plot shows each query in its best video only, since there are %d.", len(answers))
    shown: dict[int, list[Answer]] = {}
    for answer in answers:
        merits = [merit(next(video.moments()), video.preset) for video in answer.videos]
        shown.setdefault(int(np.argmax(merits)), []).append(answer)
    return shown


def _best_videos(answers: list[Answer]) -> list[int]:
    """The places of the videos that hold a listed moment, best first. With nothing found, the closest."""
    best: dict[int, float] = {}
    found = any(answer.moments for answer in answers)
    for answer in answers:
        for place, video in enumerate(answer.videos):
            if (first := next(video.moments())) in answer.moments or not found:
                best[place] = max(best.get(place, -1), merit(first, video.preset))
    listed = len({moment.video for answer in answers for moment in answer.moments})
    if listed > PLOTTED_VIDEOS:
        logger.info("The plot shows the best %d of the %d videos with moments.", PLOTTED_VIDEOS, listed)
    return sorted(best, key=lambda place: -best[place])[:PLOTTED_VIDEOS]


def _draw_curve(axes: Axes, answer: Answer, video: Grounded, cosines: tuple[float, float]) -> None:
    """Every curve of a figure has one scale: confidence from 0 to 1, or else the range `cosines`."""
    similarity, confidences = video.similarity, video.confidences
    # Each row stands for the time up to the next, and no line crosses a gap.
    gaps, offset = similarity.breaks, similarity.offset_seconds
    times = np.insert(similarity.times_seconds + offset + 0.5 / similarity.fps, gaps, np.nan)
    if confidences is not None:
        axes.plot(times, np.insert(confidences, gaps, np.nan), color="C0", label="confidence")
        axes.axhline(WEAK, color="C3", linestyle="--", linewidth=0.8, label="weak below this")
        axes.set_ylim(-0.03, 1.03)
    else:
        axes.plot(times, np.insert(similarity.cosines, gaps, np.nan), "0.7", linewidth=0.8, label="cosine")
        axes.plot(times, np.insert(video.smoothed, gaps, np.nan), color="C0", label="smoothed")
        if video.preset:
            level = threshold(video.smoothed, video.preset)
            axes.axhline(level, color="C3", linestyle="--", linewidth=0.8, label="threshold")
        axes.set_ylim(*cosines)
    last = merit(answer.moments[-1], video.preset) if answer.moments else np.inf
    axes.fill_between([], [], color="C2", alpha=0.25, linewidth=0, label="moments, by rank")
    listed = takewhile(lambda each: merit(each, video.preset) >= last, video.moments())
    its_own = set(islice(listed, _MOST_MOMENTS))
    for rank, moment in enumerate(answer.moments, 1):
        if moment in its_own:
            span, weak = (moment.start_seconds, moment.end_seconds), is_weak(moment)
            axes.axvspan(*span, color="0.5" if weak else "C2", alpha=0.08 if weak else 0.25, linewidth=0)
            label = f"{rank} (weak)" if weak else str(rank)
            axes.text(sum(span) / 2, 0.12, label, ha="center", transform=axes.get_xaxis_transform())
    axes.set_xlim(similarity.times_seconds[0] + offset, similarity.end_seconds + offset)
    query = " ".join(answer.query.text.split())
    query = query if len(query) <= _LONGEST_QUERY else f"{query[:_LONGEST_QUERY]}..."
    axes.set_title(f'"{query}" in {Path(similarity.video).name}', loc="left", y=1)


def _thumbnails(similarity: Similarity) -> list[Pixels]:
    """Evenly spaced frames, cropped as the model saw them. Empty if the video has moved or changed."""
    recorded, settings = similarity.metadata.get("source_file"), similarity.metadata["settings"]
    first = similarity.times_seconds[0]
    step = (similarity.end_seconds - first) / _THUMBNAILS
    seen = {name: settings[name] for name in ("fit", "region", "video_stream") if name in settings}
    pictures = []
    try:
        if not recorded or describe_source_file(recorded["path"]) != recorded:
            raise VideoError(f"{similarity.video} is not a local file, or has moved or changed.")
        for start in first + step * (np.arange(_THUMBNAILS) + 0.5):
            options = VideoOptions(start=start, **seen)
            with VideoReader(
                recorded["path"], options, size=_THUMBNAIL_PIXELS, motion_grid=None, threads=1
            ) as video:
                pictures.append(next(iter(video)).pixels)
    except RvitError as error:
        logger.warning("The plot has no thumbnails: %s", error)
        return []
    return pictures
