"""`hotcold run` with no prompt, in a process of its own on a pseudo-terminal."""

import os
import re
import select
import subprocess
import sys
import time
from contextlib import ExitStack, suppress

import pytest
from commands import PATIENCE, save_scripted, save_speller, save_thinker, token_counts, user
from tiny import CHATML

import hotcold

pty = pytest.importorskip("pty", reason="tests/system/test_console.py has Windows' chat")

CONTEXT = 1 << 17  # more than a test could ever fill
CTRL_C, CTRL_D = "\x03", "\x04"
# The line editor asks the terminal to mark pastes for as long as it reads a message.
EDITING, EDITED = r"\x1b\[\?2004h", r"\x1b\[\?2004l"
# Ctrl-C becomes a signal only on a process's controlling terminal.
LAUNCH = (
    "import fcntl, runpy, termios; fcntl.ioctl(0, termios.TIOCSCTTY, 0);"
    "runpy.run_module('hotcold', run_name='__main__')"
)


class Terminal:
    def __init__(self, arguments, stdout=None):
        self.screen, line = pty.openpty()
        self.process = subprocess.Popen(
            [sys.executable, "-c", LAUNCH, "run", "--temp", "0", "-t", "1", *map(str, arguments)],
            stdin=line,
            stdout=stdout or line,
            stderr=line,
            start_new_session=True,
            env=os.environ | {"TERM": "xterm", "LC_ALL": "C.UTF-8"},
        )
        os.close(line)
        self.unread = b""

    def type(self, keys):
        os.write(self.screen, keys.encode())

    def until(self, pattern):
        """What is shown up to the end of the next match."""
        while not (found := re.search(pattern.encode(), self.unread)):
            assert select.select([self.screen], [], [], PATIENCE)[0], self.unread
            data = b""
            with suppress(OSError):  # how Linux says that the process has gone
                data = os.read(self.screen, 1 << 16)
            assert data, self.unread
            self.unread += data.replace(b"\r", b"")
        shown, self.unread = self.unread[: found.end()], self.unread[found.end() :]
        return shown.decode()

    def prompt(self):
        """What is shown before the next prompt, without the line editor's own switches."""
        return re.sub(r"\x1b\[\?\d+[hl]", "", self.until(EDITING))

    def send(self, text):
        self.type(text + "\r")
        self.until(EDITED)

    def ask(self, text):
        self.send(text)
        return self.prompt()

    def leave(self, keys):
        self.type(keys)
        assert self.process.wait(PATIENCE) == 0

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self.screen)


@pytest.fixture
def start():
    with ExitStack() as stack:

        def start(*arguments, stdout=None):
            terminal = Terminal(arguments, stdout)
            stack.callback(terminal.close)
            terminal.opening = terminal.prompt()
            return terminal

        yield start


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    """Its template turns # into 100 tokens, and @ into 100,000."""
    folder = save_speller(tmp_path_factory.mktemp("speller"), max_position_embeddings=CONTEXT)
    filler = "message.content.replace('#', '?' * 100).replace('@', '?' * 100000)"
    (folder / "chat_template.jinja").write_text(CHATML.replace("message.content", filler))
    return hotcold.load(hotcold.prepare(folder, folder / "packed.hotcold", quiet=True), sparsity=0)


def reply_in(shown):
    return shown.splitlines()[0]


def test_each_turn_answers_the_whole_conversation(start, llm):
    terminal = start(llm.path, "-n", 12, "--sparsity", 0, "--system", "Rules")
    messages = [{"role": "system", "content": "Rules"}]
    for text in ("Hello", "Café 🙂", "And then?"):
        messages.append(user(text))
        expected = llm.chat(messages, 12).text
        assert reply_in(terminal.ask(text)) == expected
        messages.append({"role": "assistant", "content": expected})

    assert terminal.ask("") == ""
    assert "/bye" in terminal.ask("/help") and "no command /hlep" in terminal.ask("/hlep")
    terminal.type("/set temp 0\r/set top-k 1\r")  # typed ahead, and so not one pasted message
    terminal.until("top-k is now 1")
    terminal.prompt()
    expected = llm.chat([messages[0], user("a\nb\nc")], 12).text
    marked_paste, plain_paste, typed = "\x1b[200~a\rb\rc\x1b[201~", "a\rb\rc", "a\\\rb\x1b\rc"
    for keys in (marked_paste, plain_paste, typed):
        assert "new conversation" in terminal.ask("/clear")
        assert reply_in(terminal.ask(keys)) == expected
    terminal.leave("/bye\r")

    later = start(llm.path, "-n", 12, "--sparsity", 0, "--system", "Rules")
    later.type("\x12b\x12")  # Ctrl-R searches the history, and again goes past /bye
    later.until("search.*b")
    later.type("\r")
    assert reply_in(later.ask("")) == expected
    later.leave("/exit\r")


def test_a_full_context_drops_the_oldest_turns_with_a_note(start, llm):
    terminal = start(llm.path, "-c", 160, "-n", 4, "--sparsity", 0, "--system", "Rules")
    shown = [terminal.ask(f"turn {number}") for number in range(6)]
    assert ["dropped" in text for text in shown] == [False] * 4 + [True, False]
    messages = [{"role": "system", "content": "Rules"}, user("turn 3")]
    messages += [{"role": "assistant", "content": reply_in(shown[3])}, user("turn 4")]
    assert shown[4].splitlines()[1] == llm.chat(messages, 4).text


def test_thinking_is_dimmed_and_a_first_prompt_can_go_on_to_a_chat(start, tmp_path):
    terminal = start(hotcold.prepare(save_thinker(tmp_path / "model"), quiet=True), "-cnv", "Hi")
    assert "\x1b[2mU\x1b[22m\x1b[2mm\x1b[22m\n\nA!\n" in terminal.opening
    terminal.leave(CTRL_D)


def test_earlier_turns_stay_in_the_cache_even_when_decoded_sparse(start, llm):
    terminal, known = start(llm.path, "-n", 12, "--sparsity", 0.3), 0
    for _ in range(3):
        fresh, cached = token_counts(terminal.ask("Hello"))
        assert cached == known
        known += fresh + 11  # a reply's last token is never read
    terminal.leave(CTRL_D)


def test_ctrl_c_in_decode_keeps_the_reply_so_far(start, llm):
    terminal, known = start(llm.path, "-c", CONTEXT, "--ignore-eos"), 0
    for _ in range(2):
        terminal.send("Hello")
        terminal.until("[a-z]{20}")
        terminal.type(CTRL_C)
        shown = terminal.prompt()
        fresh, cached = token_counts(shown)
        assert "[interrupted]" in shown and cached >= known
        known = cached + fresh + 19
    terminal.leave(CTRL_D)


def test_ctrl_c_in_prefill_drops_the_message_and_leaves_a_sound_cache(start, llm):
    terminal = start(llm.path, "-c", CONTEXT, "-n", 12, "--sparsity", 0)
    expected = llm.chat([user("######")], 12).text
    # Prefill shows nothing, so wait longer each time, until the cache proves that it had begun.
    for delay in (0.3, 1, 3, 9, 27):
        terminal.send("@")
        time.sleep(delay)
        terminal.type(CTRL_C)
        shown = terminal.prompt()
        assert "[interrupted]" in shown and "prefill" not in shown
        shown = terminal.ask("######")
        assert reply_in(shown) == expected
        if token_counts(shown)[1] > 100:
            break
        terminal.ask("/clear")
        terminal.ask("Something else")
        terminal.ask("/clear")
    else:
        pytest.fail("no interruption came during prefill")
    terminal.leave(CTRL_D)


def test_a_dropped_line_and_an_over_long_one_leave_no_trace(start, llm):
    terminal = start(llm.path, "-c", 64, "-n", 12, "--sparsity", 0)
    terminal.type("half a thought")
    terminal.until("thought")
    terminal.type(CTRL_C)
    assert "[interrupted]" in terminal.prompt()
    assert re.search("not sent.* 119 tokens.* 64", terminal.ask("#"))
    assert reply_in(terminal.ask("Hello")) == llm.chat([user("Hello")], 12).text
    terminal.leave(CTRL_D)


def test_a_message_that_got_an_empty_reply_stays_in_the_conversation(start, llm):
    terminal = start(llm.path, "--stop", llm.chat([user("Hello")], 1).text, "-n", 1)
    first, second = terminal.ask("Hello"), terminal.ask("Hello")
    assert reply_in(first) == "" and token_counts(second)[1] == token_counts(first)[0]


def test_redirected_output_holds_only_the_replies(start, llm, tmp_path):
    with (tmp_path / "replies").open("w") as replies:
        terminal = start(llm.path, "-n", 12, "--sparsity", 0, stdout=replies)
        terminal.ask("Hello")
        terminal.leave(CTRL_D)
    assert (tmp_path / "replies").read_text() == llm.chat([user("Hello")], 12).text + "\n"


def test_a_first_run_shows_a_bar_and_a_model_cannot_steer_the_terminal(start, tmp_path):
    terminal = start(save_scripted(tmp_path / "model", "\nA\x1b[2J<|im_end|>"))
    assert "Preparing" in terminal.opening and "100%" in terminal.opening
    assert reply_in(terminal.ask("Hello")) == "A\ufffd[2J"
