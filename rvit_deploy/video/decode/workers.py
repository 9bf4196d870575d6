"""The decoders that a file's runs share with its deferred groups."""

from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from queue import SimpleQueue
from typing import TypeAlias

from av import FFmpegError

from rvit_deploy.errors import RvitError, VideoError
from rvit_deploy.utils import Pixels, in_background
from rvit_deploy.video.decode.decoding import Decoder, IrregularStreamError
from rvit_deploy.video.decode.runs import Run
from rvit_deploy.video.decode.sampling import Prepared, Sampler
from rvit_deploy.video.source import ffmpeg_log

# The frames that the next few rows need, by their stamps. None where decoding went wrong.
Piece: TypeAlias = dict[int, Prepared] | None
# Decoding empties the CPU's caches, so Python's work costs less when it is done for several rows at a time.
_MOST_ROWS_A_PIECE = 8
_DAMAGED = "The video is damaged between two of its key frames."


@dataclass
class Worker:
    """A decoder and a scaler, for one run at a time."""

    _decoder: Decoder
    _sampler: Sampler
    _rows_a_piece: int = 1

    def pieces(self, run: Run) -> Iterator[Piece]:
        batches, ended = self._decoder.decode_only(run.stretches, run.needed, run.sampled), False
        while not ended:
            piece: dict[int, Prepared] = {}
            rows, self._rows_a_piece = self._rows_a_piece, min(2 * self._rows_a_piece, _MOST_ROWS_A_PIECE)
            try:
                with ffmpeg_log.listening() as lines:
                    for batch in batches:
                        piece |= self._sampler.prepare(batch, run.sampled)
                        if (rows := rows - len(run.sampled.intersection(batch))) <= 0:
                            break
                    else:
                        ended = True
                if ffmpeg_log.count_errors(lines + self._decoder.worker_log.take(), self._decoder.log_names):
                    raise IrregularStreamError
            except (IrregularStreamError, FFmpegError, RvitError):
                yield None
                return
            yield piece

    def pictures(self, group: Run) -> tuple[dict[int, Pixels], bool]:
        """Also whether the group is damaged. No full decode can take over here."""
        with ffmpeg_log.listening() as lines:
            try:
                batches = self._decoder.decode_only(group.stretches, group.needed, group.sampled)
                found = {at: self._sampler.pixels_of(frame) for each in batches for at, frame in each.items()}
                is_damaged = False
            except (IrregularStreamError, FFmpegError):
                found, is_damaged = self._as_a_player_shows(group), True
        errors = ffmpeg_log.count_errors(lines + self._decoder.worker_log.take(), self._decoder.log_names)
        return found, is_damaged or errors > 0

    def _as_a_player_shows(self, group: Run) -> dict[int, Pixels]:
        """A frame that is lost leaves the one before it on screen."""
        self._decoder.rewind()
        found: dict[int, Pixels] = {}
        for stamped in self._decoder.decode(chain.from_iterable(group.stretches), after_seek=True):
            if later := [at for at in group.needed if not found or at >= (stamped.frame.frame.pts or 0)]:
                found |= dict.fromkeys(later, self._sampler.pixels_of(stamped.frame))
        if not found:
            raise VideoError("A key frame that could be decoded before no longer can.")
        return found


class Workers:
    """Lends workers to any thread. They need no file, so they outlast the reader."""

    def __init__(self) -> None:
        self._idle: SimpleQueue[Worker] = SimpleQueue()
        self.count = 0

    def add(self, worker: Worker) -> None:
        self.count += 1
        self._idle.put(worker)

    @contextmanager
    def borrowed(self) -> Iterator[Worker]:
        worker = self._idle.get()
        try:
            yield worker
        finally:
            self._idle.put(worker)


@dataclass
class DeferredGroup:
    """Decodes all its rows in the background, once one is asked for. Damage is added to `warnings`."""

    group: Run
    workers: Workers
    warnings: list[str]
    _rows: dict[int, Future[Pixels]] = field(default_factory=dict)

    def picture(self, stamp: int) -> Future[Pixels]:
        if not self._rows:
            self._rows = {each: Future() for each in self.group.needed}
            in_background(self._decode, "rvit-group")
        return self._rows[stamp]

    def _decode(self) -> None:
        try:
            with self.workers.borrowed() as worker:
                pictures, is_damaged = worker.pictures(self.group)
            if is_damaged and _DAMAGED not in self.warnings:
                self.warnings.append(_DAMAGED)
        except Exception as error:  # whatever went wrong, the schedule must hear of it
            for row in self._rows.values():
                row.set_exception(error)
            return
        for stamp, row in self._rows.items():
            row.set_result(pictures[stamp])
