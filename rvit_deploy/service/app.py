"""The FastAPI application: its routers, probes, pages and middleware."""

from importlib.metadata import version
from importlib.resources import files
from pathlib import Path

from fastapi import Depends, FastAPI, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.routing import Route

from rvit_deploy.service.gate import Gate
from rvit_deploy.service.library_routes import library_routes
from rvit_deploy.service.refusals import answer_errors
from rvit_deploy.service.routes import model_routes
from rvit_deploy.service.schemas import MAX_TEXT_CHARACTERS, Health, content, errors
from rvit_deploy.service.state import Service

_METRICS_REPLIES = content("text/plain") | errors(401)
_PAGE_FOLDER = Path(__file__).parent / "page"
_PAGE_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_PAGE_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' blob: data:; media-src 'self' blob:; object-src 'none'; "
        "base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


def create_app(service: Service) -> FastAPI:
    app = FastAPI(
        title="rvit-deploy",
        version=version("rvit-deploy"),
        summary="Dense CLIP features from video, and the moment that a sentence describes.",
        docs_url=None,  # FastAPI's pages load their scripts from a CDN
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
        form_limits={"max_files": 1, "max_fields": 32, "max_part_size": 8 * MAX_TEXT_CHARACTERS},
    )
    # This only describes the key in OpenAPI. The gate checks it.
    keyed = [Depends(HTTPBearer(auto_error=False))] if service.key else []
    app.include_router(model_routes(service), dependencies=keyed)

    @app.get("/health/live")
    async def live() -> Health:
        return Health(status="live")

    @app.get("/health/ready", responses=errors(503))
    async def ready() -> Health:
        """Succeeds once the graphs are loaded, warm and checked."""
        service.require_ready()
        return Health(status="ready")

    @app.get("/metrics", dependencies=keyed, response_class=Response, responses=_METRICS_REPLIES)
    async def metrics() -> Response:
        """For Prometheus."""
        return Response(generate_latest(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    # Each file has its own route, so no request's path ever reaches the disk.
    assets = _PAGE_TYPES.keys() - {".html"}
    pages = {f"/page/{path.name}": path for path in _PAGE_FOLDER.iterdir() if path.suffix in assets}
    swagger = Path(str(files("fastapi_offline")), "static")
    pages |= {f"/page/{name}": swagger / name for name in ("swagger-ui-bundle.js", "swagger-ui.css")}
    pages["/docs"] = _PAGE_FOLDER / "docs.html"
    if service.library:
        app.include_router(library_routes(service, service.library), dependencies=keyed)
        pages["/"] = _PAGE_FOLDER / "index.html"
    for route, path in pages.items():
        page = Response(path.read_bytes(), headers=_PAGE_HEADERS, media_type=_PAGE_TYPES[path.suffix])
        app.routes.append(Route(route, page, methods=["GET"]))

    answer_errors(app, recheck=service.check)
    # Browsers send no key, and these routes reveal nothing about the model or its use.
    app.add_middleware(Gate, service, open_routes={"/openapi.json", *pages})
    if service.origins:  # outside the gate: a preflight has no key, and a refusal must be readable too
        app.add_middleware(
            CORSMiddleware,
            allow_origins=service.origins,
            allow_methods=["GET", "HEAD", "POST", "PUT", "DELETE"],
            allow_headers=["*"],
            expose_headers=["Accept-Ranges", "Content-Range", "Retry-After"],
        )
    return app
