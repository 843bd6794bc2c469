"""What the chat page keeps: in two tabs, from storage format 1, and when the storage fails.

The page comes over plain HTTP from a name on a LAN, so it has no Web Locks or `randomUUID`.
"""

import copy
import json
from contextlib import suppress

import pytest
from browsers import (
    LAN_NAME,
    STORE,
    STORED_BY_RELEASE,
    begin,
    box,
    button,
    chromium,
    exchange,
    puppeted,
    released_page,
    said,
    visit,
)
from playwright.sync_api import Error, expect
from servers import eventually

CUT = "The reply was cut off."
FILL_STORAGE = """() => {
    for (let size = 2 ** 22; size >= 1; size /= 2) {
        try {
            localStorage.setItem(size, "x".repeat(size));
        } catch {}
    }
}"""
TURN_STORAGE_OFF = """for (const name of ["localStorage", "sessionStorage"]) {
    Object.defineProperty(window, name, { get() { throw new DOMException("", "SecurityError"); } });
}"""


@pytest.fixture(scope="module")
def server(tiny_packed):
    with puppeted(tiny_packed, local=False) as server:
        server.url = f"http://{LAN_NAME}:{server.port}"
        yield server


@pytest.fixture(scope="module")
def context(server):
    with chromium() as browser:
        context = browser.new_context(viewport={"width": 480, "height": 500})  # cheap to draw
        context.errors = []
        context.on("weberror", lambda error: context.errors.append(error.error))
        context.new_page()
        context.new_page()  # for all tests, since a new one takes a second
        yield context


@pytest.fixture
def puppet(server):
    yield server.puppet
    assert server.puppet.idle  # nothing was sent twice


@pytest.fixture
def one(context, server):
    page = context.pages[0]
    visit(page, server)
    assert not page.evaluate("isSecureContext")
    yield page
    for extra in context.pages[2:]:
        extra.close()
    for tab in context.pages:
        if tab.url != f"{server.url}/":
            visit(tab, server)  # or it would keep calling a port that another test may take
        tab.evaluate("localStorage.clear(); sessionStorage.clear()")
    errors, context.errors = context.errors, []
    assert not errors


@pytest.fixture
def two(context, server, puppet, one):
    """A second tab on the chat of the first."""
    exchange(one, puppet, "Hi", "Hello")
    visit(page := context.pages[1], server)
    expect(said(page)).to_have_text(["Hi", "Hello"])
    return page


def titles(page):
    return page.locator("#saved .title")


def delete_first_chat(page):
    button(page, "Chats").click()
    page.once("dialog", lambda dialog: dialog.accept())
    button(page, "Delete").first.click()


def stored(page):
    return dict(
        page.evaluate("Object.entries(localStorage).filter(([key]) => /hotcold/.test(key))")
    )


def test_each_tab_shows_and_keeps_what_the_other_does_during_a_reply(one, two, puppet):
    begin(one, puppet, "More", "Half")
    expect(said(two)).to_have_text(["Hi", "Hello", "More", "Half"])
    box(two).fill("Draft")
    button(two, "Settings").click()
    two.get_by_label("System message").fill("Be brief.")
    two.get_by_label("Temperature").first.fill("0.25")
    expect(box(one)).to_have_value("Draft")
    expect(two.locator(".ending")).to_have_text(["", ""])
    puppet.say(" and whole", "stop")
    expect(button(one, "Regenerate")).to_be_visible()
    one.reload()
    for page in (one, two):
        expect(said(page)).to_have_text(["Hi", "Hello", "More", "Half and whole"])
        expect(box(page)).to_have_value("Draft")
        expect(page.locator("#system")).to_have_value("Be brief.")
        expect(page.locator("#temperature")).to_have_value("0.25")


def test_two_replies_at_once_in_one_chat_are_both_kept(one, two, puppet):
    begin(one, puppet, "Left", "L")
    left = copy.copy(puppet)
    expect(said(two).last).to_have_text("L")
    begin(two, puppet, "Right", "R")
    for _ in range(20):
        left.say("l")
        puppet.say("r")
    left.say("", "stop")
    puppet.say("", "stop")
    whole = ["Hi", "Hello", "Left", "L" + "l" * 20, "Right", "R" + "r" * 20]
    for page in (one, two):
        expect(said(page)).to_have_text(whole)
        expect(button(page, "Regenerate")).to_be_visible()

    button(one, "Regenerate").click()
    puppet.listen()
    left = copy.copy(puppet)
    button(two, "Regenerate").click()
    puppet.answer("Second")
    left.say("First", "stop")
    for page in (one, two):
        expect(said(page)).to_have_text([*whole[:4], "Right", "First", "Right", "Second"])


def test_a_chat_that_is_deleted_during_its_reply_does_not_return(one, two, puppet):
    begin(one, puppet, "More", "Half")
    box(one).fill("Unsent")
    button(two, "New chat").click()
    delete_first_chat(two)
    puppet.say(" and whole")
    expect(one.get_by_role("alert")).to_have_text("The chat was deleted in another tab.")
    eventually(lambda: puppet.choice in puppet.cancelled)
    expect(titles(two)).to_have_text(["Unsent"])  # the open menu follows
    one.reload()
    expect(box(one)).to_have_value("Unsent")
    expect(said(one)).to_have_count(0)
    assert not any(text in json.dumps(stored(one)) for text in ("Hello", "More", "Half"))


def test_an_empty_chat_keeps_its_settings_for_another_tab_for_a_month(one, two, server, puppet):
    button(one, "New chat").click()
    button(one, "Settings").click()
    one.get_by_label("System message").fill("Be brief.")
    two.evaluate("sessionStorage.clear()")
    visit(two, server)  # as a new tab, which opens the latest chat
    expect(two.locator("#system")).to_have_value("Be brief.")
    button(one, "Chats").click()
    button(one, "Hi").click()
    assert exchange(two, puppet, "New", "Yes").startswith("system\nBe brief.")

    for _ in range(2):
        button(one, "New chat").click()
    updated = [key for key in stored(one) if key.endswith(".updated")]
    assert len(updated) == 4
    one.evaluate(STORE, {"local": dict.fromkeys(updated, "1"), "session": {}})
    one.reload()
    button(one, "Chats").click()
    expect(titles(one)).to_have_count(2)
    assert len(set(updated) & set(stored(one))) == 3  # with the open one


def test_a_reply_is_cut_off_only_when_its_tab_is_gone(one, two, context, server, puppet):
    begin(two, puppet, "Silent", "Still")
    silent = copy.copy(puppet)
    visit(closing := context.new_page(), server)
    begin(closing, puppet, "Closed", "Half")
    closing.close()
    expect(one.locator(".ending")).to_have_text(["", "", CUT])

    visit(crashing := context.new_page(), server)
    begin(crashing, puppet, "Crashed", "Part")
    expect(said(one).last).to_have_text("Part")
    with suppress(Error):
        crashing.goto("chrome://crash")
    # By then the first reply has been silent for longer than this one.
    expect(one.locator(".ending")).to_have_text(["", "", CUT, CUT])
    expect(button(one, "Retry")).to_be_visible()
    silent.say(" here", "stop")
    expect(one.locator(".assistant")).to_have_text(["Hello", "Still here", "Half", "Part"])


def test_what_the_release_stored_opens_whole_and_goes_on(one, puppet):
    recorded = json.loads(STORED_BY_RELEASE.read_text())
    one.evaluate(STORE, recorded)
    one.evaluate("localStorage['hotcold.chat.damaged'] = '{'")
    one.reload()
    earlier = ["Grüße 🙂", "Hallo", "x" * 2100, "", "Stop this", "Begun", "Close this"]
    expect(said(one)).to_have_text([*earlier, "Half"])
    expect(one.locator(".ending")).to_contain_text(["", "too long", "Stopped.", CUT])
    expect(one.locator(".thinking div").first).to_have_text("Let me see.")
    expect(box(one)).to_have_value("A draft\nof two lines")
    button(one, "Retry").click()
    assert puppet.answer("Whole") == (
        "system\nBe brief.\nuser\nGrüße 🙂\nassistant\n*Hallo*\nuser\nStop this\nassistant\nBegun\n"
        "user\nClose this\nassistant\n"
    )
    assert puppet.choice.request.sampling.temperature == 0.25
    expect(button(one, "Regenerate")).to_be_visible()
    exchange(one, puppet, "Next", "Last")
    one.reload()
    expect(said(one)).to_have_text([*earlier, "Whole", "Next", "Last"])
    expect(box(one)).to_have_value("")

    button(one, "Chats").click()
    expect(titles(one)).to_have_text(["Grüße 🙂", "Only a draft", "1" * 80])
    titles(one).last.click()
    expect(one.locator(".assistant")).to_have_text(["One", "Two", "Three"])
    expect(one.locator("#dropped + article .user")).to_have_text("2" * 600)
    button(one, "Edit from here").first.click()
    assert exchange(one, puppet, "Anew", "Four") == "user\nAnew\nassistant\n"
    expect(said(one)).to_have_text(["Anew", "Four"])
    assert recorded["local"].items() <= stored(one).items()


@pytest.fixture
def upgraded(context, one, tiny_packed):
    """A tab with a chat on the released page, and the server that has taken its server's place."""
    old = context.pages[1]
    with released_page(), puppeted(tiny_packed) as before:
        visit(old, before)
        exchange(old, before.puppet, "Hi", "Hello")
    with puppeted(tiny_packed, port=before.port) as after:
        yield old, after


def test_a_tab_of_the_released_page_can_stay_open(one, upgraded):
    old, server = upgraded
    puppet = server.puppet
    visit(one, server)
    begin(old, puppet, "Old", "Half")
    from_old = copy.copy(puppet)
    expect(one.locator(".user")).to_have_text(["Hi", "Old"])
    exchange(one, puppet, "New", "Yes")
    box(one).fill("Draft")
    from_old.say(" and whole", "stop")  # it saves a whole chat, without the other tab's changes
    expect(said(one)).to_have_text(["Hi", "Hello", "Old", "Half and whole", "New", "Yes"])
    expect(box(one)).to_have_value("Draft")
    box(old).fill("Later draft")
    expect(box(one)).to_have_value("Later draft")

    begin(old, puppet, "Again", "Half")
    delete_first_chat(one)
    puppet.say(" and whole", "stop")
    expect(said(old)).to_have_count(0)
    expect(titles(one)).to_have_count(0)
    assert "Hello" not in json.dumps(stored(one))


def test_a_full_storage_loses_nothing_and_catches_up_when_there_is_room(one, two, puppet):
    button(two, "New chat").click()
    box(two).fill("Large " * 500)
    expect(box(two)).to_have_value("Large " * 500)
    eventually(lambda: "Large" in json.dumps(stored(one)))
    one.evaluate(FILL_STORAGE)
    button(one, "Regenerate").click()
    puppet.answer("Longer")
    expect(one.get_by_role("alert")).to_contain_text("storage is full")
    assert "Hello" in json.dumps(stored(one))  # until its replacement is safe
    assert "Longer" in exchange(one, puppet, "More", "Two")

    button(two, "Chats").click()
    two.once("dialog", lambda dialog: dialog.accept())
    two.locator("#saved li", has_text="Large").get_by_text("Delete").click()
    expect(one.locator("#notice")).to_be_hidden()
    one.reload()
    expect(said(one)).to_have_text(["Hi", "Longer", "More", "Two"])


def test_without_storage_chats_last_as_long_as_the_tab(one, context, server, puppet):
    page = context.new_page()
    page.add_init_script(TURN_STORAGE_OFF)
    visit(page, server)
    exchange(page, puppet, "Hi", "Hello")
    expect(page.get_by_role("alert")).to_contain_text("only in this tab")
    button(page, "New chat").click()
    button(page, "Chats").click()
    button(page, "Hi").click()
    expect(said(page)).to_have_text(["Hi", "Hello"])
    with page.expect_event("dialog") as asking:
        page.close(run_before_unload=True)
    assert asking.value.type == "beforeunload"
    asking.value.dismiss()
