"""The command's streams and Ctrl-C, on every system. The last tests are of Windows' console."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from subprocess import DEVNULL, PIPE

import consoles
import pytest
from commands import HOTCOLD, PATIENCE, save_scripted, save_speller, user
from consoles import INTERRUPTIBLE, interrupt
from platforms import windows_only
from servers import eventually

import hotcold
from hotcold.cli.main import main
from hotcold.cli.prompt import gather
from hotcold.errors import InputError
from hotcold.system.console import allow_escapes, is_terminal
from hotcold.system.remote import RemoteObject

PLAIN = ["--temp", "0", "-t", "1", "--sparsity", "0", "--device", "cpu"]
ENDLESS = ["-c", str(1 << 17), "--ignore-eos"]


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    folder = save_speller(tmp_path_factory.mktemp("speller"), max_position_embeddings=1 << 17)
    packed = hotcold.prepare(folder, folder / "packed.hotcold", quiet=True)
    with hotcold.load(packed, 1, sparsity=0, device="cpu", context=256) as llm:
        yield llm


@contextmanager
def running(model, *arguments, stdin=DEVNULL):
    command = [*HOTCOLD, "run", str(model), *PLAIN, *arguments]
    with subprocess.Popen(command, stdin=stdin, stdout=PIPE, stderr=PIPE, **INTERRUPTIBLE) as child:
        try:
            yield child
        finally:
            child.kill()


def test_pipes_get_utf_8_and_the_text_s_own_line_ends(tmp_path, monkeypatch):
    words = ["<think>", "</think>", "思", "é\n中\r\n"]
    folder = save_scripted(tmp_path, "\n<think>思</think>é\n中\r\n!<|im_end|>", words=words)
    packed = hotcold.prepare(folder, tmp_path / "packed.hotcold", quiet=True)
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")  # as a pipe has on Windows
    with running(packed, "-p", "Hi") as child:
        out, err = child.communicate(timeout=PATIENCE)
    assert out == "é\n中\r\n!\n".encode()
    assert err.startswith("思\n".encode())


def test_a_reader_that_leaves_ends_the_command_without_a_word(llm):
    with running(llm.path, "-p", "Hi", *ENDLESS) as child:
        child.stdout.read(1)
        child.stdout.close()
        assert (child.wait(PATIENCE), child.stderr.read()) == (1, b"")


def test_ctrl_c_ends_the_wait_for_a_silent_pipe(llm):
    with running(llm.path, "-p", "Hi", stdin=PIPE) as child:
        assert f"< {os.devnull}".encode() in child.stderr.readline()
        interrupt(child)
        assert (child.wait(PATIENCE), child.stderr.read()) == (130, b"")


def test_words_that_a_shell_would_expand_stay_text(llm, tmp_path, monkeypatch, capsys):
    words = ["2*3?", "%PATH%", "$HOME", "~"]
    monkeypatch.chdir(tmp_path)
    (tmp_path / "2x3y").touch()
    monkeypatch.setattr(sys, "argv", ["hotcold", "run", str(llm.path), *words, "-n", "8", *PLAIN])
    monkeypatch.setattr(sys, "stdin", None)
    assert main() == 0
    expected = llm.chat([user(" ".join(words))], 8)
    out, err = capsys.readouterr()
    assert out == expected.text + "\n" and f"prefill {expected.usage.prompt_tokens} tokens" in err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_pipe_from_a_windows_shell_gives_clean_text(encoding, monkeypatch):
    reader, writer = os.pipe()
    with os.fdopen(writer, "wb") as pipe:
        pipe.write("Café\r\n\x1a中\r\n".encode(encoding))  # in text mode, \x1a would end it
    with os.fdopen(reader) as pipe:
        monkeypatch.setattr(sys, "stdin", pipe)
        assert gather("Sum up", []).documents == ["Café\n\x1a中"]


def test_the_null_device_is_no_terminal(monkeypatch):
    with Path(os.devnull).open("r+") as nothing:
        assert not is_terminal(nothing) and not allow_escapes(nothing)
        monkeypatch.setattr(sys, "stdin", nothing)
        with pytest.raises(InputError, match="the prompt is empty"):
            gather(None, [])


@windows_only
def test_git_bash_s_window_is_not_waited_for_and_gets_advice_for_a_chat(monkeypatch):
    import _winapi

    name = rf"\\.\pipe\msys-{os.getpid():016x}-pty0-from-master"
    window = _winapi.CreateNamedPipe(name, _winapi.PIPE_ACCESS_DUPLEX, 0, 1, 512, 512, 0, 0)
    monkeypatch.setattr("hotcold.cli.prompt.read_input", lambda _: pytest.fail("it would wait"))
    with os.fdopen(os.open(name, os.O_RDONLY)) as keys:
        monkeypatch.setattr(sys, "stdin", keys)
        assert gather("Hi", []).joined(raw=False) == "Hi"
        with pytest.raises(InputError, match="winpty"):
            gather(None, [])
    _winapi.CloseHandle(window)


@windows_only
def test_a_chat_in_the_console_with_its_replies_in_a_file(llm, tmp_path, monkeypatch):
    replies, saved = tmp_path / "replies", tmp_path / "new table.json"
    monkeypatch.setenv("PYTHONPATH", str(Path(consoles.__file__).parent), prepend=os.pathsep)
    command = [*HOTCOLD, "run", str(llm.path), *PLAIN, *ENDLESS, "-n", "12"]
    console = RemoteObject("consoles:Console", (command, replies), {})

    def send(line, answer):
        console.call("type", line + "\r")
        eventually(lambda: answer in console.call("shown"))

    try:
        send("Café 中", "[prefill")
        expected = llm.chat([user("Café 中")], 12, ignore_eos=True).text
        assert replies.read_bytes() == expected.encode() + b"\n"
        send(f"/save {saved}", "Saved 2 messages")
        send(f'/load "{saved}"', "Loaded 2 messages")
        send("/set n-predict -1", "is now")
        console.call("type", "Go on\r")
        eventually(lambda: replies.stat().st_size > 30)
        console.call("press_ctrl_c")
        eventually(lambda: "[interrupted]" in console.call("shown"))
        console.call("type", "/bye\r")
        eventually(lambda: console.call("status") == 0)
    finally:
        console.call("end")
        console.close()
    history = (tmp_path / "home/history").read_bytes()
    assert "\n+Café 中\n".encode() in history and b"\r" not in history
