"""rvit-deploy serve"""

from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

import click

from rvit_deploy.backends import MAX_LANES
from rvit_deploy.cli._options import PATH, Function, option_flags
from rvit_deploy.encoder import Encoder
from rvit_deploy.library import LibraryReader, check_marker, require_index
from rvit_deploy.options import EncoderOptions
from rvit_deploy.service.limits import Limits
from rvit_deploy.utils import require_extra


def _limit(
    name: str, meaning: str, least: int = 1, most: int | None = None
) -> Callable[[Function], Function]:
    flag = "--" + name.replace("_", "-")
    return click.option(flag, type=click.IntRange(least, most), default=getattr(Limits, name), help=meaning)


@click.command("serve")
@click.option("--host", default="127.0.0.1", help="Any but a loopback address needs RVIT_API_KEY.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, help="0 picks a free one.")
@click.option("--library", type=PATH, help="A folder that `index` wrote. Adds its routes, and a page at /.")
@click.option("--cors-origin", "origins", multiple=True, help="A website that may call. May be repeated.")
@_limit("max_upload_mb", "The largest request.")
@_limit("max_frames", "The most sampled frames in one request.")
@_limit("max_active", "Videos that are encoded at once.", most=MAX_LANES)
@_limit("max_queued", "Further videos that may upload or wait. The next gets 429.", least=0)
@_limit("max_work_seconds", "The longest that one video may take to encode.")
@_limit("stall_seconds", "How long an upload or a reply may stand still.")
@option_flags(EncoderOptions)
def command(host: str, port: int, library: Path | None, origins: tuple[str, ...], **flags: Any) -> None:
    """Serve video features, search and text embeddings over HTTP.

    If RVIT_API_KEY is set, clients must send it as a bearer token.
    """
    require_extra("serve", "fastapi", "uvicorn", "python_multipart", "prometheus_client", "itsdangerous")
    from rvit_deploy.service.access import check_origins, listen, read_key, resolve
    from rvit_deploy.service.server import serve

    key = read_key()
    addresses = resolve(host, port, has_key=key is not None)
    allowed = check_origins(origins, has_key=key is not None)
    limits = Limits(**{field.name: flags.pop(field.name) for field in fields(Limits)})
    with Encoder(**flags) as encoder:
        if library:
            require_index()
            check_marker(library, encoder.fingerprint)
        with listen(addresses) as sockets:
            reader = LibraryReader(library.absolute()) if library else None
            serve(encoder, sockets, key=key, limits=limits, library=reader, origins=allowed)
