"""Sources that end early without saying so."""

import io

import pytest

from rvit_deploy import VideoError
from tests.live import servers
from tests.video.clips import numbered, read, write

FRAMES = 50
MUXERS = {"fast.mp4": {"movflags": "faststart"}, "fragments.mp4": {"movflags": "frag_keyframe+empty_moov"}}


def download(handle, name="a", **options):
    with servers.serving(handle) as server:
        return read(f"http://{server.address}/{name}", fps=25, **options)


def reply(data, framing, share=1):
    """As real servers do, it agrees to close the connection if the client asks."""

    def handle(reader, writer):
        closes = "connection: close" in servers.read_request(reader).lower()
        head, body = {
            "length": (b"Content-Length: %d\r\n" % len(data), data),
            "chunks": (b"Transfer-Encoding: chunked\r\n", b"%x\r\n%s\r\n0\r\n\r\n" % (len(data), data)),
            "none": (b"", data),
        }[framing]
        head += b"Connection: close\r\n" * closes
        writer.write(b"HTTP/1.1 200 OK\r\n%s\r\n%s" % (head, body[: int(len(body) * share)]))

    return handle


def clip(folder, name):
    return write(folder / name, numbered(FRAMES), muxer=MUXERS.get(name)).read_bytes()


@pytest.mark.parametrize("framing", ["length", "chunks", "none"])
@pytest.mark.parametrize("name", ["fast.mp4", "h264.mkv", "h264.flv"])
def test_a_video_that_states_its_duration_arrives_whole_or_fails(tmp_path, name, framing):
    data = clip(tmp_path, name)
    whole = download(reply(data, framing), strict=True)
    assert (whole.numbers, whole.warnings) == (list(range(FRAMES)), [])
    with pytest.raises(VideoError, match="download failed: the server closed the connection"):
        download(reply(data, framing, 0.7))


@pytest.mark.parametrize("name", ["h264.ts", "fragments.mp4"])
def test_a_download_whose_end_nothing_vouches_for_is_warned_of(tmp_path, name):
    data = clip(tmp_path, name)
    assert download(reply(data, "chunks")).warnings == []
    assert download(reply(data, "none")).numbers == list(range(FRAMES))
    for framing, share in (("none", 1), ("none", 0.7), ("chunks", 0.7)):
        assert "may be incomplete" in download(reply(data, framing, share)).warnings[-1]
    with pytest.raises(VideoError, match=r"may be incomplete.*strict"):
        download(reply(data, "none"), strict=True)


@pytest.mark.parametrize("framing", ["length", "none"])
def test_an_index_at_the_end_needs_ranges(tmp_path, framing):
    path = write(tmp_path / "prores.mov", numbered(FRAMES, 256, 192))
    with pytest.raises(VideoError, match="index at the end"):
        download(reply(path.read_bytes(), framing))


def test_a_web_page_is_not_a_video():
    with pytest.raises(VideoError, match="not a video"):
        download(reply(b"<html>Sign in</html>", "length"))


def test_a_url_needs_a_host():
    with servers.serving(servers.never_answer) as server, pytest.raises(VideoError, match="no host"):
        read(f"http://:{server.server_address[1]}/a")
    assert server.connections == 0


@pytest.mark.parametrize("kind", ["mpegts", "fmp4"])
@pytest.mark.parametrize("lost", [None, 0, 2, 4])
def test_a_playlist_that_lacks_a_segment_is_damaged(tmp_path, ffmpeg, kind, lost):
    source = write(tmp_path / "h264.mp4", numbered(60))
    hls = ["-hls_time", 0.48, "-hls_list_size", 0, "-hls_segment_type", kind]
    ffmpeg("-i", source, "-c", "copy", *hls, tmp_path / "a.m3u8")

    def handle(reader, writer):
        request = servers.read_request(reader)
        path = tmp_path / request.split()[1].lstrip("/")
        status, data = (b"404 Gone", b"") if path.stem == f"a{lost}" else (b"200 OK", path.read_bytes())
        head = b"HTTP/1.1 %s\r\nConnection: close\r\nContent-Length: %d\r\n\r\n" % (status, len(data))
        writer.write(head + data)

    video = download(handle, "a.m3u8")
    assert (video.numbers == list(range(60))) == (lost is None)
    assert bool(video.warnings) == bool(video.details["logged_errors"]) == (lost is not None)


@pytest.mark.parametrize("seekable", [True, False])
def test_a_broadcast_that_moves_to_another_stream_is_warned_of(tmp_path, seekable):
    # Longer than FFmpeg reads in order to open a pipe.
    first = write(tmp_path / "a.ts", numbered(250))
    second = write(tmp_path / "b.ts", numbered(25), muxer={"mpegts_start_pid": "768"})
    file = io.BytesIO(first.read_bytes() + second.read_bytes())
    file.seekable = lambda: seekable
    video = read(file, fps=1)
    assert len(video.times) == 10
    assert "Another video stream" in video.warnings[-1]
