"""Calls as each family's template writes them, with the keys in the order that they are given."""

import json
import re

# A format's own marker stands between two of these. Elsewhere, control text is only spelled.
MARK = "\ue000"
BARE_KEY = re.compile(r'[^\s:}"][^:\n]*(:[^:,{}\[\]"\n]*)*')


def marked(*markers):
    return "".join(f"{MARK}{marker}{MARK}" for marker in markers)


def tokens_of(tokenizer, written):
    tokens, text = [], ""
    for index, piece in enumerate(written.split(MARK)):
        if index % 2 and piece in tokenizer.control_tokens:
            tokens += [*tokenizer.encode_plain(text), tokenizer.control_tokens[piece]]
            text = ""
        else:
            text += piece
    return tokens + tokenizer.encode_plain(text)


def as_json(value, **spacing):
    return json.dumps(value, ensure_ascii=False, **spacing)


def as_gemma(value):
    quote = marked('<|"|>')
    if isinstance(value, str):
        return quote + value + quote
    if isinstance(value, list):
        return f"[{','.join(map(as_gemma, value))}]"
    if not isinstance(value, dict):
        return as_json(value)
    keys = [key if BARE_KEY.fullmatch(key) else as_gemma(key) for key in value]
    return "{" + ",".join(map("{}:{}".format, keys, map(as_gemma, value.values()))) + "}"


def as_xml(name, arguments, **spacing):
    def text(value):  # Qwen3.5's template prints what is not a list or an object as Python does
        return as_json(value, **spacing) if isinstance(value, list | dict) else str(value)

    inside = "".join(f"<parameter={k}>\n{text(v)}\n</parameter>\n" for k, v in arguments.items())
    return f"<tool_call>\n<function={name}>\n{inside}</function>\n</tool_call>"


def as_glm(name, arguments, line_end="\n", **spacing):
    written = marked("<tool_call>") + name + line_end
    for key, value in arguments.items():
        text = value if isinstance(value, str) else as_json(value, **spacing)
        written += marked("<arg_key>") + key + marked("</arg_key>") + line_end
        written += marked("<arg_value>") + text + marked("</arg_value>") + line_end
    return written + marked("</tool_call>")


def written_call(style, name, arguments, **spacing):
    """`spacing` is for `json.dumps`."""
    plain = as_json(arguments, **spacing)
    named = f'{{"name": "{name}", "arguments": {plain}}}'
    match style:
        case "none" | "hermes":
            return f"<tool_call>\n{named}\n</tool_call>"
        case "qwen-xml":
            return as_xml(name, arguments, **spacing)
        case "glm" | "glm-4.7":
            return as_glm(name, arguments, "\n" if style == "glm" else "", **spacing)
        case "granite":
            return f"{marked('<|tool_call|>')}[{named}]"
        case "nemotron":
            return f"<TOOLCALL>[{named}]</TOOLCALL>"
        case "llama":
            return f'{{"name": "{name}", "parameters": {plain}}}'
        case "mistral":
            return marked("[TOOL_CALLS]") + name + marked("[ARGS]") + plain
        case "mistral-list":
            return f"{marked('[TOOL_CALLS]')}[{named}]"
        case "gemma-4":
            inside = f"call:{name}{as_gemma(arguments)}"
            return marked("<|tool_call>") + inside + marked("<tool_call|>")
        case "harmony":
            header = f"commentary to=functions.{name} {marked('<|constrain|>')}json"
            return marked("<|channel|>") + header + marked("<|message|>") + plain
    raise ValueError(style)
