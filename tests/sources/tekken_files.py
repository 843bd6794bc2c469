"""A small tekken.json of any version, and one conversation for its chat templates."""

import base64

from vocabularies import byte_pairs

from hotcold.text.splitting import BYTE_OF

PATTERN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
CONTROLS = (
    "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] "
    "[/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] "
    "[SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT] [ARGS] [CALL_ID]"
)
RESERVED = 30
# Words that other patterns cut otherwise: by case, by digits, at a slash or at a combining mark.
CUT_OTHERWISE = (b"eB", b"12", b"'s", b"'sh", b".\n", b".\n/", b"\xcc\x81", b"\xcc\x81A")


def tekken(version="v13", more_controls=()):
    """Like the real ones, it lists more words than the model has."""
    learned = [bytes(map(BYTE_OF.get, word)) for word in byte_pairs()[0]]
    words = list(dict.fromkeys([*(bytes([n]) for n in range(256)), *CUT_OTHERWISE, *learned]))
    config = {"pattern": PATTERN, "version": version, "num_vocab_tokens": len(words)}
    config |= {"default_num_special_tokens": RESERVED}
    config |= {"default_vocab_size": RESERVED + len(words) - 40}
    return {
        "config": config,
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(word).decode(), "token_str": None}
            for rank, word in enumerate(words)
        ],
        "special_tokens": [
            {"rank": rank, "token_str": text, "is_control": True}
            for rank, text in enumerate([*CONTROLS.split(), *more_controls])
        ],
    }
