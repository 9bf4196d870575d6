"""The server's life cycle: listen, warm up, serve, and drain on shutdown."""

import socket
import tempfile
import threading
from contextlib import ExitStack

import uvicorn

from rvit_deploy.encoder import Encoder
from rvit_deploy.library import LibraryReader
from rvit_deploy.service.access import url_of
from rvit_deploy.service.app import create_app
from rvit_deploy.service.library_tasks import LibraryTasks
from rvit_deploy.service.limits import (
    ACTIVE_TEXT_REQUESTS,
    LIBRARY_PLACES,
    MAX_LIBRARY_SECONDS,
    MAX_PICTURE_BYTES,
    MAX_TEXT_BODY_BYTES,
    MEGABYTE,
    QUEUED_TEXT_REQUESTS,
    Limits,
)
from rvit_deploy.service.queues import Metrics, Queue, limit_free_memory
from rvit_deploy.service.tasks import Tasks
from rvit_deploy.utils import logger, stopping_on_signals


def serve(
    encoder: Encoder,
    sockets: list[socket.socket],
    *,
    key: bytes | None,
    limits: Limits,
    library: LibraryReader | None,
    origins: list[str],
) -> None:
    """Return after SIGTERM or Ctrl-C, once the admitted requests are answered. Raise if the model fails."""
    failures: list[Exception] = []
    limit_free_memory()

    def stop(*errors: Exception) -> None:
        failures.extend(errors)
        server.should_exit = True

    def warm_up() -> None:
        if library_tasks:
            library_tasks.warm_up()
        tasks.check()
        if tasks.ready:
            logger.info("Ready.")

    tasks = Tasks(encoder, max_frames=limits.max_frames, on_failure=stop)
    queues = _queues(tasks.metrics, limits, with_library=library is not None)
    library_tasks = LibraryTasks(library, encoder, tasks) if library else None
    app = create_app(
        tasks, library_tasks, queues, key=key, origins=origins, stall_seconds=limits.stall_seconds
    )
    server = uvicorn.Server(
        uvicorn.Config(
            app,
            http="h11",  # the one that is tested, whatever else is installed
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            server_header=False,
            timeout_graceful_shutdown=limits.max_work_seconds,
        )
    )
    warming = threading.Thread(target=warm_up, name="rvit-warm-up")
    # After draining, uvicorn raises the signal again. Our handler absorbs it, so a clean stop exits 0.
    with stopping_on_signals(stop), tasks.notices.installed(), ExitStack() as cleanup:
        for queue in queues.values():
            cleanup.callback(queue.close)
        for each in sockets:
            logger.info("Listening on %s, %s.", url_of(each.getsockname()), "with a key" if key else "no key")
        logger.info("Uploads are spooled in %s.", tempfile.gettempdir())
        warming.start()
        server.run(sockets)
    warming.join()
    if failures:
        raise failures[0]


def _queues(metrics: Metrics, limits: Limits, *, with_library: bool) -> dict[str, Queue]:
    """Each kind of work has its own, so that a short request never waits behind a long one."""
    queues = {
        "video": Queue(
            "video",
            metrics,
            active=limits.max_active,
            queued=limits.max_queued,
            max_body_bytes=limits.max_upload_mb * MEGABYTE,
            max_seconds=limits.max_work_seconds,
            decodes=True,
        ),
        "text": Queue(
            "text",
            metrics,
            active=ACTIVE_TEXT_REQUESTS,
            queued=QUEUED_TEXT_REQUESTS,
            max_body_bytes=MAX_TEXT_BODY_BYTES,
            max_seconds=limits.max_work_seconds,
        ),
    }
    for name, (active, queued) in LIBRARY_PLACES.items() if with_library else ():
        queues[name] = Queue(
            name,
            metrics,
            active=active,
            queued=queued,
            max_body_bytes=MAX_PICTURE_BYTES if name == "picture" else MAX_TEXT_BODY_BYTES,
            max_seconds=MAX_LIBRARY_SECONDS,
            advice="Ask for less.",
            decodes=name != "search",
        )
    return queues
