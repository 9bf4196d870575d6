"""The `verify` workflow: from videos to a report."""

import os
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path
from typing import Unpack

from rvit_deploy.batch import Paths, find_files, reads_once
from rvit_deploy.checks.report import VerifyReport, plot_verification
from rvit_deploy.checks.timing import each_message_once
from rvit_deploy.checks.trials import Verifier
from rvit_deploy.errors import OptionError, VideoError
from rvit_deploy.options import RunOptions, validated
from rvit_deploy.plots.figure import check_plot_path
from rvit_deploy.runtime import Progress
from rvit_deploy.utils import check_number, logger
from rvit_deploy.video import source_name


def verify(
    videos: Paths,
    *,
    query: str | Iterable[str] = (),
    image: Paths = (),
    min_cosine: float | None = None,
    plot: str | os.PathLike[str] | None = None,
    progress: Callable[[str], AbstractContextManager[Progress | None]] = lambda name: nullcontext(),
    **options: Unpack[RunOptions],
) -> VerifyReport:
    """Measure what some settings lose against the full ViT, and what they save, on these videos.

    Args:
        videos: A video, a folder of them, or several of either.
        query: Sentences whose top moments are compared too.
        image: Pictures whose top moments are compared too.
        min_cosine: The report has not `passed` if any one video's mean cosine is below this.
        plot: A file to draw each frame's cosine to.
        progress: Given a video's name, returns a context manager that yields its progress callback.
        **options: The arguments of `Encoder`, such as `bundle`, and the options of `Encoder.encode`.

    Returns:
        A report with `passed`, `as_text()` and `as_json()`. An unreadable video is logged, and
        makes `passed` false.

    Raises:
        OptionError: An option is not valid, or a source is a pipe or a camera.
        BundleError, BackendError: As from `Encoder`.
    """
    options = validated(RunOptions, options)
    if min_cosine is not None:
        check_number("min_cosine", min_cosine, -1, 1)
    sources = {os.path.realpath(each.source): each.source for each in find_files(videos)}.values()
    for source in filter(reads_once, sources):
        raise OptionError(
            f"{source_name(source)} can be read only once, and verify reads a video several times. "
            "Record some of it to a file, and verify that."
        )
    if plot:
        check_plot_path(Path(plot))
    texts = [query] if isinstance(query, str) else list(query)
    images = list(map(Path, [image] if isinstance(image, str | os.PathLike) else image))
    trials, unreadable = [], []
    with each_message_once(), ExitStack() as cleanup:
        verifier = Verifier(cleanup, options, texts, images)
        for source in sources:
            try:
                with progress(Path(source_name(source)).name) as on_seconds:
                    trials.append(verifier.try_video(source, on_seconds))
            except VideoError as error:
                logger.error("%s", error)
                unreadable.append({"video": source_name(source), "error": str(error)})
    report = VerifyReport(trials, verifier.queries, verifier.reference_precision, unreadable, min_cosine)
    for video, mean in report.below:
        logger.error("%s has a mean cosine of %.6f, below the least, %s.", video, mean, min_cosine)
    if plot and trials:
        plot_verification(trials, Path(plot))
    return report
