"""Large video with a key frame each second, whose groups are decoded only on demand."""

import gc
import io
from contextlib import closing
from fractions import Fraction
from itertools import pairwise
from unittest import mock

import av
import numpy as np
import pytest

from rvit_deploy import Encoder, Features
from rvit_deploy.video import VideoOptions, VideoReader
from rvit_deploy.video.decode.deferring import GroupJudge
from rvit_deploy.video.decode.workers import Workers
from tests.video.clips import SIZE, read, texture, write

WIDTH, HEIGHT = 1280, 800
EVENT, CUT = (2.3, 2.8), 5.5
PHONE = {"preset": "ultrafast", "g": "30", "bf": "2", "x264-params": "b-adapt=0:scenecut=0:deblock=1"}
OPEN_GROUPS = {"preset": "ultrafast", "g": "30", "x265-params": "log-level=none:scenecut=0:pools=1"}


class Film:
    """Two textures that slide, with half a second of a third in the first. Each frame is made when read."""

    def __init__(self, seconds):
        self.frames = 30 * seconds

    def __getitem__(self, number):
        if number >= self.frames:
            raise IndexError
        seconds = number / 30
        scene = 1 if EVENT[0] <= seconds < EVENT[1] else 2 * (seconds >= CUT)
        tint = np.uint8([(0, 0, 0), (2, 0, 2), (0, 2, 1)][scene])
        picture = texture(WIDTH, HEIGHT, scene, blur=(160, 16, 40)[scene]) >> tint
        return np.roll(picture, number // 2 * 2, axis=1)


@pytest.fixture(scope="module")
def phone(tmp_path_factory):
    path = tmp_path_factory.mktemp("phone") / "phone.mp4"
    return write(path, Film(9), rate=Fraction(30_000, 1001), options=PHONE)


@pytest.fixture(scope="module")
def encoder(cached_bundle):
    with Encoder(cached_bundle, backend="cpu", threads=2) as opened:
        yield opened


def samples_of(source, threads=1, **options):
    options = VideoOptions(**{"fit": "stretch"} | options)
    with VideoReader(source, options, size=SIZE, motion_grid=None, threads=threads, defers=True) as video:
        return list(video), video.warnings


def pictures(samples):
    return np.stack([each.decode().result() if each.decode else each.pixels for each in samples])


@pytest.mark.parametrize(("threads", "span"), [(1, {}), (2, {"start": 3.4, "end": 7.5})])
def test_deferred_rows_are_those_of_a_full_decode_even_after_closing(phone, threads, span):
    samples, warnings = samples_of(phone, threads, **span)
    assert sum(bool(each.decode) for each in samples) >= 3
    assert np.array_equal(pictures(samples), read(phone, strict=True, **span).pixels)
    assert not warnings


def test_groups_that_are_asked_for_together_share_the_decoders(phone, monkeypatch):
    monkeypatch.setattr(GroupJudge, "is_quiet", lambda *_: True)
    samples, warnings = samples_of(phone, threads=2)
    started = {row: each.decode() for row, each in enumerate(samples) if each.decode}
    assert len(started) > 16
    expected = read(phone, strict=True).pixels
    assert all(np.array_equal(pixels.result(), expected[row]) for row, pixels in started.items())
    assert not warnings


@pytest.mark.slow
def test_deferred_rows_of_open_groups_are_those_of_a_full_decode(tmp_path):
    path = write(tmp_path / "hevc.mp4", Film(6), rate=30, options=OPEN_GROUPS)
    samples, _ = samples_of(path)
    assert any(each.decode for each in samples)
    assert np.array_equal(pictures(samples), read(path, strict=True).pixels)


@pytest.mark.parametrize("name", ["wide.ts", "wide.mkv"])
def test_so_are_those_whose_aspect_the_bitstream_states(tmp_path, name, monkeypatch):
    monkeypatch.setattr(GroupJudge, "is_quiet", lambda *_: True)
    options = PHONE | {"x264-params": PHONE["x264-params"] + ":sar=4/3"}
    path = write(tmp_path / name, Film(2.2), rate=30, options=options)
    samples, warnings = samples_of(path, fit="pad")
    assert any(each.decode for each in samples)
    assert np.array_equal(pictures(samples), read(path, strict=True, fit="pad").pixels)
    assert not warnings


def test_no_second_goes_unseen_and_a_sudden_event_is_not_deferred(phone):
    samples, _ = samples_of(phone)
    keys = [seconds for each in samples for seconds, _ in each.key_frames]
    assert keys == pytest.approx([round(seconds) * 1.001 for seconds in keys])
    seen = sorted(keys + [each.time_seconds for each in samples if not each.decode])
    assert np.diff(seen).max() < 1.01
    assert not any(each.decode for each in samples if EVENT[0] <= each.time_seconds < EVENT[1])


def test_the_event_gets_a_pass_and_the_cut_is_placed_to_the_row(encoder, phone):
    features, full = encoder.encode(phone, quality=0.98), encoder.encode(phone, interleave=0)
    during = (EVENT[0] < features.times_seconds) & (features.times_seconds < EVENT[1])
    assert "I" in features.kinds[during]
    assert np.array_equal(features.times_seconds, full.times_seconds)
    for rows in (features.features, full.features):
        steps = 1 - np.vecdot(rows[1:], rows[:-1])
        assert 12 + steps[12:].argmax() == int(CUT * 3)
    assert np.vecdot(features.features, full.features).mean() > 0.98


def test_a_held_picture_is_not_deferred(phone, tmp_path):
    with av.open(str(phone)) as source, av.open(str(tmp_path / "paused.mkv"), "w") as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        for number, packet in enumerate(filter(lambda packet: packet.size, source.demux())):
            pause = int(20 / packet.time_base) * (number >= 240)
            packet.pts, packet.dts, packet.stream = packet.pts + pause, packet.dts + pause, stream
            target.mux(packet)
    samples, _ = samples_of(tmp_path / "paused.mkv")
    assert any(each.decode for each in samples)
    assert not any(each.decode for each in samples if 8.1 < each.time_seconds < 28)


@pytest.mark.parametrize("pattern", [(20,), (40, 10, 20, 10), (60, 10, 20, 10, 30, 10, 20, 10)])
def test_two_large_packets_show_an_event_whatever_the_pattern_of_b_frames(pattern):
    def group(second, event=()):
        sizes = [1000 * pattern[at % len(pattern)] * (1 + (at in event)) for at in range(30)]
        return [mock.Mock(pts=30 * second + at, size=size, is_discard=False) for at, size in enumerate(sizes)]

    judge = GroupJudge(mock.Mock(tick_seconds=1 / 30, options=VideoOptions()))
    groups = [group(second, (8, 24) if second in (2, 3) else ()) for second in range(6)]
    quiet = [judge.is_quiet(this, following[0], following) for this, following in pairwise(groups)]
    assert quiet == [True, True, False, False, True]


def test_runs_of_b_frames_that_end_early_show_an_event_that_the_sizes_hide():
    def group(second, runs):
        stamps = [0]
        for length in runs:
            stamps += [len(stamps) + length - 1, *range(len(stamps), len(stamps) + length - 1)]
        return [mock.Mock(pts=30 * second + at, size=1000, is_discard=False) for at in stamps]

    judge = GroupJudge(mock.Mock(tick_seconds=1 / 30, options=VideoOptions()))
    usual, broken = [4] * 7 + [1], [4, 4, 2, 4, 4, 4, 3, 4]
    groups = [group(second, broken if second == 2 else usual) for second in range(5)]
    quiet = [judge.is_quiet(this, following[0], following) for this, following in pairwise(groups)]
    assert quiet == [True, True, False, True]


def test_a_stream_and_a_file_object_give_the_rows_of_encode(encoder, phone):
    expected = encoder.encode(phone, quality=0.98)
    streamed = Features.concatenate(encoder.stream(phone, quality=0.98))
    for found in (streamed, encoder.encode(io.BytesIO(phone.read_bytes()), quality=0.98)):
        assert np.array_equal(found.kinds, expected.kinds)
        assert np.allclose(found.features, expected.features, atol=1e-5)


def test_strict_and_a_pipe_defer_nothing(phone):
    class Pipe(io.BytesIO):
        def seekable(self):
            return False

    remuxed = io.BytesIO()
    with av.open(str(phone)) as source, av.open(remuxed, "w", "matroska") as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        for packet in filter(lambda packet: packet.size, source.demux()):
            packet.stream = stream
            target.mux(packet)
    for samples, _ in (samples_of(phone, strict=True, end=5), samples_of(Pipe(remuxed.getvalue()), end=5)):
        assert len(samples) == 15
        assert not any(each.decode or each.key_frames for each in samples)


def test_damage_in_a_deferred_group_is_reported_once_that_is_decoded(phone, tmp_path):
    deferred = next(each.time_seconds for each in samples_of(phone)[0] if each.decode)
    with av.open(str(phone)) as container:
        packet = list(container.demux())[int(deferred) * 30 + 1]
    data = bytearray(phone.read_bytes())
    data[packet.pos + 8 : packet.pos + packet.size] = b"\xff" * (packet.size - 8)
    (tmp_path / "damaged.mp4").write_bytes(data)
    samples, warnings = samples_of(tmp_path / "damaged.mp4")
    assert not warnings
    assert len(pictures(samples)) == 28
    assert warnings == ["The video is damaged between two of its key frames."]


def test_a_cancelled_encode_frees_its_decoder_at_once(encoder, phone):
    def decoders():
        return sum(type(each) is Workers for each in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        before = decoders()
        with closing(encoder.stream(phone, quality=0.98, fps=15)) as pieces:
            next(pieces)
            assert decoders() > before
        del pieces
        assert decoders() == before
    finally:
        gc.enable()
