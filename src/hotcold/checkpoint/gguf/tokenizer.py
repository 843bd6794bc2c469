"""The tokenizer and chat template in a GGUF file's metadata."""

import json

from tokenizers import Tokenizer, normalizers

from hotcold.checkpoint import pieces
from hotcold.checkpoint.pieces import Kind
from hotcold.checkpoint.settings import Settings
from hotcold.checkpoint.vocabulary import damage_in
from hotcold.errors import ModelError
from hotcold.text.settings import CONFIG, TEMPLATE, VOCABULARY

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
# In files older than that key.
_IMPLIED = {"falcon": "falcon", "gpt2": "gpt-2", "opt": "gpt-2", "qwen2": "qwen2"}
# A file has room for few end tokens, so the others that its model may use are known by name.
_ENDS = {
    *("<|endoftext|>", "<|im_end|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|end|>"),
    *("<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>", "<|return|>", "<|call|>"),
}
# Gemma 4's control tokens that the converter calls text, for the sake of llama.cpp's own parser.
_SHOWN_CONTROLS = {
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>"),
    *("<|tool_response>", "<tool_response|>", '<|"|>'),
}
_MODEL, _PRE = "tokenizer.ggml.model", "tokenizer.ggml.pre"


def refuse_kind(metadata: Settings) -> None:
    """A tokenizer that we cannot build. The metadata may be partial."""
    if metadata.text(_MODEL, "llama") not in _MODELS:
        raise metadata.unsupported(_MODEL, ", ".join(_MODELS))
    if metadata.text(_MODEL, "llama") == "gpt2" and metadata.text(_PRE, "gpt-2") not in _STYLES:
        raise metadata.unsupported(_PRE, ", ".join(_STYLES))
    for key in ("lowercase", "strip_accents"):
        if metadata.flag(f"tokenizer.ggml.normalizer.{key}"):
            raise metadata.unsupported(f"tokenizer.ggml.normalizer.{key}")


class EmbeddedTokenizer:
    """Opening checks the metadata; `files` does the slower conversion."""

    def __init__(self, metadata: Settings, architecture: str, vocab_size: int) -> None:
        self._metadata, self._architecture = metadata, architecture
        refuse_kind(metadata)
        style = _MODELS[metadata.text(_MODEL)]
        self._style = style or _STYLES[metadata.text(_PRE, _IMPLIED.get(architecture))]
        self._tokens = tokens = metadata.several("tokenizer.ggml.tokens", str)
        kinds = metadata.several("tokenizer.ggml.token_type", int)
        self._kinds = kinds or [Kind.NORMAL] * len(tokens)
        self._scores = metadata.several("tokenizer.ggml.scores", float) or [0.0] * len(tokens)
        if not 0 < len(tokens) == len(self._kinds) == len(self._scores) <= vocab_size:
            raise ModelError(
                f"{metadata.where} has {len(tokens)} tokens, {len(self._kinds)} token types and "
                f"{len(self._scores)} scores for an embedding of {vocab_size}"
            )
        if self._style == _MERGED:
            marked = zip(tokens, self._kinds, strict=True)
            self._kinds = [Kind.CONTROL if t in _SHOWN_CONTROLS else kind for t, kind in marked]
        usual = {"bos": 1, "eos": 2} if self._style == _SCORED else {}
        self._ids: dict[str, int] = {}
        for name in ("bos", "eos", "eot", "eom"):
            index = metadata.values.get(f"tokenizer.ggml.{name}_token_id", usual.get(name))
            if type(index) is int and 0 <= index < len(tokens):  # some files say "none" with -1
                self._ids[name] = index

    @property
    def end_tokens(self) -> tuple[int, ...]:
        marked = enumerate(zip(self._tokens, self._kinds, strict=True))
        added = Kind.CONTROL, Kind.USER_DEFINED  # a fine-tune's marks often have the second type
        known = {text: index for index, (text, kind) in marked if kind in added}
        ends = {known[text] for text in _ENDS if text in known}
        ends.update(index for name, index in self._ids.items() if name != "bos")
        if "<|return|>" in known:  # gpt-oss goes on after "<|end|>", which closes one channel
            ends.discard(known.get("<|end|>", -1))
        return tuple(sorted(ends))

    def files(self) -> dict[str, bytes]:
        """What text.Tokenizer takes."""
        metadata, tokens, style = self._metadata, self._tokens, self._style
        config: dict[str, str] = {f"{n}_token": tokens[index] for n, index in self._ids.items()}
        usual = style in (_SCORED, "llama3", "tekken") and metadata.values.get(_PRE) != "glm4"
        start = metadata.flag("tokenizer.ggml.add_bos_token", usual or self._architecture == "opt")
        with damage_in(f"the tokenizer in {metadata.where}"):
            backend = self._backend()
            # It makes the leading space follow transformers. Phi-3 was trained with one after each
            # control token, which also swallows the line break that its template puts there.
            if style == _SCORED and self._architecture != "phi3":
                config["tokenizer_class"] = "LlamaTokenizer"
            # Early files of Gemma 4 deny it, and the model writes nonsense without it.
            if (start or style == _MERGED) and "bos" in self._ids:
                pieces.start_with(backend, config["bos_token"])
            files = {VOCABULARY: backend.to_str().encode(), CONFIG: json.dumps(config).encode()}
        if template := metadata.text("tokenizer.chat_template", ""):
            files[TEMPLATE] = template.encode()
        return files

    def _backend(self) -> Tokenizer:
        metadata, tokens, kinds, style = self._metadata, self._tokens, self._kinds, self._style
        prefix = metadata.flag("tokenizer.ggml.add_space_prefix", style == _SCORED)
        if style == _SCORED:
            stripping: set[str] = set()
            if self._architecture == "phi3":
                kinds = [Kind.CONTROL if kind == Kind.USER_DEFINED else kind for kind in kinds]
                stripping = {*tokens} - {"<unk>", "<s>", "<|endoftext|>"}
            return pieces.sentence_pieces(tokens, self._ranks(), kinds, prefix, stripping=stripping)
        if not (merges := metadata.several("tokenizer.ggml.merges", str)):
            raise ValueError("it has no merges")
        if style == _MERGED:
            return pieces.sentence_pieces(tokens, self._scores, kinds, prefix, merges=merges)
        backend = pieces.byte_level(pieces.numbered(tokens), merges, style, prefix)
        if metadata.flag("tokenizer.ggml.normalizer.nfc"):
            backend.normalizer = normalizers.NFC()
        pieces.add_marked(backend, tokens, kinds)
        return backend

    def _ranks(self) -> list[float]:
        """A file made from tokenizer.json gives all one score. Earlier pieces then merge first."""
        normal = {s for s, k in zip(self._scores, self._kinds, strict=True) if k == Kind.NORMAL}
        return self._scores if len(normal) > 1 else [-float(n) for n in range(len(self._scores))]
