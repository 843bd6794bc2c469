"""What a line that begins with a slash does in the terminal chat."""

import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields
from pathlib import Path

from hotcold.cli.conversation import Conversation
from hotcold.cli.prompt import read_document
from hotcold.cli.spelling import nearest
from hotcold.engine.sampler import Sampling
from hotcold.errors import InputError, check_number
from hotcold.progress import say
from hotcold.system.paths import check_storable, user_path

# A word with a dot or a second slash is a path, and so part of a message.
_COMMAND = re.compile(r"(/(?:\?|[a-z][\w-]*))(?:\s+(.*))?", re.IGNORECASE | re.DOTALL)
_LEAVE = ("/bye", "/exit", "/quit")
_HELP = """\
  /system TEXT      Set the system message. "" removes it, and nothing shows it
  /set NAME VALUE   Change a setting, as in /set temp 0.2. /set alone shows them
  /save FILE        Write the conversation to a new file
  /load FILE        Go on from a saved conversation, in place of this one
  /clear            Start a new conversation
  /send TEXT        Send a message that begins like a command
  /bye              Leave, as do /exit and Ctrl-D
  Ctrl-C            Stop a reply, or drop what you have typed
  Alt-Enter         Start a new line, as does Enter after \\, or after Esc. A paste stays whole
  Up, Ctrl-R        Recall or search earlier messages"""

# From the names of `run`'s flags to those of the API, which /set takes too.
_SETTINGS = {
    "temp": "temperature",
    "top-k": "top_k",
    "top-p": "top_p",
    "min-p": "min_p",
    "repeat-penalty": "repeat_penalty",
    "seed": "seed",
    "n-predict": "max_tokens",
}
_MINUS_ONE_IS_NONE = ("seed", "max_tokens")


def split_command(message: str) -> tuple[str, str] | None:
    """A command's name, known or not, and what follows it. None for a message to the model."""
    found = _COMMAND.fullmatch(message.strip())
    return (found[1].lower(), found[2] or "") if found else None


def is_known_command(line: str) -> bool:
    command = split_command(line)
    return command is not None and command[0] in _NAMES


def obey(conversation: Conversation, name: str, argument: str) -> bool:
    """Whether the chat goes on."""
    send = "Begin with /send to send it to the model."
    if name in _WITH_ARGUMENT:
        try:
            _WITH_ARGUMENT[name](conversation, argument)
        except InputError as error:
            say(f"{name}: {error}")
    elif name not in _NAMES:
        near = nearest(name, _NAMES)
        advice = f"did you mean {near}?" if near else "see /help."
        say(f"There is no command {name}: {advice} {send}")
    elif argument:
        say(f"{name} takes nothing after it. {send}")
    elif name in _LEAVE:
        return False
    elif name == "/clear":
        conversation.clear()
        say("This is a new conversation.")
    else:
        say(_HELP)
    return True


def _send(conversation: Conversation, text: str) -> None:
    if not text:
        raise InputError("give a message after it")
    conversation.answer(text)


def _system(conversation: Conversation, text: str) -> None:
    if text:
        conversation.set_system(_unquoted(text) or None)
    if conversation.system is None:
        say("There is no system message.")
    else:
        say("The system message is set." if text else conversation.system)


def _set(conversation: Conversation, argument: str) -> None:
    """Ollama's `/set parameter NAME VALUE` and `/set system TEXT` work too."""
    settings = conversation.settings
    if not argument:
        for flag, key in _SETTINGS.items():
            say(f"  {flag:16}{-1 if settings[key] is None else settings[key]}")
        return
    name, text = [*argument.removeprefix("parameter ").split(maxsplit=1), ""][:2]
    if name == "system":
        _system(conversation, text)
        return
    key = "max_tokens" if name == "num_predict" else _SETTINGS.get(name.replace("_", "-"), name)
    if key not in _SETTINGS.values():
        raise InputError(f"there is no setting {name!r}, only {', '.join(_SETTINGS)}")
    value = _number(name, text)
    changed = {key: None if value == -1 and key in _MINUS_ONE_IS_NONE else value}
    if key in (field.name for field in fields(Sampling)):
        Sampling(**changed)  # type: ignore[arg-type]  # which checks it
    else:
        check_number(name, value, -1, whole=True)
    settings.update(changed)
    say(f"{name} is now {value}.")


def _number(name: str, text: str) -> float:
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    raise InputError(f"{name} needs a number after it")


def _save(conversation: Conversation, argument: str) -> None:
    path, messages = _path(argument), conversation.messages()
    if not messages:
        raise InputError("there is nothing to save yet")
    # A terminal in another encoding gives lone surrogates, which become JSON's escapes.
    text = json.dumps(messages, ensure_ascii=False, indent=1) + "\n"
    data = text.encode(errors="backslashreplace")
    created = False
    try:
        check_storable(path)
        # As private as the history.
        with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            created = True
            file.write(data)
    except FileExistsError:
        raise InputError(f"{path} exists already: choose another name") from None
    except OSError as error:
        if created:
            path.unlink(missing_ok=True)
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    say(f"Saved {len(messages)} messages in {path}.")


def _load(conversation: Conversation, argument: str) -> None:
    path = _path(argument)
    text = read_document(path)
    try:
        messages = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON: {error}") from None
    conversation.restore(messages)
    say(f"Loaded {len(messages)} messages from {path}.")


def _path(argument: str) -> Path:
    name = _unquoted(argument)
    if not name or not name.isprintable():
        raise InputError("give a file's name after it")
    return user_path(name)


def _unquoted(text: str) -> str:
    found = re.fullmatch(r'''("""|"|')((?:(?!\1).)*)\1''', text, re.DOTALL)
    return found[2] if found else text


_WITH_ARGUMENT: dict[str, Callable[[Conversation, str], None]] = {
    "/send": _send,
    "/system": _system,
    "/set": _set,
    "/save": _save,
    "/load": _load,
}
_NAMES = (*_LEAVE, "/clear", "/help", "/?", *_WITH_ARGUMENT)
