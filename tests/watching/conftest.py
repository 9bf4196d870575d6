import pytest
from PIL import Image

from tests.watching.support import EMPTY, OTHER, VAN, film, scenes


@pytest.fixture(scope="session")
def van(tmp_path_factory):
    path = tmp_path_factory.mktemp("watch") / "van.png"
    Image.fromarray(scenes()[VAN]).save(path)
    return path


@pytest.fixture(scope="session")
def gate(van):
    """The van is there from 3 s to 5 s, and from 10 s to the end at 12 s."""
    return film(van.with_name("gate.mp4"), (3, EMPTY), (2, VAN), (4, EMPTY), (1, OTHER), (2, VAN))


@pytest.fixture
def model(residual_bundle):
    return {"bundle": residual_bundle, "backend": "cpu", "threads": 2, "interleave": 0, "fit": "stretch"}


@pytest.fixture
def flags(model):
    return [each for name, value in model.items() for each in (f"--{name}", str(value))]


@pytest.fixture
def quick_retries(monkeypatch):
    monkeypatch.setattr("rvit_deploy.watching.webhook.RETRY_SECONDS", (0.01, 0.01))
