"""A clip's sound: the span of a file's audio stream, cut at the sample, as AAC."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, cast

from av import AudioFrame, AudioStream, FFmpegError, Packet
from av.container import OutputContainer
from av.filter import Graph

from rvit_deploy.errors import VideoError
from rvit_deploy.video.picture.scaling import break_cycles
from rvit_deploy.video.source.sources import Input

_RATE, _BITS_A_CHANNEL = 48_000, 96_000
_LEAD_SECONDS = 2  # a decoder needs earlier packets, and a seek may land late


class Sound:
    """Adds an audio stream to `output`, if the file has one. More than two channels become stereo."""

    def __init__(self, video: Path, output: OutputContainer, cleanup: ExitStack) -> None:
        self._container, self._cleanup = cleanup.enter_context(Input(video).container), cleanup
        self._source = cast("AudioStream | None", self._container.streams.best("audio"))
        if self._source is None and self._container.streams.audio:
            self._source = self._container.streams.audio[0]
        if self._source is None:
            return
        if self._source.codec_context is None:
            raise VideoError("PyAV has no decoder for its sound. Convert the sound to AAC.")
        channels = 1 if self._source.codec_context.channels == 1 else 2
        self._layout = "mono" if channels == 1 else "stereo"
        self._stream = output.add_stream("aac", rate=_RATE, layout=self._layout)
        self._stream.bit_rate = _BITS_A_CHANNEL * channels

    def packets(self, began: float, seconds: float) -> Iterator[Packet[Any]]:
        """`began` is on the file's own clock. Silence fills a late start and any gap."""
        if self._source is None:
            return
        graph, shape, done = None, None, 0
        for frame in self._frames(self._source, began, began + seconds):
            if shape != (shape := (frame.format.name, frame.layout.name, frame.sample_rate)):
                graph = self._filters(frame, began, seconds, done)  # broadcasts change their layout
            assert graph
            with suppress(EOFError):
                graph.push(frame)
            for ready in _pulled(graph):
                done += ready.samples
                yield from self._stream.encode(ready)
        if graph:
            with suppress(EOFError):
                graph.push(None)
            for ready in _pulled(graph):
                yield from self._stream.encode(ready)
        yield from self._stream.encode(None)

    def _frames(self, source: AudioStream, start: float, end: float) -> Iterator[AudioFrame]:
        if start - _LEAD_SECONDS > (self._container.start_time or 0) / 1e6:
            with suppress(FFmpegError):  # then it is read from the beginning
                self._container.seek(round((start - _LEAD_SECONDS) * 1e6))
        for packet in self._container.demux(source):
            try:
                frames = packet.decode()
            except FFmpegError:  # a damaged packet is a gap, as in a player
                continue
            for frame in frames:
                if frame.time is not None and frame.time > end + _LEAD_SECONDS:
                    return
                if frame.time is None or frame.time > start - _LEAD_SECONDS:
                    yield frame

    def _filters(self, frame: AudioFrame, began: float, seconds: float, done: int) -> Graph:
        graph = Graph()
        self._cleanup.callback(break_cycles, graph)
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
            graph.add("aformat", f"sample_fmts=fltp:sample_rates={_RATE}:channel_layouts={self._layout}"),
            graph.add("atrim", f"end_sample={max(round(seconds * _RATE) - done, 0)}"),
            graph.add("asetpts", f"N+{done}"),
            graph.add("abuffersink"),
        ).configure()
        return graph


def _pulled(graph: Graph) -> Iterator[AudioFrame]:
    with suppress(BlockingIOError, EOFError):
        while True:
            yield cast("AudioFrame", graph.pull())
