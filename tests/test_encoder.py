import gc
import io
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle

import numpy as np
import pytest

from rvit_deploy import BackendError, Encoder, Features, OptionError, VideoError
from rvit_deploy.export.writer import write_bundle
from rvit_deploy.utils import SAMPLE_VIDEO
from tests import tiny
from tests.backend_double import PATIENCE, eventually, our_threads, watched
from tests.video import clips

FRAMES = tiny.changing_frames(14)


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("videos")
    return [
        clips.write(folder / f"{count}.mp4", tiny.changing_frames(count, seed=count), rate=5)
        for count in (41, 17, 8)
    ]


@pytest.fixture(scope="module")
def encoder(bundle):
    with Encoder(bundle, backend="cpu", threads=1) as opened:
        yield opened


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours.features, theirs.features, atol=1e-5)
    np.testing.assert_array_equal(ours.times_seconds, theirs.times_seconds)
    np.testing.assert_array_equal(ours.kinds, theirs.kinds)


@pytest.mark.parametrize("later", [False, True])
def test_two_videos_that_take_turns_in_one_backend_get_their_own_features(bundle, encoder, later):
    short = tiny.changing_frames(8, seed=1)
    turns = threading.Barrier(2)

    def in_step(frames):
        for index, frame in enumerate(frames):
            if index < len(short):
                turns.wait(PATIENCE)
            yield frame

    with watched(bundle, later=later, batch_size=5) as (shared, backend), ThreadPoolExecutor(2) as pool:
        together = list(pool.map(lambda frames: shared.encode_frames(in_step(frames)), [FRAMES, short]))
        eventually(lambda: not backend.held)
    assert backend.calls[0] == ("I", 2)
    for frames, features in zip([FRAMES, short], together, strict=True):
        assert_close(features, encoder.encode_frames(frames))


@pytest.mark.parametrize(("batch_size", "threads"), [(1, 1), (7, 2)])
def test_features_depend_on_neither_batch_size_nor_threads(bundle, encoder, videos, batch_size, threads):
    with watched(bundle, batch_size=batch_size, threads=threads) as (other, backend):
        for keep in ("motion", "change", "random"):
            assert_close(other.encode(videos[0], keep=keep), encoder.encode(videos[0], keep=keep))
    assert max(rows for _, rows in backend.calls) <= batch_size


@pytest.mark.parametrize("interleave", [0, 1, 2, 5, 100])
def test_any_interleave_gives_the_full_pass_on_its_i_frames(encoder, interleave):
    features = encoder.encode_frames(FRAMES, interleave=interleave, fps=2)
    full = np.stack(encoder.encode_image(FRAMES))
    is_i = np.arange(len(FRAMES)) % (interleave + 1) == 0
    assert list(features.kinds) == ["I" if each else "P" for each in is_i]
    assert list(np.abs(features.features - full).max(axis=1) < 1e-5) == list(is_i)
    assert list(features.times_seconds) == [index / 2 for index in range(len(FRAMES))]
    assert features.end_seconds == 7


def test_a_result_owns_its_arrays_and_says_how_it_was_made(encoder, videos, tmp_path):
    features = encoder.encode(videos[0], fps=np.float32(2), start=1, end=4.2, region=[0, 0, 40, 40])
    assert features.features.flags.owndata
    assert list(features.times_seconds) == [1, 1.5, 2, 2.5, 3, 3.5, 4]
    assert features.end_seconds == pytest.approx(4.2)
    assert features.metadata["settings"]["region"] == [0, 0, 40, 40]
    assert features.metadata["source_file"]["size_bytes"] == videos[0].stat().st_size
    assert (features.fingerprint, features.source) == (encoder.fingerprint, str(videos[0]))
    features.save(tmp_path / "v.npz")
    assert Features.load(tmp_path / "v.npz").metadata == features.metadata


def test_a_host_may_reuse_its_frame_buffer(encoder):
    def reused(buffer=np.empty_like(FRAMES[0])):  # noqa: B008
        for frame in FRAMES:
            buffer[:] = frame
            yield buffer

    assert_close(encoder.encode_frames(reused()), encoder.encode_frames(FRAMES))


def test_threads_may_share_an_encoder(residual_bundle, videos):
    with watched(residual_bundle, later=True, batch_size=4) as (shared, _), ThreadPoolExecutor(6) as pool:
        calls = [lambda video=video: shared.encode(video).features for video in videos]
        calls += [
            lambda: np.stack(shared.encode_text(["a", "b c"])),
            lambda: np.stack(shared.encode_image(FRAMES)),
        ]
        together = list(pool.map(lambda call: call(), calls * 3))
        for call, rows in zip(calls * 3, together, strict=True):
            np.testing.assert_allclose(rows, call(), atol=1e-5)


def test_encode_many_keeps_its_order_and_goes_on_past_failures(encoder, videos, tmp_path):
    sources = [videos[0], tmp_path / "absent.mp4", videos[1], io.BytesIO(b"no video"), 7, videos[2]]
    results = list(encoder.encode_many(iter(sources)))
    assert [result.source for result in results] == sources
    assert [type(result.error) for result in results[1::2]] == [VideoError, VideoError, type(None)]
    assert (type(results[4].error), results[4].features) == (OptionError, None)
    for video, result in zip(videos, [each for each in results if not each.error], strict=True):
        assert_close(result.features, encoder.encode(video))


def test_work_that_fails_or_is_abandoned_leaves_no_slot_or_thread(cached_bundle, videos):
    def failing_frames():
        yield from FRAMES[:5]
        raise KeyboardInterrupt

    before = our_threads()
    with watched(cached_bundle, batch_size=2) as (encoder, backend):
        for _ in range(70):
            with pytest.raises(KeyboardInterrupt):
                encoder.encode_frames(failing_frames())
        with pytest.raises(ZeroDivisionError):
            encoder.encode(videos[0], progress=lambda seconds, total: seconds and 1 / 0)
        for _ in encoder.encode_many(videos * 5):
            break
        assert len(encoder.encode_frames(FRAMES)) == len(FRAMES)
        eventually(lambda: not backend.held)
    assert our_threads() <= before


def test_an_encoder_that_is_let_go_ends_its_thread(cached_bundle):
    before = our_threads()
    Encoder(cached_bundle, backend="cpu", threads=1).encode_frames(FRAMES)
    gc.collect()
    assert our_threads() <= before


@pytest.mark.parametrize("later", [False, True])
def test_closing_fails_the_calls_under_way_and_after(residual_bundle, videos, later):
    with (
        watched(residual_bundle, later=later, batch_size=2) as (encoder, backend),
        ThreadPoolExecutor(3) as pool,
    ):
        calls = [pool.submit(encoder.encode_frames, cycle(FRAMES)) for _ in range(3)]
        eventually(lambda: len(backend.calls) > 6)
        encoder.close()
        assert [str(call.exception(PATIENCE)) for call in calls] == ["This encoder is closed."] * 3
        for call in (encoder.encode, encoder.encode_text, lambda video: next(encoder.stream(video))):
            with pytest.raises(BackendError, match="closed"):
                call(str(videos[0]))


@pytest.mark.parametrize("later", [False, True])
def test_a_failing_backend_fails_the_call_and_not_the_encoder(bundle, encoder, videos, later):
    with watched(bundle, later=later, batch_size=4) as (shaky, backend):
        backend.after = lambda step, rows: rows if step == "I" else 1 / 0
        with pytest.raises(BackendError, match="The cpu backend failed: division by zero"):
            shaky.encode(videos[0])
        assert [type(result.error) for result in shaky.encode_many(videos)] == [BackendError] * 3
        backend.after = lambda step, rows: rows
        assert_close(shaky.encode(videos[0]), encoder.encode(videos[0]))
        eventually(lambda: not backend.held)


def test_a_codec_without_motion_vectors_is_said_once_and_recorded_each_time(
    residual_bundle, tmp_path, caplog
):
    video = clips.write(tmp_path / "mjpeg.avi", FRAMES, rate=3)
    with Encoder(residual_bundle, backend="cpu", threads=1) as encoder:
        results = [encoder.encode(video), encoder.encode(video), Features.concatenate(encoder.stream(video))]
        by_change = encoder.encode(video, keep="change")
    warning = "The mjpeg codec gives no motion vectors, so patches are kept by `change`."
    assert caplog.messages.count(warning) == 1
    assert warning not in by_change.metadata["warnings"]
    for features in results:
        assert warning in features.metadata["warnings"]
        assert features.metadata["settings"]["keep"] == "change"
        assert_close(features, by_change)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda e: e.encode("v.mp4", fsp=3), "Unknown option 'fsp'"),
        (lambda e: e.encode("v.mp4", interleave=-1), "interleave cannot be -1"),
        (lambda e: e.encode("v.mp4", keep="all"), "keep cannot be 'all'"),
        (
            lambda e: e.encode("rtsp://me:hunter2@127.0.0.1:1/a"),
            r"^rtsp://127.0.0.1:1/~\w+ is live.*Give end",
        ),
        (lambda e: e.encode_many("http://me:hunter2@127.0.0.1:1/a"), "not one str. Put it in a list"),
        (lambda e: e.encode_many(io.BytesIO(b"a\nb")), "Put it in a list"),
        (lambda e: e.encode_many(["v.mp4"], fps=0), "fps"),
        (lambda e: e.encode_frames([]), "no frames"),
        (lambda e: e.encode_frames(None), "Put it in a list"),
        (lambda e: e.encode_frames(FRAMES, start=1), "Unknown option 'start'"),
        (lambda e: e.encode_frames([FRAMES[0] / 255]), "uint8"),
        (lambda e: e.encode_text([" "]), "empty"),
        (lambda e: e.encode_text(None), "must be a string"),
        (lambda e: e.stream("v.mp4", live="yes"), "live cannot be 'yes'"),
        (lambda e: e.stream("v.mp4", max_delay_seconds=float("nan")), "max_delay_seconds cannot be nan"),
        (lambda e: e.stream("v.mp4", timeout_seconds=0), "timeout_seconds cannot be 0"),
        (lambda e: e.stream("v.mp4", live=True, motion_reader="mvextractor"), "cannot read a live source"),
        (lambda e: e.open_stream(max_delay_seconds=-1), "max_delay_seconds cannot be -1"),
    ],
)
def test_a_wrong_call_is_refused_at_once(encoder, call, message):
    with pytest.raises(OptionError, match=message):
        call(encoder)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_text_process_loads_no_image_graph_and_a_fork_of_it_fails_clearly(residual_bundle):
    script = """
import os, sys
import onnxruntime
from rvit_deploy import BackendError, Encoder

loaded, session = [], onnxruntime.InferenceSession
onnxruntime.InferenceSession = lambda *a, **k: loaded.append(session(*a, **k)) or loaded[-1]
encoder = Encoder(sys.argv[1], backend="cpu", threads=1)
encoder.encode_text("a dog")
inputs = [port.name for each in loaded for port in each.get_inputs()]
print(inputs, {"torch"} & set(sys.modules), flush=True)
if os.fork() == 0:
    try:
        encoder.encode_text("a cat")
    except BackendError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
"""
    command = [sys.executable, "-c", script, residual_bundle]
    lines = subprocess.run(
        command, check=True, capture_output=True, text=True, timeout=PATIENCE
    ).stdout.splitlines()
    assert lines[0] == "['token_ids'] set()"
    assert "did not survive a fork" in lines[1]


def test_a_residual_bundle_starts_a_new_group_at_a_cut_unless_the_papers_schedule_is_named(export_once):
    """From 0.4 s, the embedded clip's first cut comes at row 23."""
    model, span = tiny.backbone("residual", text=False), {"start": 0.4, "end": 10}
    bundle = export_once("as-exported", lambda path: write_bundle(model, path, precisions=["fp32"]))
    with Encoder(bundle, backend="cpu", threads=1) as encoder:
        usual, *named = (
            "".join(encoder.encode(SAMPLE_VIDEO, **span, **options).kinds)
            for options in ({}, {"interleave": 2}, {"schedule": "fixed"})
        )
    assert usual == "IPP" * 7 + "IP" + "IPP" * 2
    assert named == [("IPP" * 10)[:29]] * 2
