"""Media are dropped from a body as it arrives, however it is cut, and nothing else is."""

import base64
import json
from random import Random

import pytest

from hotcold.chat.parts import part_text
from hotcold.server.media import BodyWithoutMedia

NOISE = Random(0).randbytes(9000)


def encoded(data):
    return base64.b64encode(data).decode()


def source(kind, signature):
    return {"type": "base64", "media_type": kind, "data": encoded(signature + NOISE)}


PDF = encoded(b"%PDF-1.7" + NOISE)
MEDIA = [
    {"type": "image", "source": source("image/png", b"\x89PNG\r\n\x1a\n")},
    {"type": "image", "source": source("image/jpeg", b"\xff\xd8\xff")},
    {"type": "image", "source": source("image/gif", b"GIF89a")},
    {"type": "image", "source": source("image/webp", b"RIFF")},
    {"type": "document", "source": source("application/pdf", b"%PDF-"), "title": "a"},
    {"type": "image_url", "image_url": {"url": "data:image/avif;base64," + encoded(NOISE)}},
    {"type": "input_image", "image_url": "data:image/png;base64," + encoded(NOISE)},
    {"type": "input_audio", "input_audio": {"data": encoded(b"ID3" + NOISE), "format": "mp3"}},
    {"type": "input_audio", "input_audio": {"data": encoded(b"\xff\xfb" + NOISE), "format": "mp3"}},
    {"type": "input_file", "file_data": encoded(b"\xd0\xcf\x11\xe0\xa1" + NOISE)},
    {"type": "input_file", "filename": "a.pdf", "file_data": PDF},
    {"type": "file", "file": {"file_data": "data:application/octet-stream;base64," + PDF}},
]
TEXTS = [
    {"type": "text", "text": PDF},
    {"type": "text", "text": json.dumps(MEDIA[0])},
    {"type": "document", "source": {"type": "text", "data": "a" * 20_000}},
    {"type": "input_file", "file_data": "data:text/plain;base64," + encoded(b"Hi. " * 9000)},
    {"type": "tool_use", "input": {"data": encoded(NOISE), "url": "data:image/png;base64,AAAA"}},
]


def received(text, size):
    body, data = BodyWithoutMedia(), text.encode()
    for start in range(0, len(data), size):
        body.add(data[start : start + size])
    assert body.received == len(data)
    return json.loads(body.kept)


@pytest.mark.parametrize("size", [7, 1000, 8192, 10**6])
@pytest.mark.parametrize("escapes", [False, True])
def test_each_medium_goes_and_leaves_the_same_note(size, escapes):
    text = json.dumps(MEDIA + TEXTS, indent=None if escapes else 2)
    if escapes:  # as PHP's and .NET's encoders do
        text = text.replace("/", "\\/").replace("+", "\\u002B")
    kept = received(text, size)
    assert kept[len(MEDIA) :] == TEXTS
    for before, after in zip(MEDIA, kept, strict=False):
        assert len(json.dumps(after)) < 200
        assert part_text(after, "part") == part_text(before, "part")


@pytest.mark.parametrize("size", [1, 7, 10**6])
@pytest.mark.parametrize("text", [' is "a cat"', '"', "\\", "é", ""])
def test_text_after_the_data_stays(size, text):
    start = "data:image/png;base64,"
    kept = received(json.dumps({"data": start + encoded(NOISE) + text, "next": 1}), size)
    assert kept == {"data": f"{start}...{text}", "next": 1}
