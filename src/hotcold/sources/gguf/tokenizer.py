"""The tokenizer and chat template in a GGUF file's metadata."""

import json

from tokenizers import Tokenizer, normalizers, pre_tokenizers

from hotcold.errors import ModelError
from hotcold.sources import pieces
from hotcold.sources.families.common import Architecture
from hotcold.sources.gguf.end_tokens import declared, named_ends, reply_ends
from hotcold.sources.pieces import SPACE, Kind
from hotcold.sources.settings import Settings
from hotcold.sources.vocabulary import damage_in
from hotcold.text.settings import CONFIG, TEMPLATE, VOCABULARY, suppressing

_SCORED, _MERGED = "scored", "merged"  # SentencePiece's BPE, by its scores or by a list of merges
_MODELS = {"llama": _SCORED, "gemma4": _MERGED, "gpt2": None}  # the last needs one of `_STYLES`
# By tokenizer.ggml.pre.
_STYLES = {
    "gpt-2": "gpt2",
    "olmo": "gpt2",
    "mpt": "gpt2",
    "smollm": "digits",
    "starcoder": "digits",
    "refact": "digits",
    "command-r": "digits",
    "deepseek-coder": "deepseek-coder",
    "deepseek-v3": "deepseek-v3",
    "falcon": "falcon",
    "llama-bpe": "llama3",
    "llama-v3": "llama3",
    "llama3": "llama3",
    "smaug-bpe": "llama3",  # the converter's name for a Llama 3 tokenizer that was saved again
    "dbrx": "cl100k",  # Phi-4's too
    "glm4": "llama3",
    "chatglm-bpe": "cl100k",
    "gpt-4o": "o200k",  # gpt-oss and Phi-4-mini
    "qwen2": "qwen2",
    "deepseek-r1-qwen": "qwen2",
    "qwen35": "qwen35",
    "tekken": "tekken",
    "pixtral": "tekken",
    "gemma4": _MERGED,
}
# Early files lack that key, and Ollama writes "default" for a tokenizer that it does not know.
# Then a control token that only one family's vocabulary has tells, or else the architecture.
_UNNAMED = "default"
_BY_TOKEN = {
    "<|start_header_id|>": "llama-bpe",
    "<SPECIAL_999>": "tekken",
    "<jupyter_start>": "starcoder",  # SmolLM and Granite cut text as it does
}
_USUAL_IDS = {"tokenizer.ggml.bos_token_id": 1, "tokenizer.ggml.eos_token_id": 2}  # SentencePiece's
_BYTES = {f"<0x{byte:02X}>" for byte in range(256)}
# Gemma 4's control tokens that the converter calls text, for the sake of llama.cpp's own parser.
_SHOWN_CONTROLS = {
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>"),
    *("<|tool_response>", "<tool_response|>", '<|"|>'),
}
_MODEL, _PRE = "tokenizer.ggml.model", "tokenizer.ggml.pre"
_SCORES, _PREFIX_SCHEME = "tokenizer.ggml.scores", "tokenizer.ggml.metaspace.prepend_scheme"


def _refuse_kind(metadata: Settings) -> None:
    """A tokenizer that we cannot build."""
    if (model := metadata.text(_MODEL, "llama")) not in _MODELS:
        raise metadata.unsupported(_MODEL, ", ".join(_MODELS))
    if model == "gpt2" and metadata.text(_PRE, _UNNAMED) not in (*_STYLES, _UNNAMED):
        raise metadata.unsupported(_PRE, ", ".join(_STYLES))
    if model != "llama" and metadata.text(_PREFIX_SCHEME, "never") != "never":
        raise metadata.unsupported(_PREFIX_SCHEME, "never")
    for key in ("tokenizer.ggml.normalizer.lowercase", "tokenizer.ggml.normalizer.strip_accents"):
        if metadata.flag(key):
            raise metadata.unsupported(key)


class EmbeddedTokenizer:
    """Opening checks the metadata; `files` does the slower conversion."""

    def __init__(self, metadata: Settings, architecture: Architecture, vocab_size: int) -> None:
        _refuse_kind(metadata)
        self._metadata = metadata.under(architecture.tokenizer_defaults)
        self._architecture = architecture
        tokens, kinds, self._scores = _vocabulary(metadata, vocab_size)
        self._tokens = tokens
        self._style = _MODELS[metadata.text(_MODEL)] or _STYLES[self._pre()]
        if self._style in (_SCORED, _MERGED):  # Ollama calls Gemma 4's bytes text
            kinds = [Kind.BYTE if t in _BYTES else k for t, k in zip(tokens, kinds, strict=True)]
        if self._style == _MERGED:
            marked = zip(tokens, kinds, strict=True)
            kinds = [Kind.CONTROL if t in _SHOWN_CONTROLS else kind for t, kind in marked]
        ends = named_ends(tokens, kinds)
        self._kinds = [Kind.CONTROL if i in ends else kind for i, kind in enumerate(kinds)]
        metadata = metadata.under(_USUAL_IDS) if self._style == _SCORED else metadata
        self._ids = declared(metadata, ("bos", "eos", "eot", "eom"), len(tokens))
        self.end_tokens = reply_ends(metadata, tokens, ends)

    def files(self) -> dict[str, bytes]:
        """What text.Tokenizer takes."""
        metadata, tokens, style = self._metadata, self._tokens, self._style
        config: dict[str, str] = {f"{n}_token": tokens[index] for n, index in self._ids.items()}
        usual = style in (_SCORED, "llama3", "tekken") and metadata.values.get(_PRE) != "glm4"
        start = metadata.flag("tokenizer.ggml.add_bos_token", usual)
        with damage_in(f"the tokenizer in {metadata.where}"):
            backend = self._backend()
            # Early files of Gemma 4 deny it, and the model writes nonsense without it.
            if (start or style == _MERGED) and "bos" in self._ids:
                pieces.start_with(backend, config["bos_token"])
            files = {VOCABULARY: backend.to_str().encode(), CONFIG: json.dumps(config).encode()}
        if template := metadata.text("tokenizer.chat_template", ""):
            files[TEMPLATE] = template.encode()
        return files | suppressing(metadata.several("tokenizer.ggml.suppress_tokens", int))

    def _pre(self) -> str:
        if (pre := self._metadata.text(_PRE, _UNNAMED)) != _UNNAMED:
            return pre
        for token, pre in _BY_TOKEN.items():
            if token in self._tokens:
                return pre
        if not self._architecture.pre:
            raise ModelError(
                f"{self._metadata.where}: {_PRE} is missing or {_UNNAMED!r}, and nothing else "
                "says how to cut this model's text: convert it again with llama.cpp"
            )
        return self._architecture.pre

    def _backend(self) -> Tokenizer:
        metadata, tokens, kinds, style = self._metadata, self._tokens, self._kinds, self._style
        prefix = metadata.flag("tokenizer.ggml.add_space_prefix", style == _SCORED)
        if style == _SCORED:
            return self._by_scores(prefix)
        if not (merges := metadata.several("tokenizer.ggml.merges", str)):
            raise ValueError("it has no merges")
        if style == _MERGED:
            return pieces.sentence_pieces(tokens, self._scores, kinds, prefix, merges=merges)
        backend = pieces.byte_level(pieces.numbered(tokens), merges, style, prefix)
        if metadata.flag("tokenizer.ggml.normalizer.nfc"):
            backend.normalizer = normalizers.NFC()
        pieces.add_marked(backend, tokens, kinds)
        return backend

    def _by_scores(self, prefix: bool) -> Tokenizer:
        tokens, kinds = self._tokens, self._kinds
        stripping: set[str] = set()
        if self._architecture.strips_after_controls:
            kinds = [Kind.CONTROL if kind == Kind.USER_DEFINED else kind for kind in kinds]
            stripping = {*tokens} - {"<unk>", "<s>", "<|endoftext|>"}
        scheme = self._metadata.text(_PREFIX_SCHEME, "always")
        prefix = prefix and scheme != "never"
        backend = pieces.sentence_pieces(tokens, self._ranks(), kinds, prefix, stripping=stripping)
        if prefix:
            backend.normalizer = normalizers.Replace(" ", SPACE)
            backend.pre_tokenizer = _space_prefix(only_first=scheme == "first")
        return backend

    def _ranks(self) -> list[float]:
        """A file made from tokenizer.json gives all one score. Earlier pieces then merge first."""
        normal = {s for s, k in zip(self._scores, self._kinds, strict=True) if k == Kind.NORMAL}
        return self._scores if len(normal) > 1 else [-float(n) for n in range(len(self._scores))]


def _vocabulary(metadata: Settings, rows: int) -> tuple[list[str], list[int], list[float]]:
    """The tokens, their types and their scores, for an embedding with so many rows."""
    tokens = metadata.several("tokenizer.ggml.tokens", str)
    kinds = metadata.several("tokenizer.ggml.token_type", int) or [Kind.NORMAL] * len(tokens)
    scores = metadata.values.get(_SCORES)
    whole = isinstance(scores, list) and all(type(score) is int for score in scores)
    scores = metadata.several(_SCORES, int if whole else float) or [0.0] * len(tokens)
    # Ollama keeps Gemma 3's mark for an image, which has no row. Text must have one.
    if not 0 < len(tokens) == len(kinds) == len(scores) or Kind.NORMAL in kinds[rows:]:
        raise ModelError(
            f"{metadata.where} has {len(tokens)} tokens, {len(kinds)} token types and "
            f"{len(scores)} scores for an embedding of {rows}"
        )
    return tokens[:rows], kinds[:rows], scores[:rows]


def _space_prefix(only_first: bool) -> pre_tokenizers.PreTokenizer:
    """Puts SentencePiece's space before text whose own spaces are already written as `SPACE`."""
    if only_first:  # as the original's tokenizer.json asks
        return pre_tokenizers.Metaspace(SPACE, "first", split=False)
    # The first step puts a plain space at the very start, whatever follows, and the second rewrites
    # it. The second also puts one after each control token, unless the template has: Mistral's do.
    start = pre_tokenizers.Metaspace(" ", "first", split=False)
    return pre_tokenizers.Sequence([start, pre_tokenizers.Metaspace(SPACE, "always", split=False)])
