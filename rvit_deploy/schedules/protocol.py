"""What a schedule is. A new one is a module here with a `make` function, and its name in `ScheduleName`."""

from concurrent.futures import Future
from dataclasses import dataclass
from importlib import import_module
from typing import NamedTuple, Protocol

from rvit_deploy.bundle import Bundle
from rvit_deploy.options import FrameOptions
from rvit_deploy.schedules.planner import Kind, PlannedFrame, Planner
from rvit_deploy.utils import Floats, Pixels


class Passes(Protocol):
    """How a schedule runs the model."""

    def put(self, frame: PlannedFrame) -> Future[Floats]:
        """Queue a pass."""

    def flush(self) -> None:
        """Start the queued passes, without waiting for a full batch."""


class Row(NamedTuple):
    kind: Kind
    feature: Future[Floats]

    @classmethod
    def known(cls, kind: Kind, feature: Floats) -> "Row":
        future = Future[Floats]()
        future.set_result(feature)
        return cls(kind, future)


class Schedule(Protocol):
    """Takes one video's frames, and gives a row for each, in order. On a file it may hold frames back."""

    def add(self, pixels: Pixels, motion: Floats | None = None) -> list[Row]: ...

    def finish(self) -> list[Row]:
        """The rows of all the frames that are held. More frames may follow."""


@dataclass(frozen=True, kw_only=True)
class Setup:
    """What a schedule is made from. `options` has every option, with its default filled in."""

    bundle: Bundle
    options: FrameOptions
    restart_at_cuts: bool
    precision: str
    live: bool

    def planner(self) -> Planner:
        manifest, keep = self.bundle.manifest, self.options["keep"] or "change"
        return Planner(
            grid=manifest.vision.grid,
            kept=manifest.kept_patches,
            p_encoder=manifest.p_encoder,
            keep=keep if manifest.vision.reduction.kind == "drop" else "uniform",  # which keeps all, in order
        )


def make_schedule(setup: Setup, passes: Passes) -> Schedule:
    """A schedule for a video's start, or for after a gap.

    Raises:
        OptionError: This bundle, or this precision, cannot give what the options ask for.
    """
    schedule: Schedule = import_module(f"{__package__}.{setup.options['schedule']}").make(setup, passes)
    return schedule
