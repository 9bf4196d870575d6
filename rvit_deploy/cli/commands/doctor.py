"""rvit-deploy doctor"""

import json
import sys
from dataclasses import asdict
from typing import Any

import click

from rvit_deploy.checks.doctor import examine
from rvit_deploy.cli._options import json_flag, option_flags
from rvit_deploy.options import EncoderOptions


@click.command("doctor")
@option_flags(EncoderOptions, "bundle", "precision", "device", "cuda_driver", "engine_cache")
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
