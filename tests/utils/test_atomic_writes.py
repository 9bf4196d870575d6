import errno
import fcntl
import os
import signal
import subprocess
import sys

import pytest

from rvit_deploy import OutputError
from rvit_deploy.utils import check_writable, clear_leftovers, staged_file, staged_folder


def fill_the_disk(write):
    write()
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_a_failed_write_keeps_the_old_file_and_leaves_nothing(tmp_path):
    path = tmp_path / "file"
    path.write_text("old")
    with pytest.raises(OutputError, match="No space left"), staged_file(path) as stream:
        fill_the_disk(lambda: stream.write(b"new"))
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("file", "old")]


def test_a_folder_is_replaced_whole_or_not_at_all(tmp_path):
    path = tmp_path / "bundle"
    for name in ("first", "second"):
        with staged_folder(path) as folder:
            (folder / name).touch()
    with pytest.raises(OutputError), staged_folder(path) as folder:
        fill_the_disk((folder / "third").touch)
    assert sorted(file.name for file in tmp_path.rglob("*")) == ["bundle", "second"]


def test_a_link_is_written_through(tmp_path):
    (tmp_path / "link").symlink_to("real")
    with staged_file(tmp_path / "link") as stream:
        stream.write(b"new")
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "real").read_bytes() == b"new"


def test_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OutputError, match="not a regular file"), staged_file(tmp_path / "pipe"):
        pass


@pytest.mark.parametrize("folder", ["file", "file/below"])
def test_a_file_in_the_way(tmp_path, folder):
    (tmp_path / "file").touch()
    with pytest.raises(OutputError, match="Cannot write"):
        check_writable(tmp_path / folder)


def test_only_dead_writers_files_are_cleared(tmp_path):
    spared = [".rvit-notes.partial", "talk.partial", ".rvit-0123456789ab.partial.txt"]
    for name in [*spared, ".rvit-0123456789ab.partial"]:
        (tmp_path / name).touch()
    with staged_file(tmp_path / "file") as stream, staged_folder(tmp_path / "bundle"):
        stream.write(b"new")
        clear_leftovers(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {*spared, "file", "bundle"}


def test_a_writer_that_is_cleared_before_it_holds_its_lock_starts_again(tmp_path, monkeypatch):
    flock = fcntl.flock

    def late(descriptor, operation):
        monkeypatch.undo()
        clear_leftovers(tmp_path)
        flock(descriptor, operation)

    monkeypatch.setattr(fcntl, "flock", late)
    with staged_file(tmp_path / "file") as stream:
        stream.write(b"new")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"new"]


def killed(path, code):
    """Run `code` in a process that it kills with `die()`."""
    script = f"""
import os, pathlib, signal, sys
from rvit_deploy.utils.atomic_writes import staged_file, staged_folder
path, die = pathlib.Path(sys.argv[1]), lambda: os.kill(os.getpid(), signal.SIGKILL)
{code}
"""
    assert subprocess.run([sys.executable, "-c", script, path]).returncode == -signal.SIGKILL
    assert list(path.parent.glob(".rvit-*"))


def names(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*"))


def test_the_next_folder_clears_a_killed_writers_and_spares_a_live_ones(tmp_path):
    with staged_folder(tmp_path / "live") as live:
        (live / "weights").touch()
        killed(tmp_path / "dead", "with staged_folder(path) as folder: (folder / 'weights').touch(); die()")
        with staged_folder(tmp_path / "next"):
            pass
    assert names(tmp_path) == ["live", "live/weights", "next"]


def test_the_next_file_clears_a_killed_writers_and_spares_another_machines(tmp_path):
    killed(tmp_path / "file", "with staged_file(path): die()")
    ours = set(names(tmp_path))
    killed(
        tmp_path / "file",
        "import socket; socket.gethostname = lambda: 'other'\nwith staged_file(path): die()",
    )
    (theirs,) = set(names(tmp_path)) - ours
    with staged_file(tmp_path / "file"):
        pass
    assert names(tmp_path) == [theirs, "file"]


@pytest.mark.parametrize(("renames", "kept"), [(1, "old"), (2, "new")])
def test_a_kill_while_a_folder_is_replaced_leaves_one_whole(tmp_path, renames, kept):
    with staged_folder(tmp_path / "bundle") as folder:
        (folder / "old").touch()
    code = f"""
rename, done = pathlib.Path.rename, []
pathlib.Path.rename = lambda *paths: done.append(rename(*paths)) or (len(done) == {renames} and die())
with staged_folder(path) as folder: (folder / "new").touch()
"""
    killed(tmp_path / "bundle", code)
    check_writable(tmp_path)
    assert names(tmp_path) == ["bundle", f"bundle/{kept}"]
