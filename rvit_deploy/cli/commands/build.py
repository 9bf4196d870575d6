"""rvit-deploy build"""

from pathlib import Path
from typing import Any

import click
from tqdm import tqdm

from rvit_deploy.backends import MAX_BATCH_SIZE, build_plans, choose_gpu
from rvit_deploy.bundle import Bundle
from rvit_deploy.cli._options import option_flags
from rvit_deploy.options import EncoderOptions
from rvit_deploy.utils import logger

_LARGEST_BATCH_SIZE = 4096


@click.command("build")
@option_flags(EncoderOptions, "bundle", "engine_cache", "device", "threads")
@click.option("--precision", help="One that the bundle has.  [default: fp16 if it has that, else fp32]")
@click.option(
    "--max-batch-size",
    type=click.IntRange(1, _LARGEST_BATCH_SIZE),
    help=f"The most rows that a plan takes at once.  [default: {MAX_BATCH_SIZE}]",
)
@click.option("--force", is_flag=True, help="Build even the plans that are ready.")
def command(bundle: Path | None, device: int | None, **options: Any) -> None:
    """Build a bundle's TensorRT plans, for the GPU that is here."""
    opened = Bundle(bundle)
    for warning in opened.warnings:
        logger.warning(warning)
    with tqdm(bar_format="{desc}: {n}/{total} [{elapsed}]", total=1, leave=False, disable=None) as bar:

        def report(phase: str, done: int, steps: int) -> None:
            if not bar.disable:
                bar.desc, bar.total, bar.n = phase[:60], steps, done
                bar.refresh()

        outcomes = build_plans(opened, gpu=choose_gpu(device), progress=report, **options)
    for outcome in outcomes:
        click.echo(outcome.describe(opened))
