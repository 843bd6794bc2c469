"""Between text and token ids, as transformers would do it, without importing transformers."""

import json
import re
from collections.abc import Iterable, Mapping
from itertools import takewhile

from hotcold.errors import InputError, ModelError
from hotcold.text.blame import Blame
from hotcold.text.guard import Guard, run_tokenizer
from hotcold.text.settings import VOCABULARY, Settings
from hotcold.text.splitting import BYTE_OF
from hotcold.text.vocabulary import load_vocabulary

_TAG = re.compile(r"<[!-~]+>")  # spelled the same in every kind of vocabulary
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Nemotron Nano 2 ends a turn with the last. Nemotron-H only begins the next, with the one before.
_TURN_ENDS = ("<|im_end|>", "<|eot_id|>", "<end_of_turn>", "<SPECIAL_11>", "<SPECIAL_12>")


class Tokenizer:
    """Of tokenizer.json and the files beside it. It never changes, so threads can share it."""

    def __init__(self, files: Mapping[str, bytes], owner: str = "") -> None:
        """Errors name the `owner`, a packed file that holds these."""
        self.owner, self.blame = owner, Blame(owner)
        with self.blame:
            self._load(files)

    def _load(self, files: Mapping[str, bytes]) -> None:
        self.settings = Settings(files)
        self._backend = backend = load_vocabulary(files, self.settings)
        self.guard = Guard(backend, self.blame)
        self._decoder = backend.decoder
        added = backend.get_added_tokens_decoder()
        self._control_ids = {index for index, token in added.items() if token.special}
        self.control_tokens: dict[str, int] = {added[i].content: i for i in self._control_ids}
        self.vocab_size: int = max(
            backend.get_vocab_size(with_added_tokens=False), max(added, default=-1) + 1
        )
        eos = self.settings.tokens.get("eos_token")
        self.eos_token_id: int | None = backend.token_to_id(eos) if eos else None
        self.has_chat_template = bool(self.settings.template)
        # A fine-tune may end its turns with a mark that none of its settings names as an end.
        marks = {mark for mark in _TURN_ENDS if mark in str(self.settings.template)}
        self.turn_end_ids = [index for index, token in added.items() if token.content in marks]
        probe = backend.encode("a")
        self.start_tokens: list[int] = probe.ids[: sum(takewhile(bool, probe.special_tokens_mask))]

    def encode(self, text: str) -> list[int]:
        """A raw prompt: control text is parsed, and the start tokens come first, once."""
        text = checked_text(text, "the prompt")
        with self.blame:
            ids: list[int] = run_tokenizer(self._backend, text, start=True).ids
        count = len(self.start_tokens)
        return ids[count:] if ids[count : 2 * count] == self.start_tokens else ids

    def encode_plain(self, text: str) -> list[int]:
        """A document: nothing is added, and control text stays text."""
        return self.guard.encode(self.guard.hide(checked_text(text, "the text")))

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`, without control tokens. Broken characters become U+FFFD."""
        # The library's own decode would also wipe out the whole characters beside a broken one.
        texts = filter(self.is_text, ids)
        pieces = (self.token_bytes(token, first=index == 0) for index, token in enumerate(texts))
        return b"".join(pieces).decode(errors="replace")

    def is_text(self, token_id: int) -> bool:
        """False for control tokens, and for the ids that only pad a model's embedding."""
        return (
            0 <= token_id < self.vocab_size
            and token_id not in self._control_ids
            and self._backend.id_to_token(token_id) is not None
        )

    def token_bytes(self, token_id: int, first: bool = False) -> bytes:
        """The UTF-8 of a text token. The `first` in a text may lose its leading space."""
        with self.blame:
            return self._spelled(self._backend.id_to_token(token_id) or "", first)

    def _spelled(self, token: str, first: bool) -> bytes:
        text: str
        if self._decoder is None:
            text = token if first else " " + token
        else:
            text = self._decoder.decode([token] if first else ["a", token])[0 if first else 1 :]
        if "\ufffd" not in text or "\ufffd" in token:
            return text.encode()
        # Part of a character, which the library cannot return.
        if byte := _BYTE_TOKEN.fullmatch(token):
            return bytes.fromhex(byte[1])
        return bytes(BYTE_OF[c] for c in token)

    def token_name(self, token_id: int) -> str:
        """A token's spelling in the vocabulary, such as `<|im_end|>`."""
        return self._backend.id_to_token(token_id) or f"<{token_id}>"

    def has_token(self, text: str) -> bool:
        return self._backend.token_to_id(text) is not None

    def has_id(self, token_id: int) -> bool:
        return 0 <= token_id < 2**32 and self._backend.id_to_token(token_id) is not None

    def to_json(self) -> str:
        """The vocabulary as tokenizer.json for llguidance, with every correction made.

        It takes any added token in angle brackets for a control token, which no string can hold.
        So those that are text, such as `<think>` or `<div>`, become ordinary tokens.
        """
        # The library writes every id up to the largest.
        if max(self._backend.get_vocab(False).values(), default=0) > 2 * self.vocab_size + 1024:
            raise ModelError(f"{VOCABULARY} is damaged: an id is far beyond its vocabulary")
        added = self._backend.get_added_tokens_decoder().values()
        if not any(token.content.startswith("<") and not token.special for token in added):
            return str(self._backend.to_str())
        spec = json.loads(self._backend.to_str())
        tokens, vocabulary = spec["added_tokens"], spec["model"]["vocab"]
        if isinstance(vocabulary, dict):
            vocabulary |= {token["content"]: token["id"] for token in tokens}
        spec["added_tokens"] = [
            token
            for token in tokens
            if token["special"]
            or token["id"] >= len(vocabulary)
            or not _TAG.fullmatch(token["content"])
        ]
        return json.dumps(spec)


def checked_text(text: object, name: str) -> str:
    if not isinstance(text, str):
        raise InputError(f"{name} must be a string, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"{name} is not valid Unicode: character {error.start} is a lone surrogate"
        ) from None
    return text
