"""Chat templates as Windows' editors save them, and the dates that its C library lacks."""

from datetime import datetime

import pytest

from hotcold.chat import template
from hotcold.chat.template import ChatTemplate

SOURCE = "{% for m in messages %}\né{{ m.content + '\n' }}\n{% endfor %}\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_template_from_notepad_is_the_same_template(encoding):
    saved = ChatTemplate(SOURCE.replace("\n", "\r\n").encode(encoding), "file", {})
    assert saved.source == SOURCE
    assert saved.render([{"content": "a\r\n"}], {}) == "éa\r\n\n\n"


def test_numbers_in_a_date_may_go_without_their_zeros(monkeypatch):
    class Then(datetime):
        @classmethod
        def now(cls):
            return cls(2025, 3, 7, 0, 5)

    monkeypatch.setattr(template, "datetime", Then)
    dated = ChatTemplate("{{ strftime_now('%B %-d, %Y年 %-m %d %-H:%M %%-d') }}", "file", {})
    assert dated.render([], {}) == "March 7, 2025年 3 07 0:05 %-d"
