"""Flags that several commands share. Each has the name of the library keyword that validates it."""

from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import Any, TypeVar, get_args

import click

from rvit_deploy.backends.choice import BACKENDS
from rvit_deploy.backends.cuda.drivers import CUDA_DRIVERS
from rvit_deploy.bundle.reductions import DEFAULT_DROP, REDUCTIONS
from rvit_deploy.schedules.fixed import SCHEDULES
from rvit_deploy.schedules.keep import KEEP_STRATEGIES
from rvit_deploy.video.options import FITS, DecoderKind, MotionReader

Function = TypeVar("Function", bound=Callable[..., Any])

PATH = click.Path(path_type=Path, readable=False)


class WholeNumbers(click.ParamType[tuple[int, ...]]):
    name = "N,N,..."

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> tuple[int, ...]:
        try:
            return tuple(int(part) for part in value.split(","))
        except ValueError:
            self.fail(f"{value!r} is not whole numbers with commas between them.", param, ctx)


def together(*options: Callable[[Function], Function]) -> Callable[[Function], Function]:
    return lambda function: reduce(lambda wrapped, option: option(wrapped), reversed(options), function)


bundle_flag = click.option("--bundle", type=PATH, help="[default: $RVIT_BUNDLE, or the only one in engines/]")
threads_flag = click.option("--threads", type=click.IntRange(1), help="[default: the cores that may be used]")
json_flag = click.option("--json", "as_json", is_flag=True, help="Print the results as JSON.")
device_flag = click.option("--device", type=click.IntRange(0), help="Which GPU.  [default: 0]")
engine_cache_flag = click.option("--engine-cache", type=PATH, help="A folder for plans, if not the bundle.")

backend_flags = together(
    bundle_flag,
    click.option("--backend", type=click.Choice(BACKENDS), default="auto"),
    click.option("--precision", help="One that the bundle has.  [default: fp16 on a GPU, else the bundle's]"),
    device_flag,
    click.option("--cuda-driver", type=click.Choice(CUDA_DRIVERS), help="[default: cuda-bindings]"),
    engine_cache_flag,
    threads_flag,
)
encoder_flags = together(
    backend_flags,
    click.option("--batch-size", type=click.IntRange(1), help="The most frames in one batch."),
)
source_flags = together(
    click.option("--fps", type=float, help="Frames to sample each second.  [default: 3]"),
    click.option(
        "--interleave",
        type=int,
        help="Under fixed: P-frames after each I-frame; 0 is the plain ViT.  [default: 2]",
    ),
    click.option(
        "--schedule",
        type=click.Choice(SCHEDULES),
        help="Which frames get a pass.  [default: the bundle's]",
    ),
    click.option(
        "--quality", type=float, help="Under quality: the mean cosine to the full model.  [default: 0.98]"
    ),
    click.option(
        "--budget",
        type=float,
        help="Under adaptive: the most mean cost, as a share of a full pass.  [default: 0.5]",
    ),
    click.option(
        "--keep",
        type=click.Choice(KEEP_STRATEGIES),
        help="Which patches a P-frame keeps.  [default: motion for residual, change for cached]",
    ),
    click.option(
        "--fit", type=click.Choice(FITS), help="How a picture becomes a square.  [default: the bundle's]"
    ),
    click.option("--region", type=WholeNumbers(), metavar="X,Y,W,H", help="Use only these displayed pixels."),
    click.option("--start", type=float, help="Seconds from the first frame."),
    click.option("--end", type=float, help="Seconds from the first frame."),
    click.option("--video-stream", type=int, help="Which video stream, counted from 0."),
    click.option("--strict", is_flag=True, help="Fail on a damaged video, and do not decode on."),
    click.option("--motion-reader", type=click.Choice(get_args(MotionReader)), help="[default: pyav]"),
    click.option("--decoder", type=click.Choice(get_args(DecoderKind)), help="[default: software]"),
)

reduction_flags = together(
    click.option(
        "--reduction", type=click.Choice(REDUCTIONS), help="How a P-frame gets fewer tokens.  [default: drop]"
    ),
    click.option(
        "--drop",
        type=click.FloatRange(0, 1, max_open=True),
        help=f"Under drop: the share of patches to drop.  [default: {DEFAULT_DROP}]",
    ),
    click.option(
        "--merge-tokens", type=int, help="Under merge: how many each layer merges.  [default: 40 of 196]"
    ),
    click.option(
        "--resize-pixels", type=int, help="Under resize: a P-frame's side.  [default: about 96 of 224]"
    ),
)
