"""Decodes only the frames that rows need, and the runs of a long file on several cores.

It handles a stream only for as long as all goes as its packets foretell. At the first damage or surprise
it stops, and hands back the packets from the last key frame for a full decode, which counts the damage.
"""

from __future__ import annotations

import math
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, suppress
from functools import partial
from itertools import takewhile
from queue import SimpleQueue
from typing import TypeAlias
from weakref import WeakSet

from av import FFmpegError, Packet, VideoStream

from rvit_deploy.errors import RvitError
from rvit_deploy.utils import in_background, result_of, usable_memory_bytes
from rvit_deploy.video.decode.decoding import Decoder, IrregularStreamError
from rvit_deploy.video.decode.runs import Run, RunPlanner
from rvit_deploy.video.decode.sampling import SKIPPED, Prepared, Sampler
from rvit_deploy.video.decode.timeline import Stamped
from rvit_deploy.video.picture.geometry import Shape
from rvit_deploy.video.source import ffmpeg_log

# The rest is for the model, the features and the host.
_MEMORY_FOR_DECODING = 0.25


class Share:
    """One video's part, until it is closed. It grows as other videos finish."""

    def __init__(self, threads: int, *, row_bytes: int) -> None:
        self._threads, self.row_bytes = threads, row_bytes
        _open.add(self)

    def close(self) -> None:
        _open.discard(self)

    @property
    def cores(self) -> int:
        return max(1, self._threads // max(1, len(_open)))

    @property
    def memory_bytes(self) -> int:
        return int(_MEMORY_FOR_DECODING * usable_memory_bytes()) // max(1, len(_open))


_open: WeakSet[Share] = WeakSet()


# The frames that the next few rows need, by their stamps. None where decoding went wrong.
_Piece: TypeAlias = dict[int, Prepared] | None
# Decoding empties the CPU's caches, so Python's work costs less when it is done for several rows at a time.
_MOST_ROWS_A_PIECE = 8
# A decoder holds about this many bytes for each pixel of a picture, with its reference frames.
_DECODER_BYTES_A_PIXEL = 48
# With fewer runs, opening another decoder costs about what it saves.
_FEWEST_RUNS = 2.5


class _Worker:
    """A decoder and a scaler, for one run at a time."""

    def __init__(self, decoder: Decoder, sampler: Sampler) -> None:
        self._decoder, self._sampler = decoder, sampler
        self._rows_a_piece = 1

    def pieces(self, run: Run) -> Iterator[_Piece]:
        frames, ended = self._decoder.decode_only(run.stretches, run.needed, run.sampled), False
        while not ended:
            piece: dict[int, Prepared] = {}
            rows, self._rows_a_piece = self._rows_a_piece, min(2 * self._rows_a_piece, _MOST_ROWS_A_PIECE)
            try:
                with ffmpeg_log.listening() as lines:
                    for stamp, decoded in frames:
                        piece[stamp] = self._sampler.prepare(decoded, pixels=stamp in run.sampled)
                        if not (rows := rows - (stamp in run.sampled)):
                            break
                    else:
                        ended = True
                self._sampler.finish_motion()
                if ffmpeg_log.count_errors(lines + self._decoder.worker_log.take(), self._decoder.log_names):
                    raise IrregularStreamError
            except (IrregularStreamError, FFmpegError, RvitError):
                yield None
                return
            yield piece


class SparseDecoder:
    """For one pass over the packets. `open_decoder`, if any, makes a decoder with so many threads."""

    def __init__(
        self,
        planner: RunPlanner,
        decoder: Decoder,
        new_sampler: Callable[[], Sampler],
        open_decoder: Callable[[ExitStack, int], Decoder] | None,
        share: Share,
    ) -> None:
        self._planner, self._own = planner, _Worker(decoder, new_sampler())
        self._new_sampler, self._open_decoder, self._share = new_sampler, open_decoder, share
        self._idle: SimpleQueue[_Worker | None] = SimpleQueue()  # None is a place for a new one
        self._workers = 0
        self._jobs: deque[tuple[Run, Future[list[_Piece]] | None]] = deque()
        self._containers = ExitStack()
        self._closed = threading.Event()
        self.is_complete = False
        self.last_seconds: float | None = None  # the stamp of the last frame that was given

    def close(self) -> None:
        self._closed.set()
        if sys.is_finalizing():  # the other threads have been halted, and their jobs will never end
            return
        wait([job for _, job in self._jobs if job])
        self._jobs.clear()
        self._idle = SimpleQueue()
        self._containers.close()

    def decode(
        self, packets: Iterator[Packet[VideoStream]], stream: VideoStream, frames: float, shape: Shape | None
    ) -> Iterator[list[Stamped[Prepared]]]:
        """Every frame, a few at a time. `frames` is about how many there are, and `shape` the first's.

        A list ends at a sampled frame, because damage after a skipped one may keep it on screen.
        """
        tick, held = float(stream.time_base or 0), list[Stamped[Prepared]]()
        picture_pixels = stream.codec_context.width * stream.codec_context.height
        runs = self._with_pieces(self._planner.runs(packets), frames, picture_pixels)
        for number, (run, pieces) in enumerate(runs):
            listed, earlier = deque(run.frames), len(held)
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
                    held.append(Stamped(piece.get(stamp, SKIPPED), stamp * tick, ticks * tick))
                    if stamp in run.sampled:
                        earlier = len(held)
                given, held, earlier = held[:earlier], held[earlier:], 0
                if is_new:
                    self._planner.forget_oldest()
                    is_new = False
                if given:
                    self.last_seconds = given[-1].stamp_seconds
                    yield given
            held += [Stamped(SKIPPED, stamp * tick, ticks * tick) for stamp, ticks in listed]
        if self.is_complete and held:
            yield held

    def _with_pieces(
        self, runs: Iterator[Run], frames: float, picture_pixels: int
    ) -> Iterator[tuple[Run, Iterable[_Piece]]]:
        """Start runs ahead on other cores. With none to spare, each is decoded as its pieces are taken."""
        is_regular, listed = False, 0
        with suppress(IrregularStreamError):
            for number, run in enumerate(runs, 1):
                listed += len(run.frames)
                in_all = frames * number / max(1, listed)
                workers = self._workers_for(run, picture_pixels) if in_all >= _FEWEST_RUNS else 1
                job = None
                if workers > 1 and run.needed and number > 1:
                    if self._workers < workers:
                        self._workers += 1
                        self._idle.put(None)
                    threads = max(1, self._share.cores // math.ceil(in_all))
                    job = in_background(partial(self._elsewhere, run, threads), "rvit-run")
                self._jobs.append((run, job))
                # More than there are workers, so that one long run does not leave the others idle.
                while len(self._jobs) > (2 * workers - 1 if workers > 1 else 0):
                    yield self._oldest()
            is_regular = True
        while self._jobs:
            yield self._oldest()
        self.is_complete = is_regular

    def _workers_for(self, run: Run, picture_pixels: int) -> int:
        if self._open_decoder is None:
            return 1
        waiting_bytes = run.size_bytes + len(run.sampled) * self._share.row_bytes
        each = _DECODER_BYTES_A_PIXEL * picture_pixels + 2 * waiting_bytes
        return max(1, min(self._share.cores, self._share.memory_bytes // each))

    def _oldest(self) -> tuple[Run, Iterable[_Piece]]:
        run, job = self._jobs[0]
        pieces = result_of(job) if job else self._own.pieces(run)
        self._jobs.popleft()
        return run, pieces

    def _elsewhere(self, run: Run, threads: int) -> list[_Piece]:
        assert self._open_decoder
        worker = self._idle.get()
        try:
            if self._closed.is_set():
                return [None]
            worker = worker or _Worker(self._open_decoder(self._containers, threads), self._new_sampler())
            return list(takewhile(lambda _: not self._closed.is_set(), worker.pieces(run)))
        except (IrregularStreamError, FFmpegError, RvitError, OSError):  # as when the file has been moved
            return [None]
        finally:
            self._idle.put(worker)
