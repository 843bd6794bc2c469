"""Calibration and evaluation text, cut into windows of tokens."""

import tomllib
from collections.abc import Sequence
from itertools import cycle
from os.path import commonprefix
from pathlib import Path

import numpy as np

from hotcold.chat.prompt import Chat
from hotcold.errors import Error, InputError
from hotcold.offline.text.user_text import UserText
from hotcold.text.tokenizer import Tokenizer

Window = list[int]  # its first half is treated as a prompt, and the rest as generated

_WINDOW = 256
_BRIEF_FIT = 64  # tokens of each document
_PREAMBLE_END = 12  # tokens that are kept at each end of a chat template's own system message
_LEAST_TOKENS = 512  # below this, a channel's median and a site's quantiles are mostly noise
USUAL_TOKENS = 6000  # in all of our own text to fit on


def built_in(name: str, tokenizer: Tokenizer) -> list[Window]:
    """The documents of "fit", "check" or "eval"; any first few of them are a fair mix of kinds."""
    return read_documents(Path(__file__).parent / "texts" / f"{name}.toml", tokenizer)


def read_documents(source: Path, tokenizer: Tokenizer) -> list[Window]:
    """From a TOML file, in which each `document` has a `text` or the `turns` of a chat."""
    documents = tomllib.loads(source.read_text("utf-8"))["document"]
    chat = Chat(tokenizer)
    return [_encode(each.get("turns") or [each["text"]], tokenizer, chat) for each in documents]


def _encode(turns: Sequence[str], tokenizer: Tokenizer, chat: Chat) -> Window:
    if len(turns) > 1:
        roles = cycle(("user", "assistant"))
        messages = [{"role": next(roles), "content": turn} for turn in turns]
        try:
            return chat.encode(messages, add_generation_prompt=False)
        except Error:
            pass  # no usable template: the turns still make good plain text
    return tokenizer.start_tokens + tokenizer.encode_plain("\n\n".join(turns))


def without_long_preamble(windows: Sequence[Window]) -> list[Window]:
    """Some chat templates open with hundreds of tokens of their own, today's date among them.
    Short windows would hold nothing else, so the middle of what several share is cut out."""
    shortened = []
    for window in windows:
        alike = [other for other in windows if other[:_PREAMBLE_END] == window[:_PREAMBLE_END]]
        shared = len(commonprefix(alike)) if len(alike) > 1 else 0
        if shared > 2 * _PREAMBLE_END:
            shortened.append(window[:_PREAMBLE_END] + window[shared - _PREAMBLE_END :])
        else:
            shortened.append(window)
    return shortened


def cut(tokens: Sequence[int], size: int, start_tokens: Sequence[int]) -> list[Window]:
    """Whole windows of `size`, each opening with the tokens that every prompt opens with."""
    step = size - len(start_tokens)
    return [[*start_tokens, *tokens[i : i + step]] for i in range(0, len(tokens) - step + 1, step)]


def most_tokens(effort: str, predictors: bool) -> tuple[int, int]:
    """That `calibration` gives to fit on and to measure on. Our own text may have fewer."""
    size, fitted, checked = _sizes(effort, predictors)
    return size * fitted, size * checked


def _sizes(effort: str, predictors: bool) -> tuple[int, int, int]:
    """The tokens of a window, and the numbers of windows to fit on and to measure on."""
    if effort == "quick":
        return (_WINDOW, 40, 8) if predictors else (_WINDOW // 2, 12, 6)
    return _WINDOW, 128 if predictors else 30, 20


def calibration(
    text: UserText | None, tokenizer: Tokenizer, context: int, effort: str, predictors: bool = False
) -> tuple[list[Window], list[Window]]:
    """Windows to fit on, and others to measure on, from the user's text or else from ours.

    Fitting predictors takes more text than fitting thresholds, whatever the effort.
    """
    quick = effort == "quick"
    brief = quick and not predictors  # many short windows fit as well as fewer long ones
    size, fitted, checked = _sizes(effort, predictors)
    size = min(context, size)
    if not text:
        fit, check = (without_long_preamble(built_in(name, tokenizer)) for name in ("fit", "check"))
        longest = min(context, 2 * _WINDOW)
        fit = [window[:longest][: _BRIEF_FIT if brief else None] for window in fit]
        return fit, [w[:size] for w in check[:checked]] if quick else [w[:longest] for w in check]

    tokens = tokenizer.encode_plain(text.sample)
    if len(tokens) < _LEAST_TOKENS:
        raise InputError(
            f"the calibration text ({', '.join(text.names)}) has {len(tokens)} tokens; "
            f"it needs at least {_LEAST_TOKENS}"
        )
    windows = cut(tokens, min(size, len(tokens) // 4), tokenizer.start_tokens)
    # Evenly spaced, so that every file and every part of a long one has a say.
    count = min(len(windows), checked + fitted)
    chosen = [windows[i] for i in np.linspace(0, len(windows) - 1, count).astype(int)]
    checked = max(1, count * checked // (checked + fitted))
    held_out = [(i + 1) * checked // count > i * checked // count for i in range(count)]
    return (
        [window for window, held in zip(chosen, held_out, strict=True) if not held],
        [window for window, held in zip(chosen, held_out, strict=True) if held],
    )
