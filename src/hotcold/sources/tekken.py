"""Mistral's tekken.json, as the files that text.Tokenizer takes."""

import base64

from tokenizers import Tokenizer

from hotcold.sources import pieces
from hotcold.sources.hub import File
from hotcold.sources.settings import Settings
from hotcold.sources.tekken_template import chat_template
from hotcold.text.splitting import BYTE_OF

_MOST_CONTROLS = 100_000  # real files have 1,000
_NAMED_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
# The first control tokens of the older files, which do not list their own.
_OLDER_CONTROLS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]"),
    *("[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"),
    "[TOOL_CONTENT]",
)


def read(path: File) -> tuple[Tokenizer, dict[str, str | None]]:
    """The tokenizer, and the entries of tokenizer_config.json that the file implies."""
    file = Settings.read(path)
    config = file.section("config")
    size, reserved = config.count("default_vocab_size"), config.count("default_num_special_tokens")
    # The list goes on past the tokens that the model has.
    words = _words(file, size - reserved)
    controls = _controls(file, reserved)
    backend = pieces.ranked_bytes(controls, words, config.text("pattern"))
    template = chat_template(config.text("version"), thinks="[THINK]" in controls)
    return backend, {**_NAMED_TOKENS, "chat_template": template}


def _words(file: Settings, count: int) -> list[str]:
    """In the order of their ranks, with a character for each byte."""
    entries = file.several("vocab", dict)[:count]
    if len(entries) != count or [entry["rank"] for entry in entries] != list(range(count)):
        raise ValueError(f"its vocabulary does not have the ranks from 0 to {count - 1}")
    spelling = {byte: character for character, byte in BYTE_OF.items()}
    words = [base64.b64decode(entry["token_bytes"], validate=True) for entry in entries]
    if words[:256] != [bytes([byte]) for byte in range(256)]:
        raise ValueError("its vocabulary does not begin with the 256 bytes")
    return [word.decode("latin-1").translate(spelling) for word in words]


def _controls(file: Settings, count: int) -> list[str]:
    """They have the first ids. Those that are kept for later use are named by their number."""
    listed = {entry["rank"]: entry["token_str"] for entry in file.several("special_tokens", dict)}
    named = listed or dict(enumerate(_OLDER_CONTROLS))
    if count > _MOST_CONTROLS or not named.keys() <= set(range(count)):
        raise ValueError(f"its control tokens do not fit default_num_special_tokens = {count}")
    return [named.get(index, f"<SPECIAL_{index}>") for index in range(count)]
