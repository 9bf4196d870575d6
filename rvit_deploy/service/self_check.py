"""Loads and runs every graph that requests will use, and compares results with the bundle's reference."""

import numpy as np

from rvit_deploy.backends import MIN_COSINE, read_reference
from rvit_deploy.bundle import LABELS, Bundle, Role
from rvit_deploy.encoder import Encoder
from rvit_deploy.errors import BackendError
from rvit_deploy.features import Query
from rvit_deploy.utils import SAMPLE_VIDEO, SCENES

# The INT8 threshold of `export.checks`, repeated because that module imports torch.
MIN_INT8_COSINE = 0.97


def self_check(encoder: Encoder, bundle: Bundle) -> None:
    precision = encoder.encode(SAMPLE_VIDEO, end=2).metadata["settings"]["precision"]
    reference = read_reference(bundle)
    found: dict[Role, list[Query]] = {"i": encoder.encode_image(reference["pixels"])}
    if bundle.manifest.text:
        found["text"] = encoder.encode_text(
            scene.sentence for scene in SCENES[: len(reference["text_features"])]
        )
    elif LABELS in bundle.manifest.files:
        bundle.verified(LABELS)
    for role, queries in found.items():
        cosine = (np.array(queries) * reference[f"{role}_features"]).sum(1).min()
        # Under INT8, text stays in floating point.
        if not cosine >= (MIN_INT8_COSINE if (precision, role) == ("int8", "i") else MIN_COSINE):
            raise BackendError(
                f"The self-check failed: in {precision}, the {role} graph has cosine {cosine:.4f} to the "
                "bundle's reference. Try another --backend or --precision, or export the bundle again."
            )
