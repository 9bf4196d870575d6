"""rvit-deploy export"""

from typing import Any

import click

from rvit_deploy.bundle import P_ENCODERS
from rvit_deploy.cli._options import PATH, option_flags, reduction_flags
from rvit_deploy.export.workflow import export_bundle
from rvit_deploy.options import EncoderOptions


@click.command("export")
@click.option(
    "--backbone", required=True, help="A hub id, a folder, B/32, B/16, L/14 or an open_clip NAME:TAG."
)
@click.option("-o", "--output", type=PATH, help="The bundle's folder.  [default: engines/NAME]")
@click.option("--checkpoint", type=PATH, help="A file from distill, or all of an open_clip model's weights.")
@click.option("--random-weights", is_flag=True, help="Seeded random weights, for timing and tests.")
@click.option(
    "--p-encoder",
    type=click.Choice(P_ENCODERS),
    help="[default: residual where there is a trained tokenizer, else cached]",
)
@reduction_flags
@click.option("--precision", help="Of fp32, fp16 and int8. Every bundle has fp32.  [default: all]")
@click.option("--calibration", type=PATH, help="Videos or pictures for int8.  [default: the embedded clip]")
@click.option("--build/--no-build", default=True, help="Build plans too, if TensorRT and a GPU are here.")
@click.option("--allow-collapse", is_flag=True, help="Export even if the P-features have collapsed.")
@option_flags(EncoderOptions, "threads")
def command(**flags: Any) -> None:
    """Turn a model into a bundle of graphs, and check them."""
    export_bundle(**flags, report=click.echo)
