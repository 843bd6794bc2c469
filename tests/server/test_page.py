"""The chat page, in headless Chromium."""

import json
import re

import pytest
from browsers import (
    OUTSIDE_320,
    begin,
    box,
    button,
    chromium,
    exchange,
    puppeted,
    said,
    send,
    visit,
)
from consoles import interrupt
from playwright.sync_api import expect
from servers import eventually, process, stepped

import hotcold
from hotcold.server.refusal import Refusal

MARKDOWN = """Steps:

1. one
2. **two**

| a | b |
|--:|---|
| 1 | 2 |

```python
if a < b:
    print("🙂")
```

See [the notes][1].

More.

[1]: https://site.example/notes
"""
HOSTILE = """<script>window.ran = 1</script><img src=//site.example/a onerror="window.ran = 1">

![picture](https://site.example/b) [link](javascript:window.ran=1) [data](data:text/html,a)

<link rel=stylesheet href=//site.example/c><meta http-equiv=refresh content="0; //site.example">
"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def shared(tiny_packed):
    with puppeted(tiny_packed) as server:
        yield server


@pytest.fixture(scope="module")
def tab(browser):
    """One for all tests, since a new one takes a second."""
    page = browser.new_context(permissions=["clipboard-read", "clipboard-write"]).new_page()
    page.urls, page.errors = [], []
    page.on("request", lambda request: page.urls.append(request.url))
    page.on("pageerror", lambda error: page.errors.append(error))
    return page


@pytest.fixture
def page(tab, shared):
    tab.set_viewport_size({"width": 1000, "height": 700})
    yield tab
    tab.unroute_all(behavior="ignoreErrors")
    tab.keyboard.press("Escape")
    tab.evaluate("localStorage.clear(); sessionStorage.clear()")
    if tab.url != f"{shared.url}/":
        tab.goto("about:blank")  # or it would keep calling a port that another test may take
    errors, tab.errors = tab.errors, []
    assert not errors
    assert all(url.startswith("http://127.0.0.1:") for url in tab.urls)


@pytest.fixture
def puppet(page, shared):
    visit(page, shared)
    yield shared.puppet
    assert shared.puppet.idle  # nothing was sent twice


def test_the_engines_reply_streams_stops_and_stays_text(page, scripted):
    with stepped(scripted) as server:
        visit(page, server)
        send(page, "<hr>")
        server.stepper.reach(5)
        expect(page.locator(".assistant")).to_have_text("<img")
        button(page, "Stop").click()
        eventually(lambda: server.metric("sequences_finished_total", "cancelled"))
        server.stepper.let_go()
        button(page, "Regenerate").click()
        expect(page.locator("#usage")).to_have_text("23 in (22 cached), 16 out")
        expect(page.locator(".user, .assistant")).to_have_text(["<hr>", "<img src=q>🙂"])
        assert page.locator("#log img, #log hr").count() == 0
        assert float(page.locator("#rate").text_content()) > 0


def test_markdown_is_rendered_as_it_comes_and_can_be_copied(page, puppet):
    send(page, "Hi")
    puppet.listen()
    head, tail = MARKDOWN.split("print")
    puppet.say(head)
    expect(page.locator("pre")).to_have_text("if a < b:")
    with page.expect_request("**/markdown") as rendering:
        puppet.say("print" + tail)
    assert rendering.value.post_data_json["text"].startswith("| a")  # what is settled stays here
    puppet.say("", "stop")
    expect(page.get_by_role("link")).to_have_attribute("href", "https://site.example/notes")
    expect(page.locator(".assistant ol li")).to_have_text(["one", "two"])
    expect(page.locator(".code")).to_have_attribute("data-language", "python")
    expect(page.locator("td").first).to_have_css("text-align", re.compile("right"))
    for name, text in (("Copy", 'if a < b:\n    print("🙂")\n'), ("Copy reply", MARKDOWN)):
        button(page, name).click()
        expect(button(page, name)).to_have_count(0)  # it says "Copied"
        assert page.evaluate("navigator.clipboard.readText()") == text


def test_a_reply_runs_no_script_and_loads_nothing(page, puppet):
    exchange(page, puppet, "Hi", HOSTILE)
    expect(page.get_by_role("link")).to_have_text(["picture"])
    expect(page.locator(".assistant")).to_contain_text("<script>window.ran = 1</script><img")
    tags = page.locator(".assistant *").evaluate_all("all => all.map((one) => one.tagName)")
    assert set(tags) == {"P", "A"} and page.evaluate("window.ran") is None


def test_chats_drafts_and_settings_survive_a_reload_and_a_new_chat(page, puppet):
    button(page, "Settings").click()
    page.get_by_label("System message").fill("Be brief.")
    page.get_by_label("Temperature").first.fill("0.25")
    page.keyboard.press("Escape")
    assert exchange(page, puppet, "First", "*One*").startswith("system\nBe brief.\nuser\nFirst")
    assert puppet.choice.request.sampling.temperature == 0.25
    height = box(page).bounding_box()["height"]
    box(page).fill("a\ndraft\nof four\nlines")
    assert box(page).bounding_box()["height"] > 2 * height

    page.reload()
    expect(page.locator(".assistant em")).to_have_text("One")
    expect(box(page)).to_have_value("a\ndraft\nof four\nlines")
    button(page, "New chat").click()
    assert exchange(page, puppet, "Second", "Two") == "system\nBe brief.\nuser\nSecond\nassistant\n"
    button(page, "Chats").click()
    expect(page.locator("#saved .title")).to_have_text(["Second", "First"])
    page.once("dialog", lambda dialog: dialog.accept())
    button(page, "Delete").first.click()
    expect(page.locator("#saved .title")).to_have_text(["First"])
    button(page, "First").click()
    expect(page.locator(".user, .assistant")).to_have_text(["First", "One"])
    expect(box(page)).to_have_value("a\ndraft\nof four\nlines")

    button(page, "Regenerate").click()
    assert "One" not in puppet.listen()
    puppet.say("Half")
    expect(page.locator(".assistant")).to_have_text("Half")
    page.reload()
    expect(page.locator(".assistant, .ending")).to_have_text(["Half", "The reply was cut off."])


def test_a_server_that_stops_mid_reply_is_reported_until_it_is_back(page, tiny_packed):
    with puppeted(tiny_packed) as server:
        visit(page, server)
        send(page, "Hi")
        server.puppet.listen()
        server.puppet.say("Half")
        expect(page.locator(".assistant")).to_have_text("Half")
    expect(page.get_by_role("alert")).to_have_text("The server is not answering.")
    expect(page.locator(".assistant, .ending")).to_have_text(["Half", "The reply was cut off."])
    with puppeted(tiny_packed, port=server.port) as server:
        expect(page.locator("#notice")).to_be_hidden()
        button(page, "Retry").click()
        assert server.puppet.answer("Whole") == "user\nHi\nassistant\n"
        expect(page.locator(".assistant, .ending")).to_have_text(["Whole", ""])


def test_old_turns_are_dropped_with_a_note_when_the_context_is_full(page, puppet):
    exchange(page, puppet, "1" * 1000, "One")
    exchange(page, puppet, "2" * 100, "Two")
    send(page, "3" * 3000)  # it can never fit, and costs no other message
    expect(page.locator(".ending").last).to_contain_text("too many for a context of 2048")
    prompt = exchange(page, puppet, "hi", "4" * 1000)
    assert "111" in prompt and "333" not in prompt
    expect(page.locator("#dropped")).to_have_count(0)

    prompt = exchange(page, puppet, "hi again", "Five")
    assert "111" not in prompt and "444" in prompt
    expect(page.locator("#dropped + article .user")).to_have_text("2" * 100)
    exchange(page, puppet, "6" * 600, "Six")
    assert "444" not in exchange(page, puppet, "more", "Seven")  # it would leave little room


def test_the_page_follows_a_server_through_ctrl_c_and_a_new_start(page, tiny_packed):
    with process(tiny_packed, "--alias", "before") as server:
        visit(page, server)
        interrupt(server.child)
        assert server.child.wait() in (0, 130)
    expect(page.get_by_role("alert")).to_have_text("The server is not answering.")
    with puppeted(tiny_packed, port=server.port, alias="after") as server:
        expect(page.locator("#model")).to_have_text("after")
        expect(page.locator("#picker")).to_be_hidden()  # there is nothing to choose
        expect(page.locator("#notice")).to_be_hidden()
        begin(page, server.puppet, "Hi", "Half")
        expect(page.locator(".author")).to_have_text("after")
        server.puppet.fail(Refusal("the server is shutting down", status=503))
        expect(page.locator(".ending")).to_contain_text("shutting down")
    with puppeted(tiny_packed, port=server.port, alias="again"):
        expect(page.locator("#model")).to_have_text("again")


def refuse(route):
    route.fulfill(status=429, json={"error": {"message": "the server is full"}})


def test_an_answer_stays_until_the_one_that_replaces_it_begins(page, puppet):
    exchange(page, puppet, "Hi", "Old")
    for failure, notice in ((refuse, "the server is full"), (lambda r: r.abort(), "not answering")):
        page.route(re.compile("completions|activity"), failure)
        button(page, "Regenerate").click()
        expect(page.get_by_role("alert")).to_contain_text(notice)
        expect(button(page, "Regenerate")).to_be_visible()
        expect(said(page)).to_have_text(["Hi", "Old"])
        page.unroute_all()
    for end in (button(page, "Stop").click, lambda: puppet.say("", "stop"), page.reload):
        button(page, "Regenerate").click()
        assert puppet.listen() == "user\nHi\nassistant\n"
        puppet.say("")  # an event without text is no beginning
        end()
        expect(button(page, "Regenerate")).to_be_visible()
        expect(said(page)).to_have_text(["Hi", "Old"])
    for answer in ("New", "Newer"):
        button(page, "Regenerate").click()
        puppet.answer(answer)
        expect(said(page)).to_have_text(["Hi", answer])
    assert not re.search("Old|New[^e]", page.evaluate("JSON.stringify(localStorage)"))


def test_an_edit_changes_nothing_until_its_reply_begins(page, puppet):
    whole = ["A", "One", "B", "Two", "C", "Three"]
    for question, answer in zip(whole[::2], whole[1::2], strict=True):
        exchange(page, puppet, question, answer)
    box(page).fill("Draft")
    button(page, "Edit message").click()
    expect(said(page)).to_have_text(whole)
    button(page, "Cancel edit").click()
    expect(box(page)).to_have_value("Draft")

    button(page, "Edit from here").last.click()
    expect(box(page)).to_have_value("B")
    page.route("**/completions", refuse, times=1)
    send(page, "Better")
    expect(page.get_by_role("alert")).to_have_text("The chat is unchanged: the server is full")
    page.reload()
    expect(box(page)).to_have_value("Better")
    box(page).press("Enter")
    assert puppet.listen() == "user\nA\nassistant\nOne\nuser\nBetter\nassistant\n"
    expect(said(page)).to_have_text(whole)
    puppet.say("New")
    expect(said(page)).to_have_text(["A", "One", "Better", "New"])
    expect(box(page)).to_have_value("Draft")


def test_an_edit_before_the_dropped_turns_is_sent_with_what_fits_before_it(page, puppet):
    exchange(page, puppet, "Early", "One")
    exchange(page, puppet, "2" * 1600, "Two")
    assert exchange(page, puppet, "Late", "Three") == "user\nLate\nassistant\n"
    expect(page.locator("#dropped + article .user")).to_have_text("Late")
    button(page, "Edit from here").last.click()
    prompt = exchange(page, puppet, "Short", "Four")
    assert prompt == "user\nEarly\nassistant\nOne\nuser\nShort\nassistant\n"
    expect(page.locator("#dropped")).to_have_count(0)


def test_a_stopped_reply_is_counted_in_the_panel_and_towards_the_context(page, puppet, shared):
    begin(page, puppet, "Hi", "4" * 1600)
    button(page, "Stop").click()
    written = len(shared.json("/tokenize", {"content": "4" * 1600})["tokens"])
    expect(page.locator("#usage")).to_have_text(f"{len(puppet.choice.prompt)} in, {written} out")
    assert "444" not in exchange(page, puppet, "More", "Two")  # it would leave little room


def test_a_system_message_that_leaves_no_room_is_named(page, puppet):
    exchange(page, puppet, "Hi", "One")
    cases = [
        ("5" * 3000, "the system message is longer than the model's context of 2048 tokens."),
        ("5" * 2040, "The system message, under Settings, takes 2040 tokens."),
    ]
    for system, explanation in cases:
        button(page, "Settings").click()
        page.get_by_label("System message").fill(system)
        page.keyboard.press("Escape")
        send(page, "More")
        expect(page.locator(".ending").last).to_contain_text(explanation)
    expect(page.locator("#dropped")).to_have_count(0)


def test_the_keyboard_never_loses_the_focus(page, puppet):
    box(page).fill("Hi")
    for name in ("Send", "Regenerate"):
        button(page, name).press("Enter")
        puppet.answer(name)
        expect(said(page)).to_have_text(["Hi", name])
        expect(box(page)).to_be_focused()
    button(page, "New chat").press("Enter")
    page.keyboard.type("Draft")
    button(page, "Chats").press("Enter")
    page.once("dialog", lambda dialog: dialog.accept())
    button(page, "Delete").first.press("Enter")
    expect(page.locator("#saved .title")).to_have_text(["Hi"])
    expect(button(page, "Delete")).to_be_focused()


def test_nothing_overflows_at_a_width_of_320(page, puppet):
    exchange(page, puppet, "y" * 200, f"{MARKDOWN}\n{'x' * 200}")
    expect(page.locator("pre")).to_be_visible()
    page.set_viewport_size({"width": 320, "height": 568})
    expect(page.locator("aside")).to_be_hidden()
    for name in ("Activity", "Edit message", "Chats", "Settings"):
        button(page, name).click()
        assert page.evaluate(OUTSIDE_320) == []
    page.set_viewport_size({"width": 320, "height": 300})  # with a phone's keyboard
    assert page.evaluate(OUTSIDE_320) == []


def test_a_message_survives_a_stop_before_the_first_token(page, puppet):
    send(page, "Sent")
    puppet.listen()
    box(page).fill("More")
    button(page, "Stop").click()
    expect(page.locator(".user, .ending")).to_have_text(["Sent", "Stopped."])
    expect(box(page)).to_have_value("More")
    assert exchange(page, puppet, "More", "Both") == "user\nSent\n\nMore\nassistant\n"
    button(page, "Edit message").click()
    expect(box(page)).to_have_value("More")
    assert exchange(page, puppet, "Less", "Again") == "user\nSent\n\nLess\nassistant\n"
    expect(page.locator(".user")).to_have_text(["Sent", "Less"])


def test_a_double_click_is_one_action_and_stop_needs_no_server(page, puppet):
    box(page).fill("Hi")
    button(page, "Send").dblclick()
    puppet.listen()
    puppet.say("Still going")
    expect(page.locator(".assistant")).to_have_text("Still going")
    box(page).fill("Draft")
    button(page, "Stop").dblclick()
    expect(page.locator(".user, .ending")).to_have_text(["Hi", "Stopped."])
    eventually(lambda: puppet.choice in puppet.cancelled)

    page.route("**/*", lambda route: None)  # no request is ever answered
    button(page, "Send").click()
    button(page, "Stop").click()
    expect(button(page, "Send")).to_be_visible()
    expect(page.locator(".user")).to_have_text(["Hi", "Draft"])
    page.context.set_offline(True)  # or the held requests would go out in the end
    page.unroute_all(behavior="ignoreErrors")
    page.context.set_offline(False)


def test_a_wrong_api_key_gets_feedback_and_the_focus(page, tiny_packed):
    with puppeted(tiny_packed, api_key="secret") as server:
        page.goto(server.url)
        expect(page.get_by_role("alert")).to_have_text("This server needs an API key.")
        page.get_by_label("API key").fill("sécret 🙂")
        button(page, "Use key").click()
        expect(page.get_by_role("alert")).to_have_text("That API key is wrong.")
        expect(page.get_by_label("API key")).to_be_focused()
        page.keyboard.type("secret\n")
        expect(box(page)).to_be_focused()
        page.reload()
        exchange(page, server.puppet, "Hi", "*Hello*")
        expect(page.locator(".assistant em")).to_be_visible()


def test_a_selection_stays_while_the_reply_grows(page, puppet):
    send(page, "Hi")
    puppet.listen()
    puppet.say("Alpha beta")
    page.locator(".assistant p").dblclick(position={"x": 5, "y": 10})
    for more in (" gamma **delta**", "\n\nOne\n\nTwo\n\nThree", " end"):
        puppet.say(more)
        expect(page.locator(".assistant")).to_contain_text(more.split()[-1].strip("*"))
    puppet.say(".", "stop")
    expect(page.locator(".assistant")).to_contain_text("end.")
    assert page.evaluate("getSelection().toString()") == "Alpha"


def test_the_panel_folds_away_on_a_phone_and_nothing_overflows(page, puppet):
    exchange(page, puppet, "Hi", f"```\n{'wide ' * 60}\n```\n\n{'x' * 200}")
    expect(page.locator("pre")).to_be_visible()
    expect(page.locator("aside")).to_be_visible()
    for width, height in ((667, 375), (375, 667)):
        page.set_viewport_size({"width": width, "height": height})
        expect(page.locator("aside")).to_be_hidden()
        assert page.locator("#scroller").bounding_box()["height"] > 0.65 * height
        assert page.locator("#scroller").evaluate("(box) => box.scrollWidth") <= width
    button(page, "Activity").click()
    expect(page.locator("#layers")).to_be_in_viewport()


def test_on_a_touch_screen_enter_starts_a_line(browser, shared):
    with browser.new_context(has_touch=True, is_mobile=True) as phone:
        visit(page := phone.new_page(), shared)
        send(page, "One")
        page.keyboard.type("two")
        button(page, "Send").tap()
        assert shared.puppet.answer("Three") == "user\nOne\ntwo\nassistant\n"


def test_thinking_is_folded(page, puppet):
    deltas = [{"reasoning_content": "Let me see."}, {"content": "Four."}]
    events = [json.dumps({"choices": [{"delta": d, "finish_reason": None}]}) for d in deltas]
    body = "".join(f"data: {event}\n\n" for event in (*events, "[DONE]"))
    page.route("**/completions", lambda route: route.fulfill(body=body))
    send(page, "2 + 2?")
    expect(page.locator(".assistant")).to_have_text("Four.")
    expect(page.get_by_text("Let me see.")).to_be_hidden()
    page.get_by_text("Thought").click()
    expect(page.get_by_text("Let me see.")).to_be_visible()


def test_the_strips_show_each_layers_work(page, puppet, shared):
    expect(page.locator("#layers li")).to_have_count(2)
    send(page, "Hi")
    puppet.listen()
    shared.service.batcher.engine.activity.layers += [[60, 30, 10], [0, 50, 50]]
    expect(page.locator("#legend output")).to_have_text(["30%", "40%", "30%"])
    strip = page.locator("#layers li").first
    expect(strip).to_have_attribute("title", re.compile("gpu 60%, cpu 30%, skipped 10%"))
    expect(strip.locator(".gpu")).to_have_css("flex-grow", "60")
    expect(page.locator("#experts")).to_be_hidden()


def short_reply(page, server, tokens):
    """From the real engine. Returns the server's activity afterwards."""

    def shorten(route):
        limit = {"max_tokens": tokens, "ignore_eos": True}
        route.continue_(post_data=route.request.post_data_json | limit)

    server.stepper.let_go()
    visit(page, server)
    page.route("**/completions", shorten)
    send(page, "Hi")
    expect(page.locator(".ending")).to_have_text("The reply reached its limit.")
    return server.json("/activity")


def test_the_strips_show_the_emulated_gpus_share(page, scripted):
    pytest.importorskip("triton", reason="Triton has wheels only for Linux")
    with stepped(hotcold.load(scripted, 1, sparsity=0, device="emulated", quiet=True)) as server:
        layers = short_reply(page, server, 2)["layers"]
        share = sum(layer["gpu"] for layer in layers) / sum(sum(n.values()) for n in layers)
        assert share > 0
        expect(page.locator("#gpu")).to_have_text(f"{share:.0%}")
        expect(page.locator("#layers .gpu").last).to_be_visible()


def test_the_map_shows_the_experts_that_were_picked(page, mixture):
    with stepped(mixture) as server:
        picks = short_reply(page, server, 1)["experts"]["picks"]
        used = [count > 0 for layer in picks for count in layer]
        expect(page.locator("#used")).to_have_text(f"{sum(used)} of 36")
        pixels = "(map) => [...map.getContext('2d').getImageData(0, 0, 12, 3).data]"
        assert [alpha > 0 for alpha in page.locator("#picks").evaluate(pixels)[3::4]] == used
        page.locator("#picks").hover()
        title = f"Layer 1, expert 6: picked by {picks[1][6]} tokens"
        expect(page.locator("#picks")).to_have_attribute("title", title)
