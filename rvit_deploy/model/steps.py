"""Wraps a tower as one graph's module, with inputs and outputs in the order of bundle/graph_io.py."""

from torch import Tensor, nn

from rvit_deploy.bundle import PEncoder, Role


class StepModule(nn.Module):
    def __init__(self, tower: nn.Module, role: Role, p_encoder: PEncoder) -> None:
        super().__init__()
        self.tower = tower
        self._method = {"i_cached": "i_cached", "p": f"p_{p_encoder}"}.get(role, "forward")
        self.eval()

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs: Tensor | tuple[Tensor, ...] = getattr(self.tower, self._method)(*inputs)
        return (outputs,) if isinstance(outputs, Tensor) else outputs
