"""Experts in the packed file."""

import mmap
from copy import copy, deepcopy
from dataclasses import fields, replace

import numpy as np
import pytest
from small_mixtures import EVERY_OPTION, PLAIN, small_mixture

from benchmarks.common.synthetic_mixtures import mixture_config
from hotcold.errors import InputError, ModelError
from hotcold.formats.expert_units import pack_unit, unit_layout
from hotcold.formats.packed import PackedFile
from hotcold.formats.tensorfile import TensorFile
from hotcold.offline.profiling.skew import skew


def assert_same(first, second):
    for field in fields(first):
        ours, theirs = getattr(first, field.name), getattr(second, field.name)
        if field.name == "rows":
            assert_same(ours, theirs)
        elif not isinstance(ours, np.ndarray) or ours.size:
            np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("weights", ["q4", "f16"])
def test_experts_come_back_as_they_were_written(tmp_path, weights):
    model = small_mixture(EVERY_OPTION, weights)
    packed = PackedFile(model.save(tmp_path / "m.hotcold"))
    assert packed.config == EVERY_OPTION
    dense, _, last = packed.layers()
    assert dense.experts is None
    written = model.layer(2).experts
    for name in ("router", "shared_gate"):
        assert_same(last.matrices[name], model.layer(2).matrices[name])
    for ours, theirs in zip(last.experts.each, written.each, strict=True):
        assert_same(ours.gate_up, theirs.gate_up)
        assert_same(ours.down, theirs.down)


def test_an_expert_is_whole_pages_with_its_own_checksum(tmp_path):
    path = small_mixture().save(tmp_path / "m.hotcold")
    file = TensorFile(path)
    units, whole = file.array("layers.1.experts"), np.frombuffer(file.mapping, np.uint8)
    start = units[7].ctypes.data - whole.ctypes.data
    assert start % 4096 == units.shape[1] % 4096 == 0
    with path.open("r+b") as opened, mmap.mmap(opened.fileno(), 0) as data:
        data[start + 2000] ^= 1
    with pytest.raises(ModelError, match=r"layers\.1\.experts\[7\]"):
        PackedFile(path)


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    return PackedFile(small_mixture().save(tmp_path_factory.mktemp("units") / "m.hotcold"))


# Each takes an array's offset, type and shape, and the size of its unit.
TAMPERINGS = {
    "before the start": lambda at, kind, shape, size: (-64, kind, shape),
    "over the end": lambda at, kind, shape, size: (size - 64, kind, shape),
    "after the end": lambda at, kind, shape, size: (size + 64, kind, shape),
    "beyond 64 bits": lambda at, kind, shape, size: (2**70, kind, shape),
    "misaligned": lambda at, kind, shape, size: (at + 1, kind, shape),
    "no whole offset": lambda at, kind, shape, size: (at + 0.5, kind, shape),
    "negative rows": lambda at, kind, shape, size: (at, kind, [-1, *shape[1:]]),
    "negative twice": lambda at, kind, shape, size: (at, kind, [-1, -1, *shape]),
    "a row more": lambda at, kind, shape, size: (at, kind, [shape[0] + 1, *shape[1:]]),
    "shorter": lambda at, kind, shape, size: (at, kind, [*shape[:-1], shape[-1] - 1]),
    "huge": lambda at, kind, shape, size: (at, kind, [2**70, *shape[1:]]),
    "no shape": lambda at, kind, shape, size: (at, kind, []),
    "a column": lambda at, kind, shape, size: (at, kind, [*shape, 1]),
    "another type": lambda at, kind, shape, size: (
        at,
        "int32" if kind != "int32" else "uint8",
        shape,
    ),
    "an unknown type": lambda at, kind, shape, size: (at, "object", shape),
}


@pytest.mark.parametrize("tampering", TAMPERINGS)
def test_a_tampered_layout_is_refused(packed, tampering):
    """As if its header's checksum had been made to fit."""
    name, size = "layers.1.experts", packed.stored_experts()[1].unit_bytes
    arrays = packed._expert_layouts[name]["down"]["arrays"]
    assert any(part.startswith("trellis") for part in arrays)
    for part, place in arrays.items():
        other = copy(packed)
        other._expert_layouts = layouts = deepcopy(packed._expert_layouts)
        layouts[name]["down"]["arrays"][part] = TAMPERINGS[tampering](*place, size)
        with pytest.raises(ModelError, match="is damaged"):
            other.stored_experts()


def test_the_header_does_not_grow_with_the_experts(tmp_path):
    def header(experts):
        config = mixture_config(width=32, layers=1, experts=experts, picks=2, neurons=32)
        file = TensorFile(small_mixture(config).save(tmp_path / f"{experts}.hotcold"))
        return len(file.mapping[: file.data_start].rstrip())

    assert header(128) < header(8) + 300


def test_experts_of_different_formats_are_not_stacked():
    narrow, wide = (small_mixture(weights=w).layer(0).experts.each[0] for w in ("q4", "q8"))
    with pytest.raises(ValueError, match="same layout"):
        pack_unit(wide, unit_layout(narrow))


def test_only_picked_experts_count_as_block_weights():
    attention, expert = 96 * (4 + 2 * 2 + 4) * 32, 3 * 96 * 72
    assert PLAIN.block_weights == 2 * (attention + 3 * expert)
    assert PLAIN.parameters == 2 * (attention + 12 * expert) + 2 * 256 * 96


@pytest.mark.parametrize("planted", [0.25, 0.5, 0.75])
def test_a_synthetic_mixture_has_the_planted_skew(planted):
    config = mixture_config(width=128, layers=1, experts=64, picks=4, neurons=32)
    counts = small_mixture(config, skew=planted).layer(0).counts
    assert skew(counts) == pytest.approx(planted, abs=0.04)


def test_impossible_mixtures_are_refused():
    with pytest.raises(InputError, match="skew"):
        small_mixture(skew=0.1)
    with pytest.raises(ModelError, match="pick 13 of 12"):
        replace(PLAIN.layer_specs[0].experts.routing, picks=13)
