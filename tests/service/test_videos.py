import io
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import numpy as np
import pytest

from rvit_deploy import Features, ground
from rvit_deploy.options import SourceOptions
from rvit_deploy.service.schemas import VideoForm
from rvit_deploy.utils import SAMPLE_VIDEO
from tests.service.running import EMBED, MULTIPART, SEARCH, form, read_reply, wait_until

CLIENTS = [
    {},
    {"fps": 5, "schedule": "adaptive", "budget": 0.4},
    {"interleave": 0},
    {"interleave": 4, "keep": "center"},
    {"keep": "random", "start": 4},
    {"fit": "pad", "strict": True},
    {"region": (8, 4, 60, 50), "video_stream": 0},
    {"fps": 0.7, "keep": "change", "fit": "stretch"},
]


def refused(reply, status=422):
    assert reply.status_code == status, reply.text
    assert set(reply.json()["error"]) == {"message", "type", "param", "code"}
    return reply.json()["error"]


@pytest.fixture(scope="module")
def clip(make_video, tmp_path_factory):
    path = tmp_path_factory.mktemp("clip") / "clip.mp4"
    path.write_bytes(make_video("testsrc2=s=96x64:r=6:d=8"))
    return path


def test_eight_clients_at_once_get_what_encode_gives(server, encoder, clip):
    def ask(options):
        fields = {k: ",".join(map(str, v)) if k == "region" else v for k, v in options.items()}
        return server.upload(video=clip.read_bytes(), end=6, **fields).json()

    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(ask, CLIENTS))
    for options, reply in zip(CLIENTS, replies, strict=True):
        expected = encoder.encode(clip, end=6, **options)
        assert list(reply) == ["features", "times_seconds", "kinds", "metadata"]
        np.testing.assert_allclose(reply["features"], expected.features, rtol=0, atol=1e-3)
        assert reply["times_seconds"] == expected.times_seconds.tolist()
        assert reply["kinds"] == expected.kinds.tolist()
        del expected.metadata["recipe"]  # only a local file can be resumed
        assert reply["metadata"] == expected.metadata | {"source": "clip.mp4", "source_file": None}
        assert "random weights" in reply["metadata"]["warnings"][0]


def test_the_npz_reply_is_a_feature_file(server, short_video, tmp_path):
    reply = server.upload(video=short_video, headers={"Accept": "application/x-npz"})
    assert reply.headers["content-type"] == "application/x-npz"
    (tmp_path / "reply.npz").write_bytes(reply.content)
    expected = Features(**server.upload(video=short_video).json())
    expected.save(tmp_path / "saved.npz")
    with np.load(io.BytesIO(reply.content)) as ours, np.load(tmp_path / "saved.npz") as saved:
        assert {key: ours[key].dtype for key in ours} == {key: saved[key].dtype for key in saved}
    loaded = Features.load(tmp_path / "reply.npz")
    np.testing.assert_allclose(loaded.features, expected.features, atol=1e-5)
    assert loaded.metadata == expected.metadata
    assert "application/x-npz" in refused(server.upload(headers={"Accept": "text/csv"}), 406)["message"]


@pytest.mark.parametrize(
    ("preset", "options"),
    [(None, {}), ("mad", {"fps": 5, "keep": "center", "schedule": "fixed", "fit": "crop"})],
)
def test_search_gives_the_moments_of_the_library(server, encoder, clip, preset, options):
    reply = server.upload(SEARCH, clip.read_bytes(), query="a cat", top=2, end=7, preset=preset).json()
    features = encoder.encode(clip, end=7, **options)
    expected = ground(features, encoder.encode_text("a cat")[0], preset=preset, top=2)
    assert reply["moments"] == [
        pytest.approx(asdict(moment) | {"query": "a cat", "video": "clip.mp4"}, abs=1e-4)
        for moment in expected
    ]
    assert reply["warnings"] == features.metadata["warnings"]


def test_search_drops_moments_under_min_confidence(server, short_video):
    assert server.upload(SEARCH, short_video, query="a cat", min_confidence=0).json()["moments"]
    assert server.upload(SEARCH, short_video, query="a cat", min_confidence=1).json()["moments"] == []


def test_search_passes_on_what_the_library_only_logs(server, short_video):
    reply = server.upload(SEARCH, short_video, query="dog " * 100, preset="mad", fps=2).json()
    bundle, cut, rate = reply["warnings"]
    assert "random weights" in bundle
    assert "was cut" in cut
    assert "mad preset" in rate


def test_every_option_is_offered_but_those_that_pick_resources():
    offered = set(VideoForm.model_fields) - {"file"}
    assert offered == set(SourceOptions.__annotations__) - {"decoder", "motion_reader"}


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"fps": 61}, "61"),
        ({"fps": "nan"}, "fps"),
        ({"keep": "best"}, "motion"),
        ({"region": "1,2,3"}, "region"),
        ({"region": "0,0,9000,9"}, "outside"),
        ({"start": 2, "end": 1}, "end"),
        ({"start": 99}, "start"),
        ({"budget": 0.3, "schedule": "fixed"}, "schedule fixed"),
        ({"video_stream": 1}, "video_stream"),
        ({"decoder": "nvdec"}, "decoder: There is no such field"),
        ({"url": "clip.mp4"}, "url: There is no such field"),
        ({"fps": [1, 2]}, "2 times"),
        ({"query": " "}, "empty"),
        ({"query": "x" * 2001}, "2000"),
        ({"query": None}, "query"),
        ({"preset": "film"}, "charades"),
        ({"top": 0}, "top"),
    ],
)
def test_a_bad_option_is_named(server, short_video, fields, named):
    assert named in refused(server.upload(SEARCH, short_video, **{"query": "a cat"} | fields))["message"]


def test_an_option_in_the_url_is_not_ignored(server, short_video):
    assert refused(server.upload(EMBED + "?fps=1", short_video))["param"] == "fps"


@pytest.mark.parametrize(
    "content", [b"", b"plain words\n" * 50, bytes(2_000_000), SAMPLE_VIDEO.read_bytes()[:200]], ids=len
)
def test_a_non_video_is_refused_under_its_own_name(server, content):
    error = refused(server.upload(video=content, name="holiday/notes.mp4"))
    assert error["code"] == "unreadable_video"
    assert error["message"].startswith("notes.mp4: ")
    assert str(server.folder) not in error["message"]


def test_a_path_is_not_an_upload(server):
    for arguments in ({"data": {"file": str(SAMPLE_VIDEO)}}, {"files": {"file": (None, str(SAMPLE_VIDEO))}}):
        assert "Send the file itself" in refused(server.request("POST", EMBED, **arguments))["message"]
    refused(server.request("POST", EMBED, json={"file": str(SAMPLE_VIDEO)}))


@pytest.mark.parametrize("kind", ["video/mp4", "application/x-www-form-urlencoded", None])
def test_a_bare_video_is_told_how_to_come(server, kind):
    error = refused(server.request("POST", EMBED, {"Content-Type": kind}, data=b"a=b&" * 99))
    assert "must be multipart/form-data" in error["message"]


def test_a_malformed_form_is_refused(server, short_video):
    refused(server.request("POST", EMBED, {"Content-Type": MULTIPART}, data=b"no parts"), 400)
    refused(server.request("POST", EMBED, files=[("file", short_video), ("file", short_video)]), 400)
    cut = server.request("POST", EMBED, {"Content-Type": MULTIPART}, data=form(short_video)[:-40])
    assert cut.status_code in (400, 422)


def test_a_playlist_opens_nothing(server, make_video):
    """If one of these were followed to the good video that it names, the reply would be 200."""
    target = server.folder / "target.ts"
    target.write_bytes(make_video("testsrc2=s=64x64:r=10:d=1", suffix="ts"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        for address in (target, f"file://{target}", f"http://127.0.0.1:{port}/target.ts"):
            scripts = {
                "list.m3u8": f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{address}\n#EXT-X-ENDLIST\n",
                "list.ffconcat": f"ffconcat version 1.0\nfile '{address}'\n",
                str(address): "only the name points anywhere",
            }
            for name, script in scripts.items():
                assert refused(server.upload(video=script.encode(), name=name))["code"] == "unreadable_video"
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_small_upload_cannot_ask_for_endless_frames(server, endless_video, make_video):
    headerless = make_video("testsrc2=s=64x64:r=1:d=20", "-live", 1, suffix="mkv")
    for video in (endless_video, headerless):
        error = refused(server.upload(video=video, fps=60))
        assert error["code"] == "too_much_work"
        assert "500 frames" in error["message"]
    assert len(server.upload(video=endless_video, fps=50, end=10).json()["kinds"]) == 500


def test_a_large_upload_is_spooled_and_leaves_nothing(server, short_video):
    body = form(short_video + bytes(2_000_000))
    for finish in (True, False):
        with server.begin(len(body), body[:-10]) as connection:
            wait_until(server.spooled)
            if finish:
                connection.sendall(body[-10:])
                reply = read_reply(connection)
                assert json.loads(reply.body)["metadata"]["source"] == "clip.mp4"
                assert str(server.folder).encode() not in reply.body
        wait_until(lambda: not server.spooled())
    server.wait_for(admitted=0)
