"""Time to parse replies of 100 KB and 1 MB token by token, and to follow them in their grammar."""

import argparse
import json
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from hotcold.chat import formats
from hotcold.chat.messages import Conversation, read_messages
from hotcold.chat.parser import Parsed, ReplyParser, Rule
from hotcold.chat.prompt import ChatPrompt
from hotcold.chat.response_template import read_response_template
from hotcold.chat.tools import read_tools
from hotcold.grammar.masks import Grammars
from hotcold.grammar.reply import reply_grammar
from hotcold.text.tokenizer import Tokenizer

SIZES = (100_000, 1_000_000)  # characters
_QUOTE = '<|"|>'
_CONTROLS = [_QUOTE, "<|tool_call>", "<tool_call|>"]
_TOKEN = re.compile("|".join(map(re.escape, _CONTROLS)) + r"|(?s:(?:(?!<\||<tool_call\|).){1,4}|.)")
_CODE = 'if (a[i] > b["k"]) { say("</parameter>\\n", \'</arg_value>\', x[y[0]]); }\n</parameter>\n'
_PROSE = "A long reply has words, <b>some</b> tags, {braces} and [brackets].\n\n"
_ROW = {"type": "object", "properties": {"id": {"type": "integer"}, "name": {"type": "string"}}}
PARAMETERS = {
    "type": "object",
    "properties": {
        "text": {"type": "string"},
        "numbers": {"type": "array", "items": {"type": "number"}},
        "rows": {"type": "array", "items": _ROW},
        "label": {"type": "string", "maxLength": 80},  # so that the grammar is renewed
    },
}
_OWN_CALL = {
    "open": "<call>",
    "close": "</call>",
    "content": "json",
    "transform": {"type": "function", "function": "{content}"},
}


@dataclass(frozen=True)
class Notation:
    write: Callable[[dict], str]
    format: formats.Format | None  # None if no grammar writes it
    rules: list[Rule]


def _gemma(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_gemma(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_gemma, value))}]"
    return _QUOTE + value + _QUOTE if isinstance(value, str) else json.dumps(value)


def _tagged(member: str, arguments: dict) -> str:
    texts = {key: v if isinstance(v, str) else json.dumps(v) for key, v in arguments.items()}
    return "".join(member.format(key, text) for key, text in texts.items())


def _json(arguments: dict) -> str:
    return json.dumps({"name": "save", "arguments": arguments})


def _xml(arguments: dict) -> str:
    inside = _tagged("<parameter={}>\n{}\n</parameter>\n", arguments)
    return f"<tool_call>\n<function=save>\n{inside}</function>\n</tool_call>"


def _glm(arguments: dict) -> str:
    inside = _tagged("<arg_key>{}</arg_key>\n<arg_value>{}</arg_value>\n", arguments)
    return f"<tool_call>save\n{inside}</tool_call>"


def _python(arguments: dict) -> str:
    return f"[save({', '.join(f'{key}={value!r}' for key, value in arguments.items())})]"


def _held(write: Callable[[dict], str], format: formats.Format) -> Notation:
    return Notation(write, format, formats.rules_of(format, formats.THINK, calls=True))


NOTATIONS = {
    "JSON": _held(lambda a: f"<tool_call>\n{_json(a)}\n</tool_call>", formats.HERMES),
    "XML": _held(_xml, formats.QWEN_XML),
    "GLM": _held(_glm, formats.GLM),
    "Gemma": _held(lambda a: f"<|tool_call>call:save{_gemma(a)}<tool_call|>", formats.GEMMA),
    "Python": Notation(_python, None, formats.rules_of(formats.LLAMA, formats.THINK, calls=True)),
    "response_template": Notation(
        lambda a: f"<call>{_json(a)}</call>",
        None,
        [
            formats.THINK.rule(),
            *read_response_template({"fields": {"tool_calls": _OWN_CALL}}).calls,
        ],
    ),
}


def replies(notation: Notation, size: int) -> Iterator[tuple[str, str, list[dict]]]:
    """Each kind's name, a reply of about `size` characters, and the arguments of its calls."""

    def one_call(key: str, unit: str | list) -> tuple[str, list[dict]]:
        each = len(notation.write({key: unit * 2})) - len(notation.write({key: unit}))
        arguments = {key: unit * (size // each)}
        return notation.write(arguments), [arguments]

    yield "code", *one_call("text", _CODE)
    yield "numbers", *one_call("numbers", [1, 23.5, -456])
    yield "objects", *one_call("rows", [{"name": "row", "id": 7}])
    small = notation.write({"label": "a small call"})
    count = size // len(small)
    many = small * count
    if notation.write is _python:  # its calls stand in one list
        many = many.replace("][", ", ")
    yield "many calls", many, [{"label": "a small call"}] * count
    prose = _PROSE * (size // len(_PROSE))
    yield "text", prose, []
    yield "reasoning", f"<think>{prose}</think>", []


def pieces_of(reply: str) -> list[tuple[str, bool]]:
    """Tokens of four characters, as is usual for real ones, and whether each is a control token."""
    return [(piece, piece in _CONTROLS) for piece in _TOKEN.findall(reply)]


def parse(notation: Notation, pieces: list[tuple[str, bool]]) -> list[dict]:
    parser = ReplyParser(notation.rules, {"save": PARAMETERS})
    parts: list[Parsed] = [part for piece in pieces if (part := parser.push(*piece)).tool_calls]
    return [call.arguments for part in (*parts, parser.finish(True)) for call in part.tool_calls]


def _tokenizer(pieces: list[tuple[str, bool]]) -> tuple[Tokenizer, list[int]]:
    """One whose vocabulary is the bytes and these pieces, and their ids."""
    spelling = {"\n": "Ċ", " ": "Ġ"}
    words = [piece.translate(str.maketrans(spelling)) for piece, _ in pieces]
    known = dict.fromkeys([*sorted(pre_tokenizers.ByteLevel.alphabet()), *words, *_CONTROLS])
    vocabulary = {word: index for index, word in enumerate(known)}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([*_CONTROLS, "<|end|>"])
    config = json.dumps({"eos_token": "<|end|>"})
    files = {"tokenizer.json": backend.to_str().encode(), "tokenizer_config.json": config.encode()}
    return Tokenizer(files), [vocabulary[word] for word in words]


def _seconds_to_parse(notation: Notation, pieces: list[tuple[str, bool]]) -> float:
    started = time.process_time()
    parse(notation, pieces)
    return time.process_time() - started


def _seconds_to_follow(notation: Notation, pieces: list[tuple[str, bool]]) -> float:
    tokenizer, tokens = _tokenizer(pieces)
    end = tokenizer.control_tokens["<|end|>"]
    tools = read_tools([{"function": {"name": "save", "parameters": PARAMETERS}}])
    prompt = ChatPrompt(
        Conversation(read_messages([{"role": "user", "content": "Hi"}]), tools),
        tokens=[],
        stage="start",
        thinking=formats.THINK,
        format=notation.format,
        rules=notation.rules,
        control_texts=(),
    )
    grammar = reply_grammar(Grammars(tokenizer, tokenizer.vocab_size, [end]), prompt)
    started = time.process_time()
    for token in tokens:
        assert grammar.allowed()[token]
        grammar.advance(token)
    assert grammar.allowed()[end]
    return time.process_time() - started


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--grammar", action="store_true", help="time the grammar instead")
    options.add_argument("--notation", choices=NOTATIONS, action="append")
    options.add_argument("--rounds", type=int, default=3, help="of which the fastest counts")
    arguments = options.parse_args()
    measure = _seconds_to_follow if arguments.grammar else _seconds_to_parse
    print("| Notation | Reply | 100 KB | 1 MB |\n|---|---|---|---|")
    for name in arguments.notation or NOTATIONS:
        notation = NOTATIONS[name]
        if arguments.grammar and notation.format is None:
            continue
        rows: dict[str, list[str]] = {}
        for size in SIZES:
            for kind, reply, calls in replies(notation, size):
                pieces = pieces_of(reply)
                assert parse(notation, pieces) == calls, f"{name}, {kind}"
                seconds = min(measure(notation, pieces) for _ in range(arguments.rounds))
                rows.setdefault(kind, []).append(f"{seconds:.3f} s")
        for kind, cells in rows.items():
            print(f"| {name} | {kind} | {' | '.join(cells)} |", flush=True)
