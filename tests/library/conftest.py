import pytest

from tests.library.support import LIBRARY


@pytest.fixture(scope="session")
def query(encoder):
    return encoder.encode_text("a cat")[0]


@pytest.fixture
def flags(residual_bundle):
    return ["--bundle", residual_bundle, "--backend", "cpu", "--threads", 1]


@pytest.fixture
def index(cli, flags, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *more: cli("index", "-o", LIBRARY, *flags, *more)
