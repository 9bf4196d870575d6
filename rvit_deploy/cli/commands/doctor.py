"""rvit-deploy doctor"""

import json
import sys
from dataclasses import asdict
from typing import Any

import click

from rvit_deploy.backends.cuda.drivers import CUDA_DRIVERS
from rvit_deploy.checks.doctor import examine
from rvit_deploy.cli._options import bundle_flag, device_flag, engine_cache_flag, json_flag


@click.command("doctor")
@bundle_flag
@click.option("--precision", help="Whose plans to check.  [default: fp16, if the bundle has it]")
@device_flag
@click.option("--cuda-driver", type=click.Choice(CUDA_DRIVERS), help="[default: cuda-bindings]")
@engine_cache_flag
@json_flag
def command(as_json: bool, **flags: Any) -> None:
    """Check the GPU, the libraries and a bundle's plans. Exits 1 on a fault."""
    report = examine(**flags)
    if as_json:
        click.echo(json.dumps({"healthy": report.healthy, **asdict(report)}, indent=2))
    else:
        width = max(len(finding.subject) for finding in report.findings)
        for finding in report.findings:
            click.echo(f"{finding.status:5}  {finding.subject:{width}}  {finding.detail}")
            if finding.remedy:
                click.echo(f"{'':{width + 9}}{finding.remedy}")
    sys.exit(int(not report.healthy))
