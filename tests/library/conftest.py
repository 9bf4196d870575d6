import pytest


@pytest.fixture
def flags(cached_bundle):
    return ["--bundle", str(cached_bundle), "--backend", "cpu", "--threads", "1"]


@pytest.fixture
def encode(cli, flags, tmp_path, monkeypatch):
    """Encodes `videos` into `out`, both in the working folder. A later flag overrides an earlier one."""
    monkeypatch.chdir(tmp_path)
    return lambda *more, source="videos": cli("encode", source, "-o", "out", *flags, *more)
