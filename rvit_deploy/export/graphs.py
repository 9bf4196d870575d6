"""Traces the torch modules into ONNX graphs that share a weight file, and derives others from them.

The weight file decides, as it does in the torch module. A node that reads a weight computes in that weight's
type; any other in the narrowest type that reaches it; constants adapt. No node mixes types, since TensorRT
takes its precision from the graph.
"""

import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.convenience import get_const_tensor
from onnx_ir.passes import common
from onnxscript.optimizer import fold_constants, inline
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn

from rvit_deploy.bundle import Extent, GraphEntry, Manifest, Role, input_ports, output_ports, read_extents
from rvit_deploy.errors import OutputError
from rvit_deploy.model.towers import StepModule
from rvit_deploy.utils import logger

OPSET = 18
_HALF, _FULL = ir.DataType.FLOAT16, ir.DataType.FLOAT
_FLOATS = (_HALF, _FULL)
_EXACT_IN_HALF = (ir.DataType.BOOL, ir.DataType.UINT8, _HALF)  # token ids are not


def write_weights(weights: dict[str, Tensor], path: Path) -> None:
    try:
        save_file(weights, path)
    except SafetensorError as error:  # how it reports a full disk
        raise OutputError(f"Cannot write the bundle's {path.name}: {error}") from error
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors may leave it readable by its owner alone


def write_graph(tower: nn.Module, role: Role, manifest: Manifest, entry: GraphEntry, folder: Path) -> None:
    """Trace one FP32 graph. Its weight file must be in `folder` already."""
    inputs = input_ports(manifest, role)
    with _quiet():
        program = torch.onnx.export(
            StepModule(tower, role, manifest.p_encoder),
            tuple(torch.zeros(2, *port.shape, dtype=getattr(torch, port.dtype)) for port in inputs),
            input_names=[port.name for port in inputs],
            output_names=[port.name for port in output_ports(manifest, role)],
            opset_version=OPSET,
            dynamo=True,
            optimize=False,  # it would merge and rename weights, and the runtimes optimise anyway
            verbose=False,
        )
    assert program
    _free_batch_size(program.model)
    _tidy(program.model)
    save_graph(program.model, entry, folder)


def derive_graph(source: GraphEntry, role: Role, manifest: Manifest, entry: GraphEntry, folder: Path) -> None:
    """Write an FP32 graph again with fewer outputs, or in FP16. This avoids tracing, which is slow."""
    model = ir.load(folder / source.file)
    ports = input_ports(manifest, role, entry.precision) + output_ports(manifest, role, entry.precision)
    types = {port.name: _data_type(port.dtype) for port in ports}
    for value in [value for value in model.graph.outputs if value.name not in types]:
        model.graph.outputs.remove(value)
    if entry.precision == "fp16":
        weights = _weight_extents(model, folder / entry.weights)
        narrow(model.graph, {name: _data_type(extent.dtype) for name, extent in weights.items()}, types)
    common.RemoveUnusedNodesPass()(model)
    save_graph(model, entry, folder)


def _data_type(dtype: str) -> ir.DataType:
    return ir.DataType.from_numpy(np.dtype(dtype))


def _free_batch_size(model: ir.Model) -> None:
    """Let a graph that was traced at one batch size take any.

    Tracing with a symbolic size takes 2.5 times as long. The modules never read the batch size (they
    use `view` with -1; a `reshape` that copies would record it), so it is only in the annotations.
    Export checks each graph at another size.
    """
    ports = {*model.graph.inputs, *model.graph.outputs}
    for value in (value for node in model.graph for value in node.outputs if value not in ports):
        value.shape = None
    for value in ports:
        assert value.shape
        value.shape = ir.Shape(["batch", *value.shape[1:]])


def _tidy(model: ir.Model) -> None:
    inline(model)
    fold_constants(model, onnx_shape_inference=True, should_fold=_should_fold)
    common.RemoveUnusedNodesPass()(model)
    common.RemoveUnusedOpsetsPass()(model)
    common.ClearMetadataAndDocStringPass()(model)  # stack traces, with the exporting machine's paths


def _should_fold(node: ir.Node) -> bool | None:
    return False if any(value is not None and value.is_initializer() for value in node.inputs) else None


def _weight_extents(model: ir.Model, weights: Path) -> dict[str, Extent]:
    """Where the file holds each initializer that is a weight, by its name in the graph."""
    extents = {f"tower.{name}": extent for name, extent in read_extents(weights).items()}
    return {name: extents[name] for name in model.graph.initializers if name in extents}


def save_graph(model: ir.Model, entry: GraphEntry, folder: Path) -> None:
    """Save the graph, with its weights as external data in the entry's safetensors file."""
    for name, extent in _weight_extents(model, folder / entry.weights).items():
        model.graph.initializers[name].const_value = ir.ExternalTensor(
            entry.weights,
            extent.offset,
            extent.length,
            _data_type(extent.dtype),
            shape=ir.Shape(extent.shape),
            name=name,
        )
    logger.info("Writing %s.", entry.file)
    ir.save(model, folder / entry.file)


@contextmanager
def _quiet() -> Iterator[None]:
    """Suppress the ONNX exporter's warnings about its own internals, which a user cannot act on."""
    with warnings.catch_warnings(action="ignore"), ExitStack() as cleanup:
        for each in map(logging.getLogger, ("torch.onnx", "onnxscript")):
            cleanup.callback(each.setLevel, each.level)
            each.setLevel(logging.ERROR)
        yield


def narrow(graph: ir.Graph, weights: Mapping[str, ir.DataType], ports: Mapping[str, ir.DataType]) -> None:
    """Retype `graph` in place, given the types of its weights and of its inputs and outputs, by name."""
    for value in graph.inputs:
        value.dtype = ports[str(value.name)]
    for name, dtype in weights.items():
        graph.initializers[name].dtype = dtype

    wide = _after_last_weight(graph, weights, ports)
    converted: dict[tuple[ir.Value, ir.DataType], ir.Value] = {}
    for node in list(graph):
        if node.op_type == "Constant":
            continue
        floats = {index: value for index, value in enumerate(node.inputs) if value and value.dtype in _FLOATS}
        if node.op_type == "Cast":
            dtype = _retype_cast(node)
        else:
            variables = [value for value in floats.values() if get_const_tensor(value) is None]
            deciding = [value for value in floats.values() if value.name in weights] or variables
            is_wide = node in wide or (deciding and all(value.dtype == _FULL for value in deciding))
            dtype = _FULL if is_wide else _HALF
            for index, value in floats.items():
                if value.dtype != dtype:
                    if (value, dtype) not in converted:
                        converted[value, dtype] = _convert(value, dtype, graph, node)
                    node.replace_input_with(index, converted[value, dtype])
        for value in node.outputs:
            if value.dtype == _FULL:
                value.dtype = dtype
    assert all(value.dtype == ports[str(value.name)] for value in graph.outputs)


def _after_last_weight(
    graph: ir.Graph, weights: Mapping[str, ir.DataType], ports: Mapping[str, ir.DataType]
) -> set[ir.Node]:
    """The nodes between the last weights and an FP32 output. They normalise it, which would overflow FP16."""
    found: set[ir.Node] = set()
    values: list[ir.Value | None] = [value for value in graph.outputs if ports[str(value.name)] == _FULL]
    while values:
        value = values.pop()
        node = None if value is None else value.producer()
        if node is None or node in found or any(v is not None and v.name in weights for v in node.inputs):
            continue
        found.add(node)
        values += node.inputs
    return found


def _retype_cast(node: ir.Node) -> ir.DataType:
    source = node.inputs[0]
    assert source
    if node.attributes["to"].as_int() == _FULL and source.dtype in _EXACT_IN_HALF:
        node.attributes["to"] = ir.AttrInt64("to", _HALF)
        return _HALF
    return _FULL


def _convert(value: ir.Value, dtype: ir.DataType, graph: ir.Graph, reader: ir.Node) -> ir.Value:
    name = f"{value.name}_{dtype.name.lower()}"
    if (constant := get_const_tensor(value)) is not None:
        converted = ir.tensor(constant.numpy().astype(dtype.numpy()))
        node = ir.node("Constant", [], {"value": converted}, name=name)
    else:
        node = ir.node("Cast", [value], {"to": int(dtype)}, name=name)
    graph.insert_before(reader, node)
    result = node.outputs[0]
    result.name, result.dtype = name, dtype
    return result
