"""Turns decoded frames into pictures for people: deinterlaced, upright, with square pixels, in BT.709."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import chain, groupby
from typing import TypeVar

import numpy as np
from av import VideoFrame
from av.filter import Graph

from rvit_deploy.utils import Pixels
from rvit_deploy.video.picture.geometry import Shape
from rvit_deploy.video.picture.scaling import add_source, break_cycles, drop_tags_that_swscale_refuses
from rvit_deploy.video.picture.tone_mapping import HDR_TRANSFERS, USUAL_PEAK, tone_map

T = TypeVar("T")

_HALD_LEVEL = 8  # a table of 64 levels of each colour


def for_people(
    frames: Iterable[tuple[VideoFrame, Shape, T]], sides: tuple[int, int], pixel_format: str
) -> Generator[tuple[VideoFrame, T], None, None]:
    """Each frame with its label, at the width and height of `sides`. Bars fill what another shape leaves."""

    def kind(each: tuple[VideoFrame, Shape, T]) -> object:
        frame, shape, _ = each
        colour = frame.colorspace, frame.color_range, frame.color_trc, frame.color_primaries
        return shape, frame.width, frame.height, frame.format.name, colour

    for _, alike in groupby(frames, kind):
        yield from _filtered(alike, sides, pixel_format)


def _filtered(
    frames: Iterator[tuple[VideoFrame, Shape, T]], sides: tuple[int, int], pixel_format: str
) -> Iterator[tuple[VideoFrame, T]]:
    first = frame, shape, _ = next(frames)
    graph, labels = Graph(), deque[T]()
    graph.threads = 1
    try:
        transfer, primaries = frame.color_trc, frame.color_primaries
        tags = transfer, primaries, frame.colorspace
        drop_tags_that_swscale_refuses(frame)
        source = add_source(graph, frame)
        steps = [graph.add(*step) for step in _steps(frame, shape, sides, transfer in HDR_TRANSFERS)]
        table = None
        if transfer in HDR_TRANSFERS:
            colours = VideoFrame.from_ndarray(_hald(transfer, primaries, shape.peak or USUAL_PEAK), "rgb24")
            table, colours.pts = add_source(graph, colours), 0
            steps.append(graph.add("haldclut", "clut=first"))
            table.link_to(steps[-1], 0, 1)
        matrix = "out_color_matrix=bt709:out_range=tv" if pixel_format.startswith("yuv") else "flags=bicubic"
        last = (
            ("scale", f"interl=0:{matrix}"),
            ("format", pixel_format),
            ("pad", "{}:{}:-1:-1".format(*sides)),
        )
        sink = graph.add("buffersink")
        graph.link_nodes(source, *steps, *(graph.add(*step) for step in last), sink).configure()
        if table:
            table.push(colours)
            table.push(None)
        for number, each in enumerate(chain([first], frames, [None])):  # None flushes the filters
            if each:
                frame = each[0]
                labels.append(each[2])
                drop_tags_that_swscale_refuses(frame)
                frame.pts = number
                source.push(frame)
                frame.color_trc, frame.color_primaries, frame.colorspace = tags
            else:
                source.push(None)
            with suppress(BlockingIOError, EOFError):
                while labels:
                    yield graph.vpull(), labels.popleft()
    finally:
        break_cycles(graph)


def _steps(
    frame: VideoFrame, shape: Shape, sides: tuple[int, int], is_hdr: bool
) -> Iterator[tuple[str, str]]:
    if min(frame.width, frame.height) > 2:  # the least that it takes
        yield "yadif", "deint=interlaced"
    yield "crop", "w={}:h={}:x={}:y={}:exact=1".format(shape.width, shape.height, *shape.corner)
    turn, size = shape.orientation, sides
    zoom = min(side / own for side, own in zip(sides, shape.displayed, strict=True))
    fitted = [max(2, round(own * zoom) // 2 * 2) for own in shape.displayed]
    width, height = size if sum(sides) - sum(fitted) <= 0.01 * sum(sides) + 4 else fitted
    scaled = f"w={height}:h={width}" if turn.transpose else f"w={width}:h={height}"
    yield "scale", f"interl=0:flags=bicubic:{scaled}"
    if is_hdr:
        yield "format", "gbrpf32le"  # haldclut is quickest with floats
    if turn.transpose:
        yield "transpose", "cclock_flip"
    yield from [("hflip", "")] * turn.flip_x + [("vflip", "")] * turn.flip_y


@lru_cache(maxsize=4)
def _hald(transfer: int, primaries: int, peak: float) -> Pixels:
    """Our tone mapping as a Hald picture, with which FFmpeg maps colours many times faster."""
    levels = np.rint(np.linspace(0, 65535, _HALD_LEVEL**2)).astype(np.uint16)
    blue, green, red = np.meshgrid(levels, levels, levels, indexing="ij")
    signal = np.stack([red, green, blue], axis=-1).reshape(_HALD_LEVEL**3, -1, 3)
    return np.ascontiguousarray(tone_map(signal, transfer=transfer, primaries=primaries, peak=peak))
