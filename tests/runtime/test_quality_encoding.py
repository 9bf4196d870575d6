"""The quality schedule through the encoder, and the defaults of a new bundle."""

import itertools
import json
import re
import threading
from concurrent.futures import Future
from functools import partial
from unittest import mock

import numpy as np
import pytest
from click.testing import CliRunner

from rvit_deploy import BackendError, Encoder, Features, OptionError
from rvit_deploy.backends.cpu import CpuBackend
from rvit_deploy.bundle import Bundle
from rvit_deploy.cli.commands import bench
from rvit_deploy.export import checks
from rvit_deploy.export.writer import write_bundle
from rvit_deploy.runtime.batcher import Lane
from rvit_deploy.utils import SAMPLE_VIDEO
from tests import tiny


@pytest.fixture(scope="module")
def new_bundle(export_once):
    return export_once("defaults", lambda path: write_bundle(tiny.backbone("cached", text=False), path))


@pytest.fixture
def encoder(new_bundle):
    with Encoder(new_bundle, backend="cpu", threads=1) as encoder:
        yield encoder


def test_a_new_cached_bundle_defaults_to_int8_and_a_quality_that_it_reaches(new_bundle, encoder):
    with Encoder(new_bundle, backend="cpu", precision="fp32", threads=1) as exact:
        full = exact.encode(SAMPLE_VIDEO, interleave=0).features
        np.testing.assert_allclose(exact.encode(SAMPLE_VIDEO, quality=1).features, full, atol=1e-5)
    usual, better = encoder.encode(SAMPLE_VIDEO), encoder.encode(SAMPLE_VIDEO, quality=0.998)
    expected = {"schedule": "quality", "quality": 0.98, "precision": "int8"}
    assert usual.metadata["settings"].items() >= expected.items()
    assert tiny.cosines(usual.features, full).mean() >= 0.98
    assert tiny.cosines(better.features, full).mean() >= 0.997
    assert usual.metadata["cost"] == np.mean(usual.kinds == "I") < better.metadata["cost"] < 1


def test_streams_batch_sizes_and_other_videos_change_no_row(new_bundle, encoder):
    alone = encoder.encode(SAMPLE_VIDEO)
    others = [Features.concatenate(encoder.stream(SAMPLE_VIDEO))]
    with Encoder(new_bundle, backend="cpu", threads=2, batch_size=1) as small:
        others += [result.features for result in small.encode_many([SAMPLE_VIDEO] * 2)]
    for other in others:
        np.testing.assert_array_equal(other.kinds, alone.kinds)
        np.testing.assert_allclose(other.features, alone.features, atol=1e-5)


def test_a_pushed_frame_gets_its_row_at_once_and_a_gap_a_full_pass(encoder):
    frame, times = tiny.changing_frames(1)[0], [0, 1 / 3, 2 / 3, 60, 60 + 1 / 3]
    with encoder.open_stream() as stream:
        assert [stream.push(frame, time_seconds=at).kinds.item() for at in times] == list("ISSIS")


@pytest.mark.parametrize("options", [{"interleave": 2}, {"keep": "center"}, {"schedule": "fixed"}])
def test_an_option_of_the_fixed_schedule_selects_it(encoder, options):
    found = encoder.encode_frames(tiny.changing_frames(4), **options)
    assert "".join(found.kinds) == "IPPI"
    assert found.metadata["settings"]["quality"] is None


def test_naming_quality_selects_it_under_residual(residual_bundle):
    with Encoder(residual_bundle, backend="cpu", threads=1) as encoder:
        assert set(encoder.encode(SAMPLE_VIDEO, end=5, quality=0.9).kinds) == {"I", "S"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"quality": value}, "quality cannot be") for value in (0, 98, "0.9", True, float("nan"))),
        ({"quality": 1}, "in int8, which reaches 0.99.*precision='fp32'"),
        ({"quality": 0.9, "interleave": 2}, "interleave is for the fixed schedule"),
        ({"quality": 0.9, "schedule": "fixed"}, "quality is for the quality schedule"),
        ({"quality": 0.9, "keep": "center"}, "keep is for the fixed"),
    ],
)
def test_bad_options_are_refused(encoder, options, message):
    with pytest.raises(OptionError, match=message):
        encoder.encode(SAMPLE_VIDEO, **options)


def test_int8_that_fails_its_check_is_left_out_unless_it_was_named(tmp_path, caplog):
    with mock.patch.dict(checks.MIN_COSINE, int8=2):
        write_bundle(tiny.backbone("residual", text=False), tmp_path / "b")
    manifest = Bundle(tmp_path / "b").manifest
    assert "INT8 is left out" in caplog.text
    assert (manifest.defaults.schedule, manifest.defaults.cpu_precision) == ("fixed", "fp32")
    assert not list((tmp_path / "b").glob("*int8*"))
    with pytest.raises(
        OptionError, match=r"rvit-deploy export --backbone tiny .* --precision fp32,fp16,int8"
    ):
        Encoder(tmp_path / "b", backend="cpu", precision="int8")


def test_the_highest_quality_that_a_refusal_names_is_accepted(encoder):
    frames = tiny.changing_frames(2)
    with pytest.raises(OptionError) as refusal:
        encoder.encode_frames(frames, quality=1)
    most = float(re.search(r"reaches ([\d.]+)", str(refusal.value))[1])
    assert "".join(encoder.encode_frames(frames, quality=most).kinds) == "II"


def within_a_while(call):
    """The call's future. A hang fails the test, and does not hold up the suite."""
    future = Future()

    def run():
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    future.exception(timeout=20)
    return future


def test_every_push_after_a_failed_pass_raises(encoder):
    with mock.patch.object(CpuBackend, "submit", side_effect=RuntimeError("lost")):
        stream = encoder.open_stream()
        for index, frame in enumerate(tiny.changing_frames(4)):
            with pytest.raises(BackendError, match="lost"):
                within_a_while(partial(stream.push, frame, time_seconds=index / 3)).result()


@pytest.mark.parametrize("options", [{}, {"interleave": 2}])
def test_an_interrupted_push_loses_only_its_own_frame(encoder, options):
    frames = tiny.changing_frames(2)
    stream = encoder.open_stream(**options)
    with mock.patch.object(Lane, "put", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        stream.push(frames[0], time_seconds=0)
    row = within_a_while(partial(stream.push, frames[1], time_seconds=1 / 3)).result()
    assert (row.times_seconds.item(), row.kinds.item()) == (1 / 3, "I")
    np.testing.assert_allclose(row.features[0], encoder.encode_image(frames[1:])[0], atol=1e-5)


def test_a_backend_failure_in_the_middle_of_a_window_spoils_no_later_video(encoder):
    expected, submit, calls = encoder.encode(SAMPLE_VIDEO), CpuBackend.submit, itertools.count()

    def fail_once(*arguments):
        if next(calls) == 1:
            raise RuntimeError("lost")
        return submit(*arguments)

    with mock.patch.object(CpuBackend, "submit", fail_once), pytest.raises(BackendError, match="lost"):
        encoder.encode(SAMPLE_VIDEO)
    np.testing.assert_allclose(encoder.encode(SAMPLE_VIDEO).features, expected.features, atol=1e-5)


@pytest.mark.parametrize(("flags", "schedule"), [([], "quality"), (["--interleave", "2"], "fixed")])
def test_bench_plays_cameras_with_the_bundles_schedule(new_bundle, flags, schedule):
    arguments = ["--bundle", str(new_bundle), "--backend", "cpu", "--streams", "1", "--seconds", "0.4"]
    result = CliRunner().invoke(bench.command, [*arguments, "--json", *flags], catch_exceptions=False)
    assert json.loads(result.stdout)["schedule"] == schedule
