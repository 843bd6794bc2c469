"""The switch for thinking and any word for an effort, on templates that know only some."""

import pytest
from commands import user
from histories import system
from picky_templates import prompt_text

PRINTS = "{{ reasoning_effort | default('medium') }}"
SWITCH = "{# enable_thinking #}"


def knows(*words):
    check = f"reasoning_effort is defined and reasoning_effort not in {list(words)}"
    return "{{ raise_exception('no') if " + check + " }}{{ reasoning_effort | default('unset') }}"


def flag(name):
    return "{{ 'set' if " + f"{name} is defined and {name}" + " else 'unset' }}"


def looks_for(phrase):
    return "{% if " + repr(phrase) + " in '' %}{% endif %}{{ messages | join('|', 'content') }}"


@pytest.mark.parametrize(
    ("source", "think", "asked", "given"),
    [
        (knows("low", "medium", "xhigh"), True, "high", "xhigh"),
        (knows("low", "medium", "xhigh"), True, "Extra", "unset"),
        (knows("low", "medium", "xhigh"), True, "X-High", "xhigh"),
        (knows("low", "medium", "xhigh"), True, "max", "xhigh"),
        (knows("low", "medium", "xhigh"), True, "medium", "medium"),
        (knows("low", "medium", "xhigh"), True, None, "unset"),
        (knows("low", "medium", "xhigh") + SWITCH, False, None, "unset"),
        (knows("none", "high"), True, "low", "high"),
        (knows("none", "high"), True, None, "high"),
        (knows("none", "high"), False, None, "none"),
        (knows("none", "high"), False, "high", "high"),
        (knows("none", "high"), None, 70, "unset"),
        (knows("none", "high"), None, None, "unset"),
        (knows("brief", "deep"), True, "deep", "deep"),
        (knows("brief", "deep"), True, "high", "unset"),
        (knows("brief", "deep"), True, "unset", "unset"),
        (PRINTS, True, "xhigh", "high"),
        (PRINTS, True, "auto", "medium"),
        (PRINTS, False, None, "low"),
        (PRINTS, None, 70, "70"),
        (flag("low_effort"), True, "Minimal", "set"),
        (flag("low_effort"), True, "medium", "unset"),
        (flag("low_effort"), True, "auto", "unset"),
        (flag("low_effort"), False, "low", "unset"),
        (flag("medium_effort"), None, "low", "set"),
        (flag("medium_effort"), True, "max", "unset"),
    ],
)
def test_the_template_gets_the_nearest_effort_that_it_knows(source, think, asked, given):
    options = {} if asked is None else {"reasoning_effort": asked}
    assert prompt_text(source, [user("Hi")], think=think, options=options) == given


@pytest.mark.parametrize(
    ("source", "think", "before", "given"),
    [
        (looks_for("/no_think"), False, [], "/no_think|Hi"),
        (looks_for("/no_think") + SWITCH, True, [], "/think|Hi"),
        (looks_for("/no_think"), False, [system("Be kind.")], "Be kind.\n\n/no_think|Hi"),
        (looks_for("/no_think"), None, [], "Hi"),
        (looks_for("/no_think") + "{{ enable_thinking }}", False, [], "HiFalse"),
        (looks_for("{'reasoning': False}"), True, [], "{'reasoning': True}|Hi"),
    ],
)
def test_a_template_that_has_no_other_switch_gets_its_phrase(source, think, before, given):
    assert prompt_text(source, [*before, user("Hi")], think=think) == given
