import json

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save

from hotcold.errors import ModelError
from hotcold.formats.tensorfile import TensorFile

ARRAYS = {
    "single": np.arange(6, dtype=np.float32).reshape(2, 3),
    "half": np.array([0.5, -2], np.float16),
    "brain": np.array([[1.5], [-3]], ml_dtypes.bfloat16),
    "bytes": np.arange(5, dtype=np.uint8),
    "scalar": np.array(7, np.int64),
    "nothing": np.zeros((0, 4), np.int8),
}
WHOLE = save(ARRAYS, metadata={"version": "1"})


def opened(folder, data):
    (folder / "weights").write_bytes(data)
    return TensorFile(folder / "weights")


def test_arrays_are_read_only_views_of_the_mapping(tmp_path):
    file = opened(tmp_path, WHOLE)
    assert file.metadata == {"version": "1"}
    assert set(file.names) == set(ARRAYS)
    assert len(file.mapping) - file.data_start == sum(array.nbytes for array in ARRAYS.values())
    for name, array in ARRAYS.items():
        np.testing.assert_array_equal(file.array(name), array, strict=True)
        assert not file.array(name).flags.writeable
    assert np.shares_memory(file.array("brain"), np.frombuffer(file.mapping, np.uint8))


def test_an_array_outlives_its_file_object(tmp_path):
    assert opened(tmp_path, WHOLE).array("single").sum() == 15


def test_no_metadata(tmp_path):
    assert opened(tmp_path, save(ARRAYS)).metadata == {}


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is empty"),
        (WHOLE[:-3], f"cut short: it has {len(WHOLE) - 3} bytes and should have {len(WHOLE)}"),
        (WHOLE[:40], "cut short: it has 40 bytes and should have over"),
        (WHOLE[:3], "cut short: it has 3 bytes"),
        (b"\n <!DOCTYPE html><html>Sign in</html>", "HTML page"),
        (b"version https://git-lfs.github.com/spec/v1\nsize 5\n", "Git LFS pointer"),
        (b"GGUF\x03\0\0\0" + bytes(64), "GGUF"),
        (b"PK\x03\x04" + bytes(64), "zip archive"),
        (b"Entry not found", "not a safetensors file"),
        (bytes(100), "damaged"),
        (WHOLE + b"extra", "damaged"),
        (WHOLE.replace(b"[2,3]", b"[3,3]"), "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_contents(tmp_path, data, cause):
    with pytest.raises(ModelError, match=f"weights .*{cause}"):
        opened(tmp_path, data)


def test_bad_paths(tmp_path):
    with pytest.raises(ModelError, match="absent does not exist"):
        TensorFile(tmp_path / "absent")
    with pytest.raises(ModelError, match="not a regular file"):
        TensorFile(tmp_path)
    with pytest.raises(ModelError, match="cannot be read|does not exist"):
        TensorFile(tmp_path / ("long" * 100))


def test_bad_tensors(tmp_path):
    file = opened(tmp_path, save({"complex": np.zeros(4, np.complex64)}))
    with pytest.raises(ModelError, match="weights has no tensor 'other'"):
        file.array("other")
    with pytest.raises(ModelError, match="'complex' has the unsupported type C64"):
        file.array("complex")


@pytest.mark.parametrize("shape", [[0, 2**63], [0] * 70])
def test_impossible_shapes(tmp_path, shape):
    header = json.dumps({"a": {"dtype": "F32", "shape": shape, "data_offsets": [0, 0]}}).encode()
    with pytest.raises(ModelError, match="'a' has an impossible shape"):
        opened(tmp_path, len(header).to_bytes(8, "little") + header).array("a")


@settings(deadline=None)
@given(position=st.integers(0, len(WHOLE) - 1), byte=st.integers(0, 255), cut=st.booleans())
def test_any_damage_is_readable_or_one_line(tmp_path_factory, position, byte, cut):
    data = WHOLE[:position] + bytes([byte]) + (b"" if cut else WHOLE[position + 1 :])
    try:
        file = opened(tmp_path_factory.mktemp("damaged"), data)
        size = sum(file.array(name).nbytes for name in file.names)
    except ModelError as error:
        assert len(str(error).splitlines()) == 1
    else:
        assert size == len(data) - file.data_start
