"""A video file's frame rate and timecode, as an editor counts them."""

import math
import re
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Self

from rvit_deploy.video import VideoInput, VideoOptions, naming_errors, source_name

_WHOLE_RATES = (24, 25, 30, 48, 50, 60, 100, 120, 240)
_USUAL_RATES = [Fraction(1000 * rate, divisor) for rate in _WHOLE_RATES for divisor in (1000, 1001)]
_ROUNDING_SECONDS = 6e-4  # Matroska rounds times to milliseconds


@dataclass(frozen=True)
class Timebase:
    """`first` is the number of the file's first frame, which its timecode gives. `length` is in frames."""

    rate: Fraction
    first: int = 0
    drops_frames: bool = False
    length: int = 0

    @classmethod
    def of(cls, path: Path, video_stream: int | None) -> Self:
        """Raises VideoError."""
        with naming_errors(source_name(path)):
            source = VideoInput(path, VideoOptions(video_stream=video_stream))
            with source.container as container:
                mean, nominal = 1 / source.frame_seconds, source.stream.guessed_rate
                tags = [
                    source.stream.metadata,
                    container.metadata,
                    *(each.metadata for each in container.streams),
                ]
        # A phone's rate varies a little about its nominal one.
        rate = (
            nominal if nominal and abs(nominal / mean - 1) < 0.1 else Fraction(mean).limit_denominator(1001)
        )
        usual = min(_USUAL_RATES, key=lambda each: abs(each - rate))
        rate = usual if abs(usual / rate - 1) < 1e-3 else rate
        length = round(source.stated_seconds * rate)
        stated = next(
            (value for each in tags for key, value in each.items() if key.lower() == "timecode"), ""
        )
        if not (found := re.fullmatch(r"(\d\d):(\d\d):(\d\d)([:;.])(\d+)", stated)):
            return cls(rate, length=length)
        base = cls(rate, 0, found[4] != ":" and rate.denominator == 1001 and round(rate) % 30 == 0)
        minutes = 60 * int(found[1]) + int(found[2])
        counted = (60 * minutes + int(found[3])) * base._whole_rate + int(found[5])
        return cls(rate, counted - base._dropped * (minutes - minutes // 10), base.drops_frames, length)

    def frames(self, start_seconds: float, end_seconds: float) -> range:
        """Those that show in a span, which counts from the first frame."""
        first = math.floor((max(start_seconds, 0) + _ROUNDING_SECONDS) * self.rate)
        after = max(math.ceil((end_seconds - _ROUNDING_SECONDS) * self.rate), first + 1)
        return range(self.first + first, self.first + after)

    def timecode(self, frame: int) -> str:
        rate, dropped = self._whole_rate, self._dropped
        tens, rest = divmod(frame, 600 * rate - 9 * dropped)
        frame += dropped * (9 * tens + max(rest - dropped, 0) // (60 * rate - dropped))
        seconds, frame = divmod(frame, rate)
        clock = f"{seconds // 3600 % 24:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"
        return f"{clock}{';' if dropped else ':'}{frame:02}"

    @property
    def _whole_rate(self) -> int:
        return max(round(self.rate), 1)

    @property
    def _dropped(self) -> int:
        """The numbers that each minute skips, but for every tenth."""
        return self._whole_rate // 15 * self.drops_frames
