import pytest
from hypothesis import given
from hypothesis import strategies as st

from hotcold.errors import InputError
from hotcold.text.stops import StopFilter


def test_a_stop_across_tokens_is_never_sent():
    stops = StopFilter(["two th"])
    sent = [stops.push(piece) for piece in ("one", " tw", "o", " three", "more")]
    assert sent == ["one", " ", "", "", ""]
    assert stops.found == "two th"
    assert stops.flush() == ""


def test_held_text_is_sent_once():
    stops = StopFilter(["two th"])
    assert [stops.push("one two"), stops.flush(), stops.flush()] == ["one ", "two", ""]
    assert stops.found is None


def test_a_bare_string_is_one_stop():
    assert StopFilter("ab").push("ba ab") == "ba "


@pytest.mark.parametrize("stops", [[""], ["a", None], [3], [b"a"], "", 3])
def test_unusable_stops(stops):
    with pytest.raises(InputError, match="stop string"):
        StopFilter(stops)


def by_character(text, stops):
    for end in range(len(text) + 1):
        if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            return text[: end - max(lengths)], True
    return text, False


@given(st.lists(st.text("abc", max_size=6)), st.lists(st.text("abc", min_size=1, max_size=5)))
def test_the_split_does_not_matter(pieces, strings):
    stops = StopFilter(strings)
    sent = "".join(map(stops.push, pieces)) + stops.flush()
    assert (sent, stops.found is not None) == by_character("".join(pieces), strings)
