"""The chat page, in headless Chromium."""

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from servers import eventually, stepped

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
REPLY = "<img src=q>🙂"

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic", "--no-proxy-server"]
        flags.append("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=flags)


@pytest.fixture
def page(browser):
    with browser.new_page() as page:
        page.urls, errors = [], []
        page.on("request", lambda request: page.urls.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        yield page
        assert not errors


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def test_a_reply_streams_stops_and_stays_text(page, scripted):
    with stepped(scripted) as server:
        page.goto(server.url)
        expect(page.locator("#model")).to_have_text("model")
        send(page, "<hr>")
        expect(page.get_by_role("button", name="Stop")).to_be_visible()
        server.stepper.reach(5)
        expect(page.locator(".assistant")).to_have_text("<img")
        page.get_by_role("button", name="Stop").click()
        expect(page.get_by_role("button", name="Send")).to_be_visible()
        eventually(lambda: server.metric("sequences_finished_total", "cancelled"))
        server.stepper.let_go()

        send(page, "x" * 20)  # with the first turn, too much for this model's context
        expect(page.get_by_role("alert")).to_contain_text("too many for a context of 48")
        expect(page.get_by_label("Message")).to_have_value("x" * 20)
        expect(page.locator("#log > div")).to_have_text(["<hr>", "<img"])

        page.get_by_role("button", name="New chat").click()
        send(page, "<hr>")
        expect(page.locator("#usage")).to_have_text("23 in (22 cached), 16 out")
        expect(page.locator("#log > div")).to_have_text(["<hr>", REPLY])
        assert page.locator("#log img, #log hr").count() == 0
        assert float(page.locator("#rate").text_content()) > 0
        assert all(url.startswith(server.url) for url in page.urls)


def test_the_strips_show_each_layers_work_once_the_key_is_given(page, tiny_packed):
    with stepped(tiny_packed, api_key="secret") as server:
        page.goto(server.url)
        page.get_by_label("API key").fill("secret")
        page.keyboard.press("Enter")
        expect(page.locator("#layers li")).to_have_count(2)
        send(page, "Hi")
        expect(page.locator(".assistant")).to_be_attached()
        eventually(lambda: page.wait_for_timeout(20) or server.stepper.batches)
        server.service.batcher.engine.activity.layers += [[60, 30, 10], [0, 50, 50]]
        expect(page.locator("#legend output")).to_have_text(["30%", "40%", "30%"])
        strip = page.locator("#layers li").first
        expect(strip).to_have_attribute("title", re.compile("gpu 60%, cpu 30%, skipped 10%"))
        expect(strip.locator(".gpu")).to_have_css("flex-grow", "60")
        page.get_by_role("button", name="Stop").click()
