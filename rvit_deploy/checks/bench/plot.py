"""Latency and throughput against batch size, as in the paper's Figure 10."""

from collections import defaultdict
from pathlib import Path

from rvit_deploy.checks.bench.model_speed import FULL, Speed
from rvit_deploy.plots.figure import saved_figure


def plot_speed(speeds: list[Speed], title: str, path: Path) -> None:
    curves: dict[tuple[str, str], list[Speed]] = defaultdict(list)
    for speed in speeds:
        curves[speed.model, speed.backend].append(speed)
    with saved_figure(path, 9, 3.6) as figure:
        latency, rate = figure.subplots(1, 2)
        for (model, backend), points in curves.items():
            sizes = [point.batch_size for point in points]
            style = "o" + ("--" if backend == "eager" else "-") + ("C7" if model == FULL else "C0")
            label = f"{model}, {backend} {points[0].precision}"
            latency.plot(sizes, [point.p50_ms for point in points], style, label=label)
            rate.plot(sizes, [point.frames_per_second for point in points], style)
        for axes, name in ((latency, "milliseconds a batch (median)"), (rate, "frames a second")):
            axes.set(xscale="log", xlabel="batch size, in output frames", ylabel=name, ylim=(0, None))
            axes.set_xticks(sizes, [str(size) for size in sizes])
            axes.minorticks_off()
        latency.legend(frameon=False)
        figure.suptitle(title)
