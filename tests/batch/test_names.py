import pytest

from rvit_deploy import RvitError
from rvit_deploy.batch import find_files, match_videos


def match(names, files):
    return {name: file.source for name, file in match_videos(names, find_files(files)).items()}


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("ABC12", "f/test/ABC12.mp4.npz"),
        ("ABC12", "f/ABC12.npz"),
        ("ABC12.MP4", "f/ABC12.MP4.npz"),
        ("v_xyz", "f/xyz.webm.npz"),
        ("xyz", "f/v_xyz.mkv.npz"),
        ("v_v_xyz", "f/v_xyz.mp4.npz"),
        ("xyz_210.0_360.0", "f/xyz_210.0_360.0.mp4.npz"),
        ("xyz_210.0_360.0", "f/xyz_210.0_360.0.npz"),
        ("-xyz", "val/-xyz_000059_000069.mp4"),
        ("val\\caf\u00e9.mp4", "all/val/cafe\u0301.mp4"),
    ],
)
def test_a_name_finds_its_file(name, file):
    assert match([name, "absent"], [file, "f/other.mp4.npz"]) == {name: file}


def test_a_near_name_finds_nothing():
    assert match(["abc", "ABC1", "xyz_210", "b/ABC"], ["a/ABC.mp4.npz", "xyz_210.0.npz"]) == {}


@pytest.mark.parametrize("other", ["b/v_x.mp4.npz", "a/v_x.mkv.npz", "a/x.mp4.npz"])
def test_a_name_that_fits_two_files_is_an_error(other):
    with pytest.raises(RvitError, match=f"'v_x' could be a/v_x.mp4.npz or {other}"):
        match(["v_x"], ["a/v_x.mp4.npz", other])


def test_a_file_goes_to_its_closest_name():
    assert match(["x", "v_x"], ["x.mp4", "v_x.mp4"]) == {"x": "x.mp4", "v_x": "v_x.mp4"}
    assert match(["x.mp4", "b/x.mp4"], ["a/x.mp4", "b/x.mp4"]) == {"x.mp4": "a/x.mp4", "b/x.mp4": "b/x.mp4"}
