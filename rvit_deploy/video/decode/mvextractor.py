"""Motion vectors from the motion-vector-extractor package, which decodes the file a second time."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from importlib import import_module

import numpy as np
from av.video.frame import PictureType

from rvit_deploy.errors import VideoError
from rvit_deploy.utils import require_extra
from rvit_deploy.video.decode.decoding import Decoded
from rvit_deploy.video.decode.timeline import Stamped
from rvit_deploy.video.source.streams import VideoInput

_REMEDY = "Use motion_reader 'pyav'."
_VARYING = "mvextractor's vectors vary a little between runs on H.264 with B-frames."
_CODECS = ("h264", "mpeg4")
# The most frames that its decoder holds back, for reordering and in its threads.
_HELD_FRAMES = 32
_FIELDS = ("source", "w", "h", "src_x", "src_y", "dst_x", "dst_y", "motion_x", "motion_y", "motion_scale")
_VECTOR = np.dtype([(field, np.int32) for field in _FIELDS])


class MvExtractor:
    def __init__(self, source: VideoInput) -> None:
        path, codec, video_streams = source.path, source.codec, len(source.videos)
        require_extra("mvextractor", "mvextractor")
        if path is None:
            raise VideoError(f"mvextractor reads only local files, by path. {_REMEDY}")
        if codec not in _CODECS:
            raise VideoError(f"mvextractor reads only H.264 and MPEG-4 part 2, not {codec}. {_REMEDY}")
        if video_streams > 1:
            raise VideoError(f"mvextractor cannot choose among its {video_streams} video streams. {_REMEDY}")
        self._codec = codec
        self.warnings: dict[str, None] = {}  # an ordered set
        try:
            self._capture = import_module("mvextractor.videocap").VideoCap()
            opened = self._capture.open(str(path))
        except (ImportError, UnicodeError) as error:
            raise VideoError(f"mvextractor cannot start ({error}). {_REMEDY}") from None
        if not opened:
            raise VideoError(f"mvextractor cannot open it. {_REMEDY}")
        self._capture.set_decode_frames(False)

    def add_vectors(self, frames: Iterable[Stamped[Decoded]]) -> Iterator[Stamped[Decoded]]:
        """Attach vectors to `frames`, which must be all of the stream's: the package gives no timestamps."""
        missed = 0
        for number, stamped in enumerate(frames):
            found, _, rows, kind = self._capture.read()
            expected = PictureType(stamped.frame.frame.pict_type).name
            missed += not found
            if missed > _HELD_FRAMES or (found and (missed or (kind != expected and expected in "IPB"))):
                raise VideoError(f"mvextractor fell out of step at frame {number}. {_REMEDY}")
            if not found:
                # It drains its decoder only if the video is the file's first stream.
                self.warnings.setdefault("mvextractor gave no vectors for the last few frames.")
            elif kind == "B" and self._codec == "h264":
                # It always uses frame threads, which `Decoder` (decoding.py) avoids for this reason.
                self.warnings.setdefault(_VARYING)
            # FFmpeg exports only zeros for MPEG-4 part 2's B-frames.
            usable = len(rows) and not (kind == "B" and self._codec == "mpeg4")
            vectors = np.ascontiguousarray(rows, np.int32).view(_VECTOR)[:, 0] if usable else None
            yield replace(stamped, frame=replace(stamped.frame, vectors=vectors))

    def close(self) -> None:
        self._capture.release()
