"""Keeps each video's frames and the teacher's features on disk, so that they are computed once."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cache, cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rvit_deploy.errors import RvitError
from rvit_deploy.model.backbone import Backbone
from rvit_deploy.options import Fit
from rvit_deploy.runtime import log_warnings
from rvit_deploy.utils import Array, Floats, check_writable, staged_file
from rvit_deploy.video import Sample, VideoOptions, VideoReader, describe_source_file

_LAYOUT_VERSION = 1
_TEACHER_BATCH = 16


def digest(*facts: Any) -> str:
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]


@dataclass(frozen=True)
class Cut:
    """How a video is cut into consecutive clips, from its start."""

    fps: float
    fit: Fit
    frames: int  # in a clip
    most_clips: int | None
    motion: bool = False


@dataclass(frozen=True, slots=True)
class Video:
    name: str
    file: Path
    frame_type: np.dtype[Any]
    frames_per_clip: int
    clips: int
    captions: Path | None  # the file of their features

    def clip(self, index: int) -> Array:
        """One record for each frame, with the fields `feature`, `motion` and `pixels`."""
        return _read(self.file, self.frame_type, self.frames_per_clip, index * self.frames_per_clip)

    def caption_features(self) -> Floats:
        assert self.captions
        return _read(self.captions, self.frame_type["feature"])


def _read(path: Path, dtype: np.dtype[Any], count: int = -1, first: int = 0) -> Array:
    with suppress(OSError):
        rows = np.fromfile(path, dtype, count, offset=first * dtype.itemsize)
        if len(rows) >= max(count, 1):
            return rows
    raise RvitError(f"Cannot read {path}. Delete it if it is there, and run this again.")


class Store:
    """The disk cache. A file is named by a hash of all its inputs, so a stale one is never read."""

    def __init__(self, folder: Path, teacher: Backbone, threads: int) -> None:
        check_writable(folder)
        self.folder, self._teacher, self._threads = folder, teacher, threads
        config = self._config = teacher.vision.config
        self._device, self._tokenizer = teacher.vision.device, cache(teacher.sentence_tokenizer)
        self._frame = np.dtype(
            [
                ("feature", "<f4", config.feature_size),
                ("motion", "<f4", (config.grid, config.grid)),  # NaN if there is none
                ("pixels", "u1", (config.image_size, config.image_size, 3)),
            ]
        )

    def add_video(self, source: str, cut: Cut, captions: Sequence[str] = ()) -> Video:
        identity = describe_source_file(source) or source
        path = self._path(self._teacher.fingerprint, identity, asdict(cut))
        if not path.exists() or path.stat().st_size % self._frame.itemsize:
            with staged_file(path) as stream:
                for frames in self._encode(source, cut):
                    stream.write(frames.tobytes())
        clips = path.stat().st_size // self._frame.itemsize // cut.frames
        features = self._add_captions(captions) if captions and clips else None
        return Video(source, path, self._frame, cut.frames, clips, features)

    def remove(self) -> None:
        """Delete the cache files, even partial ones, and the folder if it is then empty."""
        for pattern in ("*.rvit", ".rvit-*.partial"):
            for path in self.folder.glob(pattern):
                path.unlink(missing_ok=True)
        with suppress(OSError):
            self.folder.rmdir()

    def _path(self, *inputs: Any) -> Path:
        return self.folder / f"{digest(_LAYOUT_VERSION, *inputs)}.rvit"

    def _encode(self, source: str, cut: Cut) -> Iterator[Array]:
        end = None if cut.most_clips is None else (cut.most_clips * cut.frames - 0.5) / cut.fps
        options = VideoOptions(fps=cut.fps, fit=cut.fit, resize=self._teacher.blueprint.resize, end=end)
        size, grid = self._config.image_size, self._config.grid if cut.motion else None
        with VideoReader(source, options, size=size, motion_grid=grid, threads=self._threads) as video:
            samples = _whole_clips(iter(video), cut.frames)
            while batch := list(islice(samples, _TEACHER_BATCH)):
                frames = np.empty(len(batch), self._frame)
                frames["pixels"] = pixels = np.stack([sample.pixels for sample in batch])
                for row, sample in enumerate(batch):
                    frames["motion"][row] = np.nan if sample.motion is None else sample.motion
                with torch.inference_mode():
                    features = self._teacher.vision(torch.from_numpy(pixels).to(self._device))
                frames["feature"] = features.cpu().numpy()
                yield frames
        log_warnings(video.name, video.warnings)

    def _add_captions(self, captions: Sequence[str]) -> Path:
        assert self._teacher.text
        path = self._path(self._text_digest, list(captions))
        if not path.exists():
            (tokens,) = map(torch.from_numpy, self._tokenizer().batch(captions).values())
            with staged_file(path) as stream, torch.inference_mode():
                for batch in torch.split(tokens.to(self._device), _TEACHER_BATCH):
                    stream.write(self._teacher.text(batch).cpu().numpy().astype("<f4").tobytes())
        return path

    @cached_property
    def _text_digest(self) -> str:
        """A hash of the text tower. The fingerprint covers only the image tower, which models may share."""
        assert self._teacher.text
        total = hashlib.sha256(self._teacher.fingerprint.encode())
        for tensor in self._teacher.text.state_dict().values():
            total.update(tensor.cpu().numpy().data)
        if (table := self._teacher.token_table) is not None:
            total.update(table.data)
        return total.hexdigest()


def _whole_clips(samples: Iterator[Sample], frames: int) -> Iterator[Sample]:
    while len(clip := list(islice(samples, frames))) == frames:
        yield from clip
