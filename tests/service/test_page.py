"""The page, in real Chromium, and its main path in Firefox."""

import base64
import json
import re
import shutil
from urllib.parse import parse_qs, urlencode, urlsplit

import av
import pytest
from marionette_driver import Wait
from marionette_driver.keys import Keys
from marionette_driver.marionette import Marionette
from playwright.sync_api import expect, sync_playwright

from tests.service.running import HTML_NAME, KEY, MAX_WAIT_SECONDS, ODD_ID

pytestmark = pytest.mark.slow

WAIT_SECONDS = MAX_WAIT_SECONDS // 3
PHONE = {"width": 360, "height": 700}
QUIET = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
QUIET += ["--disable-component-update", "--disable-sync", "--mute-audio"]
# Where the player is when a seek ends, before it plays on.
NOTE_SEEKS = """
document.addEventListener("seeking", ({target}) => (window.sought_ = target.currentTime), true);
document.addEventListener("seeked", () => (window.arrived = window.sought_), true);
"""
PASTE = """([text, data]) => {
    const clipboardData = new DataTransfer();
    clipboardData.items.add(new File([Uint8Array.from(atob(data), (each) => each.charCodeAt(0))], "a.png"));
    if (text) clipboardData.setData("text/plain", text);
    const event = new ClipboardEvent("paste", {clipboardData, bubbles: true, cancelable: true});
    return document.activeElement.dispatchEvent(event);
}"""


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs the chromium program")
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=chromium, args=QUIET) as opened,
    ):
        expect.set_options(timeout=WAIT_SECONDS * 1000)
        yield opened


@pytest.fixture
def page(browser, server):
    """It fails the test on a script's error, and on a request to any other machine."""
    permissions = ["clipboard-read", "clipboard-write"]
    with browser.new_context(
        base_url=server.url, permissions=permissions, timezone_id="Pacific/Auckland"
    ) as context:
        context.set_default_timeout(WAIT_SECONDS * 1000)
        context.add_init_script(NOTE_SEEKS)
        opened, faults = context.new_page(), []
        opened.on("pageerror", lambda error: faults.append(error))
        opened.on("request", lambda request: "//127.0.0.1:" in request.url or faults.append(request.url))
        yield opened
    assert faults == []


@pytest.fixture(scope="module")
def pictures(ffmpeg):
    def make(name, source):
        data = ffmpeg("-f", "lavfi", "-i", source, "-frames", 1, "-c", "png", "-f", "image2pipe", "-")
        return {"name": name, "mimeType": "image/png", "buffer": data}

    return make("red.png", "color=red:40x30"), make("bars.png", "smptebars=60x30")


def unlock(page, **address):
    page.goto(f"/?{urlencode(address)}")
    page.fill("#key", KEY)
    page.keyboard.press("Enter")
    settle(page)


def settle(page):
    expect(page.locator("#results")).to_have_attribute("aria-busy", "false")


def search(page, text):
    page.fill("#query", text)
    with page.expect_response("**/search") as reply:
        page.keyboard.press("Enter")
    settle(page)
    return reply.value.json()["moments"]


def answer_with(page, server, confidences):
    """A tiny model's confidences mean nothing, so searches get one real hit many times, with these."""
    body = {"query": "a", "top": 1, "name": "scenes"}
    (hit,) = server.request("POST", "/v1/library/search", json=body).json()["moments"]
    spans = [{"start_seconds": at / 4, "end_seconds": at / 4 + 1} for at in range(len(confidences))]
    hits = [hit | span | {"confidence": each} for span, each in zip(spans, confidences, strict=True)]

    def fulfil(route):
        if "authorization" not in route.request.headers:
            route.continue_()
            return
        asked = route.request.post_data_json
        route.fulfill(
            json={"moments": hits[asked.get("offset", 0) :][: asked["top"]], "warnings": [], "curves": {}}
        )

    page.route("**/search", fulfil)


def card(page, name):
    return page.locator(".hit", has_text=name).first


def until(page, condition):
    return page.wait_for_function(f"() => {condition}").json_value()


def test_a_hit_plays_from_its_moment(page):
    page.goto("/")
    page.fill("#key", "wrong é")
    page.keyboard.press("Enter")
    expect(page.locator("#wrong-key")).to_have_text("That key is wrong.")
    unlock(page)
    hits = enumerate(search(page, "a cup of espresso"))
    place, hit = next((at, hit) for at, hit in hits if hit["video"] == "scenes.mp4" and hit["start_seconds"])
    chosen = page.locator(".hit").nth(place)
    chosen.click()
    assert until(page, "window.arrived") == pytest.approx(hit["start_seconds"], abs=0.01)
    until(page, f"video.currentTime > {hit['start_seconds'] + 0.1} && video.videoWidth")
    assert hit["video_id"] in page.evaluate("video.currentSrc")
    expect(chosen.locator("img")).not_to_have_js_property("naturalWidth", 0)
    assert page.get_attribute("#line", "d").count("L") > 90

    page.reload()
    expect(page.locator("#query")).to_have_value("a cup of espresso")
    assert until(page, "window.arrived") == pytest.approx(hit["start_seconds"], abs=0.01)
    box = page.locator("#timeline").bounding_box()
    page.mouse.click(box["x"] + box["width"] * 20 / 32, box["y"] + 9)
    page.keyboard.press("ArrowRight")
    until(page, "Math.abs(window.arrived - 21) < 0.1")
    page.click("#similar")
    expect(page.locator("#status")).to_contain_text("for this frame, at 0:2")
    expect(page.locator("#sought")).to_be_visible()
    expect(page.locator("#sought")).not_to_have_js_property("naturalWidth", 0)
    expect(page.locator(".hit .name").first).to_have_text("scenes.mp4")


def test_the_closest_hits_always_show_with_their_strength_in_words(page, server):
    answer_with(page, server, [0.48, 0.1])
    unlock(page, q="a dog")
    expect(page.locator("#status")).to_have_text("1 possible match for “a dog”")
    expect(page.locator(".match")).to_have_text(["Possible match", "Unlikely match"])
    answer_with(page, server, [0.1])
    search(page, "a unicorn")
    expect(page.locator("#status")).to_have_text("Nothing found for “a unicorn”")
    expect(page.locator(".match")).to_have_text(["Unlikely match"])
    answer_with(page, server, [0.9, 0.5, 0.1])
    search(page, "a cat")
    looks = page.locator(".match").evaluate_all("all => all.map((each) => getComputedStyle(each).color)")
    assert (len(set(looks)), "%" in page.inner_text("#results")) == (3, False)


def test_every_hit_can_be_reached_and_the_heading_keeps_up(page, server):
    answer_with(page, server, [0.9] * 2 + [0.3] * 28 + [0.1] * 25)
    unlock(page, q="a")
    expect(page.locator("#status")).to_have_text("At least 2 strong and 22 possible matches for “a”")
    for count in (48, 55):
        page.click("text=Show more")
        expect(page.locator(".hit")).to_have_count(count)
    expect(page.locator(".heading")).to_contain_text("2 strong and 28 possible matches for “a”Showing all 55")
    expect(page.locator("#more")).to_be_hidden()


def test_on_a_phone_a_new_search_opens_at_its_best_three(page, server):
    answer_with(page, server, [0.6] * 20)
    page.set_viewport_size(PHONE)
    unlock(page, q="a")
    page.fill("#query", "b")
    page.set_viewport_size(PHONE | {"height": 400})  # what a keyboard leaves
    page.evaluate("scrollTo(0, document.body.scrollHeight)")
    page.keyboard.press("Enter")
    expect(page.locator("#status")).to_contain_text("for “b”")
    settle(page)
    assert page.evaluate("scrollY") == 0
    page.set_viewport_size(PHONE)
    for at in range(3):
        expect(page.locator(".hit").nth(at)).to_be_in_viewport(ratio=1)
    page.click("#show-filters")
    expect(page.get_by_label("Until")).to_be_in_viewport()
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]


def test_filters_narrow_the_list_and_searches_and_tell_namesakes_apart(page, library_ids):
    unlock(page)
    page.get_by_label("Name").fill("SAME")
    page.keyboard.press("Enter")
    expect(page.locator(".hit .where")).to_have_text([re.compile("^Feb 4, 2001$"), re.compile("^trip/")])
    page.get_by_label("Folder").select_option("trip")
    expect(page.locator("#status")).to_have_text("1 video")
    assert {hit["video"] for hit in search(page, "a")} == {"trip/same.mp4"}
    page.click("#clear")
    page.get_by_label("Tag").select_option("who=a=b")
    page.reload()
    assert {hit["video_id"] for hit in search(page, "a")} == {ODD_ID}
    page.click("#home")
    expect(page.locator("#status")).to_have_text(f"{len(library_ids)} videos")
    page.get_by_label("Until").fill("2001-02-03")  # in Auckland, it was recorded on the next day
    expect(page.locator("#status")).to_have_text("No video passes the filters")
    page.get_by_label("Until").fill("2001-02-04")
    page.get_by_label("Recorded from").fill("2001-02-04")
    card(page, "same.mp4").click()
    until(page, "video.currentTime > 0.1")


def test_a_tags_key_may_hold_an_equals_sign(page):
    unlock(page)
    page.get_by_label("Tag").select_option(label="x=%3D=y")
    expect(page.locator("#status")).to_have_text("1 video")


def test_a_link_opens_its_moment_by_itself_or_says_why_not(page, server, library_ids):
    scenes = library_ids["scenes.mp4"]
    answer_with(page, server, [])
    unlock(page, q="a", v=scenes, at=21.5)
    assert until(page, "window.arrived") == pytest.approx(21.5, abs=0.01)
    for address, said in (
        (f"v={scenes}&at=99", "this video ends at 0:32"),
        ("v=removed&at=1", "not in the library"),
        (f"v={library_ids['gone.mp4']}", "moved, changed or deleted"),
        (f"v={library_ids['door']}", "no copy to play"),
        ("picture=elsewhere", "Choose the picture again"),
    ):
        page.goto(f"/?{address}")
        expect(page.locator("main")).to_contain_text(said)


def test_back_closes_the_player_and_returns_to_each_picture(page, pictures):
    unlock(page)
    for picture in pictures:
        page.set_input_files("#picture", picture)
        expect(page.locator("#status")).to_contain_text(f"the picture {picture['name']}")
        settle(page)
    for at in (0, 1):
        page.locator(".hit").nth(at).click()
    page.go_back()
    expect(page.locator("#player")).to_be_hidden()
    expect(page.locator("#status")).to_contain_text("the picture bars.png")
    expect(page.locator("#sought")).to_have_js_property("naturalWidth", 60)
    for step in (page.go_back, page.reload):
        step()
        expect(page.locator("#status")).to_contain_text("the picture red.png")
        expect(page.locator("#sought")).to_have_js_property("naturalWidth", 40)


def test_a_moment_is_copied_and_saved_whole_and_ac3_is_heard(page, library_ids):
    moment = {"v": library_ids["ac3.mp4"], "at": "0.4", "end": "2.4"}
    unlock(page, picture="mine", **moment)
    page.click("#play")
    until(page, "video.currentTime > 0.5 && video.webkitAudioDecodedByteCount")
    page.click("text=Copy link")
    expect(page.locator("#playing-note")).to_have_text("The link is copied.")
    link = urlsplit(page.evaluate("navigator.clipboard.readText()"))
    assert parse_qs(link.query) == {name: [value] for name, value in moment.items()}
    with page.expect_download() as saving:
        page.click("text=Save clip")
    assert saving.value.suggested_filename == "ac3 0.4-2.4 s.mp4"
    with av.open(saving.value.path()) as clip:
        assert ([frame.width for frame in clip.decode(video=0)], len(clip.streams.audio)) == ([1000] * 10, 1)


def test_by_keyboard_a_file_that_no_browser_plays_is_one_seekable_stream(page, library_ids):
    page.set_viewport_size(PHONE)
    unlock(page)
    for key in ["ArrowDown"] * (1 + sorted(library_ids).index("old.avi")) + ["Enter"]:
        page.keyboard.press(key)
    until(page, "video.currentTime > 0.1")
    assert page.evaluate("video.duration") == pytest.approx(20, abs=0.05)
    until(page, "video.buffered.length === 1 && video.buffered.end(0) > 19.9")  # five segments, and no gap
    for key in (" ", "End", "ArrowLeft"):
        page.keyboard.press(key)
    until(page, "Math.abs(window.arrived - 18.95) < 0.01")
    expect(page.locator("#clock")).to_have_text("0:18")
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    page.keyboard.press("Escape")
    expect(card(page, "old.avi")).to_be_focused()


@pytest.mark.parametrize(("name", "lost"), [("scenes.mp4", "**/file"), ("old.avi", "**/segment.ts*")])
def test_an_outage_is_called_one_and_play_works_after_it(page, name, lost):
    def go_offline(route):
        page.context.set_offline(True)
        route.abort()

    unlock(page)
    page.route(lost, go_offline)
    card(page, name).click()
    expect(page.locator("#screen-note")).to_have_text(
        "The server cannot be reached. Press Play to try again."
    )
    page.unroute(lost)
    page.context.set_offline(False)
    page.click("#play")
    until(page, "video.currentTime > 0.1")
    assert page.evaluate("video.currentSrc").endswith("/file") == (name == "scenes.mp4")


def test_a_double_click_plays_its_own_card(page):
    unlock(page)
    chosen = page.locator(".hit").nth(3)
    name = chosen.locator(".name").text_content()
    chosen.dblclick(delay=50)
    expect(page.locator("#playing-name")).to_have_text(name)
    expect(page.locator(".hit[aria-current=true] .name")).to_have_text(name)


def test_pasted_text_wins_over_the_picture_beside_it(page, pictures):
    data = base64.b64encode(pictures[0]["buffer"]).decode()
    unlock(page)
    page.focus("#query")
    assert page.evaluate(PASTE, ["a red car", data]), "the browser was kept from pasting"
    page.focus("#status")
    page.evaluate(PASTE, ["a red\ncar", data])
    expect(page.locator("#query")).to_have_value("a red car")
    page.evaluate(PASTE, ["", data])
    expect(page.locator("#status")).to_contain_text("the picture a.png")


def test_trouble_is_said_in_a_viewers_words_and_a_starting_server_is_waited_for(page):
    unlock(page)
    page.set_input_files("#picture", {"name": "a.png", "mimeType": "image/png", "buffer": b"no picture"})
    expect(page.locator("#advice")).to_have_text("That file is damaged, or of a kind that cannot be read.")
    page.route("**/search", lambda route: route.abort(), times=1)
    page.goto("/?q=a")
    expect(page.locator("#advice")).to_have_text("The server cannot be reached.")
    starting = {
        "status": 503,
        "headers": {"Retry-After": "0.1"},
        "json": {"error": {"message": "/health/ready"}},
    }
    page.route("**/search", lambda route: route.fulfill(**starting))
    page.click("text=Try again")
    expect(page.locator("#advice")).to_contain_text("The server is starting")
    page.unroute("**/search")
    expect(page.locator(".hit").first).to_be_visible()


def test_a_changed_key_brings_the_prompt_back(page):
    unlock(page)
    card(page, "scenes.mp4").click()
    page.evaluate("sessionStorage.setItem('rvit-key', 'the old one')")
    page.context.clear_cookies()
    page.reload()
    expect(page.locator("#wrong-key")).to_have_text("The key has changed.")
    page.fill("#key", KEY)
    page.keyboard.press("Enter")
    expect(page.locator("#playing-name")).to_have_text("scenes.mp4")


def test_videos_are_shut_once_the_tab_is_closed_or_locked(page, library_ids):
    def is_open():
        return page.context.request.get(f"/v1/library/videos/{library_ids['scenes.mp4']}/file").ok

    closed, other = page.context.new_page(), page.context.new_page()
    unlock(closed)
    assert is_open()
    closed.close()
    page.goto("/")
    until(page, f"fetch('v1/library/videos/{library_ids['scenes.mp4']}').then((reply) => !reply.ok)")
    assert not is_open()
    for tab in (other, page):
        unlock(tab)
    page.click("#lock")
    for tab in (other, page):
        expect(tab.locator("#unlock")).to_be_visible()
        assert (tab.evaluate("sessionStorage.length"), tab.locator(".hit").count()) == (0, 0)
    assert not is_open()


def test_html_in_a_query_and_a_name_stays_text(page):
    query = '"><img src=x onerror=alert(1)><script>alert(2)</script>&amp;'
    page.on("dialog", lambda dialog: pytest.fail(dialog.message))
    unlock(page, q=query, name=HTML_NAME, folder="", tag="")
    expect(page.locator("#status")).to_contain_text(f"“{query}”")
    card(page, HTML_NAME).click()
    expect(page.locator("#playing-name")).to_have_text(HTML_NAME)
    assert page.locator("img[src=x], main script, main b").count() == 0
    assert page.title().startswith(query)


def test_the_api_can_be_tried_offline_and_shows_its_request(page, pictures):
    page.goto("/docs#/library/search_library_by_picture")
    page.click("button.authorize")
    page.fill(".auth-container input", KEY)
    page.click(".auth-container .authorize")
    page.click(".btn-done")
    page.set_input_files("input[type=file]", pictures[0])
    page.click("button.execute")
    expect(page.locator(".curl-command")).to_contain_text("file=@red.png")
    expect(page.locator(".live-responses-table")).to_contain_text('"best_seconds"')


def test_the_main_path_in_firefox(server, tmp_path):
    def wait(script):
        return Wait(firefox, WAIT_SECONDS).until(lambda _: firefox.execute_script(f"return {script}"))

    def find(selector):
        return wait(f"document.querySelector({json.dumps(selector)})")

    if not (program := shutil.which("firefox-esr")):
        pytest.skip("needs the firefox-esr program")
    settings = {"headless": True, "gecko_log": str(tmp_path / "log"), "workspace": str(tmp_path)}
    firefox = Marionette(bin=program, port=0, prefs={"media.volume_scale": "0.0"}, **settings)
    try:
        firefox.start_session()
        firefox.navigate(f"{server.url}/?q=a+cat&name=scenes")
        find("#unlock:not([hidden]) #key").send_keys(KEY + Keys.ENTER)
        wait("document.querySelector('.hit img')?.naturalWidth")
        video = "document.querySelector('video')"
        for name, seconds in (("scenes", 32), ("old.avi", 20)):
            find("[name=name]").clear()
            find("[name=name]").send_keys(name + Keys.ENTER)
            find(f"main:not(.moving) [aria-busy=false] .hit[title^='{name}']").click()
            wait(f"{video}.played.length && {video}.videoWidth")
            assert wait(f"{video}.duration") == pytest.approx(seconds, abs=0.1)
            find("#timeline").send_keys(Keys.HOME + Keys.ARROW_UP)
            wait(f"!{video}.seeking && {video}.currentTime > 5.1")
            firefox.go_back()
            find("#player[hidden]")
    finally:
        firefox.cleanup()
