"""The torch executor on seeded modules, against eager FP32 on the CPU. It needs no bundle."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from itertools import product
from unittest import mock

import numpy as np

from rvit_deploy.errors import BackendError
from tests import tiny
from tests.backends.cuda.workload import collect, random_calls, rows_for, submit_all
from tests.gpu.support import GpuTest, need_modules, skip


class TorchTest(GpuTest):
    def setUp(self):
        super().setUp()
        need_modules("torch", switch="RVIT_REQUIRE_GPU")
        from rvit_deploy.backends import open_device
        from rvit_deploy.backends.torch.executor import check_torch

        try:
            check_torch(self.gpu)
            open_device(self.gpu)
        except BackendError as error:
            skip(str(error), "RVIT_REQUIRE_GPU")

    def open(self, backbone, precision, batch_size, **options):
        from benchmarks.gpu_speed import open_module

        backend = open_module(backbone, precision=precision, batch_size=batch_size, **options)
        return self.enterContext(closing(backend))

    def compare(self, backbone, precision, batch_size, calls, **options):
        from rvit_deploy.backends.torch.eager import EagerBackend

        backend = self.open(backbone, precision, batch_size, **options)
        with ThreadPoolExecutor(1) as worker:  # as in an Encoder, not the thread that opened it
            found = collect(worker.submit(submit_all, backend, calls).result())
            worker.submit(backend.close).result()
        eager = EagerBackend(backbone.vision, precision="fp32", batch_size=batch_size)
        self.check_features(found, collect(submit_all(eager, calls)), precision)


def describe(backbone):
    from rvit_deploy.model.backbone import describe

    return describe(backbone, 0.85)


def seeded(vision, p_encoder):
    from rvit_deploy.model.backbone import Blueprint, assemble, seeded_weights

    blueprint = Blueprint(vision=replace(vision, residual_widths=(vision.width,) * (p_encoder == "residual")))
    return assemble(blueprint, seeded_weights(blueprint), "seeded", random_weights=True)


class TestTiny(TorchTest):
    def test_ragged_calls_match_the_cpu(self):
        for p_encoder in ("residual", "cached"):
            backbone = tiny.backbone(p_encoder, text=False)
            for precision in ("fp32", "fp16"):
                with self.subTest(p_encoder=p_encoder, precision=precision):
                    self.compare(backbone, precision, 12, random_calls(describe(backbone), 12, 16, seed=0))

    def test_a_model_with_no_class_token_matches_the_cpu(self):
        backbone = tiny.siglip("cached")
        self.compare(backbone, "fp32", 6, random_calls(describe(backbone), 6, 16, seed=0))

    def test_a_feature_that_is_no_multiple_of_16_bytes(self):
        backbone = seeded(replace(tiny.VISION, feature_size=23), "residual")
        self.compare(backbone, "fp32", 3, random_calls(describe(backbone), 3, 12, seed=1))

    def test_text_matches_the_cpu(self):
        import torch

        backbone = tiny.backbone("residual")
        inputs = rows_for("text", describe(backbone), 5, np.random.default_rng(0))
        expected = backbone.text(torch.from_numpy(np.stack(inputs["token_ids"]))).numpy()
        for precision in ("fp32", "fp16"):
            found = self.open(backbone, precision, 4).submit("text", inputs, []).result(60)
            self.check_features(found, expected, precision)

    def test_the_hosts_own_tensors_outlive_the_backend(self):
        import torch

        from rvit_deploy.backends.torch import executor as torch_executor

        mine = torch.arange(1000.0, device=torch_executor.torch_device(self.gpu))
        backbone = tiny.backbone("cached", text=False)
        backend = self.open(backbone, "fp16", 4)
        futures = submit_all(backend, random_calls(describe(backbone), 4, 10, seed=2))
        assert mine.sum().item() == 499500
        backend.close()
        assert np.isfinite(collect(futures)).all()
        assert (2 * mine).sum().item() == 999000

    def test_a_wrong_reference_is_refused(self):
        from benchmarks import gpu_speed

        backbone, other = (tiny.backbone("cached", text=False, seed=seed) for seed in (0, 1))
        reference = gpu_speed._reference(other, describe(other))
        backend, message = self.open(backbone, "fp16", 4), ""
        with mock.patch.object(gpu_speed, "_reference", return_value=reference):
            try:
                submit_all(backend, random_calls(describe(backbone), 4, 1, seed=0))
            except BackendError as error:
                message = str(error)
        assert "under 0.999" in message


class TestPycuda(TorchTest):
    def test_ragged_calls_match_the_cpu(self):
        need_modules("pycuda")
        backbone = tiny.backbone("cached", text=False)
        self.compare(
            backbone, "fp32", 6, random_calls(describe(backbone), 6, 30, seed=0), cuda_driver="pycuda"
        )


class TestFullSize(TorchTest):
    """Its graphs run long enough for the streams to overlap."""

    def test_fp16_matches_the_cpu(self):
        from benchmarks.gpu_speed import SHAPES

        for shape, p_encoder in product(SHAPES, ("residual", "cached")):
            with self.subTest(shape=shape, p_encoder=p_encoder):
                backbone, generator = seeded(SHAPES[shape], p_encoder), np.random.default_rng(0)
                calls = [
                    (step, rows_for(step, describe(backbone), rows, generator), list(range(rows)))
                    for rows in (3, 3, 3, 9)
                    for step in "IPP"
                ]
                self.compare(backbone, "fp16", 16, calls)
