import pytest

from tests.export.models import reuse_traces


@pytest.fixture(autouse=True)
def _traced_once(monkeypatch, residual_bundle, cached_bundle):
    reuse_traces(monkeypatch, residual=residual_bundle, cached=cached_bundle)
