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
    "Привет, как дела?\n",
    "ID3 tags, in bold: t\bt\n",
    '<meta charset="latin-1"> é',
]
WIDE_ENCODINGS = ["utf-16-le", "utf-16-be", "utf-32-le"]


@pytest.mark.parametrize("text", TEXTS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-32-be", *WIDE_ENCODINGS])
def test_saved_forms_read_as_clean_utf8(text, encoding):
    needs_mark = encoding in WIDE_ENCODINGS and not text[:1].isascii()
    for mark in ("\ufeff",) if needs_mark else ("", "\ufeff"):
        for newline in ("\n", "\r\n", "\r"):
            assert decode_text((mark + text.replace("\n", newline)).encode(encoding), "f") == text


@pytest.mark.parametrize("text", ["你好，世界。\n", "こんにちは 世界", "Привет, как дела?\n"])
@pytest.mark.parametrize("encoding", WIDE_ENCODINGS)
def test_without_a_mark_wide_text_that_begins_in_another_script_is_refused(text, encoding):
    with pytest.raises(InputError, match="save it as UTF-8"):
        decode_text(text.encode(encoding), "f")


def test_a_character_may_straddle_the_end_of_a_piece():
    for text in ("🙂" * 20_000, "x" + "🙂" * 20_000, "x" * 80_000 + "é"):
        assert decode_text(text.encode(), "f") == text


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
