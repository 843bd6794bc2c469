"""The chat at a terminal: its loop and its line editor."""

import os
import sys
from contextlib import suppress

from prompt_toolkit import PromptSession
from prompt_toolkit.filters import is_searching
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.output import create_output
from prompt_toolkit.output.vt100 import Vt100_Output

from hotcold import store
from hotcold.cli.chat_commands import is_known_command, obey, split_command
from hotcold.cli.conversation import Conversation
from hotcold.errors import InputError
from hotcold.progress import say
from hotcold.system.console import editing_on_stderr


@editing_on_stderr()
def converse(conversation: Conversation, first: str | None) -> None:
    editor = _editor()
    say("Type a message, or /help. Ctrl-C stops a reply, and /bye or Ctrl-D leaves.")
    while True:
        try:
            if first is not None:
                message, first = first, None
                conversation.answer(message)
            message = editor.prompt()
            if command := split_command(message):
                if not obey(conversation, *command):
                    return
            elif message.strip():
                conversation.answer(message)
        except EOFError:
            return
        except KeyboardInterrupt:
            say("[interrupted]")
        except InputError as error:
            say(f"That was not sent: {error}")


def _editor() -> PromptSession[str]:
    keys = KeyBindings()
    keys.add("enter", filter=~is_searching)(_on_enter)
    keys.add("c-j")(_on_enter)  # Enter, if it was pressed while a reply was running
    for enter in ("enter", "c-j"):  # Alt-Enter, and Ctrl-Enter in Windows' older consoles
        keys.add("escape", enter)(lambda event: event.current_buffer.insert_text("\n"))
    output = create_output(sys.stderr)  # only generated text goes to stdout
    if isinstance(output, Vt100_Output):
        output.enable_cpr = False  # only menus need the cursor's place, and not all terminals tell
    return PromptSession(
        "> ",
        multiline=True,
        prompt_continuation=". ",
        key_bindings=keys,
        history=open_history(),
        enable_suspend=True,
        output=output,
    )


def _on_enter(event: KeyPressEvent) -> None:
    buffer = event.current_buffer
    if buffer.document.text_before_cursor.endswith("\\") and buffer.document.is_cursor_at_the_end:
        buffer.delete_before_cursor()
        buffer.insert_text("\n")
    elif _inside_paste(event):
        buffer.insert_text("\n")
    else:
        buffer.validate_and_handle()


def _inside_paste(event: KeyPressEvent) -> bool:
    """For terminals that do not mark a paste: more text has arrived along with this Enter."""
    waiting = event.app.key_processor.input_queue
    if any(press.key == Keys.ControlD for press in waiting):
        return False
    following = "".join(press.data for press in waiting).strip().splitlines()
    lines = [event.current_buffer.text, *following[:1]]
    return bool(following) and not any(map(is_known_command, lines))


def open_history() -> History:
    if os.environ.get("HOTCOLD_HISTORY") != "0":
        path = store.folder().parent / "history"
        with suppress(OSError):  # a cache that cannot be written does not prevent a chat
            path.parent.mkdir(parents=True, exist_ok=True)
            os.close(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
            return FileHistory(path)
    return InMemoryHistory()
