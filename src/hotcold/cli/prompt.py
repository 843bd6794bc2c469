"""The prompt of `hotcold run`, from standard input, a file and the command line."""

import os
import select
import stat
import sys
from pathlib import Path
from typing import NamedTuple

from hotcold.errors import InputError
from hotcold.progress import say
from hotcold.text.files import decode_text, read_data

STDIN = Path("-")
_PATIENCE = 3  # seconds for a pipe's first byte, when there is a prompt without it
_MOST_BYTES = 32 << 20  # 32 for each token of a context of a million


class Parts(NamedTuple):
    documents: list[str]
    typed: str

    def joined(self, raw: bool) -> str:
        """A question about a document works best after it. Blank lines at a document's end are
        no part of a message, but raw text keeps them."""
        documents = [text if raw else text.rstrip() for text in self.documents]
        return "\n\n".join(part for part in (*documents, self.typed) if part)


def at_terminal() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def gather(typed: str | None, file: Path | None) -> Parts | None:
    """None if nothing was given, at a terminal."""
    nothing_else = typed is None and file is None
    if nothing_else and at_terminal():
        return None
    # The file is read first, since it may be standard input under another name.
    from_file = read_document(file) if file and file != STDIN else ""
    piped = None
    if sys.stdin and (nothing_else or file == STDIN or _input_is_coming()):
        piped = _text(sys.stdin.buffer.read(_MOST_BYTES + 1), "standard input")
    if not (piped or from_file or typed):
        raise InputError("the prompt is empty: give one with -p, -f or standard input")
    if piped == "" and not from_file:  # as after `git diff` with no changes
        say("Standard input was empty, so the prompt goes without it.")
    return Parts([piped or "", from_file], typed or "")


def read_document(file: Path) -> str:
    text = _text(read_data(file, _MOST_BYTES + 1), str(file))
    if not text.strip():
        raise InputError(f"{file} is empty")
    return text


def _input_is_coming() -> bool:
    """Editors and schedulers start programs on a pipe that they never write to, or close."""
    try:
        descriptor = sys.stdin.fileno()
        mode = os.fstat(descriptor).st_mode
    except (OSError, ValueError):
        return False
    if not (stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode) or stat.S_ISREG(mode)):
        return False
    if select.select([descriptor], [], [], _PATIENCE)[0]:
        return True
    say(
        f"Standard input gave nothing in {_PATIENCE} s, so it is left out. "
        "`-f -` waits for it, and `< /dev/null` skips the wait."
    )
    return False


def _text(data: bytes, name: str) -> str:
    if len(data) > _MOST_BYTES:
        raise InputError(f"{name} has more than {_MOST_BYTES >> 20} MiB, too much for a prompt")
    # Editors and `echo` add the last line end.
    return decode_text(data, name).removesuffix("\n") if data else ""
