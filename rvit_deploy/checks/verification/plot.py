"""Plots each frame's cosine to the full ViT over time, beside the interpolation baseline's."""

from collections.abc import Sequence
from pathlib import Path

from rvit_deploy.checks.verification.trials import Trial
from rvit_deploy.plots.figure import saved_figure

_MOST_VIDEOS = 6


def plot_verification(trials: Sequence[Trial], path: Path) -> None:
    shown = sorted(trials, key=lambda trial: trial.chosen.cosines.mean())[:_MOST_VIDEOS]
    with saved_figure(path, 9, 0.7 + 2 * len(shown)) as figure:
        for axes, trial in zip(figure.subplots(len(shown), squeeze=False)[:, 0], shown, strict=True):
            times, ours, rival = trial.times_seconds, trial.chosen.cosines, trial.rival.cosines
            axes.plot(times, rival, "C7", linewidth=1, label="interpolation at equal cost")
            axes.plot(times, ours, "C0", linewidth=1.2, label="chosen settings")
            axes.plot(times[trial.kinds == "I"], ours[trial.kinds == "I"], "C0|", label="I-frame")
            axes.plot(times[ours.argmin()], ours.min(), "C3o", label="worst frame")
            axes.set_title(
                f"{Path(trial.video).name}: mean {ours.mean():.4f}, interpolation {rival.mean():.4f}",
                loc="left",
            )
            axes.set(xlabel="seconds", ylabel="cosine to the full ViT")
            axes.ticklabel_format(useOffset=False)
        figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
        if len(shown) < len(trials):
            figure.suptitle(f"The {len(shown)} videos with the lowest mean, of {len(trials)}")
