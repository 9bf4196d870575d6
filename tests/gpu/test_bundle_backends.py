"""Every GPU backend on an exported bundle, against the CPU backend."""

import tempfile
from contextlib import closing
from functools import cache
from pathlib import Path

from rvit_deploy import Encoder
from rvit_deploy.backends import open_backend
from rvit_deploy.backends.choice import check_library
from rvit_deploy.bundle import Bundle
from rvit_deploy.errors import BackendError
from rvit_deploy.utils import SAMPLE_VIDEO
from tests import tiny
from tests.backends.cuda.workload import collect, random_calls, submit_all
from tests.gpu.support import GpuTest, need_modules, skip


@cache
def _folder():
    return tempfile.TemporaryDirectory()


@cache
def exported(p_encoder):
    path = Path(_folder().name) / p_encoder
    tiny.export(tiny.backbone(p_encoder), path)
    return Bundle(path)


class TestBundleBackends(GpuTest):
    def test_tensorrt(self):
        self.check("tensorrt", "cuda-bindings")

    def test_tensorrt_over_pycuda(self):
        need_modules("pycuda")
        self.check("tensorrt", "pycuda")

    def test_cuda(self):
        self.check("cuda", "cuda-bindings")

    def test_torch(self):
        self.check("torch", "cuda-bindings")

    def check(self, name, cuda_driver):
        need_modules("av", "onnx", "onnxruntime", "onnxscript", "open_clip", "torch")
        try:
            check_library(name, self.gpu)
        except BackendError as error:
            skip(str(error), "RVIT_REQUIRE_ALL")
        for bundle in map(exported, ("residual", "cached")):
            for precision in ("fp32", "fp16"):
                with self.subTest(p_encoder=bundle.manifest.p_encoder, precision=precision):
                    if name == "tensorrt":
                        from rvit_deploy.backends import build_plans

                        build_plans(bundle, gpu=self.gpu, precision=precision, max_batch_size=8)
                    self.compare(bundle, name, precision=precision, cuda_driver=cuda_driver)

    def compare(self, bundle, name, **options):
        calls = random_calls(bundle.manifest, 12, 60, seed=0, text=bool(bundle.manifest.text))

        def run(name, **options):
            with closing(open_backend(bundle, backend=name, batch_size=12, threads=1, **options)) as backend:
                return collect(submit_all(backend, calls))

        def encode(name, **options):
            with Encoder(bundle.path, backend=name, batch_size=12, **options) as encoder:
                return encoder.encode(SAMPLE_VIDEO, end=10).features

        for features in (run, encode):
            found, expected = features(name, **options), features("cpu", precision="fp32")
            self.check_features(found, expected, options["precision"])
