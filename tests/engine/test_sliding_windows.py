"""Sliding layers give back what has left their window, and no reply changes for it."""

import numpy as np
import pytest
from families import WINDOW
from newer_families import create_newer
from test_recurrent_state import END, finish, request, words
from tiny_transformers import save_model

import hotcold
from hotcold.backends.cpu import PAGE
from hotcold.engine.engine import Batching, Engine
from hotcold.model.transformer import Chunk
from hotcold.model.windows import most_held


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = save_model(create_newer("gemma4"), tmp_path_factory.mktemp("sliding"))
    (text := folder / "calibration.txt").write_text(" ".join(map(str, words(0, 160))))
    path = hotcold.prepare(folder, folder / "m.hotcold", text=text, threads=1, quiet=True)
    return hotcold.load(path, threads=1, sparsity=0.3).loaded


def held(cache):
    """In positions. Pages that were given back read as zeros."""
    return PAGE * np.count_nonzero(cache.reshape(len(cache), -1).any(axis=1))


def test_a_long_sequence_holds_little_more_than_its_windows(model):
    engine, prompt = Engine(model, Batching()), words(1, 1900)
    ((pieces, _),) = finish(engine, request(prompt, tokens=3))
    (slot,) = engine.scheduler.pool.idle
    grown = slot.state.fork(1900)
    grown.grow(grown.capacity + 100)
    assert all(
        map(
            np.array_equal,
            (c[: 1900 // PAGE] for c in grown.layers),
            (c[: 1900 // PAGE] for c in slot.state.layers),
        )
    )
    for state in (slot.state, slot.state.fork(1900), grown):
        sliding, full, borrowing, _ = state.layers
        assert held(sliding) <= most_held(WINDOW) < 1900 <= held(full) and borrowing is sliding
    (whole,) = model.step([Chunk(model.transformer.new_state(1900), prompt, 1900)])  # keeps all
    assert np.array_equal(whole, list(model.score(prompt, len(prompt)))[-1][-1])
    likeliest, logprob = pieces[0].scores[0].top[0]
    assert logprob == pytest.approx(whole[likeliest] - np.logaddexp.reduce(whole), abs=1e-5)


def test_going_back_gives_up_the_windows_that_lay_ahead(model):
    engine = Engine(model, Batching())
    finish(engine, request([*words(1, 300), END, *words(2, 1500)], tokens=1))
    (slot,) = engine.scheduler.pool.idle
    assert slot.state.rewind(301) == 301
    assert held(slot.state.layers[0]) <= 301 + PAGE


def test_later_prompts_go_on_from_a_checkpoint_and_equal_a_cold_run(model):
    first = [*words(1, 700), END, *words(2, 600), END, 5]
    prompts = {
        "the first": (first, 0),
        "a second turn": ([*first, *words(3, 400), END, 5], len(first)),
        "an edited last message": ([*first, *words(4, 30), END, 5], len(first) - 1),
        "another conversation": ([*first[:701], *words(5, 20)], 701),
        "an edit far back": ([*first[:400], *words(6, 20)], 0),
    }
    engine = Engine(model, Batching())
    for name, (prompt, cached) in prompts.items():
        ((pieces, usage),) = finish(engine, request(prompt, tokens=300 if cached == 0 else 6))
        cold = finish(Engine(model, Batching()), request(prompt, tokens=300 if cached == 0 else 6))
        assert pieces == cold[0][0], name
        assert usage.cached_tokens >= cached, name
