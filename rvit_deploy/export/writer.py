"""Writes a bundle, checks it, and only then puts it in place."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from torch import nn

from rvit_deploy.architecture import Role
from rvit_deploy.arrays import Array
from rvit_deploy.bundle import LABELS, MANIFEST, REFERENCE, TOKENIZER, Bundle, describe_file
from rvit_deploy.cores import usable_cores
from rvit_deploy.errors import ExportError, OptionError
from rvit_deploy.export import checks, graphs
from rvit_deploy.export.destination import check_destination
from rvit_deploy.graph_io import roles, state_ports
from rvit_deploy.manifest import FORMAT_VERSION, GraphEntry, Manifest, Preprocessing
from rvit_deploy.model.backbone import Backbone
from rvit_deploy.output import staged_folder
from rvit_deploy.text.vocabulary import tokenizer_json

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ExportReport:
    bundle: Bundle
    cosines: dict[str, float]  # each graph's lowest cosine to the torch module, by file name
    fidelity: checks.Fidelity | None  # not measured on random weights

    def describe(self) -> str:
        manifest = self.bundle.manifest
        lines = [f"{file}: cosine {cosine:.6f} to the torch module" for file, cosine in self.cosines.items()]
        if found := self.fidelity:
            lines.append(
                f"P-features: mean cosine {found.cosine:.3f} to the full ViT (repeating the I-feature: "
                f"{found.repeat_cosine:.3f}); {found.in_own_scene} of {found.frames} nearest their own scene"
            )
        lines.append(
            f"Wrote {self.bundle.path}: {manifest.source}, P-encoder `{manifest.p_encoder}`, "
            f"{manifest.kept_patches} of {manifest.vision.patches} patches kept"
        )
        return "\n".join(lines)


def write_bundle(
    backbone: Backbone,
    output: Path,
    *,
    drop: float = 0.85,
    allow_collapse: bool = False,
    threads: int | None = None,
) -> ExportReport:
    if not 0 <= drop < 1:
        raise OptionError(f"drop cannot be {drop!r}. Give a share of the patches, from 0 up to but not 1.")
    check_destination(output)
    threads = threads or usable_cores()
    with staged_folder(output) as folder:
        manifest = _describe(backbone, drop)
        _write_queries(backbone, folder)
        inputs = checks.reference_inputs(manifest, folder / TOKENIZER)
        manifest = replace(manifest, graphs={"fp32": _write_graphs(backbone, manifest, folder)})
        cosines = _check_graphs(backbone, _seal(manifest, folder), inputs, threads)
        bundle = _seal(manifest, folder)

        fidelity = None
        if not backbone.random_weights:
            logger.info("Checking P-features against the full ViT.")
            fidelity = checks.measure_fidelity(folder, threads)
            if fidelity.collapsed and not allow_collapse:
                raise ExportError(
                    f"The P-features of {backbone.source} have collapsed: only {fidelity.in_own_scene} of "
                    f"{fidelity.frames} are nearest their own scene (mean cosine {fidelity.cosine:.3f}).\n"
                    "Use a better trained --checkpoint or --p-encoder cached, or pass --allow-collapse."
                )
            (folder / MANIFEST).write_text(replace(bundle.manifest, collapsed=fidelity.collapsed).to_json())
        check_destination(output)
    bundle = Bundle(output)
    for warning in bundle.warnings:
        logger.warning(warning)
    return ExportReport(bundle=bundle, cosines=cosines, fidelity=fidelity)


def _describe(backbone: Backbone, drop: float) -> Manifest:
    blueprint = backbone.blueprint
    return Manifest(
        format_version=FORMAT_VERSION,
        source=backbone.source,
        fingerprint=backbone.fingerprint,
        random_weights=backbone.random_weights,
        collapsed=False,
        p_encoder="residual" if blueprint.vision.residual_widths else "cached",
        drop=drop,
        kept_patches=blueprint.vision.kept_patches(drop),
        preprocessing=Preprocessing(resize="bicubic", mean=blueprint.mean, std=blueprint.std),
        vision=blueprint.vision,
        text=blueprint.text,
        graphs={},
        files={},
    )


def _tower(backbone: Backbone, role: Role) -> nn.Module:
    return backbone.text if role == "text" and backbone.text else backbone.vision


def _write_queries(backbone: Backbone, folder: Path) -> None:
    if backbone.text:
        (folder / TOKENIZER).write_text(tokenizer_json(), encoding="utf-8")
    if backbone.label_vectors is not None:
        np.savez(folder / LABELS, labels=backbone.blueprint.labels, vectors=backbone.label_vectors.numpy())


def _write_graphs(backbone: Backbone, manifest: Manifest, folder: Path) -> dict[str, GraphEntry]:
    entries: dict[str, GraphEntry] = {}
    for role in roles(manifest):
        weights = f"{'text' if role == 'text' else 'image'}.fp32.safetensors"
        entries[role] = GraphEntry(file=f"{role}.fp32.onnx", weights=weights, precision="fp32")
        logger.info("Writing %s.", entries[role].file)
        if not (folder / weights).exists():
            graphs.write_weights(_tower(backbone, role), folder / weights)
        graphs.write_graph(_tower(backbone, role), role, manifest, entries[role], folder)
    return entries


def _check_graphs(
    backbone: Backbone, bundle: Bundle, inputs: dict[str, Array], threads: int
) -> dict[str, float]:
    """Compare each graph with the torch module, and keep the module's features as the bundle's reference."""
    logger.info("Checking the graphs against the torch module.")
    manifest, reference, cosines = bundle.manifest, dict(inputs), {}
    for role in roles(manifest):
        expected = checks.run_module(_tower(backbone, role), role, manifest, inputs)
        file = bundle.graph(role, "fp32").file
        cosines[file] = checks.worst_cosine(checks.run_graph(bundle, role, "fp32", inputs, threads), expected)
        if not cosines[file] >= checks.MIN_COSINE:
            raise ExportError(
                f"{file} differs from the torch module: cosine {cosines[file]:.6f}. "
                "The weights overflow, or this version of torch or ONNX Runtime is at fault."
            )
        reference[f"{role}_features"] = expected[0]
        if role == ("i_cached" if manifest.p_encoder == "cached" else "i"):
            inputs = inputs | dict(
                zip((p.name for p in state_ports(manifest)), expected[1:] or expected, strict=True)
            )
    np.savez_compressed(bundle.path / REFERENCE, allow_pickle=False, **reference)
    return cosines


def _seal(manifest: Manifest, folder: Path) -> Bundle:
    """Write the manifest, with the checksum of every other file."""
    files = {path.name: describe_file(path) for path in sorted(folder.iterdir()) if path.name != MANIFEST}
    (folder / MANIFEST).write_text(replace(manifest, files=files).to_json())
    return Bundle(folder)
