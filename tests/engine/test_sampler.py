"""Which tokens each filter leaves, and how often each is drawn."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hotcold
from hotcold.engine.sampler import Sampler, Sampling, Steering, likeliest

CHANCES = np.array([0.1, 0.4, 0.05, 0.3, 0.15])
LOGITS = np.log(CHANCES).astype(np.float32) + 7


def draws(count, logits=LOGITS, history=(), banned=(), **settings):
    sampler = Sampler(Sampling(**{"temperature": 1, "seed": 0} | settings), banned)
    return [sampler.pick(np.array(logits, np.float32), list(history)) for _ in range(count)]


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({}, [0, 1, 2, 3, 4]),
        ({"temperature": 0.5}, [0, 1, 2, 3, 4]),
        ({"temperature": 0}, [1]),
        ({"temperature": 1e-320}, [1]),
        ({"top_k": 2}, [1, 3]),
        ({"top_k": 99}, [0, 1, 2, 3, 4]),
        ({"top_p": 0.75}, [1, 3, 4]),  # the token that crosses the line stays
        ({"top_p": 0}, [1]),
        ({"min_p": 0.2}, [0, 1, 3, 4]),
        ({"min_p": 1}, [1]),
        ({"top_k": 3, "top_p": 0.8}, [1, 3]),  # of the mass that top_k left
        ({"top_p": 0.75, "min_p": 0.5}, [1, 3]),
        ({"top_p": 0.65, "temperature": 50}, [1, 3]),  # temperature comes last
        ({"banned": [1]}, [0, 2, 3, 4]),
        ({"banned": [1], "top_k": 2}, [3, 4]),
        ({"banned": [1], "temperature": 0}, [3]),
    ],
    ids=str,
)
def test_draws_follow_the_chances_of_the_tokens_that_are_kept(settings, kept):
    expected = np.zeros(len(CHANCES))
    expected[kept] = CHANCES[kept] ** (1 / max(settings.get("temperature", 1), 0.1))
    shares = np.bincount(draws(1500, **settings), minlength=len(CHANCES)) / 1500
    assert list(np.flatnonzero(shares)) == kept
    np.testing.assert_allclose(shares, expected / expected.sum(), atol=0.04)


@pytest.mark.parametrize(
    "filters",
    [
        {"top_k": top_k} | others
        for top_k in (0, 40, 900)
        for others in ({}, {"top_p": 0.9}, {"min_p": 0.01}, {"top_p": 0.7, "min_p": 0.1})
    ],
    ids=str,
)
def test_a_large_vocabulary_draws_as_the_definition_does(filters):
    logits = np.random.default_rng(1).normal(0, 3, 5000).astype(np.float32)
    logits[600:1700] = -np.inf  # whole blocks, as a grammar masks them
    order = np.argsort(-logits)[: filters["top_k"] or None]
    weights = np.exp(logits[order].astype(np.float64) - logits.max())
    before = (np.cumsum(weights) - weights) / weights.sum()
    kept = np.sort(order[(before < filters.get("top_p", 2)) & (weights >= filters.get("min_p", 0))])
    mass = np.cumsum(np.exp(logits[kept].astype(np.float64) / 1.5))
    expected = kept[np.searchsorted(mass, np.random.default_rng(0).random(100) * mass[-1])]
    assert draws(100, logits, temperature=1.5, **filters) == list(expected)


@pytest.mark.parametrize("count", [1, 20, 512, 513])
def test_the_likeliest_are_found_wherever_they_lie(count):
    rising = np.arange(2100, dtype=np.float32)
    for logits in (rising, -rising, rising % 512 + rising / 4096):
        assert list(likeliest(logits, count)) == sorted(np.argsort(-logits)[:count])


def test_a_seed_repeats_its_draws_and_no_seed_does_not():
    assert draws(60, seed=5) == draws(60, seed=5) != draws(60, seed=6)
    assert draws(60, seed=None) != draws(60, seed=None)


@pytest.mark.parametrize(
    ("logits", "history", "picked"),
    [
        ([3, 2, 0], [0], 1),
        ([-2, -3, -9], [0], 1),  # a negative logit falls too
        ([5, 2, 0], [0, 0, 0], 0),  # once, however often it was seen
        ([3, 2, 0], [0] + [2] * 63, 1),
        ([3, 2, 0], [0] + [2] * 64, 0),
        ([3, 2, 0], [], 0),
    ],
)
def test_the_repeat_penalty_lowers_the_last_64_tokens(logits, history, picked):
    assert draws(1, logits, history, temperature=0, repeat_penalty=2) == [picked]


@given(
    logits=st.lists(st.floats(-1e6, 1e6, width=32), min_size=2, max_size=20),
    temperature=st.floats(0, 1e300),
    top_k=st.integers(0, 25),
    top_p=st.floats(0, 1),
    min_p=st.floats(0, 1),
    repeat_penalty=st.floats(0.01, 100),
)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_any_settings_give_an_allowed_token(logits, **settings):
    assert set(draws(3, logits, [0, 1], [0], **settings)) <= set(range(1, len(logits)))


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("temperature", [-1, math.nan, math.inf, "1", None, True]),
        ("top_k", [-1, 2.5]),
        ("top_p", [-0.1, 1.1]),
        ("min_p", [-0.1, 1.1]),
        ("repeat_penalty", [0, math.inf]),
        ("seed", [-1, 0.5, "7"]),
    ],
)
def test_a_bad_setting_is_named(name, values):
    for value in values:
        with pytest.raises(hotcold.Error, match=f"^{name} must be .*, not {value!r}$"):
            Sampling(**{name: value})


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0, "repeat_penalty": 3},
        {"temperature": 0, "repeat_penalty": 0.2},
        {"top_k": 5, "top_p": 0.9, "min_p": 0.1, "repeat_penalty": 1.3},
        {"top_k": 19},
        {"top_k": 50},
        {"top_p": 0.9},
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "steering", [None, Steering(2, 1), Steering(-2), Steering(logit_bias={7: 4, 8: -9})], ids=str
)
def test_candidates_never_change_a_pick(settings, steering):
    random, sampling = (
        np.random.default_rng(0),
        Sampling(**{"temperature": 1, "seed": 0} | settings),
    )
    plain, narrowed = (Sampler(sampling, [3], steering) for _ in range(2))
    for step in range(150):
        logits = random.normal(0, 2, 200).round(1).astype(np.float32)  # with many ties
        allowed = random.random(200) < 0.2 if step % 3 == 0 else None
        history, candidates = random.integers(0, 200, 40).tolist(), likeliest(logits, 20)
        expected = plain.pick(logits.copy(), history, allowed)
        assert narrowed.pick(logits, history, allowed, candidates) == expected
