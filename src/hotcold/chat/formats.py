"""How each family of models writes its reasoning and its tool calls."""

import re
from dataclasses import dataclass, replace
from typing import Literal

from hotcold.chat import readers
from hotcold.chat.parser import Rule
from hotcold.chat.relaxed_json import read_gemma_arguments
from hotcold.chat.tagged import GLM_TAGS, XML_TAGS
from hotcold.chat.tools import NAME

# Templates pad their markers with line ends. The bound keeps a search linear.
PAD = r"\s{0,8}"
_LINES = r"\n{0,8}"
_NAME = rf"(?P<name>{NAME})"


@dataclass(frozen=True)
class Thinking:
    """The markers around a reply's reasoning."""

    opener: str
    closer: str

    def rule(self, or_until: str = "") -> Rule:
        """`or_until` is what ends the reasoning if the model forgets to close it."""
        other = f"|(?P<body>{re.escape(or_until)})" if or_until else ""
        closer = f"{_LINES}(?:{re.escape(self.closer)}{other})"
        return Rule("reasoning", PAD + re.escape(self.opener), closer, first=True)


@dataclass(frozen=True)
class Format:
    """A way to call tools. `rules` read a call; the other fields say how one is written."""

    signs: tuple[str, ...]  # regular expressions that are all found in such a chat template
    rules: tuple[Rule, ...]
    opener: str  # of a call, or of a list of calls
    head: str  # from there to the arguments, with NAME for the tool's name
    tail: str = ""  # after the arguments
    notation: Literal["json", "xml", "glm", "gemma"] = "json"  # of the arguments
    list_opener: str = ""  # between the opener and the first call of a list
    list_closer: str = ""  # if there is one, all calls stand in one list, after one opener
    after_text: str = "\n"  # between a reply's text and its calls
    separator: str = ""  # between two calls
    parallel: bool = True  # whether a message can hold several calls
    thinking: Thinking | None = None  # where the format has its own
    calls_in_thinking: bool = False  # a call may begin inside the reasoning, and then ends it
    answer_opener: str = ""
    lead: str = ""  # with which the model may begin a reply, whatever follows
    short_opener: str = ""  # the end of `opener`, with which some models begin
    bare_head: str = ""  # up to the name, of a call that begins the answer with no opener at all
    asides: tuple[Rule, ...] = ()  # rules that apply even when no tools are offered
    short_ids: bool = False  # the template insists on ids of nine letters and digits
    unprinted_tools: bool = False  # the model calls tools even if its template never prints them
    thinks_unasked: bool = False  # if its template knows thinking, and has no switch for it


THINK = Thinking("<think>", "</think>")
THINKINGS = (THINK, Thinking("[THINK]", "[/THINK]"))

_JSON_HEAD = '{"name": "NAME", "arguments": '
_HERMES_CALL = Rule("call", PAD + "<tool_call>", PAD + "</tool_call>", readers.read_json_calls)

HERMES = Format(
    signs=("<tool_call>", r"""["']name\\?["']"""),
    rules=(_HERMES_CALL,),
    opener="<tool_call>",
    head="\n" + _JSON_HEAD,
    tail="}\n</tool_call>",
    separator="\n",
)

QWEN_XML = Format(
    signs=("<tool_call>", "<function=", "<parameter="),
    rules=(
        Rule(
            "call",
            rf"{PAD}(?:<tool_call>{PAD})?<function={_NAME}>",  # Qwen3-Coder may skip the first
            PAD + "</tool_call>",
            XML_TAGS.read,
        ),
    ),
    opener="<tool_call>\n<function=",
    head="NAME>\n",
    tail="</function>\n</tool_call>",
    notation="xml",
    separator="\n",
    calls_in_thinking=True,
    short_opener="<function=",
)

# GLM-4.5 puts each tag on a line of its own, and GLM-4.7 writes no line ends.
GLM = Format(
    signs=("<tool_call>", "<arg_key>", "<arg_value>"),
    rules=(Rule("call", rf"{PAD}<tool_call>{PAD}{_NAME}(?P<body>[\s<])", read=GLM_TAGS.read),),
    opener="<tool_call>",
    head="NAME",
    tail="</tool_call>",
    notation="glm",
    separator="\n",
    lead="\n",
    asides=(Rule("marker", r"\n", first=True),),
)

GRANITE = Format(
    signs=(r"<\|tool_call\|>",),
    rules=(Rule("call", PAD + r"<\|tool_call\|>", read=readers.read_json_calls), _HERMES_CALL),
    opener="<|tool_call|>",
    head=_JSON_HEAD,
    tail="}",
    list_opener="[",
    list_closer="]",
    separator=", ",
)

NEMOTRON = replace(
    GRANITE,
    signs=("<TOOLCALL>",),
    rules=(Rule("call", PAD + "<TOOLCALL>", PAD + "</TOOLCALL>", readers.read_json_calls),),
    opener="<TOOLCALL>",
    list_closer="]</TOOLCALL>",
)

_LLAMA_JSON = rf'(?P<body>\{{{PAD}"(?:name|type)"{PAD}:)'
LLAMA = Format(
    signs=("ipython", r"<\|start_header_id\|>|<\|header_start\|>"),
    rules=(
        Rule("call", rf"<\|python_tag\|>{PAD}(?P<body>\{{)", read=readers.read_json_calls),
        Rule("call", PAD + _LLAMA_JSON, read=readers.read_json_calls, first=True, bare=True),
        Rule(
            "call",
            rf"{PAD}(?:<\|python_(?:start|tag)\|>)?(?P<body>\[[\w.]{{1,128}}\()",
            r"<\|python_end\|>",
            readers.read_python_calls,
            first=True,
            bare=True,
        ),
    ),
    opener="<|python_tag|>",
    head='{"name": "NAME", "parameters": ',
    tail="}",
    parallel=False,
    bare_head='{"name": "',
)

_MISTRAL_RULES = (
    Rule(
        "call",
        rf"\[TOOL_CALLS\]{_NAME}(?:\[CALL_ID\]\w{{0,64}})?\[ARGS\]",
        read=readers.read_json_arguments,
    ),
    Rule("call", r"\[TOOL_CALLS\]", read=readers.read_json_calls),
)
MISTRAL = Format(
    signs=(r"\[TOOL_CALLS\]", r"\[ARGS\]"),
    rules=_MISTRAL_RULES,
    opener="[TOOL_CALLS]",
    head="NAME[ARGS]",
    short_ids=True,
)
MISTRAL_LIST = replace(
    GRANITE, signs=(r"\[TOOL_CALLS\]",), rules=_MISTRAL_RULES, opener="[TOOL_CALLS]", short_ids=True
)

GEMMA = Format(
    signs=(r"<\|tool_call>",),
    rules=(
        Rule(
            "call",
            rf"<\|tool_call>call:{_NAME}(?P<body>\{{)",
            PAD + r"<tool_call\|>",
            read_gemma_arguments,
        ),
        Rule("marker", r"<\|tool_call>"),
    ),
    opener="<|tool_call>",
    head="call:NAME",
    tail="<tool_call|>",
    notation="gemma",
    thinking=Thinking("<|channel>thought\n", "<channel|>"),
)

# gpt-oss writes a reply as several messages. Each has a header, which names its channel and may
# name a recipient, before or after the channel.
_START = r"(?:<\|start\|>assistant)?"
_HEADER_REST = r"(?:[^<]|<\|channel\|>|<\|constrain\|>){0,100}<\|message\|>"
_RECIPIENT = rf"{_START}(?:<\|channel\|>\w{{1,20}})? to="
_END = r"<\|end\|>"
HARMONY = Format(
    signs=(r"<\|channel\|>", r"<\|message\|>"),
    rules=(
        Rule(
            "call",
            rf"{_RECIPIENT}functions\.{_NAME}{_HEADER_REST}",
            read=readers.read_json_arguments,
        ),
    ),
    opener="<|channel|>commentary to=functions.",
    head="NAME <|constrain|>json<|message|>",
    parallel=False,
    thinking=Thinking("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
    answer_opener="<|channel|>final<|message|>",
    asides=(
        Rule("reasoning", rf"{_START}<\|channel\|>analysis<\|message\|>", _END),
        Rule("hidden", rf"{_RECIPIENT}(?!assistant)\w{_HEADER_REST}", _END),  # a built-in tool
        Rule("marker", rf"{_START}<\|channel\|>{_HEADER_REST}"),
        Rule("marker", r"<\|(?:end|call)\|>|<\|start\|>assistant"),
    ),
)

# DeepSeek's markers have full-width bars (U+FF5C), and U+2581 between their words.
_CALLS, _CALLS_END = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
_CALL, _CALL_END, _SEP = "<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>", "<｜tool▁sep｜>"


def _deepseek_rules(head: str, tail: str) -> tuple[Rule, ...]:
    """Each call of a list is read by itself, so a reply that is cut short keeps the whole ones."""
    opener, closer = f"{PAD}(?:{_CALLS}{PAD})?{_CALL}{head}", f"{tail}{PAD}{_CALL_END}"
    call = Rule("call", opener, closer, readers.read_json_arguments)
    return call, Rule("marker", PAD + _CALLS_END)


DEEPSEEK_V31 = Format(
    signs=(_CALLS, _SEP),
    rules=_deepseek_rules(_NAME + _SEP, ""),
    opener=_CALLS,
    head=f"{_CALL}NAME{_SEP}",
    tail=_CALL_END,
    list_closer=_CALLS_END,
    after_text="",
    calls_in_thinking=True,
    unprinted_tools=True,
)
# Also R1's.
DEEPSEEK_V3 = replace(
    DEEPSEEK_V31,
    signs=(_CALLS, _SEP, "```json"),
    rules=_deepseek_rules(f"function{_SEP}{_NAME}{PAD}```json", f"{PAD}```"),
    head=f"{_CALL}function{_SEP}NAME\n```json\n",
    tail=f"\n```{_CALL_END}",
    separator="\n",
    thinks_unasked=True,
)

# The first whose signs fit is taken.
FORMATS = (
    DEEPSEEK_V3, DEEPSEEK_V31, HARMONY, GEMMA, GLM, QWEN_XML, GRANITE, NEMOTRON, MISTRAL,
    MISTRAL_LIST, HERMES, LLAMA,
)  # fmt: skip


def format_of(template: str) -> Format | None:
    """From a chat template's source. None if it calls no tools, or in a way that we do not know."""
    fitting = (f for f in FORMATS if all(re.search(sign, template) for sign in f.signs))
    return next(fitting, None)


def rules_of(format: Format, thinking: Thinking | None, calls: bool) -> list[Rule]:
    """In the order in which they are tried. Without `calls`, a call's markers are only text."""
    rules = [*format.rules, *format.asides] if calls else list(format.asides)
    if thinking and not any(rule.kind == "reasoning" for rule in rules):
        rules.insert(0, thinking.rule(format.opener if calls and format.calls_in_thinking else ""))
    return rules
