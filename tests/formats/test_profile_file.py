"""The file of firing counts."""

from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file

from hotcold.errors import InputError, StorageError
from hotcold.formats import profile as module
from hotcold.formats.container import replacing
from hotcold.formats.packed import PackedFile
from hotcold.formats.profile import Profile, add_to_profile, read_profile
from hotcold.formats.tensor_writer import TensorWriter
from hotcold.formats.tensorfile import TensorFile


@pytest.fixture
def packed(tiny_packed):
    return PackedFile(tiny_packed)


@pytest.fixture
def profile(packed):
    shape = packed.config.layers, packed.config.ffn_units
    return Profile(np.random.default_rng(0).integers(0, 1001, shape), 1000)


@pytest.fixture
def path(tmp_path, packed, profile):
    add_to_profile(tmp_path / "use.profile", packed, profile)
    return tmp_path / "use.profile"


def test_counts_come_back_and_can_be_added_to(path, packed, profile):
    found = read_profile(path, packed)
    assert found.tokens == 1000 and np.array_equal(found.counts, profile.counts)
    assert np.array_equal(load_file(path)["counts"], profile.counts)
    add_to_profile(path, packed, found)
    assert np.array_equal(read_profile(path, packed).counts, 2 * profile.counts)


@pytest.mark.parametrize("field", ["source", "revision", "recipe"])
def test_another_model_is_refused(path, packed, field):
    other = replace(packed.manifest.recipe, bits=5) if field == "recipe" else "other"
    packed.manifest = replace(packed.manifest, **{field: other})
    with pytest.raises(InputError, match=f"the {field} differs"):
        read_profile(path, packed)


def test_another_order_of_neurons_is_refused(path, packed):
    layers = list(packed.layers())
    layers[-1] = replace(layers[-1], counts=layers[-1].counts[::-1])
    packed.layers = lambda: iter(layers)
    with pytest.raises(InputError, match="neuron order differs"):
        read_profile(path, packed)


def test_damage_and_later_versions_are_named(path, packed, monkeypatch):
    data = bytearray(path.read_bytes())
    data[-100] ^= 1
    path.write_bytes(data)
    with pytest.raises(InputError, match="damaged"):
        read_profile(path, packed)
    monkeypatch.setattr(module, "VERSION", 0)
    with pytest.raises(InputError, match="profile version 1"):
        read_profile(path, packed)


def test_other_files_are_neither_read_nor_replaced(tmp_path, packed, profile):
    for data in (b"notes", b"", packed.path.read_bytes()):
        (other := tmp_path / "other").write_bytes(data)
        with pytest.raises(InputError, match="other"):
            read_profile(other, packed)
        with pytest.raises(StorageError, match="not a profile"):
            add_to_profile(other, packed, profile)
        assert other.read_bytes() == data


def test_impossible_counts_are_not_read(path, packed, profile):
    metadata, counts = TensorFile(path).metadata, profile.counts
    for bad in (counts[1:], -counts, 2 * counts, counts * np.nan):
        with replacing(path) as file:
            writer = TensorWriter(file, header_room=0)
            writer.add("counts", bad.astype(np.float32))
            writer.finish(metadata)
        with pytest.raises(InputError, match=r"counts (have|must)"):
            read_profile(path, packed)


def test_counts_of_another_shape_are_not_written(tmp_path, packed, profile):
    with pytest.raises(InputError, match="shape"):
        add_to_profile(tmp_path / "new", packed, Profile(profile.counts[1:], 1000))
    assert not (tmp_path / "new").exists()


def test_impossible_counts_are_not_added(path, packed, profile):
    before = path.read_bytes()
    for bad in (-2 * profile.counts, profile.counts * np.nan):
        with pytest.raises(InputError, match="counts"):
            add_to_profile(path, packed, Profile(bad, 1000))
    assert path.read_bytes() == before
