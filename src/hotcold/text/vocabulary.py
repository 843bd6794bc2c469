"""Loads tokenizer.json, with the corrections that transformers makes from its config."""

import codecs
import json
import re
from collections.abc import Mapping
from typing import Any

import tokenizers
from tokenizers import AddedToken, pre_tokenizers

from hotcold.errors import ModelError
from hotcold.text.blame import Blame
from hotcold.text.growth import check_growth
from hotcold.text.settings import CONFIG, VOCABULARY, Settings, one_line
from hotcold.text.splitting import STYLES, byte_splitters

_TURN_MARK = re.compile(r"<[|｜].+[|｜]>")
_TOKEN_FLAGS = ("special", "lstrip", "rstrip", "single_word")
_TEKKEN_INST = 3  # the id of [INST] in every version of Mistral's vocabulary


def is_guarded(token: AddedToken) -> bool:
    """Whether a message must not produce this token. DeepSeek's turn marks lack `special`."""
    return bool(token.special or _TURN_MARK.fullmatch(token.content))


def load_vocabulary(files: Mapping[str, bytes], settings: Settings) -> tokenizers.Tokenizer:
    if VOCABULARY not in files:
        raise ModelError(f"the model has no {VOCABULARY}")
    data = bytes(files[VOCABULARY]).removeprefix(codecs.BOM_UTF8)
    with Blame():
        check_growth(data)
        backend = tokenizers.Tokenizer.from_buffer(data)
        # Parsing the file in Python doubles the time, so only old files pay for it.
        added = backend.get_added_tokens_decoder()
        late = {index for index, token in added.items() if is_guarded(token) and token.normalized}
        metaspace = _llama_metaspace(backend, settings.config)
        if late or metaspace:
            spec = json.loads(data) | metaspace
            for token in spec["added_tokens"]:
                if token["id"] in late:  # the guard needs them matched before normalization
                    token["normalized"] = False
            backend = tokenizers.Tokenizer.from_str(json.dumps(spec))
    if _is_tekken_cut_as_llama3(backend):
        backend.pre_tokenizer = pre_tokenizers.Sequence(byte_splitters(STYLES["tekken"]))
    backend.no_truncation()
    backend.no_padding()
    try:
        _add_configured_tokens(backend, settings)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ModelError(f"{CONFIG} is damaged: bad added token: {one_line(error)}") from None
    return backend


def _llama_metaspace(backend: tokenizers.Tokenizer, config: Mapping[str, Any]) -> dict[str, Any]:
    """Old Llama files put a space after every control token; the config says whether to."""
    is_llama = str(config.get("tokenizer_class")).startswith("LlamaTokenizer")
    is_old = backend.pre_tokenizer is None and "Prepend" in str(backend.normalizer)
    if not (is_llama and is_old):
        return {}
    scheme = "always" if config.get("legacy") else "first"
    if config.get("add_prefix_space") is False:
        scheme = "never"
    step = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    return {"normalizer": None, "pre_tokenizer": step}


def _is_tekken_cut_as_llama3(backend: tokenizers.Tokenizer) -> bool:
    """Mistral Small 3.1 and its kin were converted with Llama 3's pattern in place of their own.

    The vocabulary shows it, and not the family, which Llama 3's real tokenizer may share.
    """
    if backend.token_to_id("[INST]") != _TEKKEN_INST or backend.pre_tokenizer is None:
        return False
    steps = json.loads(backend.pre_tokenizer.__getstate__()).get("pretokenizers", [])
    patterns = tuple(step["pattern"].get("Regex") for step in steps if step["type"] == "Split")
    return patterns == STYLES["llama3"]


def _add_configured_tokens(backend: tokenizers.Tokenizer, settings: Settings) -> None:
    """Add the tokens that only the config lists, and make the named ones control tokens."""
    known = {token.content: token for token in backend.get_added_tokens_decoder().values()}
    listed = settings.config.get("added_tokens_decoder") or {}
    new = {}
    for index in sorted(listed, key=int):
        flags = dict(listed[index])
        text = flags.pop("content")
        if text not in known or (flags.get("special") and not known[text].special):
            kept = {name: flags[name] for name in _TOKEN_FLAGS if name in flags}
            late = flags.get("normalized", True) and not is_guarded(AddedToken(text, **kept))
            new[text] = AddedToken(text, normalized=late, **kept)
    for text in settings.tokens.values():
        if text not in known and text not in new and backend.token_to_id(text) is not None:
            new[text] = AddedToken(text, special=True, normalized=False)
    if new:
        backend.add_tokens(list(new.values()))
