"""Checks exported graphs against the torch modules, and P-features against the full ViT.

Every result is stored in FP16, so it rounds and overflows as it would there. ONNX Runtime's CPU provider
cannot show that: it widens whole runs of nodes to FP32.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from rvit_deploy.backends import open_session
from rvit_deploy.bundle import Bundle, Manifest, Role, input_ports, roles, state_ports
from rvit_deploy.errors import ExportError, mention
from rvit_deploy.model.towers import StepModule
from rvit_deploy.model.transformer import spelled_out_attention
from rvit_deploy.schedules import keep_changed, to_patches
from rvit_deploy.text.sentences import SentenceTokenizer
from rvit_deploy.utils import SAMPLE_VIDEO, SCENES, Array, Floats, Pixels
from rvit_deploy.video import open_for

Towers = dict[str, nn.Module]  # "image", and perhaps "text"
Outputs = dict[Role, list[Array]]

MIN_COSINE = {"fp32": 0.9999, "fp16": 0.999, "int8": 0.97}  # to the FP32 module
ROWS = 3  # not the batch size that graphs are traced at
_PRODUCTS = (functional.linear, torch.matmul, Tensor.matmul, Tensor.__matmul__)


def sample_frames(manifest: Manifest) -> tuple[Pixels, Pixels]:
    """The middle frame of each of the embedded clip's scenes, and the frame a second after it."""
    with open_for(manifest, SAMPLE_VIDEO, fps=1) as video:
        seconds = np.stack([sample.pixels for sample in video])
    middles = np.array([round((scene.start_seconds + scene.end_seconds) / 2) for scene in SCENES])
    return seconds[middles], seconds[middles + 1]


def reference_inputs(
    i_frames: Pixels, p_frames: Pixels, manifest: Manifest, tokenizer: SentenceTokenizer | None
) -> dict[str, Array]:
    """A row for each scene: its I-frame, its P-frame's most changed patches, and its sentence."""
    patches, positions = [], []
    for pair in zip(i_frames, p_frames, strict=True):
        before, after = (to_patches(frame, manifest.vision.grid) for frame in pair)
        positions.append(keep_changed(after, before, manifest.kept_patches))
        patches.append(after[positions[-1]])
    texts = tokenizer.batch(scene.sentence for scene in SCENES) if tokenizer else {}
    return {"pixels": i_frames, "patches": np.stack(patches), "positions": np.stack(positions), **texts}


def with_extremes(
    inputs: dict[str, Array], manifest: Manifest, tokenizer: SentenceTokenizer | None
) -> dict[str, Array]:
    """Two more rows: a black frame that flashes white, the reverse, and a very short and a long sentence."""
    extremes: dict[str, Array] = {"positions": inputs["positions"][:2]}
    for name, levels in (("pixels", (0, 255)), ("patches", (255, 0))):
        extremes[name] = np.stack([np.full_like(inputs[name][0], level) for level in levels])
    if manifest.text and tokenizer:
        words = ["a", "dog", "runs", "and"] * 20
        while tokenizer.count_tokens(long := " ".join(words)) == manifest.text.context_length and words[1:]:
            words.pop()
        extremes |= tokenizer.batch(["a", long])
    return {name: np.concatenate([rows, extremes[name]]) for name, rows in inputs.items()}


def tower_of(role: Role) -> str:
    return "text" if role == "text" else "image"


def _state_role(manifest: Manifest) -> Role:
    return "i_cached" if manifest.p_encoder == "cached" else "i"


def state_inputs(manifest: Manifest, outputs: list[Array]) -> dict[str, Array]:
    """The state inputs of a P step, by port name, taken from an I step's outputs."""
    return dict(zip((port.name for port in state_ports(manifest)), outputs[1:] or outputs, strict=True))


def run_module(tower: nn.Module, role: Role, manifest: Manifest, inputs: dict[str, Array]) -> list[Array]:
    tensors = [torch.from_numpy(inputs[port.name]) for port in input_ports(manifest, role)]
    half = any(weight.dtype == torch.float16 for weight in tower.parameters())
    with torch.inference_mode(), TrueFp16() if half else nullcontext():
        return [output.numpy() for output in StepModule(tower, role, manifest.p_encoder)(*tensors)]


def run_towers(towers: Towers, manifest: Manifest, inputs: dict[str, Array]) -> Outputs:
    """What each graph should give. P reads the state that these towers make."""
    first = run_module(towers["image"], _state_role(manifest), manifest, inputs)
    inputs = inputs | state_inputs(manifest, first)
    known: Outputs = {"i": first[:1], "i_cached": first}
    return {
        role: known.get(role) or run_module(towers[tower_of(role)], role, manifest, inputs)
        for role in roles(manifest)
    }


def run_graph(
    bundle: Bundle, role: Role, precision: str, inputs: dict[str, Array], threads: int
) -> list[Array]:
    graph = bundle.graph(role, precision)
    ports = input_ports(bundle.manifest, role, graph.precision)
    feed = {port.name: inputs[port.name].astype(port.dtype) for port in ports}
    outputs: list[Array] = open_session(bundle, graph, threads).run(None, feed)
    return outputs


def check_graphs(
    bundle: Bundle, precision: str, inputs: dict[str, Array], expected: Outputs, threads: int
) -> tuple[list[str], float]:
    """A line for each graph's lowest cosine to the torch module, and the I-features' mean 1 - cosine.

    P reads the state that this precision's I graph gives. So a rounded state is judged by the features that
    come of it: a layer's own cosine counts tokens that no feature depends on.
    """
    # FP16 is the FP32 graph with other types, and is slow on a CPU. A mistake in it shows in any row.
    count = {"fp32": ROWS, "fp16": 1}.get(precision, len(inputs["pixels"]))
    compared = slice(None if precision == "fp32" else 1)
    way_out = "" if precision == "fp32" else f" Or leave {precision} out of {mention('precision')}."
    i_role, lines, error = _state_role(bundle.manifest), [], 0.0
    for role, outputs in expected.items():
        part = slice(1 if role == "i" != i_role else count)  # that one is `i_cached` with fewer outputs
        found = wanted = [rows[part] for rows in outputs]
        if (graph := bundle.graph(role, precision)).precision == precision:
            given = {name: rows[part] for name, rows in inputs.items()}
            found = run_graph(bundle, role, precision, given, threads)
            cosine = worst_cosine(found[compared], wanted[compared])
            if not cosine >= MIN_COSINE[precision]:
                raise ExportError(
                    f"{graph.file} differs from the torch module: cosine {cosine:.6f}.",
                    f"The weights overflow, or this version of torch or ONNX Runtime is at fault.{way_out}",
                )
            lines.append(f"{graph.file}: cosine {cosine:.6f} to the torch module")
        if role == i_role:
            error = float(1 - np.vecdot(found[0], wanted[0]).mean())
            inputs = inputs | state_inputs(bundle.manifest, found)
    return lines, error


def worst_cosine(outputs: list[Array], expected: list[Array]) -> float:
    """The lowest cosine of any row of any output, or NaN if any cosine is NaN."""
    cosines = []
    for pair in zip(outputs, expected, strict=True):
        a, b = (array.reshape(len(array), -1).astype(np.float64) for array in pair)
        with np.errstate(all="ignore"):
            cosines.append((a * b).sum(1) / np.sqrt((a * a).sum(1) * (b * b).sum(1)))
    return float(np.min(cosines))


def measure_fidelity(i_features: Floats, p_features: Floats, full: Floats) -> tuple[bool, str]:
    """Whether the P-features have collapsed, and the figures that show it.

    Each argument has a row for each scene. `full` is what the full ViT gives for the P-frames.
    """
    cosines = p_features @ full.T
    in_own_scene = int((cosines.argmax(1) == np.arange(len(full))).sum())
    return in_own_scene < len(full) / 2, (
        f"mean cosine {cosines.diagonal().mean():.3f} to the full ViT (repeating the I-feature: "
        f"{np.vecdot(i_features, full).mean():.3f}); {in_own_scene} of {len(full)} nearest their own scene"
    )


class TrueFp16(TorchFunctionMode):
    """Matrix products sum in FP32 and round once, as tensor cores do. Torch's other FP16 ops are quick."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is functional.scaled_dot_product_attention:
            with self:  # torch's own kernel keeps the scores in FP32, and the graph does not
                return spelled_out_attention(*args)
        if func in _PRODUCTS and args[0].dtype == torch.float16:
            return func(*(None if tensor is None else tensor.float() for tensor in args)).half()
        return func(*args, **(kwargs or {}))
