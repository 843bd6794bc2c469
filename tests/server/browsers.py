"""Headless Chromium, and a server whose replies a test dictates."""

import shutil
import subprocess
import zipfile
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from unittest.mock import patch

import pytest
from playwright.sync_api import expect, sync_playwright
from servers import eventually, stepped

from hotcold.engine.choice import Piece

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
LAN_NAME = "lan.test"  # leads to 127.0.0.1, but as on a LAN its pages are no secure context
STORED_BY_RELEASE = Path(__file__).with_name("page_storage_1.json")
_RELEASED_PAGE = "399ba7e:src/hotcold/server/page"
STORE = """({ local, session }) => {
    Object.assign(localStorage, local);
    Object.assign(sessionStorage, session);
}"""
OUTSIDE_320 = """[...document.querySelectorAll("body *:not(pre *, .table *)")]
    .filter((one) => scrollX + one.getBoundingClientRect().right > 320.5)
    .map((one) => one.id || one.tagName)"""
expect.set_options(timeout=60_000)


@contextmanager
def chromium():
    if not CHROMIUM:
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic", "--no-proxy-server"]
        rules = f"MAP {LAN_NAME} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        flags.append(f"--host-resolver-rules={rules}")
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=flags)


@contextmanager
def released_page():
    """A server that starts meanwhile serves the page of storage format 1, which comes from git."""
    command = ["git", "archive", "--format=zip", "--prefix=page/", _RELEASED_PAGE]
    archive = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True)
    if archive.returncode:
        pytest.skip("this checkout lacks the history of that page")
    with patch("hotcold.server.chat_page.files", lambda _: zipfile.Path(BytesIO(archive.stdout))):
        yield


def visit(page, server):
    page.goto(server.url)
    expect(page.locator("#model")).not_to_be_empty()


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def box(page):
    return page.get_by_label("Message", exact=True)


def exchange(page, puppet, question, answer):
    send(page, question)
    prompt = puppet.answer(answer)
    expect(button(page, "Regenerate")).to_be_visible()
    return prompt


def begin(page, puppet, question, start):
    """Leaves a reply running."""
    send(page, question)
    puppet.listen()
    puppet.say(start)
    expect(page.locator(".assistant").last).to_have_text(start)


def said(page):
    return page.locator(".user, .assistant")


def send(page, text):
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")


class Puppet:
    """Takes the engine's place behind the real routes."""

    def __init__(self, service):
        self._tokenizer, self._waiting, self.cancelled = service.tokenizer, [], []
        service.batcher.submit = lambda choices, deliver: self._waiting.append((choices, deliver))
        service.batcher.cancel = self.cancelled.extend

    def listen(self):
        """Waits for the next request, and returns its prompt without control tokens."""
        eventually(lambda: self._waiting)
        (self.choice,), self._deliver = self._waiting.pop(0)
        return self._tokenizer.decode(self.choice.prompt)

    def say(self, text, finish_reason=None):
        self._deliver(self.choice, Piece(text, finish_reason=finish_reason))

    def think(self, thought):
        self._deliver(self.choice, Piece(reasoning=thought))

    def fail(self, error):
        self._deliver(self.choice, Piece(error=error))

    def answer(self, text):
        prompt = self.listen()
        self.say(text, "stop")
        return prompt

    @property
    def idle(self):
        return not self._waiting


@contextmanager
def puppeted(model, **settings):
    with stepped(model, **settings) as server:
        server.puppet = Puppet(server.service)
        try:
            yield server
        finally:  # as if it had crashed
            for connection in list(server.connections):
                connection.loop.call_soon_threadsafe(connection.transport.abort)
