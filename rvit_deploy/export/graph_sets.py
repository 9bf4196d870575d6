"""Writes the graphs of each precision, and keeps in FP32 those that lose too much accuracy."""

from pathlib import Path

from torch import nn

from rvit_deploy.bundle import GraphEntry, Manifest, Role, roles
from rvit_deploy.export import checks, graphs
from rvit_deploy.export.quantisation import int8_weights, quantise, write_int8_graph
from rvit_deploy.model.backbone import Backbone
from rvit_deploy.model.rebuild import to_precision
from rvit_deploy.utils import Array, Pixels, logger


class GraphSets:
    def __init__(
        self, backbone: Backbone, manifest: Manifest, folder: Path, inputs: dict[str, Array]
    ) -> None:
        self._manifest, self._folder, self._vision = manifest, folder, backbone.vision
        self._cached = manifest.p_encoder == "cached"
        self._towers: dict[str, nn.Module] = {"image": backbone.vision}
        if backbone.text:
            self._towers["text"] = backbone.text
        self._inputs = inputs
        self.expected = self._run(self._towers)  # the FP32 module's outputs
        self.fp16_cosines: dict[Role, float] = {}
        self.float_layers: tuple[str, ...] | None = None  # those too sensitive for INT8

    def write_fp32(self) -> dict[str, GraphEntry]:
        for role in roles(self._manifest):
            if not (role == "i" and self._cached):
                entry = self._prepare(role, "fp32", self._towers)
                graphs.write_graph(self._towers[_kind(role)], role, self._manifest, entry, self._folder)
        if self._cached:
            entry = self._prepare("i", "fp32", self._towers)
            graphs.derive_graph(_entry("i_cached", "fp32"), "i", self._manifest, entry, self._folder)
        return {role: _entry(role, "fp32") for role in roles(self._manifest)}

    def write_fp16(self) -> dict[str, GraphEntry]:
        """Write the FP16 graphs, after `write_fp32`. A role that FP16 makes inaccurate stays in FP32."""
        towers = {kind: to_precision(tower, "fp16") for kind, tower in self._towers.items()}
        for role, outputs in self._run(towers).items():
            self.fp16_cosines[role] = checks.worst_cosine(outputs[:1], self.expected[role][:1])
        entries: dict[str, GraphEntry] = {}
        for role in roles(self._manifest):
            if cause := self._objection(role):
                logger.warning("The %s graph stays in FP32, and is slower for it: %s.", role, cause)
                entries[role] = _entry(role, "fp32")
            else:
                entries[role] = self._prepare(role, "fp16", towers)
                graphs.derive_graph(_entry(role, "fp32"), role, self._manifest, entries[role], self._folder)
        return entries

    def write_int8(self, pictures: Pixels) -> dict[str, GraphEntry]:
        """Write the INT8 graphs, after `write_fp32`. Text stays in FP32, as a query is encoded once."""
        quantised = quantise(self._vision, pictures, self._manifest.kept_patches)
        self.float_layers = quantised.sensitive
        graphs.write_weights(int8_weights(quantised), self._folder / _entry("i", "int8").weights)
        entries: dict[str, GraphEntry] = {}
        for role in roles(self._manifest):
            entries[role] = _entry(role, "fp32" if role == "text" else "int8")
            if role != "text":
                logger.info("Writing %s.", entries[role].file)
                write_int8_graph(_entry(role, "fp32"), entries[role], quantised, self._folder)
        return entries

    def _objection(self, role: Role) -> str | None:
        needed = checks.MIN_COSINE["fp16"]
        sharing: tuple[Role, ...] = ("i_cached", "p") if self._cached else ()
        for other in (role, *(sharing if role in sharing else ())):
            if not (cosine := self.fp16_cosines[other]) >= needed:
                fault = (
                    f"has a cosine of {cosine:.4f} to FP32, under {needed}"
                    if cosine < needed
                    else "gives NaN"
                )
                return (
                    f"in FP16 it {fault}" if other == role else f"it shares its state with the {other} graph"
                )
        return None

    def _run(self, towers: dict[str, nn.Module]) -> dict[Role, list[Array]]:
        """Each graph's outputs. P reads the state that these towers make."""
        manifest, inputs = self._manifest, self._inputs
        first = checks.run_module(towers["image"], "i_cached" if self._cached else "i", manifest, inputs)
        inputs = inputs | checks.state_inputs(manifest, first)
        known: dict[Role, list[Array]] = {"i": first[:1], "i_cached": first}
        return {
            role: known.get(role) or checks.run_module(towers[_kind(role)], role, manifest, inputs)
            for role in roles(manifest)
        }

    def _prepare(self, role: Role, precision: str, towers: dict[str, nn.Module]) -> GraphEntry:
        entry = _entry(role, precision)
        logger.info("Writing %s.", entry.file)
        if not (self._folder / entry.weights).exists():
            graphs.write_weights(towers[_kind(role)].state_dict(), self._folder / entry.weights)
        return entry


def _kind(role: Role) -> str:
    return "text" if role == "text" else "image"


def _entry(role: Role, precision: str) -> GraphEntry:
    weights = f"{_kind(role)}.{precision}.safetensors"
    return GraphEntry(file=f"{role}.{precision}.onnx", weights=weights, precision=precision)
