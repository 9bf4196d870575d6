"""Sweeps strategy, p, N, frame rate and reduction over videos, and plots fidelity or recall against cost.

python benchmarks/sweep.py VIDEOS... --backbone NAME -o FOLDER [--drop 0.5 --drop 0.85] [--checkpoint FILE]...

Repeat a flag for each value. Each checkpoint brings its reduction. Bundles and features are made afresh, in a
temporary folder; FOLDER gets sweep.csv and sweep.png.
"""

import csv
import io
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import product
from pathlib import Path
from typing import Any

import click
import numpy as np
from multiply_adds import multiply_adds

from rvit_deploy import Encoder, Features
from rvit_deploy.backends.choice import BACKENDS
from rvit_deploy.batch import find_files
from rvit_deploy.batch.folders import output_paths
from rvit_deploy.bundle import Manifest, PEncoder
from rvit_deploy.bundle.architecture import P_ENCODERS
from rvit_deploy.cli import run
from rvit_deploy.evaluation.annotations import Annotation, read_annotations
from rvit_deploy.evaluation.retrieval import find_features, retrieve
from rvit_deploy.export.writer import write_bundle
from rvit_deploy.grounding import recall
from rvit_deploy.grounding.presets import PRESETS
from rvit_deploy.model.load import load_backbone
from rvit_deploy.options import Keep
from rvit_deploy.plots.figure import check_plot_path, saved_figure
from rvit_deploy.schedules.planner import KEEP_STRATEGIES
from rvit_deploy.utils import staged_file

FULL = "full ViT"


@dataclass(frozen=True, kw_only=True)
class Row:
    model: str
    reduction: str | None
    drop: float | None
    keep: Keep | None
    interleave: int
    fps: float
    gmacs_per_second: float  # of video, in linear layers
    cosine: float  # to the full ViT at the same frame rate, over all frames
    recall: float | None  # R@1 at IoU 0.5, in percent


@dataclass(frozen=True, kw_only=True)
class Trials:
    videos: dict[Path, str]  # the source of each feature file, by its name in a folder
    scratch: Path
    queries: Sequence[Annotation]
    preset: str

    def measure(
        self, encoder: Encoder, manifest: Manifest, model: str, fps: float, interleave: int, keep: Keep | None
    ) -> Row:
        """A frame rate's plain ViT must come first, since the others are compared with it."""
        full = self.scratch / f"full-{fps}"
        folder = self.scratch / "trial" if interleave else full
        frames, p_frames, cosines = 0, 0, 0.0
        for name, source in self.videos.items():
            features = encoder.encode(source, fps=fps, interleave=interleave, keep=keep)
            features.save(folder / name)
            cosines += float(np.vdot(features.features, Features.load(full / name).features))
            frames, p_frames = frames + len(features), p_frames + int((features.kinds == "P").sum())
        i_cost, p_cost = multiply_adds(manifest.vision, manifest.kept_patches, as_paper=False)
        reduction = manifest.vision.reduction.kind if interleave else None
        return Row(
            model=model,
            reduction=reduction,
            drop=manifest.drop if reduction == "drop" else None,
            keep=keep,
            interleave=interleave,
            fps=fps,
            gmacs_per_second=round((i_cost + (p_cost - i_cost) * p_frames / frames) * fps / 1e9, 6),
            cosine=round(cosines / frames, 5),
            recall=self._recall(encoder, folder) if self.queries else None,
        )

    def _recall(self, encoder: Encoder, folder: Path) -> float:
        files = find_features(folder, self.queries)
        if missing := sum(query.video not in files for query in self.queries):
            click.echo(
                f"{missing} of {len(self.queries)} queries have no video, and count as misses.", err=True
            )
        ranked = retrieve(self.queries, files, encoder, preset=self.preset).ranked
        return round(recall(ranked, [query.windows for query in self.queries]).at[1][0.5], 2)


def bundles(
    backbone: str,
    variants: Sequence[tuple[Path | None, PEncoder | None]],
    drops: Sequence[float],
    folder: Path,
    threads: int | None,
) -> Iterator[tuple[str, Manifest]]:
    """Each takes the place of the one before it in `folder`."""
    fingerprints = set()
    for checkpoint, p_encoder in variants:
        model = load_backbone(backbone, checkpoint=checkpoint, p_encoder=p_encoder)
        fingerprints.add(model.fingerprint)
        if len(fingerprints) > 1:
            raise click.UsageError("The checkpoints hold different backbones. Sweep each one apart.")
        for drop in drops if model.vision.config.reduction.kind == "drop" else [None]:
            report = write_bundle(
                model, folder, drop=drop, precisions=["fp32"], allow_collapse=True, threads=threads
            )
            manifest = report.bundle.manifest
            yield checkpoint.name if checkpoint else manifest.p_encoder, manifest


def draw(rows: Sequence[Row], path: Path, title: str) -> None:
    by_recall = rows[0].recall is not None
    lines: dict[str, list[Row]] = defaultdict(list)
    for row in sorted(rows, key=lambda row: row.gmacs_per_second):
        how = row.reduction if row.drop is None else f"p={row.drop:g}, {row.keep}"
        lines[f"{row.model}, {how}, {row.fps:g} fps" if row.interleave else FULL].append(row)
    with saved_figure(path, 9, max(5, 0.22 * len(lines))) as figure:
        axes = figure.subplots()
        for index, (label, line) in enumerate(lines.items()):
            costs = [row.gmacs_per_second for row in line]
            scores = [row.cosine if row.recall is None else row.recall for row in line]
            axes.plot(
                costs,
                scores,
                marker="os^vD"[index // 10 % 5],
                color="k" if label == FULL else None,
                label=label,
            )
            for row, cost, score in zip(line, costs, scores, strict=True):
                note = f"N={row.interleave}" if row.interleave else f"{row.fps:g} fps"
                axes.annotate(note, (cost, score), xytext=(3, 3), textcoords="offset points", fontsize=7)
        axes.set(
            title=title,
            xlabel="Billions of multiply-adds a second of video",
            ylabel="R@1 at IoU 0.5 (%)" if by_recall else "Mean cosine to the full ViT",
        )
        figure.legend(loc="outside right upper", frameon=False)


def write_table(rows: Sequence[Row], path: Path) -> None:
    text = io.StringIO()
    csv.writer(text).writerows([asdict(rows[0]).keys(), *(asdict(row).values() for row in rows)])
    with staged_file(path) as stream:
        stream.write(text.getvalue().encode())


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("videos", nargs=-1, required=True)
@click.option("--backbone", required=True)
@click.option("-o", "--output", type=Path, required=True)
@click.option("--checkpoint", "checkpoints", type=Path, multiple=True)
@click.option(
    "--p-encoder",
    "p_encoders",
    type=click.Choice(P_ENCODERS),
    multiple=True,
    help="On the backbone's own weights.",
)
@click.option("--drop", "drops", type=click.FloatRange(0, 1, max_open=True), multiple=True, default=[0.85])
@click.option("--keep", "keeps", type=click.Choice(KEEP_STRATEGIES), multiple=True, default=KEEP_STRATEGIES)
@click.option("--interleave", "interleaves", type=click.IntRange(1), multiple=True, default=[1, 2, 3, 5, 10])
@click.option("--fps", "rates", type=click.FloatRange(0, min_open=True), multiple=True, default=[3.0])
@click.option("--annotations", type=Path, help="Plot recall, and not fidelity.")
@click.option("--preset", type=click.Choice(PRESETS), help="[default: that of the annotations' format]")
@click.option("--backend", type=click.Choice(BACKENDS), default="auto")
@click.option("--threads", type=click.IntRange(1))
def main(videos: tuple[str, ...], backbone: str, output: Path, threads: int | None, **flags: Any) -> None:
    check_plot_path(output / "sweep.png")
    data = read_annotations(flags["annotations"]) if flags["annotations"] else None
    variants = [(path, None) for path in flags["checkpoints"]] + [
        (None, name) for name in flags["p_encoders"]
    ]
    rows: list[Row] = []
    with tempfile.TemporaryDirectory(prefix=".sweep-", dir=output) as scratch:
        bundle = Path(scratch, "bundle")
        trials = Trials(
            videos=output_paths(find_files(videos), Path()),
            scratch=Path(scratch),
            queries=data.queries if data else [],
            preset=flags["preset"] or (data.preset if data else ""),
        )
        for model, manifest in bundles(backbone, variants or [(None, None)], flags["drops"], bundle, threads):
            keeps = flags["keeps"] if manifest.vision.reduction.kind == "drop" else [None]
            plain = [] if rows else [(FULL, fps, 0, None) for fps in flags["rates"]]
            with Encoder(bundle, backend=flags["backend"], precision="fp32", threads=threads) as encoder:
                for setting in [*plain, *product([model], flags["rates"], flags["interleaves"], keeps)]:
                    rows.append(trials.measure(encoder, manifest, *setting))
                    print(
                        *(f"{name}={value}" for name, value in asdict(rows[-1]).items() if value is not None),
                        flush=True,
                    )
                    write_table(rows, output / "sweep.csv")
    draw(rows, output / "sweep.png", backbone)


if __name__ == "__main__":
    run(main)
