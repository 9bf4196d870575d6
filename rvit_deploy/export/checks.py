"""Checks exported graphs against the torch modules, and P-features against the full ViT.

Every result is stored in FP16, so it rounds and overflows as it would there. ONNX Runtime's CPU provider
cannot show that: it widens whole runs of nodes to FP32.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from rvit_deploy.backends import open_session
from rvit_deploy.bundle import Bundle, Manifest, Role, input_ports, state_ports
from rvit_deploy.model.towers import StepModule
from rvit_deploy.model.transformer import spelled_out_attention
from rvit_deploy.schedules import keep_changed, to_patches
from rvit_deploy.text.sentences import SentenceTokenizer
from rvit_deploy.utils import SAMPLE_VIDEO, SCENES, Array, Floats, Pixels
from rvit_deploy.video import open_for

MIN_COSINE = {"fp32": 0.9999, "fp16": 0.999, "int8": 0.97}  # to the FP32 module
ROWS = 3  # not the batch size that graphs are traced at
_PRODUCTS = (functional.linear, torch.matmul, Tensor.matmul, Tensor.__matmul__)


@dataclass(frozen=True, kw_only=True)
class Fidelity:
    """P-features against the full ViT's, on one frame of each scene of the embedded clip."""

    frames: int
    in_own_scene: int  # how many are nearest to a full feature of their own scene
    cosine: float
    repeat_cosine: float  # of the baseline that repeats the I-feature

    @property
    def collapsed(self) -> bool:
        return self.in_own_scene < self.frames / 2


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
    inputs: dict[str, Array] = {
        "pixels": i_frames,
        "patches": np.stack(patches),
        "positions": np.stack(positions),
    }
    return inputs | (tokenizer.batch(scene.sentence for scene in SCENES) if tokenizer else {})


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


def state_inputs(manifest: Manifest, outputs: list[Array]) -> dict[str, Array]:
    """The state inputs of a P step, by port name, taken from an I step's outputs."""
    return dict(zip((port.name for port in state_ports(manifest)), outputs[1:] or outputs, strict=True))


def run_module(tower: nn.Module, role: Role, manifest: Manifest, inputs: dict[str, Array]) -> list[Array]:
    tensors = [torch.from_numpy(inputs[port.name]) for port in input_ports(manifest, role)]
    half = any(weight.dtype == torch.float16 for weight in tower.parameters())
    with torch.inference_mode(), TrueFp16() if half else nullcontext():
        return [output.numpy() for output in StepModule(tower, role, manifest.p_encoder)(*tensors)]


def run_graph(
    bundle: Bundle, role: Role, precision: str, inputs: dict[str, Array], threads: int
) -> list[Array]:
    graph = bundle.graph(role, precision)
    feed = {
        p.name: inputs[p.name].astype(p.dtype) for p in input_ports(bundle.manifest, role, graph.precision)
    }
    outputs: list[Array] = open_session(bundle, graph, threads).run(None, feed)
    return outputs


def worst_cosine(outputs: list[Array], expected: list[Array]) -> float:
    """The lowest cosine of any row of any output, or NaN if any cosine is NaN."""
    cosines = []
    for pair in zip(outputs, expected, strict=True):
        a, b = (array.reshape(len(array), -1).astype(np.float64) for array in pair)
        with np.errstate(all="ignore"):
            cosines.append((a * b).sum(1) / np.sqrt((a * a).sum(1) * (b * b).sum(1)))
    return float(np.min(cosines))


def measure_fidelity(i_features: Floats, p_features: Floats, full: Floats) -> Fidelity:
    """Each has a row for each scene. `full` is what the full ViT gives for the P-frames."""
    cosines = p_features @ full.T
    return Fidelity(
        frames=len(full),
        in_own_scene=int((cosines.argmax(1) == np.arange(len(full))).sum()),
        cosine=float(cosines.diagonal().mean()),
        repeat_cosine=float(np.vecdot(i_features, full).mean()),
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
