"""A header of any size, stacked rows, and a checksum for each unit."""

import numpy as np
import pytest

from hotcold.errors import ModelError
from hotcold.formats import checksums, tensor_writer
from hotcold.formats.checksums import verify
from hotcold.formats.container import replacing
from hotcold.formats.tensor_writer import PAGE, TensorWriter
from hotcold.formats.tensorfile import TensorFile

ROWS = np.random.default_rng(0).integers(0, 256, (3, 2 * PAGE), np.uint8)


def write(path, vectors=1, units=True, rows=ROWS):
    with replacing(path) as file:
        writer = TensorWriter(file, header_room=PAGE, units=units)
        for index in range(vectors):
            writer.add(f"vector.{index}", np.full(5, index, np.float32))
        writer.add_stacked("stack", iter(rows))
        writer.finish({})
    return TensorFile(path)


def offset_of(file, array):
    return array.ctypes.data - np.frombuffer(file.mapping, np.uint8).ctypes.data


@pytest.mark.parametrize("units", [False, True])
def test_a_header_that_outgrows_its_room_moves_the_data(tmp_path, monkeypatch, units):
    monkeypatch.setattr(tensor_writer, "_MOVED", 1000)
    file = write(tmp_path / "file", 300, units)
    verify(file)
    assert file.data_start > PAGE
    assert [file.array(f"vector.{i}")[4] for i in range(300)] == list(range(300))
    assert np.array_equal(file.array("stack"), ROWS)
    assert all(offset_of(file, row) % PAGE == 0 for row in file.array("stack"))


@pytest.mark.parametrize("large", [0, 1 << 28], ids=["on threads", "alone"])
def test_damage_is_traced_to_its_unit(tmp_path, monkeypatch, large):
    monkeypatch.setattr(checksums, "_LARGE", large)
    file = write(tmp_path / "file")
    places = {
        r"'stack\[1\]'": offset_of(file, file.array("stack")[1]) + 7,
        "'vector.0'": offset_of(file, file.array("vector.0")),
        "its checksum": offset_of(file, file.array("unit_checksums")),
    }
    for named, place in places.items():
        data = bytearray(file.mapping)
        data[place] ^= 1
        (tmp_path / "damaged").write_bytes(data)
        with pytest.raises(ModelError, match=named):
            verify(TensorFile(tmp_path / "damaged"))


@pytest.mark.parametrize("rows", [[], [ROWS[0], ROWS[1, :PAGE]], ROWS[:, :100]])
def test_stacked_rows_must_be_equal_and_of_whole_pages(tmp_path, rows):
    with pytest.raises(ValueError, match="same number of pages"):
        write(tmp_path / "file", rows=rows)
