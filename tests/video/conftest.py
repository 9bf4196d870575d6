import os

import pytest

from tests.video import clips

# The AV1 encoder prints its settings otherwise.
os.environ.setdefault("SVT_LOG", "0")


@pytest.fixture(scope="session")
def kinds(tmp_path_factory):
    """A folder with the same two seconds of numbered frames in each of KINDS. Tests must not change it."""
    folder = tmp_path_factory.mktemp("kinds")
    for name in clips.KINDS:
        clips.write(folder / name, clips.numbered(50))
    return folder
