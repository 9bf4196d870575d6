"""Motion vectors from the motion-vector-extractor package, which decodes the file a second time."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import numpy as np

from rvit_deploy.errors import VideoError
from rvit_deploy.extras import require_extra
from rvit_deploy.video.decoding import Decoded
from rvit_deploy.video.timeline import Stamped

_REMEDY = "use motion_reader 'pyav'"
_CODECS = ("h264", "mpeg4")
_FIELDS = ("source", "w", "h", "src_x", "src_y", "dst_x", "dst_y", "motion_x", "motion_y", "motion_scale")
_VECTOR = np.dtype([(field, np.int32) for field in _FIELDS])


class MvExtractor:
    def __init__(self, path: Path | None, codec: str, video_streams: int) -> None:
        require_extra("mvextractor", "mvextractor")
        if path is None:
            raise VideoError(f"mvextractor reads only local files, by path; {_REMEDY}")
        if codec not in _CODECS:
            raise VideoError(f"mvextractor reads only H.264 and MPEG-4 part 2, not {codec}; {_REMEDY}")
        if video_streams > 1:
            raise VideoError(f"mvextractor cannot choose among its {video_streams} video streams; {_REMEDY}")
        self._codec = codec
        try:
            self._capture = import_module("mvextractor.videocap").VideoCap()
            opened = self._capture.open(str(path))
        except (ImportError, UnicodeError) as error:
            raise VideoError(f"mvextractor cannot start ({error}); {_REMEDY}") from None
        if not opened:
            raise VideoError(f"mvextractor cannot open it; {_REMEDY}")
        self._capture.set_decode_frames(False)

    def add_vectors(self, frames: Iterable[Stamped[Decoded]]) -> Iterator[Stamped[Decoded]]:
        """`frames` must be all of the stream's, from its start: the package gives no timestamps to match."""
        from av.video.frame import PictureType

        for number, stamped in enumerate(frames):
            found, _, rows, kind = self._capture.read()
            expected = PictureType(stamped.frame.frame.pict_type).name
            if not found or (kind != expected and expected in ("I", "P", "B")):
                raise VideoError(
                    f"mvextractor fell out of step with the pictures at frame {number}; {_REMEDY}"
                )
            # See Decoder for MPEG-4's B-frames.
            usable = len(rows) and not (kind == "B" and self._codec == "mpeg4")
            vectors = np.ascontiguousarray(rows, np.int32).view(_VECTOR)[:, 0] if usable else None
            yield replace(stamped, frame=replace(stamped.frame, vectors=vectors))

    def close(self) -> None:
        self._capture.release()
