"""Writes the graphs of each precision, and keeps in FP32 those that lose too much accuracy."""

from pathlib import Path

from rvit_deploy.bundle import GraphEntry, Manifest, Role, roles
from rvit_deploy.export import graphs
from rvit_deploy.export.checks import MIN_COSINE, Outputs, Towers, run_towers, tower_of, worst_cosine
from rvit_deploy.export.quantisation import int8_weights, quantise, write_int8_graph
from rvit_deploy.model.rebuild import to_precision
from rvit_deploy.model.towers import ViT
from rvit_deploy.utils import Array, Pixels, logger

Entries = dict[str, GraphEntry]  # by role


def write_fp32(towers: Towers, manifest: Manifest, folder: Path) -> Entries:
    for role in roles(manifest):
        entry = _with_weights(role, "fp32", towers, folder)
        if role != "i" or manifest.p_encoder != "cached":
            graphs.write_graph(towers[tower_of(role)], role, manifest, entry, folder)
        if role == "i_cached":
            graphs.derive_graph(entry, "i", manifest, _entry("i", "fp32"), folder)
    return {role: _entry(role, "fp32") for role in roles(manifest)}


def write_fp16(
    towers: Towers, inputs: dict[str, Array], expected: Outputs, manifest: Manifest, folder: Path
) -> tuple[Entries, dict[Role, float]]:
    """Write FP16 graphs from the FP32 ones. Also gives each one's cosine, in true FP16, to `expected`."""
    towers = {kind: to_precision(tower, "fp16") for kind, tower in towers.items()}
    found = run_towers(towers, manifest, inputs)
    cosines = {role: worst_cosine(found[role][:1], expected[role][:1]) for role in found}
    entries: Entries = {role: _entry(role, "fp32") for role in cosines}
    for role in cosines:
        if cause := _objection(role, cosines):
            logger.warning("The %s graph stays in FP32, and is slower for it: %s.", role, cause)
        else:
            entries[role] = _with_weights(role, "fp16", towers, folder)
            graphs.derive_graph(_entry(role, "fp32"), role, manifest, entries[role], folder)
    return entries, cosines


def write_int8(vision: ViT, pictures: Pixels, manifest: Manifest, folder: Path) -> tuple[Entries, str]:
    """Write INT8 graphs from the FP32 ones. Also names the layers that are too sensitive for it."""
    quantised = quantise(vision, pictures, manifest.kept_patches)
    graphs.write_weights(int8_weights(quantised), folder / _entry("i", "int8").weights)
    for role in roles(manifest):
        if role != "text":  # a query is encoded once
            write_int8_graph(_entry(role, "fp32"), _entry(role, "int8"), quantised, folder)
    entries: Entries = {role: _entry(role, "fp32" if role == "text" else "int8") for role in roles(manifest)}
    return entries, ", ".join(quantised.sensitive) or "none"


def _objection(role: Role, cosines: dict[Role, float]) -> str | None:
    if not (cosine := cosines[role]) >= (needed := MIN_COSINE["fp16"]):
        fault = f"has a cosine of {cosine:.4f} to FP32, under {needed}" if cosine < needed else "gives NaN"
        return f"in FP16 it {fault}"
    partners: dict[Role, Role] = {"i_cached": "p", "p": "i_cached"}
    if (partner := partners.get(role)) in cosines and not cosines[partner] >= needed:
        return f"it shares its state with the {partner} graph"
    return None


def _with_weights(role: Role, precision: str, towers: Towers, folder: Path) -> GraphEntry:
    """A graph's entry, once the weight file that it shares with others is written."""
    entry = _entry(role, precision)
    if not (folder / entry.weights).exists():
        graphs.write_weights(towers[tower_of(role)].state_dict(), folder / entry.weights)
    return entry


def _entry(role: Role, precision: str) -> GraphEntry:
    weights = f"{tower_of(role)}.{precision}.safetensors"
    return GraphEntry(file=f"{role}.{precision}.onnx", weights=weights, precision=precision)
