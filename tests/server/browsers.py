"""Headless Chromium, and a server whose replies a test dictates."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright
from servers import eventually, stepped

from hotcold.engine.choice import Piece

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
expect.set_options(timeout=60_000)


@contextmanager
def chromium():
    if not CHROMIUM:
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic", "--no-proxy-server"]
        flags.append("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=flags)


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
