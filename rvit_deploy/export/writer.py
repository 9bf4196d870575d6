"""Writes a bundle, checks it, and only then puts it in place."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

import numpy as np

from rvit_deploy.bundle import MANIFEST, REFERENCE, Bundle, Defaults, Manifest, describe_file
from rvit_deploy.errors import ExportError, OptionError, mention
from rvit_deploy.export import checks
from rvit_deploy.export.arguments import PRECISIONS, check_destination, check_precisions
from rvit_deploy.export.calibration import calibration_pictures, write_queries
from rvit_deploy.export.graph_sets import write_fp16, write_fp32, write_int8
from rvit_deploy.model.backbone import Backbone, describe
from rvit_deploy.options import FilePath
from rvit_deploy.schedules import calibrate_quality
from rvit_deploy.utils import check_threads, logger, staged_folder

# A CPU uses INT8 unasked only if that leaves at least half of the default quality's error for the schedule.
_MOST_INT8_ERROR = 0.01


@dataclass(frozen=True)
class ExportReport:
    bundle: Bundle
    findings: list[str]  # a line for each check

    def describe(self) -> str:
        manifest, usual = self.bundle.manifest, self.bundle.manifest.defaults
        reduction = str(manifest.vision.reduction)
        if manifest.vision.reduction.kind == "drop":
            reduction = f"{manifest.kept_patches} of {manifest.vision.patches} patches kept"
        return "".join(f"{line}\n" for line in self.findings) + (
            f"Defaults: the {usual.schedule} schedule, and {usual.cpu_precision} on a CPU\n"
            f"Wrote {self.bundle.path}: {manifest.source}, P-encoder `{manifest.p_encoder}`, {reduction}"
        )


def write_bundle(
    backbone: Backbone,
    output: Path,
    *,
    drop: float | None = None,
    precisions: Iterable[str] | None = None,
    calibration: FilePath | None = None,
    allow_collapse: bool = False,
    threads: int | None = None,
) -> ExportReport:
    """With no `precisions` it writes them all, but leaves INT8 out if that fails its check."""
    manifest = describe(backbone, drop)
    if backbone.distilled_drop not in (None, manifest.drop):
        logger.warning(
            "The tokenizer was distilled at a drop of %g, not %g. Check the result with: rvit-deploy verify",
            backbone.distilled_drop,
            manifest.drop,
        )
    int8_is_optional = precisions is None and not calibration
    precisions = check_precisions(PRECISIONS if precisions is None else precisions)
    if calibration and "int8" not in precisions:
        raise OptionError("Calibration is for INT8.", f"Add {mention('precision', 'int8')}.")
    tokenizer = backbone.sentence_tokenizer() if backbone.text else None
    pictures = calibration_pictures(calibration, manifest) if "int8" in precisions else None
    threads = check_threads(threads)
    steps = (f"Step {number} of {3 + len(precisions)}" for number in count(1))
    findings: list[str] = []
    errors: dict[str, float] = {}  # each lower precision's 1 - cosine to FP32
    with staged_folder(output) as folder:
        logger.info("%s: Running the torch module on the embedded clip.", next(steps))
        i_frames, p_frames = checks.sample_frames(manifest)
        inputs = checks.reference_inputs(i_frames, p_frames, manifest, tokenizer)
        all_inputs = checks.with_extremes(inputs, manifest, tokenizer)
        expected = checks.run_towers(backbone.towers, manifest, all_inputs)
        features = {role: outputs[0][: len(i_frames)] for role, outputs in expected.items()}
        collapsed = False
        if not backbone.random_weights:
            (full,) = checks.run_module(backbone.vision, "i", manifest, {"pixels": p_frames})
            collapsed, fidelity = checks.measure_fidelity(features["i"], features["p"], full)
            if collapsed and not allow_collapse:
                raise ExportError(
                    f"The P-features of {backbone.source} have collapsed: {fidelity}.",
                    f"Use a better checkpoint, or `cached`, or pass {mention('allow_collapse')}.",
                )
            findings.append(f"P-features: {fidelity}")
        reference = inputs | {f"{role}_features": rows for role, rows in features.items()}
        reference = {name: rows[: checks.ROWS] for name, rows in reference.items()}
        np.savez_compressed(folder / REFERENCE, allow_pickle=False, **reference)

        logger.info("%s: Calibrating confidence.", next(steps))
        write_queries(backbone, tokenizer, features["i"], folder)

        logger.info("%s: Tracing the FP32 graphs.", next(steps))
        graphs = {"fp32": write_fp32(backbone.towers, manifest, folder)}
        if "fp16" in precisions:
            logger.info("%s: Checking the weights in true FP16.", next(steps))
            graphs["fp16"], cosines = write_fp16(backbone.towers, all_inputs, expected, manifest, folder)
            for role, cosine in cosines.items():
                kept = "" if graphs["fp16"][role].precision == "fp16" else "; it stays in FP32"
                findings.append(f"{role} in true FP16: cosine {cosine:.6f} to FP32{kept}")
        if pictures is not None:
            logger.info("%s: Calibrating INT8 on %d pictures.", next(steps), len(pictures))
            graphs["int8"], in_float = write_int8(backbone.vision, pictures, manifest, folder)
        del backbone  # so that the torch weights and ONNX Runtime's are not in memory together

        logger.info("%s: Checking the graphs against the torch module.", next(steps))
        bundle = _seal(replace(manifest, graphs=graphs), folder)
        for precision in [each for each in precisions if each != "int8"]:
            findings += checks.check_graphs(bundle, precision, inputs, expected, threads)[0]
        if "int8" in graphs:
            try:
                lines, errors["int8"] = checks.check_graphs(bundle, "int8", inputs, expected, threads)
                findings += [*lines, f"Layers too sensitive for INT8, and left in float: {in_float}"]
            except ExportError as error:
                if not int8_is_optional:
                    raise
                logger.warning("INT8 is left out, so a CPU will run FP32. %s", error.cause)
                for path in folder.glob("*.int8.*"):
                    path.unlink()
                del graphs["int8"]
                bundle = _seal(replace(manifest, graphs=graphs), folder)
        if "fp16" in graphs and graphs["fp16"]["i"].precision == "fp16":
            errors["fp16"] = 1 - cosines["i"]  # ONNX Runtime's CPU provider widens FP16
        finished = replace(
            bundle.manifest,
            collapsed=collapsed,
            quality=calibrate_quality(i_frames, features["i"], errors),
            defaults=Defaults(
                schedule="quality" if manifest.p_encoder == "cached" else "fixed",
                cpu_precision="int8" if errors.get("int8", 1) <= _MOST_INT8_ERROR else "fp32",
                restart_at_cuts=manifest.p_encoder == "residual",
            ),
        )
        (folder / MANIFEST).write_text(finished.to_json())
        check_destination(output)
    bundle = Bundle(output)
    for warning in bundle.warnings:
        logger.warning(warning)
    return ExportReport(bundle, findings)


def _seal(manifest: Manifest, folder: Path) -> Bundle:
    """Write the manifest, with the checksum of every other file."""
    files = {path.name: describe_file(path) for path in sorted(folder.iterdir()) if path.name != MANIFEST}
    (folder / MANIFEST).write_text(replace(manifest, files=files).to_json())
    return Bundle(folder)
