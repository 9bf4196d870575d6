"""Summary statistics of trials, per video and pooled. The fields are the keys of `verify --json`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from rvit_deploy.checks.verification.trials import Run, Trial
from rvit_deploy.grounding import Moment, Ranking, temporal_iou

TOP = 5
SAME_MOMENT_IOU = 0.5
# Mean cosines that are closer than this differ only by rounding.
TIE = 1e-6


@dataclass(frozen=True, kw_only=True)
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
    return Agreement(
        query=query,
        best_iou=_iou(found[0], expected[0]),
        top_found=sum(any(_iou(one, other) >= SAME_MOMENT_IOU - 1e-9 for one in found) for other in expected),
        top_total=len(expected),
    )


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
