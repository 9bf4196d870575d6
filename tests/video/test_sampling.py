"""Row k is the picture on screen at start + k / fps, whatever the container does to timestamps."""

import io
import math
from fractions import Fraction

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rvit_deploy.errors import OptionError, VideoError
from rvit_deploy.video import Damage, VideoOptions, VideoReader
from rvit_deploy.video import options as limits
from rvit_deploy.video.decode.sampling import SampleTimes
from rvit_deploy.video.decode.timeline import Stamped, Timeline
from tests.video.clips import KINDS, RATE, numbered, read, write


def on_screen(times):
    return [math.floor(time * RATE + 1e-6) for time in times]


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize(("threads", "grid"), [(1, None), (3, None), (3, 4)])
def test_every_frame_of_every_kind_arrives_in_order_with_no_warning(kinds, name, threads, grid):
    video = read(kinds / name, fps=RATE, threads=threads, grid=grid, strict=True)
    assert video.numbers == list(range(50))
    assert video.warnings == []
    assert video.end_seconds == pytest.approx(2, abs=1e-3)


@pytest.mark.parametrize("name", ["h264.mp4", "h264.mkv", "h264.ts", "raw.h264"])
@pytest.mark.parametrize("fps", [0.1, 3, 7.5, 60])
def test_rows_are_the_pictures_on_screen(kinds, name, fps):
    video = read(kinds / name, fps=fps)
    assert video.times == [k / fps for k in range(math.ceil(2 * fps))]
    assert video.numbers == on_screen(video.times)


@pytest.mark.parametrize("name", ["vfr.mp4", "vfr.mkv"])
def test_a_picture_is_held_through_a_gap(tmp_path, name):
    times = [0, 0.04, 0.08, 2.5, 2.6, 2.9, 4.1, 4.14]
    video = read(write(tmp_path / name, numbered(8), times=times, options={"bf": "0"}), fps=2)
    assert video.numbers == [0, 2, 2, 2, 2, 3, 5, 5, 5]
    assert video.warnings == []


@pytest.mark.parametrize(("name", "first"), [("late.mp4", 10), ("late.mkv", 10), ("wraps.ts", -0.5)])
def test_time_counts_from_the_first_frame(tmp_path, name, first):
    times = [first + index / RATE for index in range(50)]
    path = write(tmp_path / name, numbered(50), times=times, muxer={"avoid_negative_ts": "disabled"})
    video = read(path, fps=5)
    assert (video.numbers, video.warnings) == (list(range(0, 50, 5)), [])
    assert read(path, fps=5, start=1.6).numbers == [40, 45]


def test_a_bare_stream_that_states_no_rate_runs_at_25(kinds, tmp_path):
    data = (kinds / "raw.h264").read_bytes()
    start = data.index(b"\0\0\1\x67") + 4
    header = data[start : data.index(b"\0\0\0\1", start)]
    bits = "".join(f"{byte:08b}" for byte in header.replace(b"\0\0\3", b"\0\0"))
    # The timing flag, then one unit a tick, 50 units a second, and the flag for a fixed rate.
    timing = bits.index(f"1{1:032b}{2 * RATE:032b}")
    bits = (bits[:timing] + "0" + bits[timing + 66 :]).rstrip("0")
    bits += "0" * (-len(bits) % 8)
    (tmp_path / "a.h264").write_bytes(data.replace(header, int(bits, 2).to_bytes(len(bits) // 8)) * 3)
    assert read(tmp_path / "a.h264", fps=RATE).numbers == list(range(50)) * 3


def test_a_bare_stream_keeps_the_rate_that_it_states(tmp_path):
    assert read(write(tmp_path / "a.h264", numbered(30), rate=10), fps=2).numbers == [0, 5, 10, 15, 20, 25]


def test_a_webm_with_no_duration(tmp_path):
    path = write(tmp_path / "live.webm", numbered(50), "vp8.webm", muxer={"live": "1"})
    with av.open(str(path)) as container:
        assert container.duration is None
    video = read(path, fps=5)
    assert (video.numbers, video.warnings) == (list(range(0, 50, 5)), [])


def test_an_edit_list_hides_the_frames_that_the_header_counts(kinds, tmp_path, ffmpeg):
    ffmpeg("-ss", 0.2, "-i", kinds / "h264.mp4", "-c", "copy", tmp_path / "cut.mp4")
    video = read(tmp_path / "cut.mp4", fps=RATE)
    assert (video.numbers, video.warnings) == (list(range(5, 50)), [])


def test_a_single_frame_gives_a_row(tmp_path):
    video = read(write(tmp_path / "prores.mov", numbered(1)), fps=0.5)
    assert (video.times, video.end_seconds) == ([0], 0.04)


@pytest.mark.parametrize("name", KINDS)
def test_start_and_end(kinds, name):
    video = read(kinds / name, fps=10, start=1.53, end=1.8, strict=True)
    assert video.times == pytest.approx([1.53, 1.63, 1.73])
    assert (video.numbers, video.end_seconds) == ([38, 40, 43], 1.8)


@pytest.mark.parametrize(
    ("name", "kind", "options"),
    [
        ("open.mp4", "h264.mp4", {"x264-params": "open-gop=1:b-adapt=0:scenecut=0", "bf": "3", "g": "10"}),
        ("open.mkv", "h264.mp4", {"x264-params": "open-gop=1:b-adapt=0:scenecut=0", "bf": "3", "g": "10"}),
        ("open.mp4", "hevc.mp4", {"g": "10"}),
        ("open.mov", "mpeg2.ts", {}),
    ],
)
def test_seeking_gives_what_reading_from_the_beginning_gives(tmp_path, name, kind, options):
    path = write(tmp_path / name, numbered(100), kind, options=options)
    whole = read(path, fps=5, grid=4)
    for row in range(6, 19):
        part = read(path, fps=5, grid=4, start=row / 5, end=(row + 2) / 5 - 0.01, strict=True)
        assert np.array_equal(part.pixels, whole.pixels[row : row + 2])
        if whole.has_motion:
            assert np.array_equal(part.motion, whole.motion[row : row + 2])


def test_a_file_object_reads_as_its_path_does(kinds):
    path = kinds / "h264.mp4"
    assert np.array_equal(read(io.BytesIO(path.read_bytes()), start=1.5).pixels, read(path, start=1.5).pixels)


def test_a_start_past_the_end_is_refused(kinds):
    with pytest.raises(VideoError, match=r"h264.mp4: start cannot be 9 s. The video ends at 2.000 s"):
        read(kinds / "h264.mp4", start=9)


def test_one_absurd_timestamp_is_mended(kinds, tmp_path):
    def move_one(index, packet):
        packet.pts += 10**8 * (index == 20)

    video = read(remux(kinds / "vp8.webm", tmp_path / "stray.webm", move_one), fps=RATE)
    assert video.numbers == list(range(50))
    assert video.details["bad_timestamps"] == 1


def remux(source, target, change):
    with av.open(str(source)) as old, av.open(str(target), "w") as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        for index, packet in enumerate(packet for packet in old.demux() if packet.size):
            change(index, packet)
            packet.stream = stream
            new.mux(packet)
    return target


def test_joined_recordings_whose_clock_restarts_play_in_turn(kinds, tmp_path):
    (tmp_path / "joined.ts").write_bytes((kinds / "h264.ts").read_bytes() * 2)
    video = read(tmp_path / "joined.ts", fps=RATE)
    assert video.numbers == list(range(50)) * 2
    assert "1 bad timestamp" in video.warnings[0]


def test_a_long_gap_is_warned_of_and_a_longer_one_refused(tmp_path):
    def with_gap(seconds):
        times = [0, 0.04, seconds, seconds + 0.04]
        return write(tmp_path / "gap.mkv", numbered(4), times=times, options={"bf": "0"})

    assert "jump by 100 s" in read(with_gap(100), fps=0.1).warnings[0]
    with pytest.raises(VideoError, match=r"gap.mkv: .* jump by 90,000 s .* limit is 3,600 s"):
        read(with_gap(90_000))


def test_too_many_rows_are_refused_before_the_first(tmp_path):
    path = write(tmp_path / "long.mkv", numbered(200), rate=Fraction(1, 30), options={"bf": "0"})
    with pytest.raises(VideoError, match="over 5,000,000 rows"):
        VideoReader(path, VideoOptions(fps=1000), size=8, motion_grid=None, threads=1)
    assert len(read(path, fps=1000, end=0.01).times) == 10


def test_a_source_that_cannot_be_measured_first_is_stopped_at_the_limit_on_rows(kinds, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROWS", 5)
    with (kinds / "h264.mp4").open("rb") as file, pytest.raises(VideoError, match="over 5 rows"):
        read(file)


def test_a_header_that_overstates_the_length_is_not_refused(kinds, tmp_path):
    data = (kinds / "h264.mkv").read_bytes()
    stated = b"\x44\x89\x88" + np.array(2000, ">f8").tobytes()
    assert stated in data
    (tmp_path / "a.mkv").write_bytes(data.replace(stated, stated[:3] + np.array(1e10, ">f8").tobytes()))
    video = read(tmp_path / "a.mkv")
    assert len(video.times) == 6
    assert "before its stated duration" in video.warnings[0]


@given(st.lists(st.none() | st.floats(-500, 500), min_size=1, max_size=20))
def test_any_timestamps_give_every_frame_a_turn_on_a_rising_clock(stamps):
    frames = [Stamped(index, stamp) for index, stamp in enumerate(stamps)]
    shown = list(Timeline(0.04, Damage()).place(frames))
    assert [each.frame for each in shown] == list(range(len(stamps)))
    assert [each.start_seconds for each in shown] == [0, *(each.end_seconds for each in shown[:-1])]
    assert all(each.end_seconds >= each.start_seconds for each in shown)


@given(st.integers(1, 120), st.integers(0, 50), st.lists(st.integers(0, 400), min_size=1))
def test_the_schedule_deals_each_time_once(fps, start, ends):
    schedule = SampleTimes(VideoOptions(fps=fps, start=start / 10))
    dealt = [time for end in sorted(ends) for time in schedule.take_before(end / 25)]
    rows = max(0, math.ceil((Fraction(max(ends), 25) - Fraction(start, 10)) * fps))
    assert dealt == [start / 10 + k / fps for k in range(rows)]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("fps", value) for value in (0, -1, math.nan, math.inf, 1001, "3", True)],
        *[("start", value) for value in (-1, math.nan, "0")],
        *[("end", value) for value in (0, math.inf)],
        *[("region", value) for value in ((0, 0, 0, 1), (-1, 0, 1, 1), (1, 2, 3), (0, 0, 1.5, 1), "0,0,1,1")],
        *[("video_stream", value) for value in (-1, 0.5)],
        *[(name, "other") for name in ("fit", "motion_reader", "decoder", "strict")],
    ],
)
def test_a_bad_option_is_named_with_its_value(name, value):
    with pytest.raises(OptionError) as caught:
        VideoOptions(**{name: value})
    assert str(caught.value).startswith(f"{name} cannot be {value!r}.")


def test_a_seek_into_intra_refresh_is_no_damage(tmp_path):
    path = write(tmp_path / "a.mp4", numbered(100), options={"x264-params": "intra-refresh=1", "g": "20"})
    for frame in range(50, 100, 7):
        assert read(path, start=frame / 25, strict=True).numbers[0] == frame


def test_a_copy_that_begins_in_an_open_group_is_no_damage(tmp_path, ffmpeg):
    options = {"x265-params": "log-level=none:keyint=20:bframes=3:b-adapt=0:scenecut=0"}
    whole = write(tmp_path / "hevc.mp4", numbered(50), options=options)
    ffmpeg("-ss", 1.1, "-i", whole, "-c", "copy", tmp_path / "cut.mkv")
    assert read(tmp_path / "cut.mkv", fps=25, strict=True).numbers == list(range(20, 50))
