"""Seeded random histories on every template and chat route: each is answered, and none is cut."""

from random import Random

import pytest
from chat_templates import shown
from commands import edit_json, save_small
from histories import BODIES, History
from picky_templates import NAMES, chat_for, source_of, tokenizer_for
from servers import stepped

import hotcold
from hotcold.grammar.masks import Grammars

HISTORIES = 6  # for each template, each on three routes


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = save_small(tmp_path_factory.mktemp("histories"))
    edit_json(folder / "config.json", max_position_embeddings=8192)
    (text := folder / "calibration.txt").write_text(" ".join(map(str, range(1000, 1160))))
    path = hotcold.prepare(folder, folder / "m.hotcold", "f16", text=text, quiet=True)
    with stepped(path) as server:
        server.stepper.let_go()
        yield server


@pytest.mark.parametrize("name", NAMES)
def test_any_history_is_answered(served, name, monkeypatch):
    """One model stands for all, since only its vocabulary and its template matter here."""
    service, source, prompts = served.service, source_of(name), []
    tokenizer, submit = tokenizer_for(source), service.batcher.submit
    ends, size = [tokenizer.eos_token_id], service.model.config.vocab_size
    parts = {"chat": chat_for(source), "ends": ends, "grammars": Grammars(tokenizer, size, ends)}
    for part, value in (parts | {"tokenizer": tokenizer}).items():
        monkeypatch.setattr(service.model, part, value)

    def noting(choices, deliver):
        prompts.append(shown(tokenizer, choices[0].prompt))
        submit(choices, deliver)

    monkeypatch.setattr(service.batcher, "submit", noting)
    for number in range(HISTORIES):
        history = History(Random(f"{name} {number}"))
        for path, body_of in BODIES.items():
            served.json(path, body_of(history.messages))
            assert [word for word in history.words if word not in prompts[-1]] == [], (path, number)
