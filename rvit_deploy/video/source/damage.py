"""Counters of the decoding errors and missing data in one video."""

from dataclasses import dataclass

from rvit_deploy.errors import VideoError


@dataclass
class Damage:
    bad_packets: int = 0
    corrupt_frames: int = 0
    lost_frames: int = 0
    bad_timestamps: int = 0
    logged_errors: int = 0
    skipped_bytes: int = 0
    cut_short_seconds: float = 0.0
    # Not damage in itself, since a variable frame rate has gaps too.
    gap_seconds: float = 0.0
    first_error: str | None = None
    # Sentences that say why the video may go on past what was read.
    doubts: tuple[str, ...] = ()

    def add_bad_packet(self, cause: str) -> None:
        self.bad_packets += 1
        self.first_error = self.first_error or cause

    def describe(self) -> str | None:
        """What is wrong, or None if nothing is."""
        counts = (
            (self.bad_packets, "bad packet"),
            (self.corrupt_frames, "corrupt frame"),
            (self.lost_frames, "lost frame"),
            (self.bad_timestamps, "bad timestamp"),
            (self.logged_errors, "FFmpeg error"),
            # Containers may hold padding, so skipped bytes count only along with skipped time.
            (self.skipped_bytes if self.gap_seconds else 0, "unreadable byte"),
        )
        faults = [f"{count:,} {noun}{'s' * (count > 1)}" for count, noun in counts if count]
        if self.cut_short_seconds:
            faults.append(f"it ends {self.cut_short_seconds:,.2f} s before its stated duration")
        return ", ".join(faults) or None

    def refuse_if(self, strict: bool) -> None:
        """With `strict`, raise VideoError if the video is damaged, or may not have been read in full."""
        if strict and (faults := self.describe()):
            raise VideoError(f"It is damaged ({faults}). Without strict, what is left of it is read.")
        if strict and self.doubts:
            raise VideoError(f"{self.doubts[0]} Without strict, this is only a warning.")

    def missing_seconds(self, frame_seconds: float) -> float:
        if self.describe() is None:
            return 0.0
        return max(self.gap_seconds, self.lost_frames * frame_seconds) + self.cut_short_seconds
