"""For the tests that must export a model of their own."""

import shutil
from dataclasses import replace

from tests import tiny


def variant(p_encoder, *, text=False, change=None, random_weights=True):
    """The tiny model, after `change` has edited its raw weights."""
    from rvit_deploy.model.backbone import Blueprint, assemble, seeded_weights

    vision = replace(tiny.VISION, residual_widths=(tiny.VISION.width,) if p_encoder == "residual" else ())
    blueprint = Blueprint(vision=vision, text=tiny.TEXT if text else None)
    raw = seeded_weights(blueprint)
    if change:
        change(raw)
    return assemble(blueprint, raw, "variant", random_weights=random_weights)


def reuse_traces(monkeypatch, **bundles):
    """Take the traced graphs from the shared bundles. They hold no weights, and tracing is slow."""

    def copy(tower, role, manifest, entry, folder):
        shutil.copy(bundles[manifest.p_encoder] / entry.file, folder)

    monkeypatch.setattr("rvit_deploy.export.graphs.write_graph", copy)
