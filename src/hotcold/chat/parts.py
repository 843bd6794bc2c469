"""A message's content, which may be a list of parts, as text."""

from hotcold.errors import InputError
from hotcold.text.tokenizer import checked_text

MOST_PARTS = 1_000  # of one message


def text_of(content: object, place: str) -> str:
    """Of a string, or a list of text parts."""
    if isinstance(content, list | tuple):
        if len(content) > MOST_PARTS:
            raise InputError(f"{place} may have {MOST_PARTS:,} parts")
        content = "\n".join(_part_text(part, place) for part in content)
    return checked_text(content, place)


def _part_text(part: object, place: str) -> str:
    match part:
        case {"type": str(kind), "text": str(text)} if kind.endswith("text"):  # as in "input_text"
            return text
        case {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": str(kind)} if not kind.endswith("text"):
            raise InputError(f"the model takes only text, and {place} has a part of type {kind}")
    raise InputError(f'a part of {place} must look like {{"type": "text", "text": "..."}}')
