"""The graphs of the tiny bundles, against the modules and against ONNX's own checker and evaluator."""

import numpy as np
import onnx
import pytest
import torch
from onnx.reference import ReferenceEvaluator

from rvit_deploy.bundle import REFERENCE, Bundle, input_ports, output_ports, roles
from rvit_deploy.export import checks
from rvit_deploy.model.rebuild import rebuild_tower, to_precision
from tests import tiny

FLOATS = {onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16}


def source_tower(manifest, role):
    if manifest.vision.pooling == "attention":
        model = tiny.siglip(manifest.p_encoder)
    else:
        model = tiny.backbone(manifest.p_encoder, text=bool(manifest.text))
    return model.text if role == "text" else model.vision


def some_inputs(manifest, rows):
    """Unlike export's own: noise, with black and white among it."""
    generator, vision = np.random.default_rng(rows), manifest.vision
    pixels = np.stack(tiny.changing_frames(rows))
    patches = generator.integers(0, 256, (rows, manifest.kept_patches, vision.patch_values), np.uint8)
    pixels[1:2], patches[1:2], pixels[2:3], patches[2:3] = 0, 0, 255, 255
    positions = np.stack(
        [generator.permutation(vision.patches)[: manifest.kept_patches] for _ in range(rows)]
    )
    token_ids = generator.integers(1, 49406, (rows, 77))
    token_ids[:, 0] = 49406  # the start and the end, which FP16 cannot tell apart
    token_ids[np.arange(rows), generator.integers(2, 77, rows)] = 49407
    inputs = {"pixels": pixels, "patches": patches, "positions": positions, "token_ids": token_ids}
    inputs["token_vectors"] = generator.standard_normal((rows, 64, vision.width), np.float32)
    first = "i_cached" if manifest.p_encoder == "cached" else "i"
    outputs = checks.run_module(source_tower(manifest, first), first, manifest, inputs)
    return inputs | checks.state_inputs(manifest, outputs)


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("fp16", 2e-2)])
def test_each_graph_equals_the_module(bundle, rows, precision, tolerance):
    bundle = Bundle(bundle)
    manifest, inputs = bundle.manifest, some_inputs(bundle.manifest, rows)
    for role in roles(manifest):
        assert bundle.graph(role, precision).precision == precision
        expected = checks.run_module(source_tower(manifest, role), role, manifest, inputs)
        found = checks.run_graph(bundle, role, precision, inputs, threads=1)
        for port, ours, theirs in zip(output_ports(manifest, role, precision), found, expected, strict=True):
            assert (ours.shape, ours.dtype) == ((rows, *port.shape), port.dtype)
            np.testing.assert_allclose(ours, theirs, atol=tolerance)


def test_fp16_graphs_hold_in_onnxs_evaluator_and_the_rebuilt_module_follows_them(bundle):
    """The evaluator computes each node in the type that the graph gives it."""
    bundle = Bundle(bundle)
    manifest, inputs = bundle.manifest, some_inputs(bundle.manifest, 3)
    for role in roles(manifest):
        feed = {
            port.name: inputs[port.name].astype(port.dtype) for port in input_ports(manifest, role, "fp16")
        }
        found = ReferenceEvaluator(onnx.load(bundle.path / f"{role}.fp16.onnx")).run(None, feed)
        full = checks.run_module(source_tower(manifest, role), role, manifest, inputs)
        half = checks.run_module(rebuild_tower(bundle, role, "fp16"), role, manifest, feed)
        assert [array.dtype for array in found] == [array.dtype for array in half]
        assert tiny.cosines(found[0], full[0]).min() >= 0.9999
        assert tiny.cosines(found[0], half[0]).min() >= 0.9999
        assert not np.array_equal(half[0], full[0])
        np.testing.assert_allclose(np.linalg.norm(found[0], axis=1), 1, atol=1e-6)


def test_fp16_graphs_are_well_typed_and_fp32_only_at_their_ends(bundle):
    for path in bundle.glob("*.fp16.onnx"):
        onnx.checker.check_model(path, full_check=True)
        model = onnx.load(path)
        assert model.opset_import[0].version == 18
        del model.graph.value_info[:]
        graph = onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True).graph
        types = {
            v.name: v.type.tensor_type.elem_type for v in (*graph.input, *graph.value_info, *graph.output)
        }
        types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
        wide = []
        for node in graph.node:
            floats = {types[name] for name in node.input if name} & FLOATS
            assert len(floats) <= 1, node
            assert node.op_type == "Cast" or onnx.TensorProto.UINT8 not in map(types.get, node.input)
            if floats == {onnx.TensorProto.FLOAT} and node.op_type not in ("Cast", "Reshape"):
                wide.append(node.op_type)
        head, is_text = ["LayerNormalization", "Gemm"], path.name.startswith("text")
        if Bundle(bundle).manifest.vision.pooling == "attention":
            ends = head if is_text else ["Gemm", "Add", "Gather"]
        else:
            ends = ["ArgMax" if is_text else "Gemm", *head]
        assert wide == [*ends, "Mul", "ReduceSum", "Sqrt", "Div"]


def test_graphs_share_their_weights_and_hold_no_paths(bundle):
    for path in bundle.glob("*.onnx"):
        role, precision, _ = path.name.split(".")
        tensors = onnx.load(path, load_external_data=False).graph.initializer
        files = {
            entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"
        }
        assert files == {f"{'text' if role == 'text' else 'image'}.{precision}.safetensors"}
        assert b"site-packages" not in path.read_bytes()


def test_the_reference_features_are_what_the_graphs_give(residual_bundle):
    bundle = Bundle(residual_bundle)
    with np.load(bundle.verified(REFERENCE)) as file:
        reference = dict(file)
    for role in roles(bundle.manifest):
        (found,) = checks.run_graph(bundle, role, "fp32", reference, threads=1)
        np.testing.assert_allclose(found, reference[f"{role}_features"], atol=1e-5)


def test_to_precision_gives_the_bundles_module_and_leaves_its_own_alone(residual_bundle):
    bundle = Bundle(residual_bundle)
    for role in ("p", "text"):
        tower = source_tower(bundle.manifest, role)
        stored = rebuild_tower(bundle, role, "fp16").state_dict()
        torch.testing.assert_close(to_precision(tower, "fp16").state_dict(), stored, rtol=0, atol=0)
        assert {weight.dtype for weight in tower.parameters()} == {torch.float32}
