"""Builds a tokenizer from a list of pieces, as SentencePiece, GPT-2 and GGUF files keep them."""

from collections.abc import Collection, Iterable, Sequence
from enum import IntEnum

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors
from tokenizers import pre_tokenizers as splitters

from hotcold.text.splitting import STYLES, byte_splitters

SPACE = "▁"
_LONGEST_PIECE = 512  # SentencePiece's own limit; finding a piece's merges takes quadratic time


class Kind(IntEnum):
    """The kinds of piece, numbered alike by SentencePiece and GGUF."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


def byte_level(
    vocabulary: dict[str, int], merges: Iterable[str], style: str, prefix: bool = False
) -> Tokenizer:
    """GPT-2's kind of BPE. A merge is two pieces with a space between; `prefix` adds a space."""
    pairs = _pairs(vocabulary, merges)
    whole_words = style in ("llama3", "tekken", "o200k")  # tiktoken looks a word up first
    backend = Tokenizer(models.BPE(vocabulary, pairs, ignore_merges=whole_words))
    if style in ("qwen2", "qwen35"):
        backend.normalizer = normalizers.NFC()
    cuts: list[splitters.PreTokenizer]
    if style == "gpt2":  # the library's own pattern, which comes after the prefix
        cuts = [splitters.ByteLevel(add_prefix_space=prefix)]
    else:
        cuts = byte_splitters(STYLES[style])
    if style == "falcon":  # it cuts numbers last, when a byte written as "½" also counts as one
        cuts += [splitters.Digits(), splitters.Split(Regex("[0-9]{3}"), "isolated")]
    backend.pre_tokenizer = splitters.Sequence(cuts)
    backend.decoder = decoders.ByteLevel()
    return backend


def ranked_bytes(controls: Sequence[str], words: Sequence[str], pattern: str) -> Tokenizer:
    """tiktoken's kind of BPE, which lists no merges: an earlier word is made before a later one.

    The control tokens have the first ids.
    """
    tokens = [*controls, *words]
    kinds = [Kind.CONTROL] * len(controls) + [Kind.NORMAL] * len(words)
    merges = _merges(tokens, [-rank for rank in range(len(tokens))], kinds)
    backend = Tokenizer(models.BPE(numbered(tokens), merges, ignore_merges=True))
    backend.pre_tokenizer = splitters.Sequence(byte_splitters([pattern]))
    backend.decoder = decoders.ByteLevel()
    add_marked(backend, tokens, kinds)
    return backend


def sentence_pieces(
    pieces: Sequence[str],
    scores: Sequence[float],
    kinds: Sequence[int],
    prefix: bool = True,
    unigram: bool = False,
    cleaning: Sequence[normalizers.Normalizer] = (),
    merges: Sequence[str] = (),
    stripping: Collection[str] = (),
) -> Tokenizer:
    """SentencePiece's BPE or unigram model. `cleaning` is what it does to text first.

    `merges` take the place of the scores. `stripping` is as in `add_marked`.
    """
    unknown = kinds.index(Kind.UNKNOWN) if Kind.UNKNOWN in kinds else None
    fallback = Kind.BYTE in kinds
    if unigram:
        # The library matches every piece against the text, so the others must never win.
        scored = zip(pieces, scores, kinds, strict=True)
        least = min(scores, default=0) * _LONGEST_PIECE
        entries = [(p, least if k == Kind.BYTE else score) for p, score, k in scored]
        backend = Tokenizer(models.Unigram(entries, unknown, fallback))
    else:
        ids = numbered(pieces)
        model = models.BPE(
            ids,
            _pairs(ids, merges) or _merges(pieces, scores, kinds),
            unk_token=None if unknown is None else pieces[unknown],
            fuse_unk=True,
            byte_fallback=fallback,
        )
        backend = Tokenizer(model)
    steps = [*cleaning, normalizers.Replace(" ", SPACE)]
    if prefix and Kind.USER_DEFINED in kinds:  # a normalizer would add a space after each one
        backend.pre_tokenizer = splitters.Metaspace(SPACE, "first", split=False)
    elif prefix:
        steps.append(normalizers.Prepend(SPACE))
    backend.normalizer = normalizers.Sequence(steps)
    undo = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*undo, decoders.Strip(" ", left=1)] if prefix else undo)
    add_marked(backend, pieces, kinds, stripping)
    return backend


def numbered(pieces: Sequence[str]) -> dict[str, int]:
    """Each piece's id. A repeat gets a name that no text reaches, as ids may have no gaps."""
    ids: dict[str, int] = {}
    for index, piece in enumerate(pieces):
        while not piece or piece in ids:
            piece += f"<unused {index}>"
        ids[piece] = index
    return ids


def add_marked(
    backend: Tokenizer, pieces: Iterable[str], kinds: Iterable[int], stripping: Collection[str] = ()
) -> None:
    """Make the control and user-defined pieces match whole, before anything is merged.

    Those in `stripping` swallow the white space after them.
    """
    marked = (Kind.UNKNOWN, Kind.CONTROL, Kind.USER_DEFINED)
    backend.add_tokens(
        [
            AddedToken(
                piece,
                special=kind != Kind.USER_DEFINED,
                normalized=False,
                rstrip=piece in stripping,
            )
            for piece, kind in zip(pieces, kinds, strict=True)
            if kind in marked and piece
        ]
    )


def start_with(backend: Tokenizer, token: str) -> None:
    """Put `token` before every prompt."""
    index = backend.token_to_id(token)
    if index is None:
        raise ValueError(f"the start token {token!r} is not in the vocabulary")
    start = {"id": "start", "ids": [index], "tokens": [token]}
    backend.post_processor = processors.TemplateProcessing("start $A", special_tokens=[start])


def _pairs(vocabulary: dict[str, int], merges: Iterable[str]) -> list[tuple[str, str]]:
    pairs = [merge.partition(" ")[::2] for merge in merges]
    for left, right in pairs:  # the library would panic, and print its own report
        if not (left in vocabulary and right in vocabulary and left + right in vocabulary):
            raise ValueError(f"the merge {f'{left} {right}'[:60]!r} does not fit the vocabulary")
    return pairs


def _merges(
    pieces: Sequence[str], scores: Sequence[float], kinds: Sequence[int]
) -> list[tuple[str, str]]:
    """SentencePiece joins whichever neighbours make the piece with the highest score."""
    scored = zip(pieces, scores, kinds, strict=True)
    normal = {p: s for p, s, kind in scored if kind == Kind.NORMAL and len(p) <= _LONGEST_PIECE}
    pairs = [
        (piece[:cut], piece[cut:])
        for piece in normal
        for cut in range(1, len(piece))
        if piece[:cut] in normal and piece[cut:] in normal
    ]
    # Among equals it takes the leftmost, which in a run of spaces has the longest left part.
    return sorted(pairs, key=lambda pair: (-normal["".join(pair)], -len(pair[0]), -len(pair[1])))
