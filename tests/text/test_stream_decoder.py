from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from toy_tokenizers import STYLES, build, toy

from hotcold.text.stream import StreamDecoder

every_style = pytest.mark.parametrize("style", STYLES)
any_ids = st.lists(st.integers(0, 400), max_size=20)  # reaches past each toy vocabulary


def stream(tokenizer, prompt, ids):
    decoder = StreamDecoder(tokenizer, prompt)
    return [*map(decoder.push, ids), decoder.flush()]


@every_style
def test_an_emoji_in_four_tokens(style):
    tokenizer = toy(style)
    ids = tokenizer.encode("a🙂")
    prompt, emoji = ids[:-4], ids[-4:]
    assert stream(tokenizer, prompt, emoji) == ["", "", "", "🙂", ""]
    assert stream(tokenizer, prompt, emoji[:2]) == ["", "", "\ufffd"]
    assert stream(tokenizer, ids[:-1], ids[-1:]) == ["🙂", ""]
    assert tokenizer.decode(emoji + emoji[:2]) == "🙂\ufffd"


@every_style
def test_a_word_keeps_its_space(style):
    tokenizer = toy(style)
    *prompt, day = tokenizer.encode("Good day")
    assert stream(tokenizer, prompt, [day]) == [" day", ""]
    assert stream(tokenizer, prompt + [tokenizer.eos_token_id] * 9, [day]) == [" day", ""]


@every_style
@settings(deadline=None)
@given(prompt=st.text(max_size=5), ids=any_ids)
def test_the_stream_continues_the_prompt(style, prompt, ids):
    tokenizer = toy(style)
    start = tokenizer.encode(prompt)
    streamed = "".join(stream(tokenizer, start, ids))
    assert tokenizer.decode(start) + streamed == tokenizer.decode(start + ids)


@every_style
def test_whole_characters_decode_as_in_the_library(style):
    library = build("metaspace" if style == "old_llama" else style)  # the old form shows <s>

    @settings(deadline=None)
    @given(st.text())
    def check(text):
        ids = toy(style).encode(text)
        assert "".join(stream(toy(style), [], ids)) == library.decode(ids)

    check()


def test_cost_does_not_grow_with_length():
    tokenizer = toy()
    broken = tokenizer.encode("🙂")[-1:] * 500
    with patch.object(tokenizer, "token_bytes", wraps=tokenizer.token_bytes) as lookups:
        assert stream(tokenizer, broken, broken)[:-1] == ["\ufffd"] * 500
    assert lookups.call_count <= 503
