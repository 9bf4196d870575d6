"""What the routes share: the model, whether its self-check has shown it ready, and the settings."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from rvit_deploy.backends import MIN_COSINE, read_reference
from rvit_deploy.bundle import LABELS, Role
from rvit_deploy.encoder import Encoder
from rvit_deploy.errors import BackendError, mention
from rvit_deploy.features import Query
from rvit_deploy.library import LibraryReader
from rvit_deploy.runtime import QueryMaker
from rvit_deploy.service.limits import Limits
from rvit_deploy.service.queues import Queue
from rvit_deploy.service.refusals import Refusal
from rvit_deploy.utils import SAMPLE_VIDEO, SCENES

# The INT8 threshold of `export.checks`, repeated because that module imports torch.
MIN_INT8_COSINE = 0.97


@dataclass
class Service:
    """The routes add their own `queues`. `stop` is called, from any thread, once there is a `failure`."""

    encoder: Encoder
    limits: Limits
    key: bytes | None = None
    origins: Sequence[str] = ()
    library: LibraryReader | None = None
    writable: bool = False
    stop: Callable[[], None] = lambda: None
    failure: Exception | None = None
    ready: bool = False

    def __post_init__(self) -> None:
        self.bundle = self.encoder.pipeline.bundle
        self.model_name = without_folders(self.bundle.manifest.source)
        self.videos = Queue(
            "video",
            active=self.limits["max_active"],
            queued=self.limits["max_queued"],
            max_body_mb=self.limits["max_upload_mb"],
            max_seconds=self.limits["max_work_seconds"],
            advice="Lower fps, or use start and end.",
            decodes=True,
        )
        self.queues = [self.videos]

    @property
    def queries(self) -> QueryMaker:
        if not self.bundle.manifest.text and LABELS not in self.bundle.manifest.files:
            raise Refusal(422, f"{self.model_name} has no text tower and no labels, so it takes videos only.")
        return self.encoder.pipeline.queries

    def require_ready(self) -> None:
        if not self.ready:
            raise Refusal(503, "The model has not yet passed its self-check. Wait for /health/ready.")

    def check(self) -> None:
        try:
            self_check(self.encoder)
            self.ready = True
        except Exception as error:  # whatever it is, the server must stop, and not stay unready for ever
            self.ready, self.failure = False, self.failure or error
            self.stop()


def self_check(encoder: Encoder) -> None:
    """Load and run every graph that requests will use, and compare results with the bundle's reference."""
    bundle = encoder.pipeline.bundle
    precision = encoder.encode(SAMPLE_VIDEO, end=2).metadata["settings"]["precision"]
    reference = read_reference(bundle)
    found: dict[Role, list[Query]] = {"i": encoder.encode_image(reference["pixels"])}
    if bundle.manifest.text:
        scenes = SCENES[: len(reference["text_features"])]
        found["text"] = encoder.encode_text(scene.sentence for scene in scenes)
    elif LABELS in bundle.manifest.files:
        bundle.verified(LABELS)
    for role, queries in found.items():
        cosine = (np.array(queries) * reference[f"{role}_features"]).sum(1).min()
        # Under INT8, text stays in floating point.
        if not cosine >= (MIN_INT8_COSINE if (precision, role) == ("int8", "i") else MIN_COSINE):
            raise BackendError(
                f"The self-check failed: in {precision}, the {role} graph has cosine {cosine:.4f} to the "
                "bundle's reference.",
                f"Try another {mention('backend')} or {mention('precision')}, or export the bundle again.",
            )


def without_folders(source: str) -> str:
    """A bundle's source without the local folders of its path. `B/32` and hub ids stay whole."""
    if re.fullmatch(r"\w[^/\\]*/\w[^/\\]*", source):
        return source
    return re.split(r"[/\\]", re.sub(r"[/\\]+(?=,|$)", "", source))[-1]
