"""What a rerun of `index` or `encode` keeps, and what it makes again."""

import errno
import os
import shutil
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from rvit_deploy import Features, Library, OptionError
from tests.library.support import LIBRARY, rows
from tests.support import make_library, stamps

PICTURES = ("-f", "lavfi", "-i", "testsrc2=s=64x48:r=10:d=3")


def unmount(folder):
    shutil.rmtree(folder)
    folder.mkdir()
    (folder / "not mounted.txt").touch()


def dangle(folder):
    shutil.rmtree(folder)
    folder.symlink_to("/nowhere/at/all")


def dangle_files(folder):
    for path in list(folder.iterdir()):
        path.rename(Path("videos", path.name)).unlink()
        path.symlink_to("/nowhere/at/all.mp4")
    shutil.copy("videos/day1/001.mp4", folder)


@pytest.mark.parametrize("fate", [unmount, dangle, dangle_files, shutil.rmtree])
def test_videos_that_are_out_of_reach_are_not_pruned(index, tmp_path, fate):
    make_library(tmp_path / "videos", 4)
    index("videos")
    fate(Path("videos/day0"))
    result = index("videos", "--prune")
    assert (len(rows()), "2 out of reach" in result.out, "remove" in result.out) == (4, True, True)


def test_a_library_remembers_its_settings_and_keeps_its_rows(index, tmp_path):
    videos = make_library(tmp_path / "videos", 3)
    index(videos[0], "--fps", 10)
    assert index("videos").out.startswith("2 encoded, 1 skipped")
    assert rows() == [20, 24, 27]
    for more in (["--end", 1], ["--fps", 3]):
        assert ("--overwrite" in index("videos", *more).err, rows()) == (True, [20, 24, 27])
    index(videos[0], "--fps", 2, "--overwrite")
    index(videos[1], "--overwrite")
    assert rows() == [4, 5, 27]


def test_damaged_features_are_made_again_with_their_settings_and_tags(index, tmp_path):
    make_library(tmp_path / "videos", 2)
    index("videos")
    index("videos/day1", "--overwrite", "--fps", 10, "--tag", "a=b")
    before = Library(LIBRARY).videos(), rows()
    for path in (LIBRARY / "features").glob("*.npz"):
        content = bytearray(path.read_bytes())
        content[300] ^= 1
        path.write_bytes(content)
    result = index("videos")
    assert (result.code, result.out[:9], Library(LIBRARY).videos(), rows()) == (0, "2 encoded", *before)


@pytest.mark.parametrize("suffix", ["ts", "mkv"])
def test_a_recording_that_has_grown_replaces_its_earlier_self(index, ffmpeg, suffix):
    ffmpeg("-f", "lavfi", "-i", "testsrc2=s=64x48:r=10:d=6", "-c:v", "libx264", "-bf", 0, "whole.mp4")
    for seconds, more in ((2, ["--tag", "a=b"]), (4, []), (6, [])):
        ffmpeg("-i", "whole.mp4", "-t", seconds, "-c", "copy", f"tape.{suffix}")
        index(f"tape.{suffix}", *more)
    assert (rows(), [each.tags for each in Library(LIBRARY).videos()]) == ([18], [{"a": "b"}])
    ffmpeg("-f", "lavfi", "-i", "mandelbrot=s=64x48:r=10", "-t", 9, "-q", 1, f"tape.{suffix}")
    index(f"tape.{suffix}")
    assert rows() == [18, 27]


def test_copies_of_a_video_that_fails_are_not_reported_as_skipped(index):
    for name in ("a.mp4", "b.mp4"):
        Path(name).write_text("no video")
    assert index("a.mp4", "b.mp4").out == "0 encoded, 0 skipped, 2 failed\n"


def test_a_full_disk_is_named_and_loses_nothing(index, tmp_path, monkeypatch):
    def replace(source, target, replace=os.replace):
        if Path(target).parent.name == "index":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        replace(source, target)

    make_library(tmp_path / "videos", 2)
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", replace)
        result = index("videos")
    assert (result.code, "No space left" in result.err, "delete" in result.err) == (1, True, False)
    assert index("videos").out == "0 encoded, 2 skipped, 0 failed\n"


def test_two_runs_wait_their_turn_and_encode_each_video_once(encoder, tmp_path):
    make_library(tmp_path / "videos", 3)
    with ThreadPoolExecutor(2) as pool:
        runs = list(
            pool.map(lambda _: Library(tmp_path / "l").index(tmp_path / "videos", encoder=encoder), "ab")
        )
    assert sorted(each.state for run in runs for each in run) == ["encoded"] * 3 + ["skipped"] * 3


def age(path, *, first, warnings=(), seconds=None, **details):
    """Rewrites features as release 0.1, or the first release, recorded them."""
    features = Features.load(path)
    metadata = features.metadata
    for key in ("library", "source_content"):
        metadata.pop(key, None)
    for key in ("reader_version", *["offset_seconds"] * first):
        del metadata["video"][key]
    metadata["video"] |= details
    metadata["warnings"] = list(warnings)
    metadata["duration_seconds"] = seconds or metadata["duration_seconds"]
    features.save(path)


@pytest.fixture(scope="module")
def awkward(ffmpeg, tmp_path_factory):
    """Each video's name, with what the first release recorded of it."""
    folder, tone = tmp_path_factory.mktemp("awkward"), ("-f", "lavfi", "-i", "sine=d=5")
    ffmpeg(*PICTURES, "-bf", 0, "-movflags", "faststart", plain := folder / "right.mp4")
    ffmpeg(*PICTURES, *tone, "-t", 3, "-c:v", "mjpeg", folder / "right.avi")
    ffmpeg("-ss", 1, "-i", plain, "-c", "copy", folder / "right-trimmed.mp4")
    ffmpeg(*PICTURES, *tone, folder / "sound.mkv")
    ffmpeg("-itsoffset", 2, *PICTURES, *tone, "-fps_mode", "passthrough", folder / "late.mkv")
    ffmpeg("-f", "lavfi", "-i", "color=s=64x48:d=0.04", *PICTURES, "-map", 0, "-map", 1, folder / "still.mp4")
    ffmpeg(*PICTURES, "-color_trc", "smpte2084", folder / "hdr.mp4")
    for side in ("left", "top"):
        ffmpeg("-i", plain, "-c", "copy", "-bsf:v", f"h264_metadata=crop_{side}=16", folder / f"{side}.mp4")
    data = bytearray(plain.read_bytes())
    struct.pack_into(">I", data, data.index(b"stts") + 16, 4096)
    (folder / "table.mp4").write_bytes(data)
    data = (folder / "right.avi").read_bytes()
    hole = data.index(b"00dc", len(data) // 2)
    (folder / "hole.avi").write_bytes(data[:hole] + bytes(8) + data[hole + 8 :])
    return folder, {
        **{name: {} for name in ("right.mp4", "right.avi", "right-trimmed.mp4", "late.mkv", "top.mp4")},
        "sound.mkv": {"seconds": 3},
        "hole.avi": {"seconds": 2.9},
        "still.mp4": {"stream_index": 0},
        "hdr.mp4": {"warnings": ["HDR video is not tone-mapped."]},
        "left.mp4": {"displayed_width": 64},
        "table.mp4": {"lost_frames": 0},
    }


@pytest.mark.parametrize("first", [True, False], ids=["first release", "0.1"])
def test_only_what_an_earlier_release_misread_is_encoded_again(index, encode, flags, awkward, first):
    folder, recorded = awkward
    wrong = {name for name in recorded if "right" not in name} if first else {"sound.mkv", "hole.avi"}
    encode("--fps", 1, "--keep", "motion", source=folder)
    for name, details in recorded.items():
        age(f"out/{name}.npz", first=first, **details if name in wrong else {})
    result, before = index("out"), stamps(Path("out"))
    assert result.out.startswith(f"{len(wrong)} encoded, {len(recorded)} imported")
    assert index(folder).out.startswith("0 encoded")
    encode(source=folder)
    assert {path.stem for path, _ in stamps(Path("out")).items() - before.items()} == wrong
    assert {Features.load(path).fps for path in Path().rglob("*.npz")} == {1}


def test_a_bad_option_makes_no_library(encoder, tmp_path):
    with pytest.raises(OptionError, match="interleave"):
        Library(tmp_path / "l").index(make_library(tmp_path, 1), encoder=encoder, interleave=1, quality=0.9)
    assert not (tmp_path / "l").exists()
