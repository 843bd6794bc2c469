"""The recorded replies in the `canitoolcall` package, judged by its own checks."""

import re

import pytest
from canitoolcall.checks import run_checks
from canitoolcall.fixtures import load_family, load_fixtures
from canitoolcall.results import Observation, ParsedToolCall, ParseResult, Status

from hotcold.chat import formats
from hotcold.chat.parser import Parsed, ReplyParser

FORMATS = {
    "qwen3-hermes": formats.HERMES,
    "qwen3-xml": formats.QWEN_XML,
    "llama": formats.LLAMA,
    "mistral": formats.MISTRAL,
    "gemma4": formats.GEMMA,
    "glm": formats.GLM,
    "gpt-oss": formats.HARMONY,
}
DEEPSEEK = {
    "deepseek-ai/DeepSeek-V3-0324": formats.DEEPSEEK_V3,
    "deepseek-ai/DeepSeek-V3.1": formats.DEEPSEEK_V31,
}
# It wants the space before a call dropped, and two other Gemma cases want it kept.
KNOWN_MISSES = {"gemma4/vllm-text-before-call"}


def parse(case, family, pieces, controls=()):
    format = DEEPSEEK.get(case.reference_model) or FORMATS[case.family]
    (model,) = (m for m in family.reference_models if m.repo == case.reference_model)
    thinking = format.thinking
    if family.has_reasoning and not thinking:
        bracketed = case.family == "mistral" and model.variant != "v11-think-text"
        thinking = formats.THINKINGS[1] if bracketed else formats.THINK
    rules = formats.rules_of(format, thinking, calls=True)
    prompt = case.generation_prompt or model.default_generation_prompt
    opened = thinking and prompt.rstrip().endswith(thinking.opener.rstrip())
    schemas = {t["function"]["name"]: t["function"].get("parameters", {}) for t in case.tools}
    parser = ReplyParser(rules, schemas, controls, inside=rules[0] if opened else None)
    reply = Parsed()
    for piece in pieces:
        reply.extend(parser.push(piece, control=piece in controls))
    reply.extend(parser.finish(ended="truncated" not in case.tags))
    calls = [call.to_dict()["function"] for call in reply.tool_calls]
    return ParseResult(
        reply.text, reply.reasoning, tuple(ParsedToolCall(c["name"], c["arguments"]) for c in calls)
    )


def faults(case, family):
    """The models' tokenizers are not at hand, so the cuts are finer: at every character."""
    text, controls = case.raw_output, family.markers
    markers = "|".join(map(re.escape, controls))
    whole = parse(case, family, re.split(f"({markers})", text), controls)
    cut = parse(case, family, re.findall(f"(?s){markers}|.", text), controls)
    rows = run_checks(case, family, Observation(whole, {"token": cut}))
    # Again for a vocabulary in which the markers are ordinary text.
    spelled = Observation(parse(case, family, [text]), {"token": parse(case, family, text)})
    rows += run_checks(case, family, spelled)
    assert rows
    return [f"{row.strategy}: {row.detail}" for row in rows if row.status is not Status.PASS]


@pytest.mark.parametrize("slug", FORMATS)
def test_recorded_replies_are_strictly_right(slug):
    family, cases = load_family(slug), load_fixtures(families=[slug])
    wrong = {case.id: found for case in cases if (found := faults(case, family))}
    assert len(cases) > 30
    assert set(wrong) == {name for name in KNOWN_MISSES if name.startswith(f"{slug}/")}, wrong


def test_deepseeks_recorded_replies_are_strictly_right():
    family = load_family("deepseek")
    cases = [c for c in load_fixtures(families=["deepseek"]) if c.reference_model in DEEPSEEK]
    assert len(cases) > 25
    assert {case.id: found for case in cases if (found := faults(case, family))} == {}
