"""The answer benchmark's checkers fail wrong replies, and its interval is the paired one."""

import pytest

from benchmarks.quality.answers import paired
from benchmarks.quality.questions import KINDS, draw, is_code, is_json, is_number, is_text


@pytest.mark.parametrize("template", [t for templates in KINDS.values() for t in templates])
def test_a_question_accepts_its_answer_and_no_other(template):
    questions = draw(template, 40)
    assert [q.text for q in draw(template, 10)] == [q.text for q in questions[:10]]
    for question in questions:
        accepted = {other.answer for other in questions if question.accepts(other.answer)}
        assert accepted == {question.answer}
        for wrong in ("", question.text, question.answer[:-1], question.answer + "0"):
            assert not question.accepts(wrong)


def test_arithmetic_answers_are_the_expressions_values():
    for question in (q for template in KINDS["arithmetic"] for q in draw(template, 10)):
        assert eval(question.text.removeprefix("What is ").partition("?")[0]) == int(
            question.answer
        )


def test_checkers_allow_wording_but_not_hedging():
    for reply in ("1786", "47 * 38 = 1,786.", "It is **1786**"):
        assert is_number(1786, (47, 38), reply)
    for reply in ("-1786", "1786.5", "17860", "1785 or 1786", "47 * 38", "1 786"):
        assert not is_number(1786, (47, 38), reply)
    assert is_code("K-123", "The ticket is K-123.")
    for reply in ("K-123 or K-456", "K-1234", "123", "OK-123"):
        assert not is_code("K-123", reply)
    assert is_text("A-B", " A-B.\n")
    for reply in ("a-b", "A - B", "It is A-B", "A-B-C"):
        assert not is_text("A-B", reply)
    assert is_json('{"a": 1, "b": "x"}', '```json\n{"b":"x","a":1}\n```')
    for reply in ('{"a": "1", "b": "x"}', '{"a": 1}', '{"a": 1, "b": "x", "c": 2}', "{'a': 1}"):
        assert not is_json('{"a": 1, "b": "x"}', reply)


def test_the_interval_comes_from_the_discordant_pairs():
    cells = {(True, True): 50, (False, False): 36, (True, False): 10, (False, True): 2}
    figures = paired([pair for pair, count in cells.items() for _ in range(count)])
    assert (figures["only_baseline"], figures["only_ours"]) == (10, 2)
    assert figures["difference"] == pytest.approx(-8 / 98)
    # Of 100 with the halves added: -0.08, and a standard error of sqrt(13 - 0.64) / 100.
    assert figures["interval"] == pytest.approx([-0.1489, -0.0111], abs=1e-4)
    assert figures["p"] == pytest.approx(2 * (1 + 12 + 66) / 2**12)
