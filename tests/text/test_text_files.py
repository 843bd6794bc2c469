import gzip
import random

import pytest

from hotcold.errors import InputError
from hotcold.text.files import decode_text, read_text

TEXTS = [
    "",
    "a",
    "Good day\nnaïve 🙂\n",
    "Привет",
    "你好，世界。\n",
    "こんにちは 世界",
    "\x1b[0m\tx\n",
]


@pytest.mark.parametrize("text", TEXTS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_saved_forms_read_as_clean_utf8(text, encoding):
    for mark in ("", "\ufeff"):
        for newline in ("\n", "\r\n", "\r"):
            assert decode_text((mark + text.replace("\n", newline)).encode(encoding), "f") == text


def test_read_text(tmp_path):
    path = tmp_path / "prompt.txt"
    path.write_bytes("é\r\n".encode("utf-32"))
    assert read_text(path) == read_text(str(path)) == "é\n"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("café".encode("cp1252"), "Windows-1252"),
        ("“Привет”\r\n".encode("cp1251"), "old encoding"),
        ("Good".encode("utf-16")[:-1], "damaged"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "binary"),
        (gzip.compress(b"Good day", mtime=0), "binary"),
        (random.Random(0).randbytes(4096), "binary"),
        (bytes(64), "binary"),
        (b"Good\0day, you", "binary"),
    ],
    ids=["cp1252", "cp1251", "cut", "png", "gzip", "random", "zeros", "stray zero"],
)
def test_unreadable_data_names_the_file_and_cause(data, cause):
    with pytest.raises(InputError, match=rf"\Anotes.txt .*{cause}.*\Z"):
        decode_text(data, "notes.txt")


def test_missing_file_and_directory(tmp_path):
    with pytest.raises(InputError, match="absent.txt: No such file"):
        read_text(tmp_path / "absent.txt")
    with pytest.raises(InputError, match=f"{tmp_path.name}: it is a directory"):
        read_text(tmp_path)
