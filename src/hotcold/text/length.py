"""Refuses a text that is far too long before it is tokenized, which takes 450 bytes a token."""

from hotcold.errors import PromptTooLong
from hotcold.text.tokenizer import Tokenizer

_PIECE = 20_000  # characters; from this length on, the tokenizer lets other threads run
_CUT_TOKENS = 40  # more than a piece gains from its start tokens and from being cut mid-word


def check_length(tokenizer: Tokenizer, text: str, context: int, before: int = 0) -> None:
    """Raises if `text` surely overfills the context, after so many tokens `before` it.

    It reads no further than that. What passes has about a context of tokens at most, and is then
    tokenized whole and counted exactly.
    """
    if len(text) <= _PIECE:
        return
    count = before
    for start in range(0, len(text), _PIECE):
        # A lone surrogate is reported later, with its place in the whole.
        piece = text[start : start + _PIECE].encode(errors="replace").decode()
        count += len(tokenizer.encode(piece)) - _CUT_TOKENS
        if count > context:
            raise too_long(f"at least {count}", context)


def encode_within(tokenizer: Tokenizer, text: str, context: int) -> list[int]:
    """As `Tokenizer.encode`, in time and memory that the context bounds."""
    if isinstance(text, str):  # or the tokenizer says what is wrong
        check_length(tokenizer, text, context)
    return tokenizer.encode(text)


def encode_chat_within(tokenizer: Tokenizer, marked: str, context: int) -> list[int]:
    """As `Guard.encode`, bounded likewise. Only a long message needs to be tokenized twice."""
    ids: list[int] = []
    for piece in tokenizer.guard.cut(marked, _PIECE):
        if len(ids) > context:
            raise too_long(f"at least {len(ids)}", context)
        if len(piece) > 2 * _PIECE:
            check_length(tokenizer, piece.replace(tokenizer.guard.marker, ""), context, len(ids))
        ids += tokenizer.guard.encode(piece)
    return ids


def too_long(tokens: int | str, context: int) -> PromptTooLong:
    # LangChain and other clients recognise the error by the words "prompt is too long".
    return PromptTooLong(
        f"the prompt is too long: it has {tokens} tokens, too many for a context of {context}"
    )
