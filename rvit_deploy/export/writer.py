"""Writes a bundle, checks it, and only then puts it in place."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from rvit_deploy.bundle import (
    CALIBRATION,
    LABELS,
    MANIFEST,
    REFERENCE,
    TOKEN_TABLE,
    TOKENIZER,
    Bundle,
    Defaults,
    Manifest,
    Role,
    describe_file,
)
from rvit_deploy.errors import ExportError, OptionError, mention
from rvit_deploy.export import checks
from rvit_deploy.export.arguments import PRECISIONS, check_destination, check_precisions
from rvit_deploy.export.calibration import calibration_pictures, write_bank
from rvit_deploy.export.graph_sets import GraphSets
from rvit_deploy.model.backbone import Backbone, describe
from rvit_deploy.schedules import calibrate_quality
from rvit_deploy.utils import Array, check_threads, logger, staged_folder

# A CPU uses INT8 unasked only if that leaves at least half of the default quality's error for the schedule.
_MOST_INT8_ERROR = 0.01


@dataclass(frozen=True, kw_only=True)
class ExportReport:
    bundle: Bundle
    cosines: dict[str, float]  # each graph's lowest cosine to the torch module, by file name
    fp16_cosines: dict[Role, float]  # of the features, computed in true FP16, to FP32's
    float_layers: tuple[str, ...] | None  # those that were too sensitive for INT8
    fidelity: checks.Fidelity | None  # not measured on random weights

    def describe(self) -> str:
        manifest = self.bundle.manifest
        lines = [f"{file}: cosine {cosine:.6f} to the torch module" for file, cosine in self.cosines.items()]
        for role, cosine in self.fp16_cosines.items():
            kept = "" if self.bundle.graph(role, "fp16").precision == "fp16" else "; it stays in FP32"
            lines.append(f"{role} in true FP16: cosine {cosine:.6f} to FP32{kept}")
        if self.float_layers is not None:
            lines.append(
                f"Layers too sensitive for INT8, and left in float: {', '.join(self.float_layers) or 'none'}"
            )
        if found := self.fidelity:
            lines.append(
                f"P-features: mean cosine {found.cosine:.3f} to the full ViT (repeating the I-feature: "
                f"{found.repeat_cosine:.3f}); {found.in_own_scene} of {found.frames} nearest their own scene"
            )
        usual = manifest.defaults
        lines.append(f"Defaults: the {usual.schedule} schedule, and {usual.cpu_precision} on a CPU")
        reduction = str(manifest.vision.reduction)
        if manifest.vision.reduction.kind == "drop":
            reduction = f"{manifest.kept_patches} of {manifest.vision.patches} patches kept"
        lines.append(
            f"Wrote {self.bundle.path}: {manifest.source}, P-encoder `{manifest.p_encoder}`, {reduction}"
        )
        return "\n".join(lines)


class _Steps:
    def __init__(self, total: int) -> None:
        self._total, self._begun = total, 0

    def begin(self, name: str) -> None:
        self._begun += 1
        logger.info("Step %d of %d: %s.", self._begun, self._total, name)


def write_bundle(
    backbone: Backbone,
    output: Path,
    *,
    drop: float | None = None,
    precisions: Iterable[str] | None = None,
    calibration: Path | None = None,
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
    check_destination(output)
    threads = check_threads(threads)
    steps = _Steps(3 + len(precisions))
    with staged_folder(output) as folder:
        steps.begin("Running the torch module on the embedded clip")
        i_frames, p_frames = checks.sample_frames(manifest)
        inputs = checks.reference_inputs(i_frames, p_frames, manifest, tokenizer)
        sets = GraphSets(backbone, manifest, folder, checks.with_extremes(inputs, manifest, tokenizer))
        features = {role: outputs[0][: len(i_frames)] for role, outputs in sets.expected.items()}
        fidelity = None
        if not backbone.random_weights:
            (full,) = checks.run_module(backbone.vision, "i", manifest, {"pixels": p_frames})
            fidelity = checks.measure_fidelity(features["i"], features["p"], full)
            if fidelity.collapsed and not allow_collapse:
                raise ExportError(
                    f"The P-features of {backbone.source} have collapsed: only {fidelity.in_own_scene} of "
                    f"{fidelity.frames} are nearest their own scene (mean cosine {fidelity.cosine:.3f}).",
                    f"Use a better checkpoint, or `cached`, or pass {mention('allow_collapse')}.",
                )
        reference = inputs | {f"{role}_features": rows for role, rows in features.items()}
        reference = {name: rows[: checks.ROWS] for name, rows in reference.items()}
        np.savez_compressed(folder / REFERENCE, allow_pickle=False, **reference)
        steps.begin("Calibrating confidence")
        _write_queries(backbone, folder)
        write_bank(backbone, tokenizer, features["i"], folder / CALIBRATION)
        steps.begin("Tracing the FP32 graphs")
        graphs = {"fp32": sets.write_fp32()}
        if "fp16" in precisions:
            steps.begin("Checking the weights in true FP16")
            graphs["fp16"] = sets.write_fp16()
        if pictures is not None:
            steps.begin(f"Calibrating INT8 on {len(pictures)} pictures")
            graphs["int8"] = sets.write_int8(pictures)
        expected, fp16_cosines, float_layers = sets.expected, sets.fp16_cosines, sets.float_layers
        del backbone, sets  # so that the torch weights and ONNX Runtime's are not in memory together
        bundle = _seal(replace(manifest, graphs=graphs), folder)
        steps.begin("Checking the graphs against the torch module")
        cosines: dict[str, float] = {}
        errors: dict[str, float] = {}
        for precision in precisions:
            try:
                found, errors[precision] = _check_graphs(bundle, precision, inputs, expected, threads)
                cosines |= found
            except ExportError as error:
                if precision != "int8" or not int8_is_optional:
                    raise
                logger.warning("INT8 is left out, so a CPU will run FP32. %s", error.cause)
                bundle, float_layers = _without_int8(bundle), None
        errors = {"int8": errors["int8"]} if "int8" in errors else {}
        if "fp16" in graphs and graphs["fp16"]["i"].precision == "fp16":
            errors["fp16"] = 1 - fp16_cosines["i"]  # ONNX Runtime's CPU provider widens FP16
        finished = replace(
            bundle.manifest,
            collapsed=bool(fidelity and fidelity.collapsed),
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
    return ExportReport(
        bundle=bundle,
        cosines=cosines,
        fp16_cosines=fp16_cosines,
        float_layers=float_layers,
        fidelity=fidelity,
    )


def _write_queries(backbone: Backbone, folder: Path) -> None:
    if backbone.text:
        (folder / TOKENIZER).write_text(backbone.blueprint.read_vocabulary(), encoding="utf-8")
    if backbone.token_table is not None:
        np.save(folder / TOKEN_TABLE, backbone.token_table)
    if backbone.label_vectors is not None:
        np.savez(folder / LABELS, labels=backbone.blueprint.labels, vectors=backbone.label_vectors.numpy())


def _check_graphs(
    bundle: Bundle, precision: str, inputs: dict[str, Array], expected: dict[Role, list[Array]], threads: int
) -> tuple[dict[str, float], float]:
    """Each graph's lowest cosine to the torch module, and the I-features' mean 1 - cosine.

    P reads the state that this precision's I graph gives. So a rounded state is judged by the features that
    come of it: a layer's own cosine counts tokens that no feature depends on.
    """
    # FP16 is the FP32 graph with other types, and is slow on a CPU. A mistake in it shows in any row.
    count = {"fp32": checks.ROWS, "fp16": 1}.get(precision, len(inputs["pixels"]))
    i_role = "i_cached" if bundle.manifest.p_encoder == "cached" else "i"
    cosines, error = {}, 0.0
    for role, outputs in expected.items():
        part = slice(1 if role == "i" != i_role else count)  # that one is `i_cached` with fewer outputs
        graph, outputs = bundle.graph(role, precision), [rows[part] for rows in outputs]
        found = outputs
        if graph.precision == precision:
            given = {name: rows[part] for name, rows in inputs.items()}
            found = checks.run_graph(bundle, role, precision, given, threads)
            compared = slice(None if precision == "fp32" else 1)
            cosine = cosines[graph.file] = checks.worst_cosine(found[compared], outputs[compared])
            if not cosine >= checks.MIN_COSINE[precision]:
                remedy = (
                    "" if precision == "fp32" else f" Or leave {precision} out of {mention('precision')}."
                )
                raise ExportError(
                    f"{graph.file} differs from the torch module: cosine {cosine:.6f}.",
                    f"The weights overflow, or this version of torch or ONNX Runtime is at fault.{remedy}",
                )
        if role == i_role:
            error = float(1 - np.vecdot(found[0], outputs[0]).mean())
            inputs = inputs | checks.state_inputs(bundle.manifest, found)
    return cosines, error


def _without_int8(bundle: Bundle) -> Bundle:
    for path in bundle.path.glob("*.int8.*"):
        path.unlink()
    graphs = {precision: each for precision, each in bundle.manifest.graphs.items() if precision != "int8"}
    return _seal(replace(bundle.manifest, graphs=graphs), bundle.path)


def _seal(manifest: Manifest, folder: Path) -> Bundle:
    """Write the manifest, with the checksum of every other file."""
    files = {path.name: describe_file(path) for path in sorted(folder.iterdir()) if path.name != MANIFEST}
    (folder / MANIFEST).write_text(replace(manifest, files=files).to_json())
    return Bundle(folder)
