"""One video stream of an open source, as frames on a clean clock."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain

from rvit_deploy.errors import VideoError
from rvit_deploy.video import hardware, streams
from rvit_deploy.video.damage import Damage
from rvit_deploy.video.decoding import Decoded, Decoder
from rvit_deploy.video.geometry import Shape
from rvit_deploy.video.motion import MOTION_CODECS
from rvit_deploy.video.mvextractor import MvExtractor
from rvit_deploy.video.options import Source, VideoOptions
from rvit_deploy.video.packets import PacketReader
from rvit_deploy.video.sampling import MOTION_REACH
from rvit_deploy.video.sources import Input
from rvit_deploy.video.timeline import Shown, Stamped, Timeline

# Formats whose index finds a time exactly. The others are decoded from their beginning.
_INDEXED_FORMATS = {"mov", "matroska"}


class Track:
    """`cleanup` takes over closing whatever this opens."""

    first_shape: Shape

    def __init__(
        self, source: Source, options: VideoOptions, cleanup: ExitStack, *, motion: bool, threads: int
    ) -> None:
        on_gpu = options.decoder == "nvdec"
        self._input = hardware.open_with_nvdec(source) if on_gpu else Input(source)
        container = cleanup.enter_context(self._input.container)
        self._input.raise_read_error()
        self._stream = stream = streams.pick_stream(container, options.video_stream)
        context = stream.codec_context
        self.codec: str = context.codec.canonical_name
        if on_gpu and not context.is_hwaccel:
            raise VideoError(f"NVDEC cannot decode {self.codec} here; {hardware.REMEDY}")

        self.format = streams.format_of(container)
        self.stream_index = stream.index
        self.stream_count = len(streams.video_streams(container))
        self.stated_seconds = streams.stated_seconds(container, stream)
        self.frame_seconds = streams.frame_seconds(stream)
        self.tick_seconds = float(stream.time_base or 0)
        self.has_motion = motion and not on_gpu and context.name in MOTION_CODECS
        self.damage = Damage()
        self.timeline = Timeline(self.frame_seconds, self.damage)

        self._extractor = None
        if self.has_motion and options.motion_reader == "mvextractor":
            self._extractor = MvExtractor(self._input.path, self.codec, self.stream_count)
            cleanup.callback(self._extractor.close)
        self._packets = PacketReader(self._input, stream, self.damage)
        vectors = self.has_motion and self._extractor is None
        self._decoder = Decoder(stream, self.damage, threads=1 if on_gpu else threads, vectors=vectors)

    def frames(self, start_seconds: float = 0.0) -> Iterator[Shown[Decoded]]:
        """From some frames before `start_seconds` to the end."""
        frames = self._decoder.decode(self._packets)
        first = next(frames, None)
        if first is None:
            raise VideoError(self._why_no_picture())
        self.first_shape = first.frame.shape
        target = start_seconds - max(1.0, (MOTION_REACH + 1) * self.frame_seconds)
        if target > 0 and first.stamp_seconds is not None and self._can_seek():
            self.timeline.origin_seconds = first.stamp_seconds
            frames = self._frames_from(first.stamp_seconds, target)
        else:
            frames = chain([first], frames)
        if self._extractor is not None:
            frames = self._extractor.add_vectors(frames)

        end = 0.0
        for shown in self.timeline.place(frames):
            end = shown.end_seconds
            yield shown
        self._packets.check_length(end + (self.timeline.origin_seconds or 0))

    def _can_seek(self) -> bool:
        # A server may not serve ranges, and by the time a seek fails the beginning is gone.
        local = not (self._input.is_pipe or self._input.is_remote)
        return local and self.format in _INDEXED_FORMATS and self._extractor is None

    def _frames_from(self, origin: float, target: float) -> Iterator[Stamped[Decoded]]:
        """Seek to `target`, or to the beginning if the index leads past it."""
        from av import FFmpegError

        before = replace(self.damage)
        for seconds in (target, 0.0):
            try:
                self._input.container.seek(round((origin + seconds) / self.tick_seconds), stream=self._stream)
            except (FFmpegError, OverflowError):
                continue
            frames = self._decoder.decode(self._packets)
            first = next(frames, None)
            stamp = first.stamp_seconds if first else None
            if first and stamp is not None and stamp <= origin + target + 0.5:
                return chain([first], frames)
            vars(self.damage).update(vars(before))
        raise VideoError("its index is damaged, so start cannot be found; read it from the beginning")

    def _why_no_picture(self) -> str:
        if self.format == "mov" and (self._input.is_pipe or self._input.is_remote):
            return (
                "no picture could be decoded. An MP4 or MOV file with its index at the end needs a source "
                "that can seek: save it to a file first"
            )
        cause = self.damage.first_error or "its video stream holds no whole frame"
        return f"no picture could be decoded ({cause})"
