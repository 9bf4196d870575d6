"""Rounds the image tower's linear layers to 8 bits, and writes the graphs that use them.

Each token has its own scale, so a frame does not depend on its neighbours in the batch, and a picture
unlike the calibration pictures is not clipped. Calibration only evens out the channels and corrects biases.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes import common
from torch import Tensor, nn

from rvit_deploy.bundle import GraphEntry
from rvit_deploy.export.graphs import save_graph
from rvit_deploy.model.backbone import build_tower
from rvit_deploy.model.towers import ViT
from rvit_deploy.schedules import keep_uniform, to_patches
from rvit_deploy.utils import Array, Pixels

_WEIGHT_LIMIT = 127
# The mean 1 - cosine to FP32 that all the rounded layers together may cause.
_ERROR_ALLOWED = 0.005
# No GELU goes below this, so a row of activations needs few levels under its zero point.
_LEAST_ACTIVATION = -0.17
# In a nearly black frame the tokens hardly differ, and rounding here can drown the difference: dinov2-small
# falls to a cosine of 0.89 on title cards. The first-order estimate does not show it, so it is measured.
_FIRST_MLP = ("blocks.0.up", "blocks.0.down")
_MOST_ERROR_IN_THE_DARK = 0.015
_READERS = {"norm1": ("query", "key", "value"), "norm2": ("up",)}

_RUNTIME_DOMAIN = "com.microsoft"


class RoundedLayer(nn.Module):
    """`weight` is int8 `[in, out]`, and `scale` has a value for each output."""

    def __init__(self, weight: Tensor, scale: Tensor, bias: Tensor, follows_activation: bool) -> None:
        super().__init__()
        self.weight, self.scale, self.bias, self.follows_activation = weight, scale, bias, follows_activation
        self.zero_point = 32 if follows_activation else 128
        self.least_step = -_LEAST_ACTIVATION / self.zero_point if follows_activation else 1e-12

    def forward(self, x: Tensor) -> Tensor:
        """The quantised layer in torch, computed as the ONNX graph computes it."""
        largest = (x if self.follows_activation else x.abs()).amax(-1, keepdim=True)
        step = (largest / (255 - self.zero_point)).clamp(min=self.least_step)
        return (x / step).round() @ self.weight.float() * self.scale * step + self.bias


@dataclass(frozen=True)
class Quantised:
    vit: ViT  # computes what the original does, in float
    layers: dict[str, RoundedLayer]  # by name; the others stay in float
    sensitive: tuple[str, ...]  # the layers that stay in float because rounding them costs too much


def quantise(original: ViT, pictures: Pixels, kept: int) -> Quantised:
    vit = copy.deepcopy(original)
    frames = torch.tensor(pictures)[:, None]
    linears = {name: m for name, m in vit.blocks.named_modules(prefix="blocks") if isinstance(m, nn.Linear)}
    means: dict[str, list[Tensor]] = defaultdict(list)
    extremes: dict[str, list[Tensor]] = defaultdict(list)

    def see(name: str, layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        means[name].append(inputs[0].mean((0, 1)))
        if name.endswith((".value", ".up")):  # one reader of each LayerNorm
            extremes[name] += inputs[0].amin((0, 1)), inputs[0].amax((0, 1))

    with _watching(linears, see), torch.no_grad():
        exact = [_features(vit, frame, kept) for frame in frames]
    mean = {name: torch.stack(rows).mean(0) for name, rows in means.items()}
    for index, block in enumerate(vit.blocks):
        for norm, readers in _READERS.items():
            if block.probe is not None:  # its query reads that
                readers = tuple(reader for reader in readers if reader != "query")
            names = [f"blocks.{index}.{reader}" for reader in readers]
            centre = mean[names[-1]]  # the last block's query sees only the class token
            reach = (torch.stack(extremes[names[-1]]) - centre).abs().amax(0)
            _even_out(block.get_submodule(norm), [linears[name] for name in names], centre, reach)
            mean |= dict.fromkeys(names, torch.zeros_like(centre))

    layers = {name: _round(linear, mean[name], name.endswith(".down")) for name, linear in linears.items()}
    with torch.no_grad():
        rounded = _with_layers(vit, layers)
        found = torch.cat([_features(rounded, frame, kept) for frame in frames[::2]])  # neighbours are alike
        error = 1 - (found * torch.cat(exact[::2])).sum(1).mean()
    if not error <= _ERROR_ALLOWED:  # finding the layers at fault takes several times as long
        errors = _expected_errors(linears, layers, (_features(vit, frame, kept) for frame in frames))
        while sum(errors.values()) > _ERROR_ALLOWED:
            worst = max(errors, key=lambda name: errors[name] / layers[name].weight.numel())
            del errors[worst], layers[worst]
    if not _error_in_the_dark(vit, layers, torch.tensor(pictures[0])) <= _MOST_ERROR_IN_THE_DARK:
        layers = {name: layer for name, layer in layers.items() if name not in _FIRST_MLP}
    return Quantised(vit, layers, tuple(name for name in linears if name not in layers))


def _features(vit: ViT, pixels: Tensor, kept: int) -> Tensor:
    """The I-feature and, since a residual token is unlike any patch, a P-feature too."""
    features = vit.transform(vit.embed_pixels(pixels).requires_grad_())[0]
    if not vit.config.residual_widths:
        return features
    patches = torch.from_numpy(to_patches(pixels[0].numpy(), vit.config.grid))
    positions = torch.from_numpy(keep_uniform(vit.config.grid, kept))[None]
    i_features = features.detach().requires_grad_()
    return torch.cat([features, vit.p_residual(patches[positions], positions, i_features)])


@contextmanager
def _watching(linears: Mapping[str, nn.Module], hook: Callable[..., None]) -> Iterator[None]:
    """Register a forward hook on each layer. It gets the layer's name before torch's own arguments."""
    with ExitStack() as hooks:
        for name, linear in linears.items():
            hooks.enter_context(linear.register_forward_hook(partial(hook, name)))
        yield


def _even_out(norm: nn.Module, readers: list[nn.Linear], centre: Tensor, reach: Tensor) -> None:
    """Centre a LayerNorm's channels, and move half of their range into the layers that read them.

    This is SmoothQuant (Xiao et al., 2023). In float it changes nothing.
    """
    columns = torch.cat([reader.weight for reader in readers]).square().mean(0).sqrt()
    reach, columns = (each.clamp(min=0.05 * float(each.median()) + 1e-12) for each in (reach, columns))
    step = (reach / columns).sqrt()
    step /= step.median()
    norm.get_parameter("weight").div_(step)
    norm.get_parameter("bias").sub_(centre).div_(step)
    for reader in readers:
        reader.bias.add_(reader.weight @ centre)
        reader.weight.mul_(step)


def _round(linear: nn.Linear, mean_input: Tensor, follows_activation: bool) -> RoundedLayer:
    # Without VNNI, x86 sums the products of neighbouring pairs in 16 bits, which hold 255 x 128. So a pair's
    # sum is limited like a weight, and rounding adds 1 at most. Large weights are seldom neighbours.
    weight = linear.weight
    pairs = weight[:, :-1:2] + weight[:, 1::2]
    scale = torch.maximum(weight.abs().amax(1), pairs.abs_().amax(1)).clamp(min=1e-20) / _WEIGHT_LIMIT
    levels = (weight / scale[:, None]).round_()
    # The mean error is the same for every token, so attention cannot average it away. The bias takes it out.
    bias = linear.bias + weight @ mean_input - scale * (levels @ mean_input)
    return RoundedLayer(levels.to(torch.int8).T.contiguous(), scale, bias, follows_activation)


def _error_in_the_dark(vit: ViT, layers: dict[str, RoundedLayer], picture: Tensor) -> float:
    """The largest 1 - cosine that the rounded layers cause as a picture fades to black."""
    pixels = torch.stack([picture // 64, picture // 128, picture * 0])
    with torch.no_grad():
        return float(1 - (_with_layers(vit, layers)(pixels) * vit(pixels)).sum(1).min())


def _with_layers(vit: ViT, layers: dict[str, RoundedLayer]) -> ViT:
    """A tower that has these layers, and shares the other weights."""
    rounded = build_tower(ViT, vit.config, vit.state_dict())
    for name, layer in layers.items():
        rounded.set_submodule(name, layer)
    return rounded


def _expected_errors(
    linears: dict[str, nn.Linear], layers: dict[str, RoundedLayer], passes: Iterable[Tensor]
) -> dict[str, float]:
    """The 1 - cosine that rounding each layer would cause, to first order, from one backward pass a picture.

    For a random normal r, the mean square of r . (change in the feature) is twice that error.
    """
    errors, rows = dict.fromkeys(layers, 0.0), 0
    generator = torch.Generator().manual_seed(0)

    def add_error(name: str, change: Tensor, gradient: Tensor) -> None:
        errors[name] += float((change * gradient).sum()) ** 2 / 2

    def see(name: str, layer: nn.Module, inputs: tuple[Tensor], y: Tensor) -> None:
        y.register_hook(partial(add_error, name, layers[name](inputs[0].detach()) - y.detach()))  # type: ignore[no-untyped-call]

    with _watching(linears, see), torch.enable_grad():
        for features in passes:  # each is computed here, while the hooks are in place
            torch.autograd.backward(features, torch.randn(features.shape, generator=generator))
            rows += len(features)
    return {name: error / rows for name, error in errors.items()}


def int8_weights(quantised: Quantised) -> dict[str, Tensor]:
    weights = dict(quantised.vit.state_dict())
    for name, layer in quantised.layers.items():
        del weights[f"{name}.weight"]
        weights |= {f"{name}.rounded": layer.weight, f"{name}.scale": layer.scale, f"{name}.bias": layer.bias}
    return weights


def write_int8_graph(source: GraphEntry, entry: GraphEntry, quantised: Quantised, folder: Path) -> None:
    """Write the INT8 version of `source`. `entry`'s weight file must already hold `int8_weights`."""
    model = ir.load(folder / source.file)
    graph = model.graph
    graph.opset_imports[_RUNTIME_DOMAIN] = 1
    for node in [node for node in graph if node.op_type == "Gemm"]:
        x, weight, bias = (*node.inputs, None)[:3]
        assert x
        assert weight
        name = str(weight.name).removesuffix(".weight")
        if layer := quantised.layers.get(name.removeprefix("tower.")):
            tape = ir.tape.Tape()
            result = _int8_linear(tape, x, name, layer, bias)
            graph.insert_before(node, tape.nodes)
            graph.initializers.update({str(value.name): value for value in tape.initializers})
            ir.convenience.replace_all_uses_with(node.outputs[0], result)
    common.RemoveUnusedNodesPass()(model)
    common.CommonSubexpressionEliminationPass()(model)  # the query, key and value round one input
    save_graph(model, entry, folder)


def _int8_linear(
    tape: ir.tape.Tape, x: ir.Value, name: str, layer: RoundedLayer, bias: ir.Value | None
) -> ir.Value:
    """Record `RoundedLayer` as ONNX nodes. The product takes one input scale, so rows are scaled outside."""

    def constant(value: np.generic | Array) -> ir.Value:
        return tape.op("Constant", [], {"value": ir.tensor(np.asarray(value))})

    one, zero = constant(np.float32(1)), constant(np.uint8(layer.zero_point))
    sizes = x if layer.follows_activation else tape.op("Abs", [x])
    largest = tape.op("ReduceMax", [sizes, constant(np.array([1]))])
    step = tape.op("Div", [largest, constant(np.float32(255 - layer.zero_point))])
    step = tape.op("Max", [step, constant(np.float32(layer.least_step))])
    levels = tape.op("QuantizeLinear", [tape.op("Mul", [x, tape.op("Reciprocal", [step])]), one, zero])
    rounded = tape.initializer(ir.tensor(layer.weight.numpy(), name=f"{name}.rounded"))
    scale = tape.initializer(ir.tensor(layer.scale.numpy(), name=f"{name}.scale"))
    product = tape.op("MatMulIntegerToFloat", [levels, rounded, one, scale, zero], domain=_RUNTIME_DOMAIN)
    return tape.op("Add", [tape.op("Mul", [product, step]), bias])
