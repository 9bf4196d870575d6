"""The result of `verify`, as text and as JSON."""

import json
from collections.abc import Sequence
from dataclasses import asdict

from rvit_deploy.checks.verification.figures import TIE, Summary, summarise
from rvit_deploy.checks.verification.trials import Trial

_HEADER = f"{'':16}{'mean':>8}{'5th pct':>9}{'worst':>9}{'at':>11}{'cost':>7}{'speed-up':>10}"
# Interpolation gets whole passes, at least two, so on a few frames it may cost much more than we do.
_EQUAL_COST = 1.05
# Cost leaves out planning and motion vectors. A gap in time beyond this is more than the clock's noise.
_EQUAL_TIME = 1.25


class VerifyReport:
    def __init__(
        self,
        trials: Sequence[Trial],
        *,
        queries: Sequence[str],
        reference_precision: str,
        unreadable: list[dict[str, str]],
        min_cosine: float | None,
    ) -> None:
        self._reference_precision, self._unreadable = reference_precision, unreadable
        self._min_cosine = min_cosine
        self._videos = [(trial, summarise([trial], queries)) for trial in trials]
        self._pooled = summarise(trials, queries) if trials else None
        self.below = [
            (trial.video, summary.chosen.mean_cosine)
            for trial, summary in self._videos
            if min_cosine is not None and summary.chosen.mean_cosine < min_cosine - TIE
        ]
        self.passed = not self.below and not unreadable

    def as_json(self) -> str:
        videos = [
            {"video": trial.video}
            | asdict(summary)
            | {key: trial.metadata[key] for key in ("settings", "warnings")}
            for trial, summary in self._videos
        ]
        whole = {
            "passed": self.passed,
            "min_cosine": self._min_cosine,
            "below_min_cosine": [video for video, _ in self.below],
            "unreadable": self._unreadable,
            "reference_precision": self._reference_precision,
            "pooled": asdict(self._pooled) if self._pooled else None,
            "videos": videos,
        }
        return json.dumps(whole, indent=2)

    def as_text(self) -> str:
        if self._pooled is None:
            return "No video could be read."
        used = self._videos[0][0].metadata["settings"]
        lines = [f"Cosine to the full ViT in {self._reference_precision}, on {used['backend']}", _HEADER]
        for trial, summary in self._videos:
            lines += _rows(trial.video, summary)
        if len(self._videos) > 1:
            lines += _rows(f"All {len(self._videos)} videos", self._pooled)
        lines += ["", _verdict(self._pooled)]
        if (slower := self._pooled.chosen.seconds / self._pooled.interpolation.seconds) > _EQUAL_TIME:
            lines.append(
                f"By the clock, the chosen settings took {slower:.1f} times as long as interpolation."
            )
        if len(self._videos) > 1:
            wins = sum(summary.interpolation_wins for _, summary in self._videos)
            lines.append(f"Interpolation wins on {wins} of {len(self._videos)} videos.")
        if used["precision"] != self._reference_precision:
            lines.append(f"The chosen settings and interpolation both run in {used['precision']}.")
        if self._unreadable:
            lines.append(f"Videos that could not be read, and are in no figure: {len(self._unreadable)}.")
        return "\n".join(lines)


def _rows(name: str, summary: Summary) -> list[str]:
    lines = [f"{name}: {summary.frames} frames, {summary.full_seconds:.2f} s with the full ViT"]
    for label, each in (("chosen", summary.chosen), ("interpolation", summary.interpolation)):
        lines.append(
            f"  {label:14}{each.mean_cosine:8.4f}{each.p5_cosine:9.4f}{each.worst_cosine:9.4f}"
            f"{each.worst_time_seconds:9.2f} s{each.cost:7.3f}{each.speedup:9.2f}x"
            + ("" if each.worst_video == name else f"   worst in {each.worst_video}")
        )
        lines += [
            f"    {found.query}: best moment's IoU {found.best_iou:.2f}, "
            f"{found.top_found} of the top {found.top_total} found"
            for found in each.queries
        ]
    return lines


def _verdict(pooled: Summary) -> str:
    ours, rival = 1 - pooled.chosen.mean_cosine, 1 - pooled.interpolation.mean_cosine
    cost = "at equal cost"
    if pooled.interpolation.cost > _EQUAL_COST * pooled.chosen.cost:
        cost = (
            f"with interpolation at a higher cost ({pooled.interpolation.cost:.3f} against "
            f"{pooled.chosen.cost:.3f}). Verify more frames for equal costs"
        )
    if pooled.interpolation_wins:
        return (
            f"Interpolation wins: encoding fewer frames and interpolating has {1 - rival / ours:.0%} less "
            f"error (1 - mean cosine) than the chosen settings, {cost}."
        )
    if rival - ours <= TIE:
        return f"The chosen settings and interpolation are level, {cost}."
    return (
        f"The chosen settings win: they have {1 - ours / rival:.0%} less error (1 - mean cosine) than "
        f"interpolation, {cost}."
    )
