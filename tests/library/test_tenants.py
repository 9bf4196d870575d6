"""`add`, `remove` and the filters, as a platform with several customers uses them."""

import io
import json
import os
import random
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta, timezone
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from rvit_deploy import FeaturesError, Library, OptionError, Query, VideoError, search
from rvit_deploy.library import Filter, LibraryReader, vector_index
from tests.library.support import LIBRARY, holders, indexed_keys
from tests.live import servers
from tests.support import MAX_WAIT_SECONDS, make_library, random_features

BARE = Query(vector=random_features(1, seed=999).features[0], fingerprint="v1:test")


@pytest.fixture
def library(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Library(LIBRARY)


def ids(found):
    return {each.video_id for each in found}


def test_two_tenants_with_the_same_videos(library, index, encoder, query, tmp_path):
    encoded = set()
    for year, tenant in ((2020, "alice"), (2021, "bertram")):
        for number, path in enumerate(make_library(tmp_path / f"{tenant}-uploads", 3)):
            library.add(
                path,
                video_id=f"{tenant}/{number}",
                tags={"tenant": tenant, f"{tenant}-plan": "gold"},
                recorded_utc=f"{year}-01-0{number + 1}",
                encoder=encoder,
                progress=lambda *_, path=path: encoded.add(path),
            )
    assert [path.parts[-3] for path in encoded] == ["alice-uploads"] * 3
    hers, his = (library.search(query, top=99, tags={"tenant": each}) for each in ("alice", "bertram"))
    assert ids(his) == {f"bertram/{number}" for number in range(3)}
    assert all("bertram-uploads" in hit.video and "/" not in hit.name for hit in his)
    assert hers == library.search(query, top=99, before="2021-01-01")
    assert his == library.search(query, top=99, after=datetime(2021, 1, 1, tzinfo=UTC))
    assert his == library.search(query, top=99, folder="bertram-uploads")
    assert not library.search(query, tags={"tenant": "alice", "bertram-plan": "gold"})
    assert library.search(query, top=3) + library.search(query, top=3, offset=3) == library.search(
        query, top=6
    )
    assert library.remove([*sorted(ids(hers)), "nobody"]) == sorted(ids(hers))
    assert (holders(LIBRARY, "alice"), library.search(query, top=99)) == ([], his)
    shutil.rmtree(LIBRARY / "index")
    (LIBRARY / "catalog.sqlite").unlink()
    assert (index().code, library.search(query, top=99)) == (0, his)
    Path("bertram-uploads/day0/000.mp4").unlink()
    shutil.copy("bertram-uploads/day1/001.mp4", "bertram-uploads/day0")
    assert index("--prune").out == ""
    assert [(each.missing, each.playable) for each in library.videos()][:2] == [(False, False), (False, True)]


def test_ids_and_tags_stay_text(library, tmp_path):
    texts = ["../../x", "/", ".", "a'b\"; DROP TABLE videos;--", "%", "é", "e\u0301", "A", "a", "a ", "a\0b"]
    texts += ["\udcff", "\ud800", "長" * 5000, "0" * 32, "-1", "1", "1.0", "a\nb"]
    for seed, text in enumerate(texts):
        assert library.add(random_features(3, seed=seed), video_id=text, tags={text: text}) == text
    (LIBRARY / "catalog.sqlite").unlink()
    assert library.remove([]) == []
    for text in texts:
        assert (
            ids(library.search(BARE, tags={text: text}))
            == ids(library.search(BARE, video_ids=text))
            == {text}
        )
    assert (library.search(BARE, video_ids=[]), list(tmp_path.iterdir())) == ([], [tmp_path / LIBRARY])
    assert (library.remove(texts), library.videos()) == (texts, [])
    assert not [
        path for part in ("features", "index") for path in (LIBRARY / part).rglob("*.*") if path.is_file()
    ]


def test_an_id_that_is_added_again_is_replaced_whole(library, encoder, query, tmp_path):
    first, second = make_library(tmp_path, 2)
    library.add(first, video_id="x", tags={"old": "tag"}, encoder=encoder)
    (before,) = library.videos()
    with pytest.raises(VideoError):
        library.add(io.BytesIO(b"no video"), video_id="x", encoder=encoder)
    assert library.videos() == [before]
    library.add(second, video_id="x", encoder=encoder)
    assert [(each.video, each.tags) for each in library.videos()] == [(str(second), {})]
    assert (len(indexed_keys()), library.search(query, tags={"old": "tag"})) == (1, [])


def test_without_an_id_only_the_same_content_and_tags_are_one_video(library):
    given = [library.add(random_features(3), tags=tags) for tags in ({"t": "a"}, {"t": "b"}, {"t": "a"})]
    assert given[0] == given[2] != given[1]
    assert ids(library.videos()) == set(given)


def test_every_kind_of_source_gives_the_same_moments(library, encoder, query, ffmpeg, tmp_path):
    time = "2019-05-06T07:08:09"
    ffmpeg("-f", "lavfi", "-i", "testsrc2=s=64x48:d=2", "-metadata", f"creation_time={time}Z", "a.mkv")
    data, expected = Path("a.mkv").read_bytes(), encoder.encode("a.mkv")
    (offset := io.BytesIO(b"head" + data)).seek(4)
    with servers.serving(servers.send(data)) as server:
        url = f"http://{server.address}/hunter2/a.mkv?token=hunter2"
        for number, source in enumerate([SimpleNamespace(read=io.BytesIO(data).read), offset, url, expected]):
            library.add(source, video_id=str(number), encoder=encoder)
            hits = library.search(query, video_ids=str(number))
            assert [hit.score for hit in hits] == pytest.approx(
                [each.score for each in search([expected], query)]
            )
            assert (hits[0].recorded_utc[:19], str(tmp_path) in hits[0].name) == (time, False)
    assert holders(LIBRARY, "hunter2") == []


def test_a_video_with_no_creation_time_has_its_files(library, encoder, tmp_path):
    (path,) = make_library(tmp_path, 1)
    os.utime(path, (0, 1_500_000_000))
    library.index(path, encoder=encoder)
    with path.open("rb") as file:
        library.add(file, video_id="open", encoder=encoder)
    time = datetime.fromtimestamp(1_500_000_000, timezone(timedelta(hours=-7)))
    assert (len(library.videos(after=time)), library.videos(before=time.isoformat())) == (2, [])


def test_filters_and_pages_agree_with_a_search_of_the_features(library, monkeypatch):
    monkeypatch.setattr(vector_index, "SHARD_BYTES", 20_000)
    held, choose = {}, random.Random(0)
    for step in range(10, 50):
        name = f"f{choose.randrange(3)}/{choose.randrange(10)}"
        if held and choose.random() < 0.2:
            assert library.remove(name) == [name] * bool(held.pop(name, None))
        else:
            held[name] = random_features(80, seed=step).named(name), step
            library.add(
                held[name][0], video_id=name, tags={"odd": str(step % 2)}, recorded_utc=f"{2000 + step}-01-01"
            )
    assert len(indexed_keys()) == len(held)
    for filters, passes in (
        ({}, lambda name, step: True),
        ({"tags": {"odd": "1"}, "after": "2025-01-01"}, lambda name, step: step % 2 and step >= 25),
        ({"folder": "f1", "before": "2040-01-01"}, lambda name, step: name[1] == "1" and step < 40),
        ({"folder": "f"}, lambda name, step: False),
    ):
        expected = search([each for name, (each, step) in held.items() if passes(name, step)], BARE, top=12)
        pages = [hit for offset in (0, 4, 8) for hit in library.search(BARE, top=4, offset=offset, **filters)]
        assert [(hit.video_id, hit.score) for hit in pages] == [(each.video, each.score) for each in expected]


def test_a_removal_leaves_no_vector_and_files_stay_few(library):
    for number in range(12):
        library.add(random_features(9, seed=number), video_id=f"segment {number}")
        if number == 0:
            traces = np.load(LIBRARY / "index/00000.npy")["code"][0], random_features(9).features[0]
        library.remove(f"segment {number - 5}")
    assert holders(LIBRARY, *(each.tobytes() for each in traces)) == []
    assert (len(list((LIBRARY / "index").rglob("*"))), len(indexed_keys())) == (1, 5)


@pytest.mark.slow
def test_no_page_of_a_busy_catalog_keeps_a_removed_text(library):
    choose, held = random.Random(1), set()
    for step in range(400):
        held.add(name := f"<{choose.getrandbits(40):010x}>")
        features = random_features(1).named(f"v{name}" * choose.randrange(1, 12))
        library.add(features, video_id=name, tags={"t": name})
        if step % 50 == 49:
            held -= set(gone := library.remove(choose.sample(sorted(held), 30)))
            assert holders(LIBRARY, *gone) == []


def test_index_gives_tags_and_names_within_its_folder(library, index, cli, flags, tmp_path):
    videos = make_library(tmp_path / "videos", 3)
    shutil.copy(videos[0], "videos/day1/copy.mp4")
    index("videos", "--tag", "site=a=b")
    assert index(videos[2], "--tag", "kind=x").out == "0 encoded, 1 skipped, 0 failed\n"
    assert [(each.name, each.tags) for each in library.videos(tags={"kind": "x"})] == [
        ("day2/002.mp4", {"site": "a=b", "kind": "x"})
    ]
    for folder in ("day1", "videos/day1/", tmp_path / "videos/day0/../day1"):
        hits = json.loads(cli("search", LIBRARY, "--query", "a", "--json", "--folder", folder, *flags).out)
        assert {hit["name"] for hit in hits} == {"day1/001.mp4", "day1/copy.mp4"}
    catalog, folders = LibraryReader(LIBRARY).catalog, ("day1", "videos", tmp_path, "/")
    assert [catalog.count(Filter.of(folder=each, names_only=True)) for each in folders] == [2, 0, 0, 0]
    Path("videos/day2").rename("videos/later")
    index("videos")
    assert [len(library.videos(folder=each)) for each in ("day2", "later")] == [0, 1]
    shutil.copy(videos[1], "theirs.mp4")
    assert "id of its own" in index("theirs.mp4", "--tag", "site=c").err
    assert len(library.videos(tags={"site": "a=b"})) == 3
    assert "Only a library" in cli("search", "videos", "--query", "a", "--tag", "a=b", *flags).err


def test_the_command_removes_by_id_path_tag_or_folder(library, index, cli, encode, flags, tmp_path):
    videos = make_library(tmp_path / "videos", 5)
    encode(source=videos[0])
    Path("videos/bad.mp4").write_text("no video")
    index("out", "videos", "--tag", "site=secret")
    third = library.videos(folder="day2")[0].video_id
    result = cli("remove", LIBRARY, videos[0], third, "..", "videos")
    assert (result.code, len(result.out.splitlines()), f"{third}\t{videos[2]}\n" in result.out) == (
        1,
        2,
        True,
    )
    assert holders(LIBRARY, "000.mp4", "002.mp4", third) == []
    assert len(cli("remove", LIBRARY, "--folder", "videos/day1").out.splitlines()) == 2
    assert (cli("remove", LIBRARY).code, cli("remove", LIBRARY, "--tag", "site=secret").code) == (2, 0)
    assert (holders(LIBRARY, "secret", ".mp4"), all(map(Path.exists, videos))) == ([], True)


def test_each_lens_of_a_file_is_searched(library, index, cli, flags, encoder, ffmpeg):
    lenses = [
        word
        for each in ("testsrc2", "smptebars")
        for word in ("-f", "lavfi", "-i", f"{each}=s=64x64:d=2:r=6")
    ]
    ffmpeg(*lenses, "-map", 0, "-map", 1, "-pix_fmt", "yuv420p", "two.mp4")
    ffmpeg("-i", "two.mp4", "-map", "0:1", "-frames", 1, "bars.png")
    assert index("two.mp4").out.startswith("2 encoded")
    assert index("two.mp4").out.startswith("0 encoded")
    for source in ("two.mp4", LIBRARY):
        hits = json.loads(cli("search", source, "--image", "bars.png", "--json", "--clips", "c", *flags).out)
        hit = next(each for each in hits if each.get("video_stream"))
        first = ("-frames", 1, "-pix_fmt", "gray", "-f", "rawvideo", "-")
        shown = list(ffmpeg("-i", hit["clip"], *first))
        films = [list(ffmpeg("-i", "two.mp4", "-map", f"0:{stream}", *first)) for stream in (0, 1)]
        assert hit["video_stream"] == abs(np.subtract(films, shown)).mean(1).argmin() == 1
    library.add("two.mp4", video_id="both", encoder=encoder)
    hits = library.search(encoder.encode_image(["bars.png"])[0], video_ids="both")
    assert ({hit.video_stream for hit in hits}, library.remove("both"), len(indexed_keys())) == (
        {None, 1},
        ["both"],
        2,
    )


def test_what_is_refused(library, encoder):
    library.add(features := random_features(3))
    for wrong in ({"video_id": ""}, {"video_id": 7}, {"tags": {"a": 1}}, {"tags": ["a"]}, {"fps": 2}):
        with pytest.raises(OptionError, match=next(iter(wrong))):
            library.add(features, **wrong)
    for wrong in ({"after": "today"}, {"before": datetime(2020, 1, 1)}, {"offset": -1}, {"folder": ""}):
        with pytest.raises(OptionError, match=next(iter(wrong))):
            library.search(BARE, **wrong)
    for other in (random_features(3, fingerprint="v1:other"), random_features(3, size=8), "a.mp4"):
        with pytest.raises(FeaturesError, match="another model"):
            library.add(other, encoder=encoder)
    assert len(library.videos()) == 1


def killed_at(step, work):
    """Does the work in a process that dies at its `step`-th use of a file. Returns whether it finished."""
    if (child := os.fork()) == 0:
        try:
            signal.alarm(MAX_WAIT_SECONDS)
            steps, uses = count(), {"open", "os.rename", "os.remove", "sqlite3.connect"}
            sys.addaudithook(lambda event, _: event in uses and next(steps) == step and os._exit(9))
            work()
            os._exit(0)
        finally:
            os._exit(1)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, 9)
    return code == 0


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.slow
@pytest.mark.parametrize("change", ["create", "replace", "remove"])
def test_a_kill_at_any_point_leaves_a_video_whole_or_gone(tmp_path, change):
    versions = {name: random_features(9, seed=seed) for seed, name in enumerate(("first-one", "second-one"))}
    expected = {
        name: [each.score for each in search([features], BARE)] for name, features in versions.items()
    }
    Library(tmp_path / "start").add(random_features(9, seed=5), video_id="other")
    Library(tmp_path / "start").add(versions["first-one"], video_id="the-id", tags={"v": "first-one"})
    seen = set()
    for step in count():
        library = Library(folder := tmp_path / str(step))
        if change != "create":
            shutil.copytree(tmp_path / "start", folder)

        def work(library=library):
            if change == "remove":
                return library.remove("the-id")
            return library.add(versions["second-one"], video_id="the-id", tags={"v": "second-one"})

        finished = killed_at(step, work)
        hits = (
            library.search(BARE, top=99, video_ids="the-id")
            if (folder / "rvit-library.json").exists()
            else []
        )
        seen.add(version := hits[0].tags["v"] if hits else None)
        assert [hit.score for hit in hits] == expected.get(version, [])
        if change == "create":
            library.add(random_features(9, seed=5), video_id="other")
        assert library.remove("the-id") == ["the-id"] * bool(hits)
        assert (holders(folder, "the-id", *versions), len(indexed_keys(folder))) == ([], 1)
        if finished:
            break
    assert (
        seen
        == {"create": {None, "second-one"}, "replace": set(versions), "remove": {"first-one", None}}[change]
    )


def clients(process):
    def client(name):
        for step in range(4):
            features = random_features(9, seed=step)
            Library(LIBRARY).add(features, video_id=f"{name} {step % 3}", tags={"of": name})
            assert {hit.tags["of"] for hit in library.search(BARE, tags={"of": name})} == {name}
            library.search(BARE)
        assert library.remove(f"{name} 1") == [f"{name} 1"]

    library = Library(LIBRARY)
    with ThreadPoolExecutor(5) as pool:
        list(pool.map(client, (f"{process}.{thread}" for thread in range(5))))


@pytest.mark.slow
def test_writers_in_threads_and_processes_wait_their_turn(library, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    runs = [
        subprocess.Popen([sys.executable, "-c", f"from tests.library.test_tenants import *; clients({n})"])
        for n in range(4)
    ]
    assert [run.wait(MAX_WAIT_SECONDS) for run in runs] == [0] * 4
    assert len(library.videos()) == len(indexed_keys()) == 40


@pytest.fixture
def uploads(library, tmp_path):
    """Copies one of three videos to a path."""
    videos = make_library(tmp_path / "originals", 3)

    def upload(number, path):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        return shutil.copy(videos[number], path)

    return upload


@pytest.mark.parametrize(
    ("tags", "offline"), [({}, False), ({"tenant": "a"}, False), ({"tenant": "a"}, True)]
)
def test_a_tagged_index_takes_over_no_video_from_elsewhere(library, uploads, encoder, tags, offline):
    library.index(uploads(0, "a/own.mp4"), tags=tags, encoder=encoder)
    if offline:
        Path("a").rename("unmounted")
    (outcome,) = library.index(uploads(0, "b/copy.mp4"), tags={"tenant": "b"}, encoder=encoder)
    assert (outcome.state, "other tags" in outcome.reason) == ("failed", True)
    assert ([each.tags for each in library.videos()], holders(LIBRARY, "copy.mp4")) == ([tags], [])


def test_removing_a_folder_spares_its_namesakes_and_copies(library, uploads, encoder, cli, monkeypatch):
    for number, path in ((0, "a/new/0.mp4"), (1, "a/new/1.mp4"), (1, "b/1.mp4"), (2, "b/new/2.mp4")):
        uploads(number, path)
    library.index(["a", "b"], encoder=encoder)
    monkeypatch.chdir("a")
    assert "is kept" in cli("remove", ".." / LIBRARY, "--folder", "new").err
    assert sorted(Path(each.video).name for each in library.videos()) == ["1.mp4", "2.mp4"]


@pytest.mark.parametrize("replaced", [False, True])
def test_a_repair_undoes_no_later_change(library, uploads, encoder, monkeypatch, replaced):
    library.add(uploads(0, "old.mp4"), video_id="1", tags={"tenant": "old"}, encoder=encoder)
    newer, encode = encoder.encode(uploads(1, "new.mp4")), encoder.encode
    next((LIBRARY / "features").glob("*.npz")).write_bytes(b"damaged")

    def change_meanwhile(*arguments, **options):
        library.add(newer, video_id="1") if replaced else library.remove("1")
        return encode(*arguments, **options)

    monkeypatch.setattr(encoder, "encode", change_meanwhile)
    library.index(encoder=encoder)
    assert (len(library.videos()), holders(LIBRARY, "old.mp4")) == (replaced, [])


def test_add_without_an_id_leaves_an_indexed_copy_alone(library, uploads, encoder):
    library.index(uploads(0, "videos/a.mp4"), encoder=encoder)
    (indexed,) = library.videos()
    library.add(uploads(0, "upload.mp4"), end=0.5, encoder=encoder)
    assert indexed in library.videos()


def test_an_added_video_whose_features_are_lost_is_reported(library, uploads, encoder, index):
    library.add(io.BytesIO(Path(uploads(0, "a.mp4")).read_bytes()), video_id="lost-one", encoder=encoder)
    next((LIBRARY / "features").glob("*.npz")).unlink()
    result = index()
    assert (result.code, "lost-one" in result.err, len(library.videos())) == (1, True, 1)


def test_a_moved_library_prunes_nothing_of_an_unmounted_disk(uploads, encoder):
    Library("nas/library").index(uploads(0, "nas/videos/a.mp4"), encoder=encoder)
    uploads(1, "home/videos/b.mp4")
    shutil.move("nas/library", "home/library")
    Path("nas").rename("unmounted")
    Library("home/library").index("home/videos", prune=True, encoder=encoder)
    assert len(Library("home/library").videos()) == 2


def test_a_video_that_is_replaced_during_a_search_is_found(library):
    features, pending = random_features(30), [1, 2]
    library.add(features, video_id="same")

    def replace_it():
        if pending and pending.pop():
            library.add(features, video_id="same")

    (found,) = LibraryReader(LIBRARY).matches([BARE], top=1, checkpoint=replace_it)
    assert [match.entry.id for match in found] == ["same"]


@pytest.mark.slow
def test_pages_agree_among_many_copies(library):
    for number in range(130):
        library.add(random_features(60, seed=1), video_id=str(number))
    pages = library.search(BARE, top=10) + library.search(BARE, top=10, offset=10)
    assert pages == library.search(BARE, top=20) == library.search(BARE, top=20, exact=True)
