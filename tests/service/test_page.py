"""The page, in real Chromium."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.service.running import HTML_NAME, KEY, MAX_WAIT_SECONDS

pytestmark = pytest.mark.slow

QUIET = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
QUIET += ["--disable-component-update", "--disable-sync", "--mute-audio"]
# Where the player is when a seek ends, before it plays on.
NOTE_SEEKS = """
document.addEventListener("seeking", ({target}) => (window.sought = target.currentTime), true);
document.addEventListener("seeked", () => (window.arrived = window.sought), true);
"""


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs the chromium program")
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=chromium, args=QUIET) as opened,
    ):
        expect.set_options(timeout=MAX_WAIT_SECONDS * 1000 // 3)
        yield opened


@pytest.fixture
def page(browser):
    """It fails the test on a script's error, and on a request to any other machine."""
    with browser.new_context() as context:
        opened, faults = context.new_page(), []
        opened.set_default_timeout(MAX_WAIT_SECONDS * 1000 // 3)
        opened.add_init_script(NOTE_SEEKS)
        opened.on("pageerror", lambda error: faults.append(error))
        opened.on("request", lambda request: "//127.0.0.1:" in request.url or faults.append(request.url))
        yield opened
    assert faults == []


def unlock(page, url):
    page.goto(url)
    page.fill("#key", KEY)
    page.keyboard.press("Enter")
    expect(page.locator("#results")).to_have_attribute("aria-busy", "false")


def search(page, text):
    """Returns the service's hits. A tiny model's are weak, which the page shows only when asked."""
    page.fill("#query", text)
    with page.expect_response("**/search") as reply:
        page.keyboard.press("Enter")
    expect(page.locator("#results")).to_have_attribute("aria-busy", "false")
    if "weak" in page.text_content("#more"):
        page.click("#more")
    return reply.value.json()["moments"]


def until(page, condition):
    return page.wait_for_function(f"() => {condition}").json_value()


def test_a_hit_plays_from_its_moment(page, server):
    page.goto(server.url)
    page.fill("#key", "wrong é")
    page.keyboard.press("Enter")
    expect(page.locator("#wrong-key")).to_have_text("That key is wrong.")
    unlock(page, server.url)
    hits = search(page, "a cup of espresso")
    place, hit = next(
        (at, hit)
        for at, hit in enumerate(hits)
        if hit["video"].endswith("scenes.mp4") and hit["start_seconds"]
    )
    card = page.locator(".hit").nth(place)
    card.click()
    assert until(page, "window.arrived") == pytest.approx(hit["start_seconds"], abs=0.01)
    until(page, f"video.currentTime > {hit['start_seconds'] + 0.1} && video.videoWidth")
    assert hit["video_id"] in page.evaluate("video.currentSrc")
    expect(card.locator("img")).not_to_have_js_property("naturalWidth", 0)
    assert page.get_attribute("#line", "d").count("L") > 90

    page.reload()
    expect(page.locator("#query")).to_have_value("a cup of espresso")
    assert until(page, "window.arrived") == pytest.approx(hit["start_seconds"], abs=0.01)
    box = page.locator("#timeline").bounding_box()
    page.mouse.click(box["x"] + box["width"] * 20 / 32, box["y"] + 9)
    page.keyboard.press("ArrowRight")
    until(page, "Math.abs(window.arrived - 21) < 0.1")
    page.click("#similar")
    expect(page.locator("#status")).to_contain_text("for that frame")
    expect(page.locator(".hit .name").first).to_have_text("scenes.mp4")
    page.go_back()
    expect(page.locator("#query")).to_have_value("a cup of espresso")


def test_html_in_a_query_and_a_name_stays_text(page, server):
    query = '"><img src=x onerror=alert(1)><script>alert(2)</script>&amp;'
    page.on("dialog", lambda dialog: pytest.fail(dialog.message))
    unlock(page, server.url)
    page.locator(".hit", has_text=HTML_NAME).click()
    expect(page.locator("#playing-name")).to_have_text(HTML_NAME)
    assert page.locator("img[src=x], main script, main b").count() == 0
    page.route(
        "**/search", lambda route: route.continue_(post_data=route.request.post_data_json | {"top": 99})
    )
    assert any(hit["video"].endswith(HTML_NAME) for hit in search(page, query))
    expect(page.locator("#status")).to_contain_text(f"“{query}”")
    expect(page.locator(".hit .name", has_text=HTML_NAME).first).to_have_text(HTML_NAME)
    assert page.locator("img[src=x], main script, main b").count() == 0
    assert page.title().startswith(query)


def test_on_a_phone_by_keyboard_a_file_that_no_browser_plays_comes_as_a_clip(page, server, library_ids):
    page.set_viewport_size({"width": 360, "height": 700})
    unlock(page, server.url)
    for key in ["ArrowDown"] * (1 + list(library_ids).index("old.avi")) + ["Enter"]:
        page.keyboard.press(key)
    until(page, "video.currentSrc.startsWith('blob:') && video.currentTime > 0.1")
    for key in (" ", "End", "ArrowLeft"):
        page.keyboard.press(key)
    expect(page.locator("#clock")).to_have_text("0:18")
    until(page, "video.readyState > 1 && Math.abs(video.duration - 1.05) < 0.1")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.keyboard.press("Escape")
    expect(page.locator(".hit", has_text="old.avi")).to_be_focused()
    page.locator(".hit", has_text="File is missing").click()
    expect(page.locator("#screen-note")).to_contain_text("moved, changed or deleted")


def test_loading_nothing_found_and_errors_are_said(page, server):
    unlock(page, server.url)
    (weak,) = server.request("POST", "/v1/library/search", json={"query": "a", "top": 1}).json()["moments"]
    held = []
    page.route("**/search", lambda route: held.append(route))
    with page.expect_request("**/search"):
        page.goto(f"{server.url}/?q=a+unicorn")
    expect(page.locator("#status")).to_have_text("Searching for “a unicorn”…")
    held.pop().abort()
    expect(page.locator("#advice")).to_have_text("The server cannot be reached.")
    page.route(
        "**/search",
        lambda route: route.fulfill(
            json={"moments": [weak | {"confidence": 0.499}], "warnings": [], "curves": {}}
        ),
    )
    page.click("text=Try again")
    expect(page.locator("#status")).to_have_text("Nothing found for “a unicorn”")
    expect(page.locator(".hit")).to_have_count(0)
    page.click("text=Show 1 weak match")
    expect(page.locator(".hit")).to_contain_text("49% weak")
    page.set_input_files("#picture", {"name": "a.png", "mimeType": "image/png", "buffer": b"no picture"})
    expect(page.locator("#advice")).to_contain_text("a.png: ")


def test_the_api_can_be_tried_offline(page, server):
    page.goto(f"{server.url}/docs")
    page.fill("#key", KEY)
    route = page.locator("details", has=page.get_by_text("/v1/embeddings", exact=True))
    route.locator("summary").click()
    route.locator("[name=input]").fill("a cat")
    route.locator("button").click()
    expect(route.locator("pre")).to_contain_text('"embedding": [')
