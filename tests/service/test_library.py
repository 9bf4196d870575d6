import io
import shutil
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import av
import numpy as np
import pytest
from fastapi import Response
from PIL import Image

from rvit_deploy import Library, OptionError
from rvit_deploy.service import access
from rvit_deploy.service.refusals import Refusal
from rvit_deploy.utils import SAMPLE_VIDEO
from tests.service.running import EMBED, KEY, ORIGIN, TEXTS, read_reply
from tests.support import make_library

SEARCH, VIDEOS = "/v1/library/search", "/v1/library/videos"
NO_KEY = {"Authorization": None}


@pytest.fixture
def scenes(library_ids):
    return f"{VIDEOS}/{library_ids['scenes.mp4']}"


def picture(data):
    return np.asarray(Image.open(io.BytesIO(data)).convert("RGB"), int)


def test_hits_are_the_librarys(server, library, encoder):
    reply = server.request("POST", SEARCH, json={"query": "a cat", "top": 7, "curves": True}).json()
    expected = Library(library).search(encoder.encode_text("a cat")[0], top=7, exact=True)
    assert len(expected) == 7
    for ours, theirs in zip(reply["moments"], map(asdict, expected), strict=True):
        theirs["video"] = theirs["name"] = theirs["name"].replace("\udcff", "\ufffd")
        assert ours["tags"] == theirs.pop("tags")
        assert {key: ours[key] for key in theirs} == pytest.approx(theirs, abs=1e-5)
        assert ours["start_seconds"] <= ours["best_seconds"] < ours["end_seconds"]
    best = reply["moments"][0]
    curve = reply["curves"][best["video_id"]]
    assert max(curve["values"]) == pytest.approx(best["confidence"], abs=1e-4)
    assert curve["values"][round((best["best_seconds"] - curve["start_seconds"]) * 3)] == max(curve["values"])
    assert "random weights" in reply["warnings"][0]
    assert server.request("POST", SEARCH, json={"query": "a", "min_confidence": 1}).json()["moments"] == []


def test_a_picture_and_a_frame_find_their_scene(server, library_ids, ffmpeg):
    still = ffmpeg("-ss", 20, "-i", SAMPLE_VIDEO, "-frames", 1, "-c", "png", "-f", "image2pipe", "-")
    frame = {"video_id": library_ids["scenes.mp4"], "time_seconds": 20}
    for reply in (
        server.upload(f"{SEARCH}/image", still, "a.png", top=1),
        server.request("POST", SEARCH, json={"like": frame, "top": 1}),
    ):
        (hit,) = reply.json()["moments"]
        assert hit["video_id"] == frame["video_id"]
        assert hit["start_seconds"] <= 20 < hit["end_seconds"]
    assert server.upload(f"{SEARCH}/image", b"no picture").status_code == 422
    assert "must be multipart/form-data" in server.request("POST", f"{SEARCH}/image", json={}).text
    for body in ({}, {"query": "a", "like": frame}, {"query": " "}):
        assert server.request("POST", SEARCH, json=body).status_code == 422


def test_the_list_comes_in_pages(server, library_ids):
    pages = [server.request("GET", VIDEOS, params={"offset": at, "limit": 6}).json() for at in (0, 6)]
    assert [video["video_id"] for page in pages for video in page["videos"]] == [
        library_ids[name] for name in sorted(library_ids)
    ]
    names = ["from ten.mp4", "late.mkv", "scenes.mp4", "gone.mp4", "ac3.mp4"]
    details = [server.request("GET", f"{VIDEOS}/{library_ids[name]}").json() for name in names]
    assert [each["needs_clips"] for each in details] == [True, False, False, False, True]
    assert pages[0]["total"] == len(library_ids)


def test_the_file_is_served_in_ranges(server, scenes):
    whole = SAMPLE_VIDEO.read_bytes()
    assert server.request("GET", f"{scenes}/file").content == whole
    part = server.request("GET", f"{scenes}/file", {"Range": "bytes=100-199"})
    assert (part.status_code, part.content, part.headers["Content-Type"]) == (
        206,
        whole[100:200],
        "video/mp4",
    )
    assert server.request("GET", f"{scenes}/file", {"Range": f"bytes={len(whole)}-"}).status_code == 416
    assert server.request("HEAD", f"{scenes}/file").headers["Content-Length"] == str(len(whole))


def test_thumbnails_and_clips_keep_a_players_clock(server, library_ids):
    """Its pictures begin 2 s after its sound, and turn from red to blue after one more."""
    late = f"{VIDEOS}/{library_ids['late.mkv']}"
    assert server.request("GET", late).json()["start_seconds"] == pytest.approx(2)
    for seconds, channel in ((0, 0), (2.9, 0), (3, 2)):
        pixels = picture(server.request("GET", f"{late}/thumbnail?time_seconds={seconds}&size=32").content)
        assert (pixels.shape, pixels[9, 9].argmax()) == ((24, 32, 3), channel)
    clip = server.request("GET", f"{late}/clip?start_seconds=2.6&end_seconds=3.2").content
    with av.open(io.BytesIO(clip)) as container:
        colours = [frame.to_ndarray(format="rgb24")[9, 9].argmax() for frame in container.decode(video=0)]
    assert colours == [0, 0, 2]
    for wrong in (
        "thumbnail?time_seconds=99",
        "thumbnail?time_seconds=nan",
        "clip?start_seconds=0&end_seconds=99",
    ):
        assert server.request("GET", f"{late}/{wrong}").status_code == 422


def test_ffmpeg_plays_the_playlist_whole(open_server, library_ids, ffmpeg):
    for name, frames in (("old.avi", 100), ("late.mkv", 10)):
        url = f"{open_server.url}{VIDEOS}/{library_ids[name]}"
        lines = ffmpeg("-i", f"{url}/playlist.m3u8", "-an", "-fps_mode", "passthrough", "-f", "framecrc", "-")
        times = [int(line.split(b",")[2]) for line in lines.splitlines() if not line.startswith(b"#")]
        assert (len(times), len(set(np.diff(times)))) == (frames, 1)
    assert open_server.request("GET", f"{VIDEOS}/{library_ids[name]}/segment.ts?number=1").status_code == 404


def test_a_second_lens_has_its_own_pictures(open_server, open_library, encoder, ffmpeg, tmp_path):
    lenses = "testsrc2=64x48:r=5:d=2;testsrc=64x48:r=5:d=2,lutrgb=r=0:g=0"
    ffmpeg("-filter_complex", lenses, "-pix_fmt", "yuv420p", tmp_path / "dashcam.mp4")
    Library(open_library).add(tmp_path / "dashcam.mp4", video_id="car", encoder=encoder)
    body = {"like": {"video_id": "car", "video_stream": 1, "time_seconds": 1}, "video_ids": ["car"]}
    reply = open_server.request("POST", SEARCH, json=body | {"curves": True, "top": 99}).json()
    assert (reply["moments"][0]["video_stream"], set(reply["curves"])) == (1, {"car", "car#1"})
    url = f"{open_server.url}{VIDEOS}/car/playlist.m3u8?video_stream=1"
    streamed = ffmpeg("-i", url, "-frames", 1, "-c", "png", "-f", "image2pipe", "-")
    for data in (streamed, open_server.request("GET", f"{VIDEOS}/car/thumbnail?video_stream=1").content):
        assert picture(data)[..., :2].mean() < 15


def test_a_browser_must_ask_before_it_shows_a_picture_again(server, scenes):
    first = server.request("GET", f"{scenes}/thumbnail")
    assert "no-cache" in first.headers["Cache-Control"]
    again = {"If-None-Match": first.headers["ETag"]}
    assert server.request("GET", f"{scenes}/thumbnail", again).status_code == 304
    assert server.request("GET", f"{scenes}/thumbnail", again | NO_KEY).status_code == 401


def test_replies_name_no_path_of_the_server(server, library):
    replies = [server.request("GET", VIDEOS), server.request("POST", SEARCH, json={"query": "a", "top": 999})]
    assert all("trip/same.mp4" in each.text and library.parent.name not in each.text for each in replies)
    choices = server.request("GET", "/v1/library/filters").json()
    assert choices == {"folders": ["trip"], "tags": {"who": ["a=b"], "x=%3D": ["y"]}}
    for folder, total in (("trip", 1), (library.parent / "videos", 0), ("../videos", 0)):
        assert server.request("GET", VIDEOS, params={"folder": str(folder)}).json()["total"] == total


def test_nothing_outside_the_library_is_found(server, library, library_ids):
    secret = library.parent / "secret.mp4"
    shutil.copy(SAMPLE_VIDEO, secret)
    quoted = str(secret).replace("/", "%2F")
    ids = ["0" * 32, "..", "..%2Fsecret.mp4", quoted, secret, "scenes.mp4", "'%20OR%201=1--", "%00", "%FF"]
    ids += [library_ids["gone.mp4"], library_ids["door"]]
    routes = [f"{VIDEOS}/{each}/{part}" for each in ids for part in ("file", "thumbnail", "clip")]
    for route in [*routes, "/page/../app.py", "/page/..%2Fapp.py", "/page/", f"{VIDEOS}/{'f' * 32}"]:
        with socket.create_connection(("127.0.0.1", server.port)) as raw:  # a client would fold the dots
            raw.sendall(f"GET {route} HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {KEY}\r\n\r\n".encode())
            assert read_reply(raw).status == 404, route
    like = {"like": {"video_id": str(secret), "time_seconds": 0}}
    assert server.request("POST", SEARCH, json=like).status_code == 404


def test_the_key_covers_all_but_the_static_files(server, scenes):
    media = [
        scenes,
        f"{scenes}/file",
        f"{scenes}/thumbnail",
        f"{scenes}/clip?start_seconds=0&end_seconds=0.1",
    ]
    others = [("GET", VIDEOS), ("GET", "/metrics"), ("POST", SEARCH), ("POST", "/v1/library/session")]
    (cookie,) = server.request("POST", "/v1/library/session").cookies
    assert (cookie.path, cookie.has_nonstandard_attr("HttpOnly"), KEY in cookie.value) == (
        "/v1/library",
        True,
        False,
    )

    def status(method, route, value=None):
        return server.request(method, route, NO_KEY, cookies=value and {cookie.name: value}).status_code

    for value, expected in ((None, 401), (cookie.value, 200), (f"9{cookie.value}", 401), ("x.é", 401)):
        assert [status("GET", route, value) for route in media] == [expected] * len(media)
        assert [status(*request, value) for request in others] == [401] * len(others)
    assert {status("GET", route) for route in ("/", "/docs", "/page/app.js", "/page/style.css")} == {200}


@pytest.mark.parametrize(("tab", "seconds"), [(None, 12 * 3600), ("1", 150)])
def test_the_cookie_expires(monkeypatch, tab, seconds):
    reply, now = Response(), time.time()
    access.set_media_cookie(reply, b"k", secure=False, tab=tab)
    cookie = reply.headers["set-cookie"].partition(";")[0].encode()
    scope = {"type": "http", "method": "GET", "path": f"{VIDEOS}/a", "headers": [(b"cookie", cookie)]}
    monkeypatch.setattr(time, "time", lambda: now + seconds - 60)
    access.check_key(scope, b"k")
    monkeypatch.setattr(time, "time", lambda: now + seconds + 60)
    with pytest.raises(Refusal):
        access.check_key(scope, b"k")


def test_with_no_key_the_host_must_be_loopback(open_server, scenes):
    for host in ("localhost", "LOCALHOST:80", "127.0.0.1:8000", "[::1]:8000"):
        assert open_server.request("GET", VIDEOS, {"Host": host}).status_code == 200
    for host in (
        "example.com",
        "localhost.example.com",
        "127.0.0.1.example.com",
        "a@localhost",
        "0.0.0.0",
        "[",
    ):
        for route in ("/", "/docs", "/openapi.json", "/metrics", VIDEOS, f"{scenes}/file"):
            assert open_server.request("GET", route, {"Host": host}).status_code == 403
        for route in (SEARCH, EMBED, TEXTS):
            assert open_server.request("POST", route, {"Host": host}).status_code == 403
    for route in ("/health/live", "/health/ready"):
        assert open_server.request("GET", route, {"Host": "example.com"}).ok


def test_only_the_named_origin_may_read_replies(server, open_server):
    def allowed(server, origin, method="OPTIONS"):
        asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        reply = server.request(method, SEARCH, NO_KEY | asking | {"Origin": origin})
        return reply.status_code, reply.headers.get("Access-Control-Allow-Origin")

    assert allowed(server, ORIGIN) == (200, ORIGIN)
    assert allowed(server, ORIGIN, "POST") == (401, ORIGIN)
    assert allowed(server, "https://other.example")[1] is allowed(open_server, ORIGIN)[1] is None
    assert access.check_origins(["HTTPS://A.example:443/", "*"], has_key=True) == ["https://a.example", "*"]
    for origin in ("*", "a.example", "https://a.example/app", "null"):
        with pytest.raises(OptionError, match="cors_origin"):
            access.check_origins([origin], has_key=False)


def test_serve_refuses_a_folder_that_is_not_its_library(cli, library, siglip_bundle, tmp_path):
    for folder, cause in ((tmp_path, "is no library"), (library, "another model")):
        result = cli("serve", "--bundle", siglip_bundle, "--backend", "cpu", "--library", folder)
        assert (result.code, cause in result.err) == (1, True)


def test_twenty_clients_search_while_index_runs(open_server, open_library, residual_bundle, tmp_path):
    """The run writes each video at once, quantises the index and prunes, under the searches."""
    script = (
        "from rvit_deploy.cli import main; from rvit_deploy.library import vector_index, writer; "
        "writer._SPANS_A_WRITE = 1; vector_index.MOST_UNQUANTISED = 5; main()"
    )
    videos = make_library(tmp_path / "videos", 10)
    flags = ["-o", open_library, "--prune", "--bundle", residual_bundle, "--backend", "cpu", "--threads", "1"]

    def search():
        return open_server.request("POST", SEARCH, json={"query": "a cat", "top": 100})

    def client(_):
        statuses = {search().status_code}
        while run.poll() is None:
            statuses.add(search().status_code)
        return statuses

    with (
        subprocess.Popen([sys.executable, "-c", script, "index", tmp_path / "videos", *flags]) as run,
        ThreadPoolExecutor(20) as pool,
    ):
        assert set().union(*pool.map(client, range(20))) - {429} == {200}
    assert run.returncode == 0
    assert {hit["video"] for hit in search().json()["moments"]} > {
        str(video.relative_to(tmp_path / "videos")) for video in videos
    }
