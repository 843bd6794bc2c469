"""Lines that begin with a slash. test_terminal_chat.py types some at a real terminal."""

import json
import os
from dataclasses import asdict
from types import SimpleNamespace

import pytest
from commands import save_speller, user
from platforms import WINDOWS

import hotcold
from hotcold.cli import chat
from hotcold.cli.conversation import Conversation
from hotcold.engine.sampler import Sampling


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    folder = save_speller(tmp_path_factory.mktemp("speller"), max_position_embeddings=512)
    return hotcold.load(hotcold.prepare(folder, folder / "packed.hotcold", quiet=True), sparsity=0)


@pytest.fixture
def talk(llm, monkeypatch, capsys, tmp_path):
    """Types these lines into a new chat."""
    monkeypatch.chdir(tmp_path)

    def talk(*lines, raw=False, system=None):
        editor = SimpleNamespace(prompt=iter([*lines, "/bye"]).__next__)
        monkeypatch.setattr(chat, "_editor", lambda: editor)
        conversation = Conversation(llm, asdict(Sampling()) | {"max_tokens": 6}, raw, system)
        capsys.readouterr()
        chat.converse(conversation, None)
        out, err = capsys.readouterr()
        return SimpleNamespace(replies=out.splitlines(), notes=err, conversation=conversation)

    return talk


def system(text):
    return {"role": "system", "content": text}


@pytest.mark.parametrize(
    ("line", "note"),
    [
        ("/show info", "no command /show: see /help. Begin with /send"),
        (" /SYSTME Be brief", "no command /systme: did you mean /system?"),
        ("/no_think\nHello", "no command /no_think"),
        ("/clear the table", "/clear takes nothing after it"),
        ("/send", "give a message"),
        ("/set", "n-predict       6"),
        ("/set colour red", "no setting 'colour', only temp, top-k"),
        ("/set temp", "temp needs a number"),
        ("/set temp nan", "temperature must be a number"),
        ("/set top-p 2", "top_p must be a number from 0 to 1"),
        ("/set top-k 1.5", "whole number"),
        ("/set n-predict -2", "whole number"),
        ("/system", "no system message"),
        ("/save", "give a file's name"),
        ("/save x", "nothing to save"),
        ("/load absent", "absent: No such file"),
    ],
)
def test_a_command_that_does_nothing_says_why_and_is_never_sent(talk, line, note):
    done = talk(line)
    assert note in done.notes and done.replies == []
    assert done.conversation.settings == asdict(Sampling()) | {"max_tokens": 6}


def test_paths_comments_and_what_follows_send_are_messages(talk):
    texts = ["/usr/bin/x fails", "/notes.txt", "// a comment", "/* c */", "/", "a /bye"]
    sent = talk(*texts, "/send /bye").conversation.messages()[::2]
    assert sent == [user(text) for text in [*texts, "/bye"]]


def test_settings_apply_to_later_replies(talk, llm):
    lines = ["/set temp 5", "/set parameter top_k 9", "/set seed 3", "/set n-predict 9", "Hi"]
    expected = llm.chat([user("Hi")], 9, temperature=5, top_k=9, seed=3).text
    assert talk(*lines).replies == [expected] != [llm.chat([user("Hi")], 9).text]
    settings = talk("/set seed 3", "/set seed -1", "/set n-predict -1").conversation.settings
    assert settings["seed"] is settings["max_tokens"] is None


def test_the_system_message_is_set_shown_and_removed(talk, llm):
    done = talk("/system Be Brief", "/system", "Hi", system="Old")
    assert "\nBe Brief\n" in done.notes
    assert done.replies == [llm.chat([system("Be Brief"), user("Hi")], 6).text]
    assert talk('/set system """a "b" c"""').conversation.system == 'a "b" c'
    assert talk('/system "a" or "b"').conversation.system == '"a" or "b"'
    assert talk('/system ""', system="Old").conversation.messages() == []
    assert "needs a chat template" in talk("/system Rules", raw=True).notes


def test_a_saved_conversation_goes_on_as_an_unbroken_one(talk, tmp_path):
    unbroken = talk("Café", '/save "my chat.json"', "And?", "/save my chat.json", system="Rules")
    assert "exists already" in unbroken.notes
    saved = json.loads((tmp_path / "my chat.json").read_text(encoding="utf-8"))
    assert saved == unbroken.conversation.messages()[:3]
    assert WINDOWS or (tmp_path / "my chat.json").stat().st_mode & 0o077 == 0
    later = talk("Other", "/load my chat.json", "And?")
    assert later.conversation.messages() == unbroken.conversation.messages()
    assert f"cannot write absent{os.sep}x: No such file" in talk("Hi", "/save absent/x").notes


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[", "not JSON"),
        ("{}", "non-empty list"),
        ('[{"role": "user"}]', "needs a role and content"),
        (json.dumps([system("New"), user("a"), user("b")]), "must take turns"),
    ],
)
def test_a_refused_file_leaves_the_conversation_as_it_was(talk, tmp_path, text, cause):
    (tmp_path / "bad").write_text(text)
    done = talk("Hi", "/load bad", system="Old")
    assert cause in done.notes
    assert done.conversation.messages()[:2] == [system("Old"), user("Hi")]
