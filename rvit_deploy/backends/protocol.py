"""The `Backend` protocol: the interface between the encoder and the code that runs the graphs."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Literal, Protocol, TypeAlias

from rvit_deploy.bundle import PEncoder, Role
from rvit_deploy.utils import Array, Floats

Step: TypeAlias = Literal["I", "P", "text"]
Inputs: TypeAlias = Mapping[str, Sequence[Array]]  # the rows of each input

# How many videos may be open at once. Each holds one slot between batches.
MAX_LANES = 64


def role_of(step: Step, slots: Sequence[int], p_encoder: PEncoder) -> Role:
    """The graph that runs a step. Only an I step with slots needs to output the key-value cache."""
    if step == "I":
        return "i_cached" if slots and p_encoder == "cached" else "i"
    return "p" if step == "P" else "text"


class Backend(Protocol):
    """Runs batches, and keeps the state of groups of frames in numbered slots. One thread calls it.

    There are `batch_size + MAX_LANES` slots. Calls that name the same slot take effect in the order
    in which they were made, whether or not the earlier ones have finished.
    """

    name: str
    precision: str
    batch_size: int  # the most rows in one call

    def submit(self, step: Step, inputs: Inputs, slots: Sequence[int]) -> Future[Floats]:
        """Start a batch, given one slot a row.

        An I step writes its slots; with no slots it is the plain ViT, and keeps nothing. A P step reads
        its slots. Under `cached` it also updates them, so they must differ. A text step has no slots.

        The first step of each kind may be slow, since it loads its graph. On a GPU, one I step with a slot
        and one without load every image graph.
        """

    def release(self, slot: int) -> None:
        """End a group: only an I step may name this slot next."""

    def close(self) -> None:
        """Finish what was submitted, and free everything."""
