"""Decodes only the frames that rows need, and the runs of a long file on several cores.

It handles a stream only for as long as all goes as its packets foretell. At the first damage or surprise
it stops, and hands back the packets from the last key frame for a full decode, which counts the damage.
"""

import math
import sys
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import takewhile
from weakref import WeakSet

from av import FFmpegError

from rvit_deploy.errors import RvitError
from rvit_deploy.utils import in_background, result_of, usable_memory_bytes
from rvit_deploy.video.decode.decoding import Decoder, IrregularStreamError
from rvit_deploy.video.decode.runs import Run, RunPlanner
from rvit_deploy.video.decode.sampling import SKIPPED, Prepared, Sampler
from rvit_deploy.video.decode.timeline import Stamped
from rvit_deploy.video.decode.workers import DeferredGroup, Piece, Worker, Workers
from rvit_deploy.video.picture.scaling import STILL_BYTES
from rvit_deploy.video.source import ffmpeg_log
from rvit_deploy.video.source.packets import VideoPacket
from rvit_deploy.video.source.streams import VideoInput

# The rest is for the model, the features and the host.
_MEMORY_FOR_DECODING = 0.25
# A decoder holds about this many bytes for each pixel of a picture, with its reference frames.
_DECODER_BYTES_A_PIXEL = 48
# With fewer runs, opening another decoder costs about what it saves.
_FEWEST_RUNS = 2.5
_CANNOT_OPEN = (FFmpegError, RvitError, OSError)  # as when the file has been moved


# The videos that are open divide the threads and the memory among them.
open_videos: WeakSet[object] = WeakSet()


def per_video(total: int) -> int:
    return max(1, total // max(1, len(open_videos)))


class SparseDecoder:
    """For one pass over the packets. `origin` is the first frame's stamp, and is given only after a seek."""

    def __init__(
        self, source: VideoInput, decoder: Decoder, sampler: Sampler, threads: int, origin: float | None
    ) -> None:
        self._source, self._sampler, self._threads = source, sampler, threads
        self.planner, self._own = RunPlanner(source, sampler, origin), Worker(decoder, replace(sampler))
        self._decoder = decoder
        self._workers = Workers()
        self._jobs: deque[tuple[Run, Future[list[Piece]] | None]] = deque()
        self._closed = threading.Event()
        self.is_complete = False

    def close(self) -> None:
        self._closed.set()
        if sys.is_finalizing():  # the other threads have been halted, and their jobs will never end
            return
        wait([job for _, job in self._jobs if job])
        self._jobs.clear()
        self._workers = Workers()

    def decode(self, packets: Iterator[VideoPacket]) -> Iterator[list[Stamped[Prepared]]]:
        """Every frame, a few at a time.

        A list ends at a sampled frame, because damage after a skipped one may keep it on screen.
        """
        tick, shape, held = self._source.tick_seconds, self._sampler.first_shape, list[Stamped[Prepared]]()
        for number, (run, pieces) in enumerate(self._with_pieces(self.planner.runs(packets))):
            try:
                listed, earlier, deferred = deque(run.frames), len(held), self._deferred_in(run)
            except _CANNOT_OPEN:
                return
            is_new = number > 0
            for piece in pieces:
                if piece is None:
                    return
                for prepared in piece.values():
                    # A turn or a brightness that one frame states holds on, which only a full decode sees.
                    if prepared.shape != (shape := shape or prepared.shape):
                        return
                last = next(reversed(piece), -math.inf)
                while listed and listed[0][0] <= last:
                    stamp, ticks = listed.popleft()
                    frame = piece.get(stamp) or deferred.get(stamp, SKIPPED)
                    held.append(Stamped(frame, stamp * tick, ticks * tick))
                    if stamp in run.sampled:
                        earlier = len(held)
                given, held, earlier = held[:earlier], held[earlier:], 0
                if is_new:
                    self.planner.forget_oldest()
                    is_new = False
                if given:
                    yield given
            held += [Stamped(deferred.get(at, SKIPPED), at * tick, ticks * tick) for at, ticks in listed]
        if self.is_complete and held:
            yield held

    def _deferred_in(self, run: Run) -> dict[int, Prepared]:
        if run.deferred and not self._workers.count:
            self._add_worker(per_video(self._threads))
        groups = [DeferredGroup(each, self._workers, self._sampler.warnings) for each in run.deferred]
        return {at: Prepared(decode=partial(each.picture, at)) for each in groups for at in each.group.needed}

    def _with_pieces(self, runs: Iterator[Run]) -> Iterator[tuple[Run, Iterable[Piece]]]:
        """Start runs ahead on other cores. With none to spare, each is decoded as its pieces are taken."""
        source, options = self._source, self._sampler.options
        frames = (min(source.stated_seconds, options.end or math.inf) - options.start) / source.frame_seconds
        is_regular, listed = False, 0
        with suppress(IrregularStreamError):
            for number, run in enumerate(runs, 1):
                listed += len(run.frames)
                in_all = frames * number / max(1, listed)
                workers = self._workers_for(run) if source.path and in_all >= _FEWEST_RUNS else 1
                job = None
                if workers > 1 and run.needed and number > 1:
                    with suppress(*_CANNOT_OPEN):
                        if self._workers.count < workers:
                            self._add_worker(max(1, per_video(self._threads) // math.ceil(in_all)))
                        job = in_background(partial(self._elsewhere, run), "rvit-run")
                self._jobs.append((run, job))
                # More than there are workers, so that one long run does not leave the others idle.
                while len(self._jobs) > (2 * workers - 1 if workers > 1 else 0):
                    yield self._oldest()
            is_regular = True
        while self._jobs:
            yield self._oldest()
        self.is_complete = is_regular

    def _workers_for(self, run: Run) -> int:
        context = self._source.stream.codec_context
        row_bytes = 3 * self._sampler.size**2 + STILL_BYTES * self._sampler.options.stills
        waiting_bytes = run.size_bytes + len(run.sampled) * row_bytes
        each = _DECODER_BYTES_A_PIXEL * context.width * context.height + 2 * waiting_bytes
        return per_video(min(self._threads, int(_MEMORY_FOR_DECODING * usable_memory_bytes()) // each))

    def _oldest(self) -> tuple[Run, Iterable[Piece]]:
        run, job = self._jobs[0]
        pieces = result_of(job) if job else self._own.pieces(run)
        self._jobs.popleft()
        return run, pieces

    def _elsewhere(self, run: Run) -> list[Piece]:
        with self._workers.borrowed() as worker:
            if self._closed.is_set():
                return [None]
            return list(takewhile(lambda _: not self._closed.is_set(), worker.pieces(run)))

    def _add_worker(self, threads: int) -> None:
        # To probe H.264, FFmpeg decodes a frame or more. At 4K that takes as long as two seconds' key frames.
        options = {"codec_whitelist": "none"} if self._source.codec == "h264" else None
        with ffmpeg_log.listening(), self._source.looking_ahead(options) as container:
            assert container
            decoder = self._decoder.twin(container, self._source.stream.index, threads)
        self._workers.add(Worker(decoder, replace(self._sampler)))
