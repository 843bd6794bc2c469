"""A message's content, which may be a list of parts in any protocol's shapes, as text.

A client resends its whole history, so refusing one image would end a conversation for good. What a
text model cannot read becomes a note instead. A part always gives the same note, which keeps the
prompt cached.
"""

import base64
import re
from collections.abc import Mapping
from typing import Any

from hotcold.chat.values import checked_json, to_json
from hotcold.errors import InputError
from hotcold.text.tokenizer import checked_text

MOST_PARTS = 1_000  # of one message

IMAGE_NOTE = "[An image was here, which this model cannot see.]"
VIDEO_NOTE = "[A video was here, which this model cannot see.]"
AUDIO_NOTE = "[Audio was here, which this model cannot hear.]"
ENCRYPTED_NOTE = "[Encrypted text was here, which this model cannot read.]"

# Matches any of these, and the note for a file.
NOTE = r"\[[^\n]{1,250}? was here, which this model cannot (?:see|hear|read)\.\]"

# By a part's type. Those that neither OpenAI nor Anthropic has are vLLM's, Codex's and Qwen's.
_NOTES = {
    **dict.fromkeys(("image", "image_url", "input_image", "computer_screenshot"), IMAGE_NOTE),
    **dict.fromkeys(("video", "video_url", "input_video", "input_video_reference"), VIDEO_NOTE),
    **dict.fromkeys(("audio", "audio_url", "input_audio"), AUDIO_NOTE),
    "encrypted_content": ENCRYPTED_NOTE,
}
_DATA_URL = re.compile(r"data:([^,]{0,200});base64,")
_NEVER_TEXT = ("image/", "audio/", "video/", "application/pdf")
_LONGEST_NAME = 200  # characters of a file's name in a note


def text_of(content: object, place: str) -> str:
    """Of a string, or a list of parts."""
    if isinstance(content, list | tuple):
        if len(content) > MOST_PARTS:
            raise InputError(f"{place} may have {MOST_PARTS:,} parts")
        content = "\n".join(part_text(part, f"{place}[{i}]") for i, part in enumerate(content))
    return checked_text(content, place)


def part_text(part: object, place: str) -> str:
    match part:
        case {"type": str(kind), "text": str(text)} if kind.endswith("text"):  # as in "input_text"
            return text
        case {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": str(kind)} if kind in _NOTES:
            return _NOTES[kind]
        case {"type": "file", "file": {**file}} | {"type": "input_file", **file}:
            return _file_text(file)
        case {"type": "container_upload", "file_id": str(name)}:
            return _file_note(name)
        case {"type": "document", "source": {**source}, **about}:
            text = _document_text(source, about.get("title"), f"{place}.source")
            return _lines(about.get("context"), text)
        case {"type": "search_result", "content": content, **about}:
            text = text_of(content, f"{place}.content")
            return _lines(about.get("title"), about.get("source"), text)
        case {"type": "tool_reference", "tool_name": str(name)}:
            return f"[A reference to the tool {name}.]"
        case {"type": "browser_state", "tabs": list(tabs), **rest}:
            state = {"tabs": tabs, "changes": rest.get("state_changes") or []}
            return f"[The browser's state: {to_json(checked_json(state, place))}]"
        case {"type": str(kind)} if not kind.endswith("text"):
            raise InputError(f"{place} is a part of type {kind[:100]}: unknown, or lacking a field")
    raise InputError(f'{place} must be a part, such as {{"type": "text", "text": "..."}}')


def _document_text(source: Mapping[Any, Any], title: object, place: str) -> str:
    match source:
        case {"type": "text", "data": str(text)}:
            return _lines(title, text)
        case {"type": "content", "content": content}:
            return _lines(title, text_of(content, f"{place}.content"))
        case {"type": "base64" | "url" | "file"}:
            kind, data = source.get("media_type"), source.get("data")
            name = title or source.get("url") or source.get("file_id")
            return _file_text({"filename": name, "file_data": f"data:{kind};base64,{data or ''}"})
    raise InputError(f"{place} must be of type text, content, base64, url or file, with its fields")


def _file_text(file: Mapping[Any, Any]) -> str:
    name, data = file.get("filename"), file.get("file_data")
    if isinstance(data, str) and (text := _decoded(data)):
        return _lines(name, text)
    return _file_note(name or file.get("file_url") or file.get("file_id"))


def _decoded(data: str) -> str | None:
    """The text in base64, bare or in a data URL. None if it holds anything else."""
    if url := _DATA_URL.match(data):
        if url[1].startswith(_NEVER_TEXT):
            return None
        data = data[url.end() :]
    try:
        text = base64.b64decode("".join(data.splitlines()), validate=True).decode()
    except ValueError:
        return None
    return None if "\0" in text or text.startswith("%PDF-") else text


def _file_note(name: object) -> str:
    if isinstance(name, str) and name and not name.startswith("data:"):
        return f"[The file {name[:_LONGEST_NAME]} was here, which this model cannot read.]"
    return "[A file was here, which this model cannot read.]"


def _lines(*texts: object) -> str:
    """Those that are given, each on a line of its own."""
    return "\n".join(text for text in texts if isinstance(text, str) and text)
