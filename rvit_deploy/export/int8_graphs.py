"""Rewrites an FP32 graph's Gemm nodes into ONNX Runtime's integer products."""

from pathlib import Path

import numpy as np
import onnx_ir as ir
from torch import Tensor

from rvit_deploy.bundle import GraphEntry
from rvit_deploy.export.graphs import save_graph
from rvit_deploy.export.quantisation import Quantised, RoundedLayer
from rvit_deploy.utils import Array

_RUNTIME_DOMAIN = "com.microsoft"


def int8_weights(quantised: Quantised) -> dict[str, Tensor]:
    weights = dict(quantised.vit.state_dict())
    for name, layer in quantised.layers.items():
        del weights[f"{name}.weight"]
        weights |= {f"{name}.rounded": layer.weight, f"{name}.scale": layer.scale, f"{name}.bias": layer.bias}
    return weights


def write_int8_graph(source: GraphEntry, entry: GraphEntry, quantised: Quantised, folder: Path) -> None:
    """Write the INT8 version of `source`. `entry`'s weight file must already hold `int8_weights`."""
    from onnx_ir.passes import common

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
