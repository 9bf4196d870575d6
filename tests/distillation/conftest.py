import pytest

from tests import tiny
from tests.model import originals

NAMES = "abcde"


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """A tiny open_clip model, and its folder."""
    model = originals.open_clip_model()
    return model, originals.open_clip_folder(tmp_path_factory.mktemp("clip"), model)


@pytest.fixture(scope="session")
def videos(tmp_path_factory):
    """Five videos of 9 seconds: two training clips each."""
    import av

    folder = tmp_path_factory.mktemp("videos")
    for seed, name in enumerate(NAMES):
        with av.open(folder / f"{name}.mp4", "w") as container:
            stream = container.add_stream("mpeg4", 3, width=64, height=64)
            for frame in tiny.changing_frames(27, seed):
                container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
            container.mux(stream.encode())
    return folder


@pytest.fixture
def captions(tmp_path):
    path = tmp_path / "captions.csv"
    path.write_text("video,caption\na,a cat\n" + "".join(f"{name},the letter {name}\n" for name in NAMES))
    return path


@pytest.fixture
def distill(cli, model, videos, tmp_path):
    def run(*flags, output="out.pt", source=videos, call=cli):
        usual = ["--backbone", model[1], "--backend", "cpu", "--threads", 1, "--batch-size", 3, "--epochs", 2]
        usual += ["--train-interleave", 3]
        return call("distill", source, *usual, "-o", tmp_path / output, *flags)

    return run
