"""rvit-deploy serve"""

from pathlib import Path
from typing import Any

import click

from rvit_deploy.cli._options import PATH, option_flags
from rvit_deploy.encoder import Encoder
from rvit_deploy.errors import OptionError, mention
from rvit_deploy.library import LibraryReader, LibraryWriter, check_marker, require_index
from rvit_deploy.options import EncoderOptions, among, with_defaults
from rvit_deploy.service.limits import Limits
from rvit_deploy.utils import require_extra


@click.command("serve")
@click.option("--host", default="127.0.0.1", help="Any but a loopback address needs RVIT_API_KEY.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, help="0 picks a free one.")
@click.option("--library", type=PATH, help="A folder that `index` wrote. Adds its routes, and a page at /.")
@click.option("--writable", is_flag=True, help="Let clients add and remove videos. The library may be new.")
@click.option("--cors-origin", "origins", multiple=True, help="A website that may call. May be repeated.")
@option_flags(Limits)
@option_flags(EncoderOptions)
def command(
    host: str, port: int, library: Path | None, writable: bool, origins: tuple[str, ...], **flags: Any
) -> None:
    """Serve video features, search and text embeddings over HTTP.

    If RVIT_API_KEY is set, clients must send it as a bearer token.
    """
    modules = "fastapi", "fastapi_offline", "itsdangerous", "prometheus_client", "python_multipart", "uvicorn"
    require_extra("serve", *modules)
    from rvit_deploy.service.access import check_origins, read_key
    from rvit_deploy.service.server import resolve, serve
    from rvit_deploy.service.state import Service

    if writable and not library:
        raise OptionError(f"{mention('writable')} needs a library.", f"Give {mention('library')}.")
    key = read_key()
    addresses = resolve(host, port, has_key=key is not None)
    allowed = check_origins(origins, has_key=key is not None)
    limits = with_defaults(Limits, flags)
    with Encoder(**among(EncoderOptions, flags)) as encoder:
        if library:
            require_index()
            if writable:
                LibraryWriter(library).prepare(encoder.fingerprint, encoder.pipeline.manifest.source)
            check_marker(library, encoder.fingerprint)
        reader = LibraryReader(library.absolute()) if library else None
        serve(Service(encoder, limits, key, allowed, reader, writable), addresses)
