"""The `export` workflow: from a backbone's name to a checked bundle and, where possible, its plans."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Unpack

from pydantic import PositiveInt

from rvit_deploy.backends import (
    NoGpuError,
    build_command,
    build_plans,
    default_precision,
    find_gpu,
    is_installed,
)
from rvit_deploy.bundle import Bundle, PEncoder, ReductionOptions, check_reduction
from rvit_deploy.errors import BackendError, ExportError, RvitError, as_flag
from rvit_deploy.export.arguments import check_destination, check_precisions, default_destination
from rvit_deploy.options import FilePath, Option, validated, with_defaults
from rvit_deploy.utils import logger, require_export


class ExportOptions(ReductionOptions, total=False):
    """The keywords of `export_bundle`."""

    checkpoint: Annotated[FilePath | None, Option("A file from distill, or an open_clip model's weights.")]
    random_weights: Annotated[bool, Option("Seeded random weights, for timing and tests.", False)]
    p_encoder: Annotated[PEncoder | None, Option("By default residual if there is a trained tokenizer.")]
    precision: Annotated[str | Sequence[str] | None, Option("Of fp32, fp16 and int8. By default all.")]
    calibration: Annotated[FilePath | None, Option("Videos or pictures for int8, if not the embedded clip.")]
    build: Annotated[bool, Option("Build plans too, if TensorRT and a GPU are here.", True)]
    allow_collapse: Annotated[bool, Option("Export even if the P-features have collapsed.", False)]
    threads: Annotated[PositiveInt | None, Option("By default the cores that the process may use.")]


def export_bundle(
    backbone: FilePath,
    output: FilePath | None = None,
    *,
    report: Callable[[str], object] = logger.info,
    **options: Unpack[ExportOptions],
) -> Path:
    """Turn a model into a bundle of graphs, and check them. It needs the `export` extra, and loads torch.

    Args:
        backbone: A hub id, a folder, `B/32`, `B/16`, `L/14` or an open_clip `NAME:TAG`.
        output: The bundle's folder. By default, `engines/NAME`.
        checkpoint: A file from `distill`, or all of an open_clip model's weights.
        random_weights: Seeded weights, for timing and tests.
        p_encoder: By default `residual` where there is a trained tokenizer, and else `cached`. So `B/32`,
            `B/16` and `L/14` get `cached` if the authors' checkpoint cannot be had, and `report` says why.
        reduction: How a P-frame gets fewer tokens: `drop` (the default), `merge` or `resize`.
        drop: Under `drop`, the share of patches to drop.
        merge_tokens: Under `merge`, how many tokens each layer merges.
        resize_pixels: Under `resize`, the side of a P-frame.
        precision: Some of `fp32`, `fp16` and `int8`, as a list or with commas; by default, all. Every bundle
            has `fp32`.
        calibration: A folder of videos or pictures for `int8`. By default, the embedded clip.
        build: Build TensorRT plans too, if TensorRT and a GPU are here.
        allow_collapse: Export even if the P-features have collapsed.
        threads: By default, the cores that the process may use.
        report: Called with the results of the checks, as text.

    Returns:
        The bundle's folder, for `Encoder`.

    Raises:
        OptionError: An argument is not valid.
        OutputError: The folder cannot be written, or holds other files.
        BackendError: The bundle is whole, but its plans could not be built.
        RvitError: The weights cannot be fetched or represented, or a check failed.
    """
    options = with_defaults(ExportOptions, validated(ExportOptions, options))
    check_reduction(options)
    precisions = None if options["precision"] is None else check_precisions(options["precision"])
    name = os.fspath(backbone)
    require_export()
    folder = Path(output or default_destination(name))
    check_destination(folder)

    from rvit_deploy.export.writer import ExportReport, write_bundle
    from rvit_deploy.model.load import PAPER_SIZES, load_backbone

    checkpoint = Path(options["checkpoint"]) if options["checkpoint"] else None
    load = partial(load_backbone, name, checkpoint=checkpoint, random_weights=options["random_weights"])

    def write(p_encoder: PEncoder | None) -> ExportReport:
        logger.info("Loading %s.", name)
        return write_bundle(  # no variable holds the model, so it is freed before plans are built
            load(p_encoder=p_encoder, reduction=options),
            folder,
            drop=options["drop"],
            precisions=precisions,
            calibration=options["calibration"],
            allow_collapse=options["allow_collapse"],
            threads=options["threads"],
        )

    names_weights = options["p_encoder"] or checkpoint or options["random_weights"]
    may_use_hub = name.upper() in PAPER_SIZES and not names_weights and options["reduction"] in (None, "drop")
    written, obstacle = None, ""
    try:
        written = write(options["p_encoder"])
    except ExportError as error:
        if not may_use_hub:
            raise
        obstacle = error.worded(as_flag)
        logger.warning("%s Exporting the same CLIP weights from the hub, with `cached`.", error.cause)
    written = written or write("cached")
    report(written.describe())
    if obstacle:
        report(
            f"It has OpenAI's CLIP weights, but not the paper's `residual` P-encoder. {obstacle}\n"
            f"To try for that alone, run: rvit-deploy export --backbone {name} --p-encoder residual"
        )
    if options["build"] and is_installed():
        _build_if_there_is_a_gpu(written.bundle, options["threads"], report)
    return folder


def _build_if_there_is_a_gpu(bundle: Bundle, threads: int | None, report: Callable[[str], object]) -> None:
    command = build_command(bundle, default_precision(bundle), None, None)
    try:
        for outcome in build_plans(bundle, gpu=find_gpu(), threads=threads):
            report(outcome.describe(bundle))
    except NoGpuError as error:
        logger.info("No plans were built. %s To build them, run: %s", error, command)
    except RvitError as error:
        raise BackendError(f"{error}\nThe bundle itself is whole. To try again, run: {command}") from error
