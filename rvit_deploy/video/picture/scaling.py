"""Turns a decoded frame into the model's RGB square, or into a still for people to look at."""

import gc
import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import BinaryIO

import numpy as np
from av import VideoFrame
from av.filter import Graph
from av.filter.context import FilterContext
from av.video.reformatter import VideoReformatter

from rvit_deploy.bundle import ResizeFilter
from rvit_deploy.utils import Pixels
from rvit_deploy.video.picture.geometry import Layout, Shape
from rvit_deploy.video.picture.tone_mapping import HDR_TRANSFERS, USUAL_PEAK, tone_map

# Values of FFmpeg's AVColorSpace and AVColorTransferCharacteristic.
_RGB, _UNSPECIFIED, _RESERVED, _BT2020 = 0, 2, 3, 9
_SWSCALE_MATRICES = {1, 2, 4, 5, 6, 7, _BT2020}

_EXACT = "accurate_rnd+full_chroma_int+full_chroma_inp"
# B = 0 and C = 0.5 make swscale's bicubic kernel Pillow's. Its bilinear one is antialiased, as Pillow's is.
_FILTERS = {"bicubic": f"flags=bicubic+{_EXACT}:param0=0:param1=0.5", "bilinear": f"flags=bilinear+{_EXACT}"}
# Tone-mapping a 4K frame whole takes half a second, and at the final size it would miss fine highlights.
_HDR_OVERSAMPLING = 2
# From NVDEC's formats, swscale takes a slower path to RGB, and rounds otherwise.
_PLANAR = {"nv12": "yuv420p", "p010le": "yuv420p10le"}
_LONGEST_SIDE = 1280
STILL_BYTES = 2 * _LONGEST_SIDE**2  # about the most that one holds
_JPEG_QUALITY = 85
_BT601 = 5


class Scaler:
    """Keeps its filter graph for as long as frames keep their format. For one thread.

    A frame becomes RGB first and is then resized, so that the result is that of a host which decodes with
    FFmpeg and preprocesses with open_clip. Scaling straight from YUV is a level brighter, and on a dark
    picture that moves the feature. A `photo` is converted with exact rounding instead, as Pillow does it.
    """

    def __init__(self, *, photo: bool = False) -> None:
        self._photo = photo
        self._graph: Graph | None = None
        self._after_tone_map: Scaler | None = None
        self._built_for: object = None
        self._free_graph: Callable[[], object] = bool

    def scale(self, frame: VideoFrame, layout: Layout, resize: ResizeFilter) -> Pixels:
        tags = transfer, primaries, _ = frame.color_trc, frame.color_primaries, frame.colorspace
        is_hdr = transfer in HDR_TRANSFERS
        drop_tags_that_swscale_refuses(frame)
        wanted = (layout, resize, frame.width, frame.height, frame.format.name, frame.color_range, tags)
        if self._graph is None or wanted != self._built_for:
            self._graph, self._built_for = _build_graph(frame, layout, resize, self._photo, is_hdr), wanted
            self._free_graph()
            self._free_graph = weakref.finalize(self, break_cycles, self._graph)
        self._graph.vpush(frame)
        frame.color_trc, frame.color_primaries, frame.colorspace = tags
        scaled = self._graph.vpull()
        if not is_hdr:
            return layout.place(_rgb_view(scaled))
        peak = layout.shape.peak or USUAL_PEAK
        mapped = rgb_frame(tone_map(scaled.to_ndarray(), transfer=transfer, primaries=primaries, peak=peak))
        shape = Shape(mapped.width, mapped.height, orientation=layout.shape.orientation)
        x, y = replace(layout.x, start=0, length=shape.width), replace(layout.y, start=0, length=shape.height)
        self._after_tone_map = self._after_tone_map or Scaler()
        return self._after_tone_map.scale(mapped, Layout(shape, layout.size, x, y), resize)


def rgb_frame(rgb: Pixels) -> VideoFrame:
    """A copy in a frame of FFmpeg's own, since swscale reads a little past the end of a row."""
    frame = VideoFrame(rgb.shape[1], rgb.shape[0], "rgb24")
    _rgb_view(frame)[:] = rgb
    return frame


def _rgb_view(frame: VideoFrame) -> Pixels:
    plane = frame.planes[0]
    shape, strides = (frame.height, frame.width, 3), (plane.line_size, 3, 1)
    return np.ndarray(shape, np.uint8, memoryview(plane), strides=strides)


def colour_warning(frame: VideoFrame) -> str | None:
    """A warning if this frame's colours cannot be converted to RGB correctly, or else None."""
    if frame.colorspace not in _SWSCALE_MATRICES | {_RGB, _RESERVED}:
        return f"Colour matrix {frame.colorspace} (ITU-T H.273) is not supported, so colours are approximate."
    return None


def drop_tags_that_swscale_refuses(frame: VideoFrame) -> None:
    frame.color_trc = frame.color_primaries = _UNSPECIFIED
    if frame.format.is_rgb:
        frame.colorspace = _RGB
    elif frame.colorspace not in _SWSCALE_MATRICES:
        frame.colorspace = _BT2020 if frame.colorspace > _BT2020 else _UNSPECIFIED


def add_source(graph: Graph, frame: VideoFrame) -> FilterContext:
    return graph.add(
        "buffer",
        f"video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}:time_base=1/1"
        f":colorspace={frame.colorspace}:range={frame.color_range}",
    )


def _build_graph(frame: VideoFrame, layout: Layout, resize: ResizeFilter, photo: bool, is_hdr: bool) -> Graph:
    x, y = layout.x, layout.y
    graph = Graph()
    graph.threads = 1
    nodes = [add_source(graph, frame)]
    if planar := _PLANAR.get(frame.format.name):
        nodes += [graph.add("scale", "interl=0"), graph.add("format", planar)]
    if (x.length, y.length) != (frame.width, frame.height):
        left, top = layout.shape.corner
        crop = f"w={x.length}:h={y.length}:x={left + x.start}:y={top + y.start}:exact=1"
        nodes.append(graph.add("crop", crop))
    if is_hdr:
        width, height = (min(axis.length, _HDR_OVERSAMPLING * axis.scaled) for axis in (x, y))
        steps = [(f"w={width}:h={height}:in_chroma_loc=left:{_FILTERS['bilinear']}", "gbrp16le")]
    else:
        steps = [
            ("flags=bicubic" + (f"+{_EXACT}" if photo else ""), "rgb24"),
            # swscale resizes faster into planes, and NumPy would interleave them under Python's lock.
            (f"w={x.scaled}:h={y.scaled}:{_FILTERS[resize]}", "gbrp"),
            ("", "rgb24"),
        ]
    for arguments, pixel_format in steps:
        # interl=0 scales an interlaced picture as one frame. Its two fields scaled apart come out combed.
        nodes += [graph.add("scale", f"interl=0:{arguments}"), graph.add("format", pixel_format)]
    graph.link_nodes(*nodes, graph.add("buffersink")).configure()
    return graph


@dataclass(frozen=True)
class Still:
    """A whole frame with square pixels. It stays in YUV, since few stills are ever written."""

    frame: VideoFrame
    shape: Shape
    shown: tuple[slice, slice]  # the rows and columns inside the container's crop

    @classmethod
    def of(cls, frame: VideoFrame, shape: Shape, reformatter: VideoReformatter) -> "Still":
        """It shrinks a large frame, which bounds the memory of the stills that wait for the model."""
        sides = frame.width * shape.pixel_aspect, frame.height
        zoom = min(1, _LONGEST_SIDE / max(sides))
        width, height = (max(1, round(side * zoom)) for side in sides)
        (left, top), across, down = shape.corner, width / frame.width, height / frame.height
        rows = slice(int(top * down), math.ceil((top + shape.height) * down))
        columns = slice(int(left * across), math.ceil((left + shape.width) * across))
        return cls(reformatter.reformat(frame, width, height, threads=1), shape, (rows, columns))

    def write_jpeg(self, file: BinaryIO) -> None:
        from PIL import Image

        frame, is_hdr = self.frame, self.frame.color_trc in HDR_TRANSFERS
        matrix = _BT601 if colour_warning(frame) else None  # in place of one that swscale refuses
        converted = frame.reformat(format="gbrp16le" if is_hdr else "rgb24", src_colorspace=matrix, threads=1)
        rgb = converted.to_ndarray()[self.shown]
        if is_hdr:
            peak = self.shape.peak or USUAL_PEAK
            rgb = tone_map(rgb, transfer=frame.color_trc, primaries=frame.color_primaries, peak=peak)
        upright = self.shape.orientation.apply(rgb)
        Image.fromarray(upright).save(file, "JPEG", quality=_JPEG_QUALITY)


def break_cycles(graph: object) -> None:
    """Free a graph, which has no close(), and whose filters refer back to it.

    The garbage collector does not see its megabytes, and would let hundreds pile up. Only `gc` can reach the
    private containers that hold the cycle. tests/video/test_resources.py fails if this stops working.
    """
    for held in gc.get_referents(graph):
        if isinstance(held, dict | list):
            held.clear()
