"""rvit-deploy export"""

from typing import Any

import click

from rvit_deploy.cli._options import PATH, option_flags
from rvit_deploy.export.workflow import ExportOptions, export_bundle


@click.command("export")
@click.option("--backbone", required=True, help="A hub id, a folder, B/32, B/16, L/14 or open_clip NAME:TAG.")
@click.option("-o", "--output", type=PATH, help="The bundle's folder.  [default: engines/NAME]")
@option_flags(ExportOptions)
def command(**flags: Any) -> None:
    """Turn a model into a bundle of graphs, and check them."""
    export_bundle(**flags, report=click.echo)
