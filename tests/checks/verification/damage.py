import json
import shutil
from dataclasses import asdict

from rvit_deploy.bundle import describe_file


def with_damaged_p_encoder(bundle, copy):
    """A copy whose P graph sees the negative of each patch. Its checksums hold."""
    import onnx

    shutil.copytree(bundle, copy)
    manifest = json.loads((copy / "manifest.json").read_text())
    path = copy / manifest["graphs"]["fp32"]["p"]["file"]
    model = onnx.load(path, load_external_data=False)
    for node in model.graph.node:
        node.input[:] = ["negative" if name == "patches" else name for name in node.input]
    model.graph.node.insert(0, onnx.helper.make_node("BitwiseNot", ["patches"], ["negative"]))
    path.write_bytes(model.SerializeToString())
    manifest["files"][path.name] = asdict(describe_file(path))
    (copy / "manifest.json").write_text(json.dumps(manifest))
    return copy
