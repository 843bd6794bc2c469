"""No program, and no arguments to one, can make the native module read or write out of bounds."""

import gc

import numpy as np
import pytest
from random_weights import floats, random_rows, random_site

from hotcold.backends import _native
from hotcold.backends.cpu import CpuBackend
from hotcold.parts.common.specs import NeuronSpec, Routing
from hotcold.parts.common.weights import Expert, Router

CPU, RANDOM, CUTOFF = CpuBackend(2), np.random.default_rng(0), (0.1, 1, 0)


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def whole(array, width):
    return array, width, 0, width


def operators():
    """Each with arguments that it accepts. They use every array of `arguments`."""
    site, rows = random_site(RANDOM, "f16", 8, 24), random_rows(RANDOM, "f16", 4, 8, 1)
    expert = Expert(site, random_site(RANDOM, "f16", 12, 8))
    experts = CPU.load_experts([expert] * 4, NeuronSpec(8, 12, "silu"))
    router = CPU.load_router(Router(rows), Routing(4, 2)).native
    delta = _native.Delta(1, floats(RANDOM, 4, 24), ones(1), -ones(1), ones(8), 0.1)
    x, y, qkv, picked, weights = whole(0, 8), whole(1, 8), whole(2, 24), whole(3, 2), whole(4, 2)
    return {
        "project": (CPU.load_site(site).native, CUTOFF, True, x, qkv, False),
        "attend": (ones(4), 1, 0, 0.0, (0, 1), None, False, qkv, y),
        "recur": (delta, whole(5, 32), weights, y),
        "route": (router, x, picked, weights),
        "mix": (experts, [CUTOFF] * 2, x, picked, weights, y, True),
        "count_picks": (picked, ones(4, dtype=np.int64)),
        "dot": (CPU.load_rows(rows).native, ones(4), x, whole(4, 4), whole(3, 4)),
        "norm": (ones(8), None, 0.1, x, y),
        "activate": ("silu", 0.0, (2, 24, 0, 8), (2, 24, 16, 8), y),
        "combine": ("add", x, y, 0.0, x),
        "copy": (x, y),
        "where": (x, y, ones(8), x),
        "count_firings": (x, ones(8, dtype=np.int64)),
        "flag_sparse": (whole(1, 1),),
        "narrow": (x, whole(6, 8)),
    }


def program_of(calls):
    program = _native.Program()
    for name, given in calls.items():
        getattr(program, name)(*given)
    return program


def arguments(**changes):
    """Two tokens of one sequence, and one of another."""
    size = 8 * 8 + 3 * 24
    given = {
        "arrays": [ones(3 * width) for width in (8, 8, 24, 4, 4, 32)] + [ones(2 * 8)],
        "sparse": ones(3, dtype=bool),
        "spans": [(2, 30), (1, 0)],
        "wanted": [1, 2],
        "caches": [ones(1, 1, 2, 32 * 8, dtype=np.uint16), ones(1, 1, 2, 32 * 12, dtype=np.int8)],
        "recurrences": [
            (ones(size), [(1, ones(size)), (1, ones(size))], (ones(2, 32), ones(2, 2))),
            (None, [(1, ones(size))], None),
        ],
    }
    return given | changes


def test_a_program_keeps_its_weights_alive_and_cannot_change_once_it_has_run():
    program = program_of(operators())
    gc.collect()
    CPU.native.run(program, **(given := arguments()))
    assert np.isfinite(given["arrays"][-1]).all() and (given["arrays"][-1] != 1).all()
    for change in (program.mark, lambda: program.copy(whole(0, 9), whole(1, 9))):
        with pytest.raises(ValueError, match="cannot change"):
            change()


@pytest.mark.parametrize("name", operators())
def test_columns_that_do_not_fit_are_refused(name):
    given = operators()[name]
    places = [i for i, x in enumerate(given) if isinstance(x, tuple) and len(x) == 4]
    for index in places:
        array, stride, first, size = given[index]
        wrong = [(array, stride, stride - size + 1, size), (array, 0, 0, 0), (2**20, size, 0, size)]
        if name != "count_picks":  # which takes any number
            wrong.append(whole(array, size + 9))
        for columns in wrong:
            with pytest.raises(ValueError):
                program_of({name: (*given[:index], columns, *given[index + 1 :])})


def short(value):
    """Each way to take one element from one list or array within `value`."""
    if isinstance(value, np.ndarray):
        yield from (np.delete(value, 0, axis) for axis in range(value.ndim))
    elif isinstance(value, list | tuple):
        if isinstance(value, list):
            yield value[:-1]
        for index, item in enumerate(value):
            for changed in short(item):
                yield type(value)([*value[:index], changed, *value[index + 1 :]])


@pytest.mark.parametrize("name", ["arrays", "sparse", "spans", "caches", "recurrences"])
def test_an_argument_that_is_short_anywhere_is_refused(name):
    program, changes = program_of(operators()), list(short(arguments()[name]))
    assert changes
    for changed in changes:
        with pytest.raises(ValueError):
            CPU.native.run(program, **arguments(**{name: changed}))


@pytest.mark.parametrize(
    "changes",
    [
        {"wanted": [-1]},
        {"wanted": [3]},
        {"wanted": [0, 1, 2]},
        {"spans": [(2, 31), (1, 0)]},
        {"spans": [(2, 2**63), (1, 0)]},
        {"spans": [(3, 0), (0, 0)]},
        {"spans": [(2, 0), (2, 0)]},
        {"caches": [ones(1, 1, 2, 32 * 4)] * 2},
    ],
    ids=lambda changes: str(changes)[:40],
)
def test_tokens_and_positions_out_of_range_are_refused(changes):
    with pytest.raises(ValueError):
        CPU.native.run(program_of(operators()), **arguments(**changes))


def test_an_array_that_would_be_copied_is_refused():
    arrays = arguments()["arrays"]
    for wrong in (ones(48)[::2], ones(24, dtype=np.float64)):
        with pytest.raises(TypeError):
            CPU.native.run(program_of(operators()), **arguments(arrays=[wrong, *arrays[1:]]))


@pytest.mark.parametrize("name", ["mix", "count_picks"])
def test_picks_that_no_router_made_are_refused(name):
    with pytest.raises(ValueError, match="no such expert"):
        CPU.native.run(
            program_of({name: operators()[name]}), **arguments(caches=[], recurrences=[])
        )


@pytest.mark.parametrize("name", ["attend", "recur", "narrow"])
def test_only_the_head_can_follow_the_choice_of_wanted_tokens(name):
    program = program_of({"narrow": operators()["narrow"]})
    with pytest.raises(ValueError, match="all of a step's tokens|only once"):
        getattr(program, name)(*operators()[name])
