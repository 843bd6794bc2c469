"""The time to turn an agent's history of 100 KB and of 1 MB into a prompt, for each template.

python -m benchmarks long-histories TEMPLATE.jinja...

The history is synthetic: one question, and then thoughts, calls and results with no answer between
them, which is the worst case of the templates that search ahead. Every template gets SmolLM2's
vocabulary, with its own control tokens added.
"""

import argparse
import inspect
import json
import re
import time
from collections.abc import Callable
from pathlib import Path

import tokenizers
from huggingface_hub import hf_hub_download

from hotcold.chat.messages import Conversation, read_messages
from hotcold.chat.prompt import Chat
from hotcold.chat.tools import read_tools
from hotcold.text.tokenizer import Tokenizer

VOCABULARY = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = (100_000, 1_000_000)  # bytes of the messages as JSON
_CONTROL = re.compile(r'<\|[\w"]+\|?>|<\w+\|>|\[/?[A-Z_]{4,}\]')
_PATH = {"type": "object", "properties": {"path": {"type": "string"}}}
_TOOLS = [{"type": "function", "function": {"name": "read", "parameters": _PATH}}]


def history(size: int, result_length: int) -> list[dict]:
    code = inspect.getsource(argparse)
    messages: list[dict] = [{"role": "user", "content": "Read every file."}]
    while size > 0:
        number = len(messages)
        function = {"name": "read", "arguments": json.dumps({"path": f"src/{number}.py"})}
        call = {"id": f"call_{number}", "type": "function", "function": function}
        start = number * 997 % (len(code) - result_length)
        text = code[start : start + result_length]
        step = [
            {"role": "assistant", "reasoning_content": "The next one.", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": text},
        ]
        messages += step
        size -= len(json.dumps(step))
    return messages


def tokenizer_for(template: str) -> Tokenizer:
    backend = tokenizers.Tokenizer.from_file(hf_hub_download(VOCABULARY, "tokenizer.json"))
    backend.add_special_tokens(sorted(set(_CONTROL.findall(template))))
    config = {"chat_template": template, "bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}
    files = {"tokenizer.json": backend.to_str(), "tokenizer_config.json": json.dumps(config)}
    return Tokenizer({name: text.encode() for name, text in files.items()})


def fastest(work: Callable[[], object], runs: int) -> float:
    seconds = []
    for _ in range(runs):
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def measure(chat: Chat, messages: list[dict], runs: int) -> float:
    """All that a route does between the request's JSON and the prompt's tokens."""

    context = len(json.dumps(messages)) // 2  # tokens, which the prompt nearly fills

    def prompt() -> object:
        conversation = Conversation(read_messages(messages), read_tools(_TOOLS))
        return chat.prompt(conversation, context)

    return fastest(prompt, runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("templates", type=Path, nargs="+")
    parser.add_argument("--result", type=int, default=400, help="characters in each result")
    parser.add_argument("--runs", type=int, default=5, help="of which the fastest counts")
    options = parser.parse_args()
    histories = [history(size, options.result) for size in SIZES]
    print(f"Histories of {len(histories[0])} and {len(histories[1])} messages\n")
    print("| Template | 100 KB, s | 1 MB, s | Ratio |\n|---|---|---|---|")
    for path in options.templates:
        chat = Chat(tokenizer_for(path.read_text(encoding="utf-8")))
        short, long = (measure(chat, messages, options.runs) for messages in histories)
        print(f"| {path.stem} | {short:.3f} | {long:.2f} | {long / short:.1f} |", flush=True)
