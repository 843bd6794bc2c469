"""Calibration text of any size is sampled evenly, in bounded memory."""

import hashlib
import tracemalloc

import numpy as np
import pytest

from hotcold.errors import InputError
from hotcold.offline.text.user_text import read_user_text


def test_short_texts_are_whole_and_keep_the_digest_that_names_cached_files(tmp_path):
    texts = ["één\n" * 30000, "two"]
    (tmp_path / "a").write_bytes(texts[0].replace("\n", "\r\n").encode("utf-16"))
    (tmp_path / "b").write_text(texts[1])
    found = read_user_text([tmp_path / "a", tmp_path / "b"])
    assert found.sample == "\n\n".join(texts)
    assert found.digest == hashlib.sha256("\0".join(texts).encode()).hexdigest()[:16]


def test_25_mb_are_sampled_from_end_to_end_in_little_memory(tmp_path):
    path = tmp_path / "large.txt"
    with path.open("w") as file:
        for part in range(1000):
            file.write(f" <{part}> and so on, and on.".ljust(25) * 1000)
    read_user_text([__file__])  # so that imports do not count
    tracemalloc.start()
    found = read_user_text([path])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 8e6 and 250_000 < len(found.sample) < 550_000
    parts = {int(word[1:-1]) for word in found.sample.split() if word[0] + word[-1] == "<>"}
    assert np.diff([0, *sorted(parts), 999]).max() < 20


def test_damage_far_into_a_file_is_named_with_its_place(tmp_path):
    (path := tmp_path / "damaged.txt").write_bytes("aé ".encode() * 50001 + b"\xff and more")
    with pytest.raises(InputError, match="not valid UTF-8 at byte 200004:"):
        read_user_text([path])
