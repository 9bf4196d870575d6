"""Backends run a bundle's graphs on batches of arrays, on the CPU or a GPU. `choice.py` has their table."""

from rvit_deploy.backends.choice import BACKEND_NAMES, GPU_BACKENDS, open_backend, uses_gpu, without_gpu
from rvit_deploy.backends.cuda.drivers import CUDA_DRIVERS, open_device
from rvit_deploy.backends.cuda.probe import Gpu, NoGpuError, check_driver, find_gpu, use_gpu
from rvit_deploy.backends.onnx_session import open_session
from rvit_deploy.backends.protocol import MAX_LANES, Backend, Step
from rvit_deploy.backends.self_check import MIN_COSINE, read_reference
from rvit_deploy.backends.tensorrt.bindings import is_installed
from rvit_deploy.backends.tensorrt.build import build_plans, choose_gpu
from rvit_deploy.backends.tensorrt.plans import (
    MAX_BATCH_SIZE,
    PlanError,
    Plans,
    build_command,
    default_precision,
    gpu_precision,
    is_build_output,
)
