"""Records what the page of format 1 keeps in a browser: `python record_page_storage.py MODEL`.

MODEL is a packed file with a context of 2,048 tokens, such as the tests' tiny one.
"""

import json
import sys

from browsers import (
    STORED_BY_RELEASE,
    box,
    button,
    chromium,
    exchange,
    puppeted,
    released_page,
    send,
    visit,
)
from playwright.sync_api import expect


def use(page, server):
    puppet = server.puppet
    exchange(page, puppet, "1" * 1000, "One")
    exchange(page, puppet, "2" * 600, "Two")
    exchange(page, puppet, "After the drop", "Three")

    button(page, "New chat").click()
    box(page).fill("Only a draft")

    button(page, "New chat").click()
    button(page, "Settings").click()
    page.get_by_label("System message").fill("Be brief.")
    page.get_by_label("Temperature").first.fill("0.25")
    page.keyboard.press("Escape")
    send(page, "Grüße 🙂")
    puppet.listen()
    puppet.think("Let me see.")
    puppet.say("*Hallo*", "stop")
    expect(button(page, "Regenerate")).to_be_visible()
    send(page, "x" * 2100)
    expect(button(page, "Retry")).to_be_visible()
    send(page, "Stop this")
    puppet.listen()
    puppet.say("Begun")
    expect(page.locator(".assistant").last).to_have_text("Begun")
    button(page, "Stop").click()
    send(page, "Close this")
    puppet.listen()
    puppet.say("Half")
    expect(page.locator(".assistant").last).to_have_text("Half")
    box(page).fill("A draft\nof two lines")


if __name__ == "__main__":
    with chromium() as browser, released_page(), puppeted(sys.argv[1]) as server:
        page = browser.new_page()
        visit(page, server)
        use(page, server)
        stored = page.evaluate("({ local: {...localStorage}, session: {...sessionStorage} })")
    STORED_BY_RELEASE.write_text(json.dumps(stored, indent=1, sort_keys=True) + "\n")
