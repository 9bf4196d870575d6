"""A clip's sound: the span of a file's audio stream, cut at the sample, as AAC."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from fractions import Fraction
from itertools import chain
from typing import Any, cast

import numpy as np
from av import AudioFrame, AudioStream, FFmpegError, Packet
from av.container import InputContainer, OutputContainer
from av.filter import Graph
from av.stream import Disposition

from rvit_deploy.utils import logger
from rvit_deploy.video.picture.scaling import break_cycles
from rvit_deploy.video.source.damage import Damage
from rvit_deploy.video.source.packets import PacketReader
from rvit_deploy.video.source.streams import VideoInput

_RATE, _BITS_A_CHANNEL, _BLOCK = 48_000, 96_000, 1024
_LEAD_SECONDS = 2  # a decoder needs earlier packets, and a seek may land late
_INTERLEAVING_SECONDS = 10
# AAC's blocks overlap, and its encoder chooses their shape by those around them.
_OVERLAP = 8 * _BLOCK
# The sizes of nearly all codecs' frames share a large factor with this.
_FRAME_GRID = 1920


def sound_of(container: InputContainer) -> AudioStream | None:
    """The stream that a player would choose, among those that can be decoded."""
    best = container.streams.best("audio")
    usable = [each for each in container.streams.audio if each.codec_context and each.codec_context.channels]
    return max(usable, key=lambda it: (it is best, Disposition.default in it.disposition), default=None)


def add_sound(
    source: VideoInput,
    output: OutputContainer,
    cleanup: ExitStack,
    origin: float,
    span: tuple[float, float],
    *,
    is_segment: bool,
) -> Iterator[Packet[Any]]:
    """Add an audio stream to `output` at once, if the file has one, and return its packets.

    `span` counts from `origin`, which is on the file's own clock. More than two channels become stereo.
    A segment has the blocks that begin in its span, of those that encoding the whole file would give.
    """
    if (sound := sound_of(cleanup.enter_context(source.container))) is None:
        if source.container.streams.audio and source.path and not (is_segment and span[0]):
            logger.warning("%s: PyAV has no decoder for its sound, so clips have none.", source.path.name)
        return iter(())
    layout = "mono" if sound.codec_context.channels == 1 else "stereo"
    stream = output.add_stream("aac", _RATE, {"aac_coder": "fast"} if is_segment else {}, layout=layout)
    stream.bit_rate = _BITS_A_CHANNEL * stream.layout.nb_channels
    zero, seconds = span[0], span[1] - span[0]
    first, last = 0, round(seconds * _RATE)
    if is_segment:
        begin, end = (math.ceil(round(each * _RATE) / _BLOCK) * _BLOCK for each in span)
        # At a whole second, samples of every rate coincide. So all segments are resampled alike.
        zero = second = (begin - 2 * _OVERLAP) // _RATE
        first, last = begin - _OVERLAP - second * _RATE, end + _OVERLAP - second * _RATE
    frames = _cut(_frames(source, sound, origin, zero, last / _RATE), layout, first, last, cleanup)
    if not is_segment:
        return (packet for frame in chain(frames, [None]) for packet in stream.encode(frame))
    whole = _padded(frames, layout, begin - _OVERLAP, last - first)
    packets = (packet for frame in chain(whole, [None]) for packet in stream.encode(frame))
    return (packet for packet in packets if begin <= (packet.pts or 0) < end)


def _frames(
    source: VideoInput, sound: AudioStream, origin: float, zero: float, seconds: float
) -> Iterator[AudioFrame]:
    """Those around `seconds` from `zero`, stamped in samples from there."""
    reader = PacketReader(source, Damage(), also=sound)
    if zero > _LEAD_SECONDS:
        with suppress(FFmpegError):  # then it is read from the beginning
            reader.seek(origin + zero - _LEAD_SECONDS)
    tick, time = float(sound.time_base or 0), None
    began = (sound.start_time or 0) * tick
    for packet in reader.of_all_streams():
        at = -math.inf if packet.dts is None else float(packet.dts * packet.time_base) - origin - zero
        if packet.stream_index == source.stream.index and 0 < at - seconds - _INTERLEAVING_SECONDS < 60:
            return
        if packet.stream_index != sound.index or not packet.size or at > seconds + _INTERLEAVING_SECONDS:
            continue
        with suppress(FFmpegError):  # a damaged packet is a gap, as in a player
            for frame in sound.codec_context.decode(packet):
                rate = frame.sample_rate
                time = (time or began) if frame.pts is None else frame.pts * tick
                # Matroska rounds times to milliseconds, which would put segments out of phase.
                grid = math.gcd(frame.samples, _FRAME_GRID) / rate
                exact = began + round((time - began) / grid) * grid
                time = exact if abs(exact - time) <= tick else time
                frame.pts = round((time - origin) * rate + 0.01) - round(zero * rate)
                frame.time_base, time = Fraction(1, rate), time + frame.samples / rate
                if frame.pts > (seconds + 0.1) * rate:
                    return
                if frame.pts + frame.samples > 0:
                    yield frame


def _cut(
    frames: Iterator[AudioFrame], layout: str, first: int, last: int, cleanup: ExitStack
) -> Iterator[AudioFrame]:
    """The samples from `first` until `last`, stamped from 0. Silence fills a late start and any gap."""
    graph, shape, done = None, None, 0
    for frame in chain(frames, [None]):  # None flushes the filters
        if frame and shape != (shape := (frame.format.name, frame.layout.name, frame.sample_rate)):
            zero = first + done if done else 0  # broadcasts change their layout
            graph = _filters(frame, layout, zero, first + done - zero, max(last - zero, 0))
            cleanup.callback(break_cycles, graph)
        if graph is None:
            return
        with suppress(EOFError):
            graph.push(frame)
        with suppress(BlockingIOError, EOFError):
            while ready := cast(AudioFrame, graph.pull()):
                ready.pts, done = done, done + ready.samples
                yield ready


def _filters(frame: AudioFrame, layout: str, zero: int, first: int, last: int) -> Graph:
    graph = Graph()
    graph.link_nodes(
        graph.add_abuffer(
            sample_rate=frame.sample_rate,
            format=frame.format.name,
            layout=frame.layout.name,
            time_base=frame.time_base,
        ),
        graph.add("atrim", f"start={zero / _RATE:.6f}"),
        graph.add("asetpts", f"PTS-{zero / _RATE:.6f}/TB"),
        graph.add("aresample", f"{_RATE}:async=1:min_comp=0.00001:min_hard_comp=0.02:first_pts=0"),
        graph.add("aformat", f"sample_fmts=fltp:sample_rates={_RATE}:channel_layouts={layout}"),
        graph.add("atrim", f"start_sample={first}:end_sample={last}"),
        graph.add("abuffersink"),
    ).configure()
    return graph


def _padded(frames: Iterator[AudioFrame], layout: str, first: int, count: int) -> Iterator[AudioFrame]:
    """`count` samples, stamped from `first`. A player stalls where a stream has none."""
    done = 0
    for frame in frames:
        frame.pts, done = first + done, done + frame.samples
        yield frame
    for at in range(done, count, _RATE):
        silence = np.zeros((1 + (layout == "stereo"), min(_RATE, count - at)), np.float32)
        frame = AudioFrame.from_ndarray(silence, "fltp", layout)
        frame.sample_rate, frame.time_base, frame.pts = _RATE, Fraction(1, _RATE), first + at
        yield frame
