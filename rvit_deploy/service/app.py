"""The FastAPI application and its routes."""

from collections.abc import Mapping, Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

from fastapi import Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import StreamingResponse
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from rvit_deploy.service import limits, schemas
from rvit_deploy.service.gate import Gate
from rvit_deploy.service.library_routes import PICTURE_SEARCH, SEARCH, library_routes
from rvit_deploy.service.library_tasks import LibraryTasks
from rvit_deploy.service.queues import Queue
from rvit_deploy.service.refusals import Refusal, answer_errors
from rvit_deploy.service.replies import JSON, WRITERS, choose_type
from rvit_deploy.service.schemas import MULTIPART, WORK_ERRORS, Responses, errors, refuse_ignored_options
from rvit_deploy.service.tasks import Tasks

VIDEO_EMBEDDINGS, VIDEO_SEARCH, TEXT_EMBEDDINGS = (
    "/v1/videos/embeddings",
    "/v1/videos/search",
    "/v1/embeddings",
)
# Probes and browsers send no key, and these routes reveal nothing about the model or its use.
OPEN_ROUTES = frozenset({"/health/live", "/health/ready", "/openapi.json"})

_FILES: Responses = {200: {"content": {kind: {} for kind in WRITERS if kind != JSON}}}
_TEXT: Responses = {200: {"content": {"text/plain": {}}}}


def create_app(
    tasks: Tasks,
    library: LibraryTasks | None,
    queues: Mapping[str, Queue],
    *,
    key: bytes | None,
    origins: Sequence[str],
    stall_seconds: float,
) -> FastAPI:
    videos, texts = queues["video"], queues["text"]
    app = FastAPI(
        title="rvit-deploy",
        version=version("rvit-deploy"),
        summary="Dense CLIP features from video, and the moment that a sentence describes.",
        docs_url=None,  # FastAPI's pages load their scripts from a CDN
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
        form_limits={
            "max_files": 1,
            "max_fields": limits.MAX_FORM_FIELDS,
            "max_part_size": 8 * limits.MAX_TEXT_CHARACTERS,
        },
    )
    # This only describes the key in OpenAPI. The gate checks it.
    keyed = [Depends(HTTPBearer(auto_error=False))] if key else []
    uploading = [*keyed, Depends(refuse_ignored_options)]

    def check_ready() -> None:
        if not tasks.ready:
            raise Refusal(503, "The model has not yet passed its self-check. Wait for /health/ready.")

    @app.post(
        VIDEO_EMBEDDINGS,
        dependencies=uploading,
        response_model=schemas.VideoEmbeddings,
        responses=_FILES | errors(406, *WORK_ERRORS),
    )
    async def embed_video(request: Request, form: Annotated[schemas.VideoForm, MULTIPART]) -> Response:
        """One feature for each sampled frame, as JSON or, by `Accept`, as an .npz file."""
        kind = choose_type(",".join(request.headers.getlist("accept")))
        features = await videos.run(request, partial(tasks.embed_video, form))
        return StreamingResponse(WRITERS[kind](features), media_type=kind, headers={"Vary": "Accept"})

    @app.post(VIDEO_SEARCH, dependencies=uploading, responses=errors(*WORK_ERRORS))
    async def search_video(
        request: Request, form: Annotated[schemas.SearchForm, MULTIPART]
    ) -> schemas.Moments:
        """The moments of the video that match the query."""
        return await videos.run(request, partial(tasks.search_video, form))

    @app.post(TEXT_EMBEDDINGS, dependencies=keyed, responses=errors(*WORK_ERRORS))
    async def embed_texts(request: Request, body: schemas.TextRequest) -> schemas.TextEmbeddings:
        """Texts as unit vectors in the space of the video features, in the form of OpenAI's API."""
        return await texts.run(request, lambda _: tasks.embed_texts(body))

    # Load balancers send HEAD.
    @app.head("/health/live", include_in_schema=False)
    @app.get("/health/live")
    async def live() -> schemas.Live:
        return schemas.Live()

    @app.head("/health/ready", include_in_schema=False)
    @app.get("/health/ready", responses=errors(503))
    async def ready() -> schemas.Ready:
        """Succeeds once the graphs are loaded, warm and checked."""
        check_ready()
        return schemas.Ready()

    @app.get("/metrics", dependencies=keyed, response_class=Response, responses=_TEXT | errors(401))
    async def metrics() -> Response:
        """For Prometheus."""
        return Response(generate_latest(tasks.metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    gated = {VIDEO_EMBEDDINGS: videos, VIDEO_SEARCH: videos, TEXT_EMBEDDINGS: texts}
    if library:
        app.include_router(library_routes(library, queues, key=key, keyed=keyed))
        gated |= {SEARCH: queues["search"], PICTURE_SEARCH: queues["picture"]}
    pages = add_pages(app, with_library=library is not None)
    answer_errors(app)
    app.add_middleware(
        Gate,
        key=key,
        open_routes=OPEN_ROUTES | pages,
        queues=gated,
        check_ready=check_ready,
        stall_seconds=stall_seconds,
        metrics=tasks.metrics,
    )
    if origins:  # outside the gate: a preflight request has no key, and a refusal must be readable too
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["GET", "HEAD", "POST"],
            allow_headers=["*"],
            expose_headers=["Accept-Ranges", "Content-Range", "Retry-After"],
        )
    return app


_FOLDER = Path(__file__).parent / "page"
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' blob:; media-src 'self' blob:; object-src 'none'; "
        "base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


def add_pages(app: FastAPI, *, with_library: bool) -> set[str]:
    """Returns their routes. Each file has its own, so no request's path ever reaches the disk."""
    files = {
        f"/page/{path.name}": path for path in _FOLDER.iterdir() if path.suffix in _TYPES.keys() - {".html"}
    }
    files |= {"/docs": _FOLDER / "docs.html"} | ({"/": _FOLDER / "index.html"} if with_library else {})
    contents = {route: (path.read_bytes(), _TYPES[path.suffix]) for route, path in files.items()}

    async def send(request: Request) -> Response:
        content, kind = contents[request.scope["route"].path]
        return Response(content, headers=_HEADERS, media_type=kind)

    for route in contents:
        app.add_api_route(route, send, methods=["GET", "HEAD"], include_in_schema=False)
    return set(contents)
