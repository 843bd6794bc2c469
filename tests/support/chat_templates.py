"""Small chat templates with the habits of real ones, and a vocabulary of bytes for them."""

import json
from functools import cache

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from hotcold.text.tokenizer import Tokenizer

END = "<|im_end|>"
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "</tool_response>", "<div>"]
GLM_TAGS = ["<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"]


def chatml(calls="", tools="{{ tools | tojson }}", reasoning="", opening=""):
    return (
        "{% if tools %}<|im_start|>tools\n" + tools + "<|im_end|>\n{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n" + reasoning + "{{ m.content }}"
        "{% for c in m.tool_calls or [] %}{% set f = c.function %}" + calls + "{% endfor %}"
        "<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n" + opening + "{% endif %}"
    )


HERMES_CALL = (
    '<tool_call>\n{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}\n</tool_call>'
)
# As in Qwen3: only the replies since the user last spoke keep their thinking.
RECENT_THINKING = (
    "{% if m.role == 'assistant' and 'user' not in messages[loop.index:] | map(attribute='role') %}"
    "<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
)
SWITCH = "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
# As in Nemotron Nano 2: a phrase is the only switch.
PHRASE_SWITCH = "{{ '<think></think>' if '/no_think' in messages[0].content else '<think>\n' }}"
NEMOTRON_CALL = "<TOOLCALL>[{{ f | tojson }}]</TOOLCALL>"

# For each format: a template, and its control tokens.
STYLES = {
    "none": (chatml(tools=""), []),
    "hermes": (chatml(HERMES_CALL, reasoning=RECENT_THINKING, opening=SWITCH), []),
    "qwen-xml": (
        chatml(
            "<tool_call>\n<function={{ f.name }}>\n{% for k, v in f.arguments.items() %}"
            "<parameter={{ k }}>\n{{ v }}\n</parameter>\n{% endfor %}</function>\n</tool_call>",
            opening="<think>\n",
        ),
        [],
    ),
    "glm": (
        chatml(
            "\n<tool_call>{{ f.name }}\n{% for k, v in f.arguments.items() %}"
            "<arg_key>{{ k }}</arg_key>\n"
            "<arg_value>{{ v if v is string else v | tojson }}</arg_value>\n"
            "{% endfor %}</tool_call>",
            opening="{% if enable_thinking is false %}\n<think></think>{% endif %}",
        ),
        [],
    ),
    "granite": (chatml(tools="{{ tools | tojson }} Use <|tool_call|>."), ["<|tool_call|>"]),
    "nemotron": (chatml(NEMOTRON_CALL, opening=PHRASE_SWITCH), []),
    "llama": (
        "{# ipython <|start_header_id|> #}"
        + chatml("{{ raise_exception('one call') if not loop.first }}{{ f | tojson }}"),
        ["<|python_tag|>"],
    ),
    "mistral": (
        chatml(
            "{{ raise_exception('bad id') if c.id | length != 9 }}"
            "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"
        ),
        ["[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"],
    ),
    "mistral-list": (chatml("[TOOL_CALLS][{{ f | tojson }}]"), ["[TOOL_CALLS]"]),
    "gemma-4": (
        chatml("<|tool_call>call:{{ f.name }}{{ f.arguments }}<tool_call|>"),
        ["<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"],
    ),
    "harmony": (
        chatml("<|channel|>commentary to={{ f.name }}<|message|>{{ f.arguments | tojson }}"),
        ["<|channel|>", "<|message|>", "<|constrain|>", "<|start|>", "<|end|>"],
    ),
}


def byte_tokenizer(template, controls=(), tags=(), corpus=(), **config):
    """With a `corpus` it also has longer tokens, which pay no heed to words or punctuation."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    if corpus:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        options = {"vocab_size": 700, "max_token_length": 16, "show_progress": False}
        backend.train_from_iterator(
            corpus, trainers.BpeTrainer(initial_alphabet=alphabet, **options)
        )
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|im_start|>", END, *controls])
    backend.add_tokens([tokenizers.AddedToken(tag, normalized=False) for tag in tags])
    config = {"eos_token": END, "chat_template": template} | config
    return Tokenizer(
        {
            "tokenizer.json": backend.to_str().encode(),
            "tokenizer_config.json": json.dumps(config).encode(),
        }
    )


@cache
def styled(style):
    tags = {"hermes": TAGS, "qwen-xml": TAGS, "glm": TAGS + GLM_TAGS}.get(style, ())
    return byte_tokenizer(*STYLES[style], tags=tags)


def shown(tokenizer, ids):
    """The text of `ids`, with each control token in double brackets."""
    pieces = (
        tokenizer.token_bytes(i)
        if tokenizer.is_text(i)
        else f"⟦{tokenizer.token_name(i)}⟧".encode()
        for i in ids
    )
    return b"".join(pieces).decode()


def tool(name, description="", /, **properties):
    """Properties that end in an underscore are optional."""
    schema = {
        "type": "object",
        "properties": {key.removesuffix("_"): value for key, value in properties.items()},
        "required": [key for key in properties if not key.endswith("_")],
    }
    function = {"name": name, "description": description, "parameters": schema}
    return {"type": "function", "function": function}
