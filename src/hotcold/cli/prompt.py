"""The prompt of `hotcold run`, from standard input, files and the command line."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from hotcold.errors import InputError
from hotcold.progress import say, say_if_slow
from hotcold.system.console import input_is_mintty, input_is_redirected, is_terminal, read_input
from hotcold.text.files import decode_text, read_data

STDIN = Path("-")
_PATIENCE = 2  # seconds of waiting for a pipe before a note says so
_MOST_BYTES = 32 << 20  # 32 for each token of a context of a million


class Parts(NamedTuple):
    documents: list[str]
    typed: str

    def joined(self, raw: bool) -> str:
        """A question about a document works best after it. Blank lines at a document's end are
        no part of a message, but raw text keeps them."""
        documents = [text if raw else text.rstrip() for text in self.documents]
        return paragraphs([*documents, self.typed])


def paragraphs(parts: Sequence[str]) -> str:
    return "\n\n".join(part for part in parts if part)


def at_terminal() -> bool:
    """Whether there can be a chat."""
    if input_is_mintty():
        raise InputError(
            "this window has no console for a chat: put `winpty` before the command, "
            "or use Windows Terminal"
        )
    return is_terminal(sys.stdin)


def gather(typed: str | None, files: Sequence[Path]) -> Parts | None:
    """None if nothing was given, at a terminal."""
    nothing_else = typed is None and not files
    if nothing_else and at_terminal():
        return None
    # Files are read first, since one may be standard input under another name.
    documents = [read_document(file) for file in files if file != STDIN]
    piped = None
    if sys.stdin and (nothing_else or STDIN in files):
        piped = _input_text()
    elif sys.stdin and input_is_redirected():
        piped = _wait_for_input()
    if not (piped or documents or typed):
        raise InputError("the prompt is empty: give one with -p, -f or standard input")
    if piped == "" and (STDIN in files or not documents):  # as after `git diff` with no changes
        say("Standard input was empty, so the prompt goes without it.")
    documents.insert(files.index(STDIN) if STDIN in files else 0, piped or "")
    return Parts(documents, typed or "")


def read_document(file: Path) -> str:
    text = _text(read_data(file, _MOST_BYTES + 1), str(file))
    if not text.strip():
        raise InputError(f"{file} is empty")
    return text


def _wait_for_input() -> str:
    """A slow program cannot be told from an editor or a scheduler that never writes to its pipe,
    so this waits for either, and says why."""
    note = f"Waiting for standard input to end. If none will come, run with `< {os.devnull}`."
    with say_if_slow(note, _PATIENCE):
        return _input_text()


def _input_text() -> str:
    return _text(read_input(_MOST_BYTES + 1), "standard input")


def _text(data: bytes, name: str) -> str:
    if len(data) > _MOST_BYTES:
        raise InputError(f"{name} has more than {_MOST_BYTES >> 20} MiB, too much for a prompt")
    # Editors and `echo` add the last line end.
    return decode_text(data, name).removesuffix("\n") if data else ""
