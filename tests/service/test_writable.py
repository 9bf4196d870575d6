"""Adding, removing and filtering over HTTP."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import pytest

from rvit_deploy import Library
from tests.service.running import ODD_ID, start

SEARCH, VIDEOS = "/v1/library/search", "/v1/library/videos"


@pytest.fixture(scope="module")
def clips(make_video):
    return [make_video(f"{source}=s=64x48:r=5:d=2") for source in ("testsrc", "testsrc2", "smptebars")]


def route_of(video_id):
    return f"{VIDEOS}/{quote(video_id, safe='')}"


def put(server, video_id, video, name="clip.mp4", **fields):
    fields = {key: json.dumps(value) if isinstance(value, dict) else value for key, value in fields.items()}
    return server.request("PUT", route_of(video_id), files={"file": (name, video)}, data=fields)


def hits(server, **fields):
    return server.request("POST", SEARCH, json={"query": "a cat", "top": 50} | fields).json()["moments"]


def test_two_tenants_stay_apart_and_one_leaves_no_trace(open_server, open_library, clips, encoder, ffmpeg):
    server, years = open_server, {"acme-7f3": 1991, "globex-9c1": 1992}
    for tenant, year in years.items():
        for at, clip in enumerate(clips):
            about = {"tags": {"tenant": tenant}, "recorded_utc": f"{year}-01-01T01:00:00+01:00"}
            reply = put(server, f"{tenant}/{at}", clip, f"{tenant} Film {at}.mp4", **about)
            assert reply.json()["video_id"] == f"{tenant}/{at}"
    ours, ids = {"tags": {"tenant": "acme-7f3"}}, [f"acme-7f3/{at}" for at in range(3)]
    found = hits(server, **ours)
    assert {hit["video_id"] for hit in found} == set(ids)
    expected = Library(open_library).search(encoder.encode_text("a cat")[0], top=50, exact=True, **ours)
    assert [hit["video_id"] for hit in found] == [hit.video_id for hit in expected]
    assert hits(server, **ours, top=2) + hits(server, **ours, offset=2) == found
    png = ffmpeg("-f", "lavfi", "-i", "testsrc=s=64x48", "-frames", 1, "-c", "png", "-f", "image2pipe", "-")
    dates = {"after": "1991-01-01", "before": "1992-01-01T00:00:00Z"}
    for filters in (ours, dates, {"video_ids": ids}, {"name": "7F3 film"}):
        assert hits(server, **filters) == found
        texts = {key: each if isinstance(each, str) else json.dumps(each) for key, each in filters.items()}
        listed = server.request("GET", VIDEOS, params=texts).json()
        assert ([video["video_id"] for video in listed["videos"]], listed["total"]) == (ids, 3)
        by_picture = server.request("POST", f"{SEARCH}/image", files={"file": png}, data=texts | {"top": 50})
        assert {hit["video_id"] for hit in by_picture.json()["moments"]} == set(ids)
    assert hits(server, video_ids=[]) == hits(server, name="no such name") == []

    for at in range(3):  # a slash need not be encoded
        assert server.request("DELETE", f"{VIDEOS}/globex-9c1/{at}").json() == {
            "removed": [f"globex-9c1/{at}"]
        }
    assert server.request("DELETE", f"{VIDEOS}/globex-9c1/0").status_code == 404
    assert hits(server, **ours) == found
    assert not [path for path in open_library.rglob("*") if path.is_file() and b"globex" in path.read_bytes()]
    assert "globex" not in server.log + server.request("GET", "/metrics").text


@pytest.mark.parametrize("video_id", [f"{ODD_ID}2", "x/thumbnail", "/", "../up", "%41", "' OR 1=1 --\0"])
def test_an_id_is_any_text_and_a_second_put_replaces(open_server, open_library, clips, video_id):
    assert put(open_server, video_id, clips[0], tags={"old": "1"}).ok
    assert put(open_server, video_id, clips[0], "/srv/new.mp4").ok
    video = open_server.request("GET", route_of(video_id)).json()
    assert (video["video_id"], video["video"], video["tags"], video["missing"]) == (
        video_id,
        "new.mp4",
        {},
        False,
    )
    assert open_server.request("DELETE", route_of(video_id)).ok
    assert video_id not in [each.video_id for each in Library(open_library).videos()]


def test_a_refused_put_leaves_the_video_that_was_there(open_server, clips, endless_video):
    assert put(open_server, "kept", clips[0], tags={"n": "1"}).ok
    for video, fields, cause in [
        (b"no video", {}, "clip.mp4: "),
        (endless_video, {}, "25,000 frames"),
        (clips[1], {"tags": "n=2"}, "tags: Give JSON"),
        (clips[1], {"tags": {"n": 2}}, "tags: Give JSON"),
        (clips[1], {"tags": {"": "2"}}, "no empty key"),
        (clips[1], {"recorded_utc": "today"}, "ISO 8601"),
        (clips[1], {"tag": "n=2"}, "no such field"),
    ]:
        reply = put(open_server, "kept", video, **fields)
        assert (reply.status_code, cause in reply.text) == (422, True), reply.text
    assert open_server.request("GET", route_of("kept")).json()["tags"] == {"n": "1"}
    assert put(open_server, "", clips[0]).status_code == 404


@pytest.mark.parametrize("query", ["tag=who", "tags=", "tags=who", "folder=", "after=soon", "name=a&name=b"])
def test_a_filter_is_never_passed_over(server, query):
    assert server.request("GET", f"{VIDEOS}?{query}").status_code == 422


def test_without_the_flag_nothing_can_be_changed(server, library, clips):
    before = Library(library).videos()
    for reply in (put(server, ODD_ID, clips[0]), server.request("DELETE", route_of(ODD_ID))):
        assert (reply.status_code, reply.json()["error"]["code"]) == (403, "read_only")
    assert Library(library).videos() == before


def test_the_flag_needs_a_library(cli, cached_bundle):
    result = cli("serve", "--bundle", cached_bundle, "--writable")
    assert (result.code, "--library" in result.err) == (2, True)


@pytest.mark.slow
def test_twenty_clients_add_remove_and_search_in_a_new_library(residual_bundle, clips, tmp_path):
    def client(seed):
        chance, statuses = random.Random(seed), set()
        for _ in range(3):
            video_id = f"shared/{chance.randrange(3)}"
            statuses.add(put(server, video_id, chance.choice(clips), tags={"by": str(seed)}).status_code)
            for body in ({"query": "a cat"}, {"like": {"video_id": video_id, "time_seconds": 1}}):
                reply = server.request("POST", SEARCH, json=body)
                assert "damaged" not in reply.text
                statuses.add(reply.status_code)
            statuses.add(server.request("GET", VIDEOS).status_code)
            statuses.add(server.request("DELETE", route_of(video_id)).status_code)
        assert put(server, f"own/{seed}", clips[0]).ok
        return statuses

    with start(residual_bundle, tmp_path, "--library", tmp_path / "new", "--writable") as server:
        assert hits(server) == []
        with ThreadPoolExecutor(20) as pool:
            assert set().union(*pool.map(client, range(20))) - {404} == {200}
        assert {hit["video_id"] for hit in hits(server, top=999)} == {f"own/{seed}" for seed in range(20)}


def test_a_copy_is_found_by_its_own_name_and_folder(open_server, open_library, encoder, make_video, tmp_path):
    video = make_video("color=teal:64x48:r=5:d=2")
    for name in ("card/take.mp4", "backup/wedding.mp4"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_bytes(video)
    Library(open_library).index(tmp_path, encoder=encoder)
    assert {"backup", "card"} <= set(open_server.request("GET", "/v1/library/filters").json()["folders"])
    for folder, name in (("card", "take"), ("backup", "wedding")):
        listed = open_server.request("GET", VIDEOS, params={"folder": folder, "name": name}).json()
        assert [each["video"] for each in listed["videos"]] == [f"{folder}/{name}.mp4"]
        assert hits(open_server, name=name)
