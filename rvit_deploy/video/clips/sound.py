"""A clip's sound: the span of a file's audio stream, cut at the sample, as AAC."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, suppress
from itertools import chain
from pathlib import Path
from typing import Any, cast

from av import AudioFrame, AudioStream, FFmpegError, Packet
from av.container import InputContainer, OutputContainer
from av.filter import Graph

from rvit_deploy.errors import VideoError
from rvit_deploy.video.picture.scaling import break_cycles
from rvit_deploy.video.source.sources import Input

_RATE, _BITS_A_CHANNEL = 48_000, 96_000
_LEAD_SECONDS = 2  # a decoder needs earlier packets, and a seek may land late


def add_sound(
    video: Path, output: OutputContainer, cleanup: ExitStack, began: float, seconds: float
) -> Iterator[Packet[Any]]:
    """Add an audio stream to `output` at once, if the file has one, and return its packets.

    `began` is on the file's own clock. More than two channels become stereo.
    """
    container = cleanup.enter_context(Input(video).container)
    if not container.streams.audio:
        return iter(())
    source = cast(AudioStream, container.streams.best("audio") or container.streams.audio[0])
    if source.codec_context is None:
        raise VideoError("PyAV has no decoder for its sound. Convert the sound to AAC.")
    layout = "mono" if source.codec_context.channels == 1 else "stereo"
    stream = output.add_stream("aac", rate=_RATE, layout=layout)
    stream.bit_rate = _BITS_A_CHANNEL * stream.layout.nb_channels
    frames = _frames(container, source, began - _LEAD_SECONDS, began + seconds + _LEAD_SECONDS)
    flushed = chain(_cut(frames, layout, began, seconds, cleanup), [None])
    return (packet for frame in flushed for packet in stream.encode(frame))


def _frames(container: InputContainer, source: AudioStream, start: float, end: float) -> Iterator[AudioFrame]:
    if start > (container.start_time or 0) / 1e6:
        with suppress(FFmpegError):  # then it is read from the beginning
            container.seek(round(start * 1e6))
    for packet in container.demux(source):
        with suppress(FFmpegError):  # a damaged packet is a gap, as in a player
            for frame in packet.decode():
                if frame.time is not None and frame.time > end:
                    return
                if frame.time is None or frame.time > start:
                    yield frame


def _cut(
    frames: Iterator[AudioFrame], layout: str, began: float, seconds: float, cleanup: ExitStack
) -> Iterator[AudioFrame]:
    """Silence fills a late start and any gap."""
    graph, shape, done = None, None, 0
    for frame in chain(frames, [None]):  # None flushes the filters
        if frame and shape != (shape := (frame.format.name, frame.layout.name, frame.sample_rate)):
            graph = _filters(frame, layout, began, seconds, done)  # broadcasts change their layout
            cleanup.callback(break_cycles, graph)
        if graph is None:
            return
        with suppress(EOFError):
            graph.push(frame)
        with suppress(BlockingIOError, EOFError):
            while ready := cast(AudioFrame, graph.pull()):
                done += ready.samples
                yield ready


def _filters(frame: AudioFrame, layout: str, began: float, seconds: float, done: int) -> Graph:
    graph = Graph()
    graph.link_nodes(
        graph.add_abuffer(
            sample_rate=frame.sample_rate,
            format=frame.format.name,
            layout=frame.layout.name,
            time_base=frame.time_base,
        ),
        graph.add("atrim", f"start={began + done / _RATE:.6f}"),
        graph.add("asetpts", f"PTS-({began + done / _RATE:.6f})/TB"),
        graph.add("aresample", f"{_RATE}:async=1:first_pts=0"),
        graph.add("aformat", f"sample_fmts=fltp:sample_rates={_RATE}:channel_layouts={layout}"),
        graph.add("atrim", f"end_sample={max(round(seconds * _RATE) - done, 0)}"),
        graph.add("asetpts", f"N+{done}"),
        graph.add("abuffersink"),
    ).configure()
    return graph
