"""The result of `verify`: its figures, whose fields are the keys of its JSON, as text and as a plot."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import numpy as np

from rvit_deploy.checks.trials import Run, Trial
from rvit_deploy.grounding import Moment, Ranking, temporal_iou
from rvit_deploy.plots.figure import saved_figure

TOP = 5
SAME_MOMENT_IOU = 0.5
# Mean cosines that are closer than this differ only by rounding.
TIE = 1e-6
_HEADER = f"{'':16}{'mean':>8}{'5th pct':>9}{'worst':>9}{'at':>11}{'cost':>7}{'speed-up':>10}"
# Interpolation gets whole passes, at least two, so on a few frames it may cost much more than we do.
_EQUAL_COST = 1.05
# Cost leaves out planning and motion vectors. A gap in time beyond this is more than the clock's noise.
_EQUAL_TIME = 1.25
_MOST_VIDEOS = 6


@dataclass(frozen=True)
class Agreement:
    query: str
    best_iou: float  # of the best moment with the full ViT's best
    top_found: int  # of the full ViT's top moments, how many are among these top moments
    top_total: int


@dataclass(frozen=True, kw_only=True)
class Figures:
    mean_cosine: float
    p5_cosine: float
    worst_cosine: float
    worst_video: str
    worst_time_seconds: float
    cost: float
    seconds: float
    speedup: float
    queries: list[Agreement]


@dataclass(frozen=True, kw_only=True)
class Summary:
    frames: int
    full_seconds: float
    chosen: Figures
    interpolation: Figures
    interpolation_wins: bool


def summarise(trials: Sequence[Trial], queries: Sequence[str]) -> Summary:
    """Every frame counts the same, and moments are ranked across the videos, as in a search."""
    full = [trial.full for trial in trials]
    full_seconds = sum(run.seconds for run in full)
    expected = [_top_moments(full, index) for index in range(len(queries))]

    def figures(runs: list[Run]) -> Figures:
        cosines = np.concatenate([run.cosines for run in runs])
        trial, worst = min(zip(trials, runs, strict=True), key=lambda pair: pair[1].cosines.min())
        seconds = sum(run.seconds for run in runs)
        return Figures(
            mean_cosine=float(cosines.mean()),
            p5_cosine=float(np.percentile(cosines, 5)),
            worst_cosine=float(cosines.min()),
            worst_video=trial.video,
            worst_time_seconds=float(trial.times_seconds[worst.cosines.argmin()]),
            cost=sum(run.cost * len(run.cosines) for run in runs) / len(cosines),
            seconds=seconds,
            speedup=full_seconds / seconds,
            queries=[
                agreement(query, _top_moments(runs, index), expected[index])
                for index, query in enumerate(queries)
            ],
        )

    chosen, rival = figures([trial.chosen for trial in trials]), figures([trial.rival for trial in trials])
    return Summary(
        frames=sum(len(trial.times_seconds) for trial in trials),
        full_seconds=full_seconds,
        chosen=chosen,
        interpolation=rival,
        interpolation_wins=rival.mean_cosine > chosen.mean_cosine + TIE,
    )


def agreement(query: str, found: list[Moment], expected: list[Moment]) -> Agreement:
    """Compare two lists of top moments. Both must be non-empty and sorted best first."""
    matched = sum(any(_iou(one, other) >= SAME_MOMENT_IOU - 1e-9 for one in found) for other in expected)
    return Agreement(query, _iou(found[0], expected[0]), top_found=matched, top_total=len(expected))


def _top_moments(runs: list[Run], query: int) -> list[Moment]:
    """The best moments of all runs, with videos named by index: URLs may share a name once redacted."""
    ranking = Ranking(None, TOP)
    for place, run in enumerate(runs):
        ranking.add(replace(run.similarities[query], video=str(place)))
    return ranking.best()


def _iou(a: Moment, b: Moment) -> float:
    if a.video != b.video:
        return 0.0
    return temporal_iou((a.start_seconds, a.end_seconds), (b.start_seconds, b.end_seconds))


@dataclass
class VerifyReport:
    """What `verify` found. It has `passed` unless a video was unreadable, or below `min_cosine`."""

    trials: Sequence[Trial] = field(repr=False)
    queries: Sequence[str]
    reference_precision: str
    unreadable: list[dict[str, str]]
    min_cosine: float | None

    def __post_init__(self) -> None:
        self._videos = [(trial, summarise([trial], self.queries)) for trial in self.trials]
        self._pooled = summarise(self.trials, self.queries) if self.trials else None
        self.below = [
            (trial.video, summary.chosen.mean_cosine)
            for trial, summary in self._videos
            if self.min_cosine is not None and summary.chosen.mean_cosine < self.min_cosine - TIE
        ]
        self.passed = not self.below and not self.unreadable

    def as_json(self) -> str:
        videos = [
            {"video": trial.video}
            | asdict(summary)
            | {key: trial.metadata[key] for key in ("settings", "warnings")}
            for trial, summary in self._videos
        ]
        whole = {
            "passed": self.passed,
            "min_cosine": self.min_cosine,
            "below_min_cosine": [video for video, _ in self.below],
            "unreadable": self.unreadable,
            "reference_precision": self.reference_precision,
            "pooled": asdict(self._pooled) if self._pooled else None,
            "videos": videos,
        }
        return json.dumps(whole, indent=2)

    def as_text(self) -> str:
        if self._pooled is None:
            return "No video could be read."
        used = self._videos[0][0].metadata["settings"]
        lines = [f"Cosine to the full ViT in {self.reference_precision}, on {used['backend']}", _HEADER]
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
        if used["precision"] != self.reference_precision:
            lines.append(f"The chosen settings and interpolation both run in {used['precision']}.")
        if self.unreadable:
            lines.append(f"Videos that could not be read, and are in no figure: {len(self.unreadable)}.")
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


def plot_verification(trials: Sequence[Trial], path: Path) -> None:
    shown = sorted(trials, key=lambda trial: trial.chosen.cosines.mean())[:_MOST_VIDEOS]
    with saved_figure(path, 9, 0.7 + 2 * len(shown)) as figure:
        for axes, trial in zip(figure.subplots(len(shown), squeeze=False)[:, 0], shown, strict=True):
            times, ours, rival = trial.times_seconds, trial.chosen.cosines, trial.rival.cosines
            axes.plot(times, rival, "C7", linewidth=1, label="interpolation at equal cost")
            axes.plot(times, ours, "C0", linewidth=1.2, label="chosen settings")
            axes.plot(times[trial.kinds == "I"], ours[trial.kinds == "I"], "C0|", label="I-frame")
            axes.plot(times[ours.argmin()], ours.min(), "C3o", label="worst frame")
            title = f"{Path(trial.video).name}: mean {ours.mean():.4f}, interpolation {rival.mean():.4f}"
            axes.set_title(title, loc="left")
            axes.set(xlabel="seconds", ylabel="cosine to the full ViT")
            axes.ticklabel_format(useOffset=False)
        figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
        if len(shown) < len(trials):
            figure.suptitle(f"The {len(shown)} videos with the lowest mean, of {len(trials)}")
