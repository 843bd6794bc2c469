"""A checkpoint's tokenizer in whichever files it ships, as the files that text.Tokenizer takes."""

import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from tokenizers import AddedToken, Regex, Tokenizer, normalizers

from hotcold.errors import Error, ModelError
from hotcold.sources import files, tekken
from hotcold.sources.files import ADDED, MERGES, PIECES, TEKKEN, WORDS
from hotcold.sources.hub import Folder
from hotcold.sources.pieces import byte_level, sentence_pieces, start_with
from hotcold.sources.settings import Settings, read_bytes
from hotcold.text import settings as text
from hotcold.text.settings import CONFIG, TOKEN_MAP, VOCABULARY, one_line

_STYLES = {"GPT2Tokenizer": "gpt2", "Qwen2Tokenizer": "qwen2"}
_END_OF_TEXT = "<|endoftext|>"


def read(folder: Folder, present: Collection[str]) -> dict[str, bytes]:
    """The files for text.Tokenizer. A tokenizer.json is made if there is none."""
    names = [name for name in files.tokenizer_files(present) if name in files.TOKENIZER_FILES]
    kept = {name: read_bytes(folder / name) for name in names}
    if VOCABULARY in kept:
        return kept
    settings = text.Settings(kept)
    config = Settings(settings.config, f"{folder}/{CONFIG}")
    start: str | None
    if TEKKEN in present:
        with damage_in(folder / TEKKEN):
            backend, implied = tekken.read(folder / TEKKEN)
        kept[CONFIG], start = _completed(settings, implied), implied["bos_token"]
    elif PIECES in present:
        with damage_in(folder / PIECES):
            backend, start = _sentencepiece(read_bytes(folder / PIECES))
    else:
        model = Settings.read(folder / files.CONFIG).values if files.CONFIG in present else {}
        backend, start = _byte_level(folder, config, str(model.get("model_type")))
    with damage_in(f"{folder}/{ADDED if ADDED in present else CONFIG}"):
        added = Settings.read(folder / ADDED).values if ADDED in present else {}
        _add_tokens(backend, added, settings, json.loads(kept.get(TOKEN_MAP, "{}")))
    with damage_in(config.where):
        if config.flag("add_bos_token", start is not None):
            start_with(backend, settings.tokens.get("bos_token", start or _END_OF_TEXT))
    return kept | {VOCABULARY: backend.to_str().encode()}


def _completed(settings: text.Settings, implied: dict[str, str | None]) -> bytes:
    """tokenizer_config.json, with the implied entries that the checkpoint's files leave out."""
    given = set(settings.tokens) | ({"chat_template"} if settings.template else set())
    missing = {key: value for key, value in implied.items() if key not in given}
    return json.dumps(settings.config | missing).encode()


@contextmanager
def damage_in(where: object) -> Iterator[None]:
    """Reports any failure of the tokenizer libraries as damage to a file."""
    try:
        yield
    except (Error, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # they raise plain Exception, and a Rust panic is not even that
        raise ModelError(f"{where} is damaged: {one_line(error)[:200]}") from None


def _sentencepiece(data: bytes) -> tuple[Tokenizer, str | None]:
    """The tokenizer, and the token that starts a prompt unless the config says otherwise."""
    # Deferred, because few checkpoints need it.
    from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2

    model = sentencepiece_model_pb2.ModelProto.FromString(data)  # type: ignore[attr-defined]
    trainer, rules = model.trainer_spec, model.normalizer_spec
    # These come last, so without them the file is cut off.
    if not (model.HasField("trainer_spec") and model.HasField("normalizer_spec")):
        raise ValueError("it is cut off, or is not a SentencePiece model")
    if trainer.model_type not in (trainer.BPE, trainer.UNIGRAM):
        raise ValueError("it is neither a BPE nor a unigram model")
    if trainer.treat_whitespace_as_suffix or not rules.escape_whitespaces:
        raise ValueError("its way of marking spaces is not supported")
    start = SentencePieceProcessor(model_proto=data).bos_id()  # loading checks the rest
    cleaning: list[normalizers.Normalizer] = []
    if rules.precompiled_charsmap:
        cleaning.append(normalizers.Precompiled(rules.precompiled_charsmap))
    if rules.remove_extra_whitespaces:
        cleaning.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
    pieces, scores, kinds = zip(*((p.piece, p.score, p.type) for p in model.pieces), strict=True)
    unigram = trainer.model_type == trainer.UNIGRAM
    backend = sentence_pieces(pieces, scores, kinds, rules.add_dummy_prefix, unigram, cleaning)
    return backend, pieces[start] if start >= 0 else None


def _byte_level(folder: Folder, config: Settings, family: str) -> tuple[Tokenizer, str | None]:
    """Like `_sentencepiece`. The two files do not say how text is cut, so the class must."""
    usual = "Qwen2Tokenizer" if family.startswith("qwen") else "GPT2Tokenizer"
    style = _STYLES.get(config.text("tokenizer_class", usual).removesuffix("Fast"))
    if style is None:
        raise config.unsupported("tokenizer_class", f"{', '.join(_STYLES)}, or a {VOCABULARY}")
    words = Settings.read(folder / WORDS).values
    with damage_in(folder / WORDS):
        if not words or sorted(words.values()) != list(range(len(words))):
            raise ValueError("its ids do not count up from 0")
    with damage_in(folder / MERGES):
        lines = read_bytes(folder / MERGES).decode("utf-8-sig").splitlines()
        merges = [line for line in lines if line and not line.startswith("#version")]
        backend = byte_level(words, merges, style, config.flag("add_prefix_space"))
    if _END_OF_TEXT in words and family != "opt":
        backend.add_special_tokens([_END_OF_TEXT])
    return backend, "</s>" if family == "opt" else None


def _add_tokens(
    backend: Tokenizer, added: dict[str, int], settings: text.Settings, named: dict[str, object]
) -> None:
    """Append the tokens that were added after training, each at the id that it was given."""
    special = set(settings.tokens.values())
    for source in (settings.config, named):
        for key in ("additional_special_tokens", "extra_special_tokens"):
            if isinstance(listed := source.get(key), list):
                special.update(t["content"] if isinstance(t, dict) else t for t in listed)
    tokens = {index: {"content": content} for content, index in added.items()}
    for index, flags in (settings.config.get("added_tokens_decoder") or {}).items():
        tokens[int(index)] = flags
    new = []
    for _, flags in sorted(tokens.items()):
        content = flags["content"]
        edges = {n: bool(flags.get(n)) for n in ("lstrip", "rstrip", "single_word")}
        control = content in special or bool(flags.get("special"))
        new.append(AddedToken(content, special=control, normalized=False, **edges))
    backend.add_tokens(new)
    for index, flags in tokens.items():
        if backend.token_to_id(flags["content"]) != index:
            raise ValueError(f"the token {flags['content']!r} cannot have the id {index}")
