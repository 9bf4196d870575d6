import io
import os
import re
import socket
import threading
import traceback
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rvit_deploy import OptionError, VideoError
from rvit_deploy.video import is_camera, source_name
from tests.live import servers
from tests.video import clips

HLS = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXT-X-MEDIA-SEQUENCE:0\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n"
CONCAT = "ffconcat version 1.0\nfile {}\n"


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return clips.write(tmp_path_factory.mktemp("sources") / "h264.ts", clips.numbered(25))


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("rtsp://admin:pw@cam.test:554/live?token=t", "rtsp://cam.test:554/~"),
        ("RTSP://admin:p@ss/word@[::1]:554/live", "RTSP://..."),
        ("rtsp://admin:p@ss?w@cam/live", "rtsp://..."),
        ("rtsp://admin:1234/abc@cam/live", "rtsp://..."),
        ("rtsp://cam:554/;jsessionid=t", "rtsp://cam:554"),
        ("rtsp://cam/user=admin_pw=1_channel=1.264", "rtsp://cam/~"),
        ("rtmp://cam/live/key.flv", "rtmp://cam/~"),
        ("http://cam/access_token/t/a.mp4", "http://cam/~/a.mp4"),
        ("http://cam/a/pw%3D1.mp4", "http://cam/~"),
        ("https://cdn.test:8443/a@2x.mp4?by=me@home&sig=t#t", "https://cdn.test:8443/a@2x.mp4"),
        (Path("rtsp://cam/key"), "rtsp://cam/~"),
        (" 'rtsp://admin:pw@cam/live", "rtsp://cam/~"),
        ("front door=rtsp://admin:pw@cam/live", "front door"),
        ("a/b=rtsp://admin:pw@cam/live", "rtsp://cam/~"),
        ("videos/me@home?.mp4", "videos/me@home?.mp4"),
        ("caf\udce9.mp4", "caf\\udce9.mp4"),
        (io.BytesIO(), "<file object>"),
    ],
)
def test_a_name_keeps_the_address_and_loses_the_secrets(source, name):
    assert re.sub("~[0-9a-f]{4}", "~", shown := source_name(source)) == name
    assert source_name(shown) == shown


def test_one_hosts_paths_are_told_apart_but_not_by_a_fields_value():
    paths = ["101", "102", "a/pw=1", "a/pw=2"]
    first, second, one, other = (source_name(f"rtsp://cam/{path}") for path in paths)
    assert first != second != one == other


SECRETS = st.text("XYZ7:/?#@;&=% ", min_size=1)


@given(password=SECRETS, token=st.none() | SECRETS, host=st.sampled_from(["cam", "cam:554", "10.0.0.1:554"]))
def test_no_password_or_token_shows_whatever_it_holds(password, token, host):
    query = "" if token is None else f"?token={token}"
    for url in (
        f"rtsp://admin:{password}@{host}/live{query}",
        f"rtsp://{host}/live{query}",
        f"rtsp://{host}/{password}",
    ):
        assert not set(re.sub("~[0-9a-f]{4}$", "", source_name(url))) & set("XYZ7")


def test_a_file_whose_name_looks_like_a_url_keeps_it(video, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("http:cam@1.mp4").write_bytes(video.read_bytes())
    assert source_name("http:cam@1.mp4") == "http:cam@1.mp4"
    assert clips.read("http:cam@1.mp4").numbers == [0, 8, 16]


def test_only_camera_protocols_are_live():
    sources = [
        "rtsp://a",
        "RTSPS://a",
        "gate=rtmp://a",
        "http://a",
        "rtsp.mp4",
        Path("rtsp://a"),
        io.BytesIO(),
    ]
    assert list(map(is_camera, sources)) == [True] * 3 + [False] * 4


@pytest.mark.parametrize("given_as", ["path", "file object"])
@pytest.mark.parametrize("playlist", [("list.m3u8", HLS), ("list.ffconcat", CONCAT), ("list.mp4", CONCAT)])
def test_a_playlist_opens_neither_another_file_nor_the_network(video, playlist, given_as, monkeypatch):
    path, text = video.with_name(playlist[0]), playlist[1]
    refusal = f"{playlist[0]}: It is a playlist"
    monkeypatch.chdir(video.parent)
    with servers.serving(servers.send(video.read_bytes())) as server:
        for target in (video.name, video, f"file:{video}", f"http://{server.address}/a.ts"):
            path.write_text(text.format(target))
            with path.open("rb") as file, pytest.raises(VideoError, match=refusal):
                clips.read(path if given_as == "path" else file)
    assert server.connections == 0


def test_the_playlists_are_ones_that_ffmpeg_follows(video, ffmpeg):
    for name, text in (("real.m3u8", HLS), ("real.ffconcat", CONCAT)):
        video.with_name(name).write_text(text.format(video.name))
        assert ffmpeg("-i", video.with_name(name), "-frames:v", 1, "-f", "rawvideo", "-")


def test_a_session_description_opens_no_socket(tmp_path):
    with socket.socket(type=socket.SOCK_DGRAM) as taken:
        taken.bind(("127.0.0.1", 0))
        port = taken.getsockname()[1]
    (tmp_path / "a.sdp").write_text(
        f"v=0\nc=IN IP4 127.0.0.1\nm=video {port} RTP/AVP 96\na=rtpmap:96 H264/90000\n"
    )
    with pytest.raises(VideoError, match="not a video"):
        clips.read(tmp_path / "a.sdp")


def test_a_remote_playlist_opens_no_local_file(video):
    def playlist(reader, writer):
        servers.send(HLS.format(f"file:{video}").encode())(reader, writer)

    with servers.serving(playlist) as server, pytest.raises(VideoError):
        clips.read(f"http://{server.address}/list.m3u8")


@pytest.mark.parametrize("name", ["concat:a.ts|b.ts", "pipe:0", "frame%03d.ts", "-", "a?b#c.ts"])
def test_a_file_name_is_only_ever_a_name(video, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(VideoError, match="No such file"):
        clips.read(name)
    Path(name).write_bytes(video.read_bytes())
    assert clips.read(name).numbers == [0, 8, 16]


@pytest.mark.parametrize("scheme", ["file", "unix", "ftp", "tcp", "udp"])
def test_other_protocols_are_refused(scheme):
    with servers.serving(servers.never_answer) as server, pytest.raises(VideoError, match="not supported"):
        clips.read(f"{scheme}://{server.address}/a")
    assert server.connections == 0


def test_a_download_that_fails_shows_no_secret(monkeypatch):
    def refuse(reader, writer):
        servers.read_request(reader)
        writer.write(b"HTTP/1.0 403 Forbidden\r\n\r\n")

    for handle, timeout, cause in ((refuse, 90, "403"), (servers.never_answer, 0.2, "no video within 0.2 s")):
        monkeypatch.setattr("rvit_deploy.video.source.sources.NETWORK_TIMEOUT_SECONDS", timeout)
        with servers.serving(handle) as server:
            url = f"http://me:hunter2@{server.address}/a.mp4?token=hunter2"
            with pytest.raises(VideoError, match=f"^http://{server.address}/a.mp4: .*{cause}") as error:
                clips.read(url)
        assert "hunter2" not in "".join(traceback.format_exception(error.value))


@pytest.mark.parametrize("scheme", ["https", "rtsps"])
def test_a_failed_handshake_is_named(scheme):
    with servers.serving(lambda reader, writer: reader.read1() and writer.write(b"No TLS here\n")) as server:
        with pytest.raises(VideoError, match="TLS connection failed"):
            clips.read(f"{scheme}://{server.address}/a")
        assert server.connections == 1


def test_a_file_object_is_read_from_where_it_stands_and_left_open(video):
    file = io.BytesIO(b"a header" + video.read_bytes())
    file.seek(8)
    assert clips.read(file).numbers == [0, 8, 16]
    assert not file.closed


@pytest.mark.parametrize("buffering", [0, 16, -1, 1 << 20])
def test_a_pipe_loses_nothing_that_its_buffer_holds(video, buffering):
    reading, writing = os.pipe()

    def write():
        with os.fdopen(writing, "wb") as pipe:
            pipe.write(b"x" + video.read_bytes())

    writer = threading.Thread(target=write)
    writer.start()
    with os.fdopen(reading, "rb", buffering) as pipe:
        assert pipe.read(1) == b"x"
        assert clips.read(pipe, fps=25).numbers == list(range(25))
    writer.join()


def test_what_is_no_source_says_why(video, tmp_path):
    class Failing(io.BytesIO):
        def read(self, count):
            raise OSError("the disk is gone")

    (tmp_path / "empty.mp4").touch()
    causes = [
        (Failing(), "the disk is gone"),
        (io.StringIO("text"), "must be binary"),
        (io.TextIOWrapper(io.BytesIO(b"\xff")), "must be binary"),
        ("", "path is empty"),
        (tmp_path, "Is a directory"),
        (tmp_path / "empty.mp4", "empty"),
        ("a\0b", "null character"),
    ]
    for source, cause in causes:
        with pytest.raises(VideoError, match=cause):
            clips.read(source)
    with pytest.raises(OptionError, match="cannot be a bytes"):
        clips.read(video.read_bytes())
