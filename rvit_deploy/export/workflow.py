"""The `export` workflow: from a backbone's name to a checked bundle and, where possible, its plans."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

from rvit_deploy.backends import (
    NoGpuError,
    build_command,
    build_plans,
    default_precision,
    find_gpu,
    is_installed,
)
from rvit_deploy.bundle import P_ENCODERS, Bundle, PEncoder, ReductionKind, ReductionOptions
from rvit_deploy.errors import BackendError, ExportError, RvitError, as_flag
from rvit_deploy.export.arguments import check_destination, check_precisions, default_destination
from rvit_deploy.utils import check_choice, logger, require_export


def export_bundle(
    backbone: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    *,
    checkpoint: str | os.PathLike[str] | None = None,
    random_weights: bool = False,
    p_encoder: PEncoder | None = None,
    reduction: ReductionKind | None = None,
    drop: float | None = None,
    merge_tokens: int | None = None,
    resize_pixels: int | None = None,
    precision: str | Iterable[str] | None = None,
    calibration: str | os.PathLike[str] | None = None,
    build: bool = True,
    allow_collapse: bool = False,
    threads: int | None = None,
    report: Callable[[str], object] = logger.info,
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
    names = precision.lower().replace(" ", "").split(",") if isinstance(precision, str) else precision
    precisions, name = None if names is None else check_precisions(names), os.fspath(backbone)
    asked = ReductionOptions(kind=reduction, merge_tokens=merge_tokens, resize_pixels=resize_pixels)
    if p_encoder is not None:
        check_choice("p_encoder", p_encoder, P_ENCODERS)
    require_export()
    folder = Path(output or default_destination(name))
    check_destination(folder)

    from rvit_deploy.export.writer import ExportReport, write_bundle
    from rvit_deploy.model.load import PAPER_SIZES, load_backbone

    def write(p_encoder: PEncoder | None) -> ExportReport:
        logger.info("Loading %s.", name)
        return write_bundle(  # no variable holds the model, so it is freed before plans are built
            load_backbone(
                name,
                checkpoint=Path(checkpoint) if checkpoint else None,
                random_weights=random_weights,
                p_encoder=p_encoder,
                reduction=asked,
            ),
            folder,
            drop=drop,
            precisions=precisions,
            calibration=Path(calibration) if calibration else None,
            allow_collapse=allow_collapse,
            threads=threads,
        )

    is_free_to_choose = not (p_encoder or checkpoint or random_weights) and reduction in (None, "drop")
    written, obstacle = None, ""
    try:
        written = write(p_encoder)
    except ExportError as error:
        if not (is_free_to_choose and name.upper() in PAPER_SIZES):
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
    if build and is_installed():
        _build_if_there_is_a_gpu(written.bundle, threads, report)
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
