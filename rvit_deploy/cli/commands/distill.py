"""rvit-deploy distill"""

import shlex
import sys
from functools import partial
from pathlib import Path
from typing import Any

import click
from tqdm import tqdm

from rvit_deploy.bundle import ReductionOptions
from rvit_deploy.cli._options import PATH, option_flags, reduction_flags
from rvit_deploy.distillation.recipe import LOSSES, RECIPES, SAMPLINGS, Recipe
from rvit_deploy.errors import OptionError
from rvit_deploy.evaluation import read_captions
from rvit_deploy.options import EncoderOptions
from rvit_deploy.utils import check_threads, require_export
from rvit_deploy.video import FITS


def _by_recipe(setting: str) -> str:
    return "  [default: {:g}, or {:g} under paper]".format(*(each[setting] for each in RECIPES.values()))


@click.command("distill")
@click.argument("videos", metavar="VIDEO_OR_FOLDER...", nargs=-1, required=True)
@click.option(
    "--backbone", required=True, help="A hub id, a folder, B/32, B/16, L/14 or an open_clip NAME:TAG."
)
@click.option("-o", "--output", type=PATH, required=True, help="The file for export --checkpoint.")
@click.option("--recipe", type=click.Choice(list(RECIPES)), default="fast", help="Ours, or the paper's.")
@click.option("--loss", type=click.Choice(LOSSES), default=Recipe.loss)
@click.option("--captions", type=PATH, help="For --loss ce: CSV or JSON lines, with video and caption.")
@reduction_flags
@click.option("--lora-rank", type=int, help="Under resize: also train a LoRA on the patch embedding.")
@click.option("--fps", default=Recipe.fps, help="Frames to sample each second.")
@click.option(
    "--fit", type=click.Choice(FITS), help="How a picture becomes a square.  [default: the model's]"
)
@click.option(
    "--train-interleave", type=int, help="P-frames in a training clip." + _by_recipe("train_interleave")
)
@click.option(
    "--sampling",
    type=click.Choice(SAMPLINGS),
    default=Recipe.sampling,
    help="Train on all of a clip's P-frames, or on a random number of them.",
)
@click.option("--clips-per-video", type=int, help="Use only each video's first clips.  [default: all]")
@click.option("--hold-out", type=int, help="Videos to compare on.  [default: a fifth, up to 100]")
@click.option("--epochs", default=Recipe.epochs)
@click.option("--batch-size", type=int, help="Clips in one step." + _by_recipe("batch_size"))
@click.option("--learning-rate", type=float, help=_by_recipe("learning_rate").strip())
@click.option("--seed", default=Recipe.seed)
@click.option(
    "--work-folder",
    type=PATH,
    help="Keep frames and features here, for later runs too.  [default: FILE.work, until the run ends]",
)
@click.option("--restart", is_flag=True, help="Give up an unfinished run, and do not resume it.")
@click.option("--backend", type=click.Choice(["auto", "cpu", "cuda"]), default="auto")
@option_flags(EncoderOptions, "device", "threads")
def command(
    videos: tuple[str, ...],
    backbone: str,
    output: Path,
    captions: Path | None,
    work_folder: Path | None,
    restart: bool,
    backend: str,
    device: int | None,
    threads: int | None,
    **flags: Any,
) -> None:
    """Train a residual tokenizer on a frozen backbone. The same command resumes a run that was stopped."""
    numbers = {name: flags.pop(name) for name in ("merge_tokens", "resize_pixels", "lora_rank")}
    recipe = Recipe.named(reduction=ReductionOptions(kind=flags.pop("reduction"), **numbers), **flags)
    if (recipe.loss == "ce") != (captions is not None):
        raise OptionError("--loss ce and --captions go together. Give both, or neither.")
    require_export()

    from rvit_deploy.distillation.corpus import find_videos, pair_captions
    from rvit_deploy.distillation.run import check_output, choose_device, distill
    from rvit_deploy.model.load import load_backbone

    found = find_videos(videos, recipe)
    texts = pair_captions(found, read_captions(captions)) if captions else None
    check_output(output)
    chosen = choose_device(backend, device)
    teacher = load_backbone(backbone, p_encoder="cached")
    with tqdm(leave=False, disable=None) as bar:
        report = distill(
            teacher,
            found,
            output,
            recipe,
            captions=texts,
            work_folder=work_folder,
            restart=restart,
            device=chosen,
            threads=check_threads(threads),
            progress=partial(_show_progress, bar),
        )
    export = shlex.join(["rvit-deploy", "export", "--backbone", backbone, "--checkpoint", str(output)])
    click.echo(click.format_filename(f"Wrote {output}. To use it, run: {export}"))
    click.echo(report.describe())
    sys.exit(1 if report.unreadable else 0)


def _show_progress(bar: "tqdm[Any]", phase: str, done: int, total: int) -> None:
    if not bar.disable and bar.desc != phase:
        bar.desc, bar.initial = phase, done
        bar.reset(total)
    bar.update(done - bar.n)
