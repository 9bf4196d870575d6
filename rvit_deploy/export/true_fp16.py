"""Runs an FP16 module as a GPU does, at FP32's speed on a CPU that has no FP16 units.

Every result is stored in FP16, so it rounds and overflows as it would there. ONNX Runtime's CPU provider
cannot show that: it widens whole runs of nodes to FP32.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from rvit_deploy.model.transformer import spelled_out_attention

_PRODUCTS = (functional.linear, torch.matmul, Tensor.matmul, Tensor.__matmul__)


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
