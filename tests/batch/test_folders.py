import logging
import os
from pathlib import Path

import pytest
from PIL import Image

from rvit_deploy import OptionError, VideoError
from rvit_deploy.batch import FolderRun, find_files
from rvit_deploy.batch.folders import output_paths
from rvit_deploy.utils import SEARCHABLE_SUFFIXES, VIDEO_SUFFIXES


def make(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def outputs(*arguments):
    return [path.as_posix() for path in output_paths(find_files(map(str, arguments)), Path("out"))]


def test_a_folder_keeps_its_subfolders_and_says_what_it_passed_over(tmp_path, caplog):
    make(tmp_path, "b.MOV", "a/x.mp4", "a/x.mkv", "a/._x.mp4", ".git/y.mp4", "notes.txt", "b.MOV.npz")
    (tmp_path / "a/loop").symlink_to(tmp_path)
    with caplog.at_level(logging.INFO):
        assert outputs(tmp_path) == ["out/a/x.mkv.npz", "out/a/x.mp4.npz", "out/b.MOV.npz"]
    assert "Passed over 1 of the files" in caplog.text


@pytest.mark.parametrize("suffix", ["webp", "avif"])
def test_an_animation_is_a_video_and_a_still_is_not(tmp_path, suffix):
    red, blue = (Image.new("RGBA", (16, 16), colour) for colour in ("#ff000080", "blue"))
    red.save(tmp_path / f"still.{suffix}")
    red.save(tmp_path / f"moving.{suffix}", save_all=True, append_images=[blue], duration=100)
    assert outputs(tmp_path) == [f"out/moving.{suffix}.npz"]


def test_a_camera_card_is_read_and_its_other_files_are_counted_by_suffix(tmp_path, caplog):
    make(tmp_path, "MOV001.MOD", "MOV001.MOI", "VID_001.insv", "a/1.JPG", "a/2.jpg", "README")
    assert outputs(tmp_path) == ["out/MOV001.MOD.npz", "out/VID_001.insv.npz"]
    assert [record.levelname for record in caplog.records] == ["WARNING"]
    assert "Passed over 4 of the files" in caplog.text
    assert "(2 .jpg, 1 .moi, 1 with none)" in caplog.text


def test_two_sources_may_not_share_an_output(tmp_path):
    make(tmp_path, "a/x.mp4", "b/x.mp4")
    assert outputs(tmp_path / "a", tmp_path / "b/../a/x.mp4") == ["out/x.mp4.npz"]
    with pytest.raises(OptionError, match="would both be written"):
        outputs(tmp_path / "a", tmp_path / "b")


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("http://me:secret@127.0.0.1/films/my%20talk.mp4?token=secret", "my talk.mp4"),
        ("http://127.0.0.1/..%2F..%2Fup.mp4", "up.mp4"),
        ("gate=rtsp://127.0.0.1/secret", "gate"),
    ],
)
def test_a_url_gives_a_plain_name(url, name):
    assert outputs(url) == [f"out/{name}.npz"]


def test_a_folder_without_videos_is_an_error(tmp_path):
    with pytest.raises(VideoError, match="holds no file"):
        find_files([str(tmp_path)])


def test_strange_entries_stop_nothing(tmp_path, monkeypatch):
    def refuse_locked(folder, scandir=os.scandir):
        if Path(folder).name == "locked":
            raise PermissionError(13, "Permission denied")
        return scandir(folder)

    make(tmp_path, "locked/a.mp4", "z.mp4")
    os.mkfifo(tmp_path / "pipe.mp4")
    (tmp_path / "self.mp4").symlink_to("self.mp4")
    monkeypatch.setattr(os, "scandir", refuse_locked)
    errors = []
    found = find_files([str(tmp_path)], unlisted=errors.append)
    assert [each.name.name for each in found] == ["self.mp4", "z.mp4"]
    assert list(map(str, errors)) == [f"Cannot list {tmp_path / 'locked'}: Permission denied."]
    with pytest.raises(VideoError, match="Cannot list"):
        find_files([str(tmp_path)])


@pytest.mark.parametrize(
    "names", [("Talk.mp4", "talk.MP4"), ("A/x.mp4", "a/x.mp4"), ("\xe9.mp4", "e\u0301.mp4")]
)
def test_names_that_the_output_folder_does_not_tell_apart_are_refused(tmp_path, monkeypatch, names):
    def exists_as_on_macos(path):
        return path.name.lower() in {each.name.lower() for each in path.parent.iterdir()}

    monkeypatch.chdir(tmp_path)
    make(tmp_path / "videos", *names)
    assert len(outputs("videos")) == 2
    monkeypatch.setattr(os.path, "lexists", exists_as_on_macos)
    with pytest.raises(OptionError, match="would both be written"):
        outputs("videos")
    assert list(Path().iterdir()) == [Path("videos")]


def test_output_folders_that_are_linked_do_not_hide_a_shared_output(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make(tmp_path, "videos/a/x.mp4", "videos/b/x.mp4", "out/a/old.npz")
    Path("out/b").symlink_to("a")
    with pytest.raises(OptionError, match="would both be written"):
        outputs("videos")


def test_a_hidden_video_is_not_passed_over_in_silence(tmp_path, caplog):
    make(tmp_path, "...and then.mp4", "a.mp4", "._a.mp4", ".DS_Store")
    with caplog.at_level(logging.INFO):
        assert outputs(tmp_path) == ["out/a.mp4.npz"]
    assert caplog.messages == [
        f"Passed over 1 hidden files, such as {tmp_path / '...and then.mp4'}. To read one, name it itself."
    ]


def test_a_folder_without_features_says_what_was_looked_for(tmp_path):
    make(tmp_path, "talk.npy")
    with pytest.raises(VideoError, match=r"\.mp4, \.npz or \.parquet"):
        find_files([str(tmp_path)], VIDEO_SUFFIXES | SEARCHABLE_SUFFIXES)


def test_cameras_whose_urls_end_alike_get_segments_of_their_own(tmp_path):
    cameras = ["rtsp://a/secret", "rtsp://b/secret", "rtsp://b/key/secret", "rtsp://b/secret?channel=2"]
    run = FolderRun(cameras, tmp_path, {}, segment_seconds=60)
    assert len({job.output for job in run.jobs}) == 4
    assert not any("secret" in f"{job.output.name} {job.name}" for job in run.jobs)


def test_previews_and_recycle_bins_are_left_out(tmp_path, caplog):
    bins = [
        "@eaDir/trip.mp4",
        "a/#recycle",
        "$RECYCLE.BIN/S-1-5",
        "$Recycle.Bin",
        "@Recycle",
        "#snapshot/GMT",
    ]
    make(tmp_path, "trip.mp4", "@home/a.mp4", "#1/a.mp4", *(f"{each}/b.mp4" for each in bins))
    assert outputs(tmp_path) == ["out/#1/a.mp4.npz", "out/@home/a.mp4.npz", "out/trip.mp4.npz"]
    assert (outputs(tmp_path / "@Recycle"), caplog.text) == (["out/b.mp4.npz"], "")
