"""Refuses a tokenizer.json whose steps would blow a short text up until memory runs out.

It must come before the library reads the file, since that already normalizes the added tokens.
Parsing all of it in Python would double the time, so the steps are searched for.
"""

import json
import math
import re
from typing import Any

_MOST_GROWTH = 1 << 16
_MOST_SECTIONS, _LONGEST_SECTION = 8, 1 << 20  # bytes; SentencePiece's table has 320,000
# Of "normalizer", "pre_tokenizer" and "decoder". A rare first letter makes a search fast.
_SECTIONS = [re.compile(end + rb'"\s*:\s*(?=[{\[])') for end in (b"zer", b"coder")]
_ESCAPED_LETTER = re.compile(rb"\\u00[67]")
_ONLY_CUTTING = ("Split", "Digits", "Punctuation", "Strip", "Fuse", "ByteFallback")


def check_growth(data: bytes) -> None:
    """Raises a ValueError, or whatever an odd step makes Python raise."""
    if _ESCAPED_LETTER.search(data):
        data = json.dumps(json.loads(data)).encode()
    starts = [found.end() for pattern in _SECTIONS for found in pattern.finditer(data)]
    if len(starts) > _MOST_SECTIONS:
        raise ValueError("it has too many normalizers or decoders")
    for start in starts:
        text = data[start : start + _LONGEST_SECTION].decode(errors="replace")
        if _growth(json.JSONDecoder().raw_decode(text)[0]) > _MOST_GROWTH:
            raise ValueError("its steps would make a text thousands of times longer")


def _growth(step: dict[str, Any]) -> float:
    """Roughly the most that it multiplies a text's length by. Old files name no types."""
    keys = "normalizers", "pretokenizers", "decoders"
    growth: float = math.prod(_growth(inner) for key in keys for inner in step.get(key, ()))
    if "pattern" in step and "content" in step:
        found = step["pattern"].get("String")  # a pattern may also match between characters
        growth *= max(1, len(step["content"]) / len(found)) if found else 1 + len(step["content"])
    if "precompiled_charsmap" in step:
        growth *= 256  # so that only one fits
    growth *= 1 + len(step.get("prepend", ""))
    return growth if step.get("type") in _ONLY_CUTTING else 2 * growth
