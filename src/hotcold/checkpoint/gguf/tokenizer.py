"""The tokenizer and chat template in a GGUF file's metadata."""

import json

from hotcold.checkpoint import pieces
from hotcold.checkpoint.pieces import Kind
from hotcold.checkpoint.settings import Settings
from hotcold.checkpoint.vocabulary import damage_in
from hotcold.errors import ModelError
from hotcold.text.settings import CONFIG, TEMPLATE, VOCABULARY

# By tokenizer.ggml.pre.
_STYLES = {
    "gpt-2": "gpt2",
    "olmo": "gpt2",
    "smollm": "digits",
    "starcoder": "digits",
    "refact": "digits",
    "falcon": "falcon",
    "llama-bpe": "llama3",
    "llama-v3": "llama3",
    "llama3": "llama3",
    "smaug-bpe": "llama3",  # the converter's name for a Llama 3 tokenizer that was saved again
    "dbrx": "cl100k",  # Phi-4's too
    "qwen2": "qwen2",
    "deepseek-r1-qwen": "qwen2",
    "qwen35": "qwen35",
    "tekken": "tekken",
    "pixtral": "tekken",
}
_IMPLIED = {"falcon": "falcon", "opt": "gpt-2", "qwen2": "qwen2"}  # in files older than that key
# A file has room for few end tokens, so the others that its model may use are known by name.
_ENDS = {"<|endoftext|>", "<|im_end|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|end|>"}
_MODEL, _PRE = "tokenizer.ggml.model", "tokenizer.ggml.pre"


class EmbeddedTokenizer:
    """Opening checks the metadata; `files` does the slower conversion."""

    def __init__(self, metadata: Settings, architecture: str, vocab_size: int) -> None:
        self._metadata, self._architecture = metadata, architecture
        self._style = None  # stands for SentencePiece
        if metadata.text(_MODEL) == "gpt2":
            self._style = _STYLES.get(metadata.text(_PRE, _IMPLIED.get(architecture)))
            if self._style is None:
                raise metadata.unsupported(_PRE, ", ".join(_STYLES))
        elif metadata.text(_MODEL) != "llama":
            raise metadata.unsupported(_MODEL, "llama, gpt2")
        self._tokens = tokens = metadata.several("tokenizer.ggml.tokens", str)
        kinds = metadata.several("tokenizer.ggml.token_type", int)
        self._kinds = kinds or [Kind.NORMAL] * len(tokens)
        self._scores = metadata.several("tokenizer.ggml.scores", float) or [0.0] * len(tokens)
        if not 0 < len(tokens) == len(self._kinds) == len(self._scores) <= vocab_size:
            raise ModelError(
                f"{metadata.where} has {len(tokens)} tokens, {len(self._kinds)} token types and "
                f"{len(self._scores)} scores for an embedding of {vocab_size}"
            )
        usual = {} if self._style else {"bos": 1, "eos": 2}
        self._ids: dict[str, int] = {}
        for name in ("bos", "eos", "eot", "eom"):
            index = metadata.values.get(f"tokenizer.ggml.{name}_token_id", usual.get(name))
            if type(index) is int and 0 <= index < len(tokens):  # some files say "none" with -1
                self._ids[name] = index

    @property
    def end_tokens(self) -> tuple[int, ...]:
        marked = enumerate(zip(self._tokens, self._kinds, strict=True))
        known = {index for index, (text, kind) in marked if kind == Kind.CONTROL and text in _ENDS}
        return tuple(sorted(known.union(i for name, i in self._ids.items() if name != "bos")))

    def files(self) -> dict[str, bytes]:
        """What text.Tokenizer takes."""
        metadata, tokens, style = self._metadata, self._tokens, self._style
        config: dict[str, str] = {f"{n}_token": tokens[index] for n, index in self._ids.items()}
        prefix = metadata.flag("tokenizer.ggml.add_space_prefix", style is None)
        usual = style in (None, "llama3", "tekken") or self._architecture == "opt"
        with damage_in(f"the tokenizer in {metadata.where}"):
            if style:
                merges = metadata.several("tokenizer.ggml.merges", str)
                if not merges:
                    raise ValueError("it has no merges")
                backend = pieces.byte_level(pieces.numbered(tokens), merges, style, prefix)
                pieces.add_marked(backend, tokens, self._kinds)
            else:
                backend = pieces.sentence_pieces(tokens, self._ranks(), self._kinds, prefix)
                config["tokenizer_class"] = "LlamaTokenizer"
            if metadata.flag("tokenizer.ggml.add_bos_token", usual) and "bos" in self._ids:
                pieces.start_with(backend, config["bos_token"])
            files = {VOCABULARY: backend.to_str().encode(), CONFIG: json.dumps(config).encode()}
        if template := metadata.text("tokenizer.chat_template", ""):
            files[TEMPLATE] = template.encode()
        return files

    def _ranks(self) -> list[float]:
        """A file made from tokenizer.json gives all one score. Earlier pieces then merge first."""
        normal = {s for s, k in zip(self._scores, self._kinds, strict=True) if k == Kind.NORMAL}
        return self._scores if len(normal) > 1 else [-float(n) for n in range(len(self._scores))]
