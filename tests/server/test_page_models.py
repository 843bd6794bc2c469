"""The chat page's picker, in headless Chromium, before a real server with several tiny models."""

import json
import re
import shutil
from urllib.parse import urlencode

import pytest
from browsers import OUTSIDE_320, STORE, STORED_BY_RELEASE, box, button, chromium, said, send, visit
from commands import edit_json, save_scripted
from playwright.sync_api import expect
from servers import process

import hotcold

ODD = """org/<img src=x onerror="window.ran=1">  it's &model=a#?+%""" + "w" * 120
NARROW_SAYS = "<img src=q>🙂"


def prepare(source):
    return hotcold.prepare(source, source.with_suffix(".hotcold"), quiet=True)


@pytest.fixture(scope="module")
def files(tmp_path_factory, scripted, mixture):
    """By name. `narrow` has a context of 48 tokens. One test has `unused`, one `fragile`."""
    folder = tmp_path_factory.mktemp("models")
    wide = save_scripted(folder / "wide", "\nOK!<|im_end|>")
    edit_json(wide / "config.json", max_position_embeddings=256)
    edit_json(wide / "generation_config.json", do_sample=True, temperature=0.3)
    base = save_scripted(folder / "base", "tuvwxyz<|im_end|>")
    (base / "chat_template.jinja").unlink()
    files = {"wide": prepare(wide), "narrow": scripted, "base": prepare(base), "mixture": mixture}
    for number, name in enumerate(["unused", "fragile", "org/wide", ODD]):
        files[name] = shutil.copyfile(files["wide"], folder / f"{number}.hotcold")
    return files


@pytest.fixture(scope="module")
def server(files):
    with process(*files.values(), *(f"--alias={name}" for name in files)) as server:
        yield server


@pytest.fixture(scope="module")
def tab(server):
    with chromium() as browser:
        page = browser.new_context(viewport={"width": 800, "height": 500}).new_page()
        page.posts, page.errors = [], []  # the bodies that were sent to a model, and exceptions

        def note(request):
            if request.method == "POST" and not request.url.endswith("/markdown"):
                page.posts.append(request.post_data_json)

        page.on("request", note)
        page.on("pageerror", lambda error: page.errors.append(error))
        yield page


@pytest.fixture
def page(tab, server):
    visit(tab, server)
    yield tab
    tab.unroute_all(behavior="ignoreErrors")
    tab.evaluate("localStorage.clear(); sessionStorage.clear()")
    errors, tab.errors, tab.posts = tab.errors, [], []
    assert not errors


def picker(page):
    return page.get_by_role("combobox", name="Model")


def ask(page, model, question):
    """Returns the request for the reply."""
    picker(page).select_option(model)
    count = page.locator("article").count()
    send(page, question)
    expect(page.locator("article")).to_have_count(count + 1)
    expect(button(page, "Send")).to_be_visible()
    return [body for body in page.posts if body.get("stream")][-1]


def authors(page):
    return page.locator(".author")


def reopen(page, title):
    button(page, "Chats").click()
    button(page, title).click()


def is_loaded(server, name):
    return server.json(f"/activity?{urlencode({'model': name})}")["loaded"]


def test_picking_loads_nothing_and_a_reply_keeps_the_model_that_it_waits_for(page, server, files):
    labels = [*list(files)[:-1], ODD.removeprefix("org/")]  # "org/wide" needs its owner
    assert picker(page).locator("option").all_text_contents() == labels
    picker(page).select_option("mixture")
    picker(page).press("ArrowDown")
    with page.expect_response("**/activity?model=unused"):
        page.reload()
    expect(picker(page)).to_have_value("unused")
    assert not page.posts and not is_loaded(server, "unused")

    held = []
    page.route("**/completions", lambda route: held.append(route))
    with page.expect_request("**/completions"):
        send(page, "Hi")
    picker(page).select_option("base")
    expect(page.get_by_role("alert")).to_contain_text("no chat template")
    expect(page.locator("#waiting")).to_have_text("Loading unused…")
    server.json("/tokenize", {"model": "unused", "content": "This loads it."})
    expect(page.locator("#waiting")).to_be_hidden()  # though the reply has not begun
    held[0].continue_()
    expect(said(page)).to_have_text(["Hi", "OK!"])
    expect(authors(page)).to_have_text(["unused"])
    expect(picker(page)).to_have_value("base")


def test_a_chat_returns_to_the_model_that_it_last_used(page, server):
    ask(page, "narrow", "A")
    picker(page).select_option("base")
    page.reload()
    expect(picker(page)).to_have_value("base")
    button(page, "New chat").click()
    expect(picker(page)).to_have_value("base")
    ask(page, ODD, "B")
    reopen(page, "A")
    expect(picker(page)).to_have_value("narrow")
    expect(authors(page)).to_have_text(["narrow"])
    page.evaluate("sessionStorage.clear()")
    visit(page, server)  # as a new tab, which opens the latest chat
    expect(picker(page)).to_have_value(ODD)

    page.evaluate("""for (const [key, text] of Object.entries(localStorage)) {
        localStorage[key] = text.replace('"narrow"', '"gone"');
    }""")
    reopen(page, "A")
    expect(picker(page)).to_have_value("wide")
    send(page, "C")
    expect(authors(page)).to_have_text(["gone", "wide"])


def test_the_context_follows_a_switch_in_mid_chat(page):
    ask(page, "wide", "A")
    ask(page, "wide", "B")
    assert ask(page, "narrow", "C")["messages"] == [{"role": "user", "content": "C"}]
    expect(page.locator("#dropped + article .assistant")).to_have_text(NARROW_SAYS)
    seen = [message["content"] for message in ask(page, "wide", "D")["messages"]]
    assert seen == ["A", "OK!", "B", "OK!", "C", NARROW_SAYS, "D"]
    expect(page.locator("#dropped")).to_have_count(0)

    picker(page).select_option("narrow")
    button(page, "Regenerate").click()
    expect(authors(page)).to_have_text(["wide", "wide", "narrow", "narrow"])
    expect(page.locator("#dropped + article .user")).to_have_text("D")


def test_the_mode_and_the_defaults_follow_the_model_but_the_users_settings_stay(page):
    assert ask(page, "wide", "A")["temperature"] == 0.3
    expect(page.locator("#degrees")).to_have_text("0.3")
    request = ask(page, "base", "t")
    assert (request["prompt"], request["temperature"]) == ("t", 0.8)
    expect(said(page).last).to_have_text("uvwxyz")
    expect(page.locator("#degrees")).to_have_text("0.8")

    button(page, "Settings").click()
    page.get_by_label("System message").fill("Be brief.")
    page.get_by_label("Temperature").first.fill("0.25")
    page.keyboard.press("Escape")
    request = ask(page, "wide", "B")
    assert (request["messages"][0]["content"], request["temperature"]) == ("Be brief.", 0.25)
    expect(page.locator("#notice")).to_be_hidden()


def test_a_message_goes_to_a_model_whose_description_is_still_on_its_way(page):
    page.route("**/activity?model=base", lambda route: None, times=1)
    assert ask(page, "base", "t")["prompt"] == "t"


def test_the_strips_follow_the_picked_model_from_its_first_token(page, server):
    def shorten(route):
        route.continue_(post_data=route.request.post_data_json | {"max_tokens": 2})

    expect(page.locator("#layers li")).to_have_count(1)
    page.route("**/completions", shorten)
    assert not is_loaded(server, "mixture")
    ask(page, "mixture", "Hi")
    picks = server.json("/activity?model=mixture")["experts"]["picks"]
    used = sum(count > 0 for layer in picks for count in layer)
    expect(page.locator("#used")).to_have_text(f"{used} of 36")
    expect(page.locator("#layers li")).to_have_count(3)
    expect(page.locator("#cpu")).to_have_text(re.compile(r"\d+%"))

    picker(page).select_option("narrow")
    expect(page.locator("#layers li")).to_have_count(1)
    expect(page.locator("#cpu")).to_have_text("–")
    expect(page.locator("#experts")).to_be_hidden()


def test_a_failed_load_shows_its_error_and_loses_nothing(page, server, files):
    ask(page, "wide", "A")
    files["fragile"].write_bytes(b"damaged")
    status, error = server.refusal("/tokenize", {"model": "fragile", "content": "A"})
    assert status == 503
    picker(page).select_option("fragile")
    button(page, "Regenerate").click()
    expect(page.get_by_role("alert")).to_contain_text(f"The chat is unchanged: {error}")
    ask(page, "fragile", "B")
    expect(page.locator("#waiting")).to_be_hidden()
    page.reload()
    expect(page.locator(".ending")).to_have_text(["", error])
    expect(authors(page)).to_have_text(["wide", ""])

    picker(page).select_option("wide")
    button(page, "Retry").click()
    expect(said(page)).to_have_text(["A", "OK!", "B", "OK!"])


def test_a_server_with_only_embedding_models_is_explained(page):
    page.route("**/activity?*", lambda route: route.fulfill(json={"models": [], "model": None}))
    page.reload()
    expect(page.get_by_role("alert")).to_have_text("This server has no model to chat with.")
    expect(page.locator("#picker")).to_be_hidden()


def test_chats_of_the_release_name_no_model_and_go_on_with_the_picked_one(page):
    recorded = json.loads(STORED_BY_RELEASE.read_text())
    page.evaluate(STORE, recorded)
    page.reload()
    expect(page.locator(".assistant")).to_have_text(["Hallo", "", "Begun", "Half"])
    expect(page.locator(".author:visible")).to_have_count(0)
    picker(page).select_option(ODD)
    expect(box(page)).to_have_value("A draft\nof two lines")
    request = ask(page, ODD, "Next")
    assert (request["messages"][0]["content"], request["temperature"]) == ("Be brief.", 0.25)
    page.reload()
    expect(authors(page)).to_have_text(["", "", "", "", ODD])
    assert recorded["local"].items() <= page.evaluate("({...localStorage})").items()


def test_any_name_stays_text_and_fits_a_phone(page):
    assert ask(page, ODD, "Hi")["model"] == ODD
    assert authors(page).text_content() == ODD
    assert page.locator("img").count() == 0 and page.evaluate("window.ran") is None
    wide = page.viewport_size
    page.set_viewport_size({"width": 320, "height": 568})
    expect(picker(page)).to_be_visible()
    outside = page.evaluate(OUTSIDE_320)
    page.set_viewport_size(wide)
    assert outside == []
