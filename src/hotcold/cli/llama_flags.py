"""llama.cpp's flags that are not ours: each is translated, or refused with what to use instead.

Otherwise `-ngl 99` would be read as `-n gl`, and `-hf REPO` as `-h`.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from typer.core import TyperCommand

from hotcold.errors import InputError
from hotcold.progress import say

# Our flag of the same meaning.
_SAME = {
    "-cnv": "--conversation",
    "-no-cnv": "--raw",
    "--no-conversation": "--raw",
    "-sys": "--system",
    "--system-prompt": "--system",
    "-hf": "--model",
    "-hfr": "--model",
    "--hf-repo": "--model",
    "-jf": "--json-schema",
    "--json-schema-file": "--json-schema",
    "-np": "--parallel",
    "--predict": "--n-predict",
    "--temperature": "--temp",
}
_GPU_LAYERS = ("-ngl", "--gpu-layers", "--n-gpu-layers")
_ADVICE = {
    ("-ctk", "-ctv", "--cache-type-k", "--cache-type-v"): "use --kv-cache f16 or q8",
    ("-hff", "--hf-file"): "give the model as OWNER/NAME:FILE",
    ("-dev",): "use --device",
    ("-r", "--reverse-prompt"): "use --stop",
    ("-tb", "--threads-batch"): "-t sets the threads for the prompt too",
    ("-ot", "-cmoe", "-ncmoe", "--override-tensor", "--cpu-moe", "--n-cpu-moe"): (
        "hotcold places weights itself, within --vram-budget"
    ),
    ("-mg", "-sm", "-ts", "--main-gpu", "--split-mode", "--tensor-split"): (
        "hotcold uses one GPU, which CUDA_VISIBLE_DEVICES chooses"
    ),
    ("-md", "--model-draft"): "hotcold uses no draft model",
    ("-fa", "-b", "-ub", "--flash-attn", "--batch-size", "--ubatch-size"): "leave it out",
    ("-st", "-mli", "--single-turn", "--multiline-input", "--jinja"): "leave it out",
    ("-fit", "-fitt", "-fitc"): (
        "hotcold fits a model itself, within --vram-budget and --ram-budget"
    ),
    ("-mm", "-mmu", "--mmproj"): "hotcold reads only text",
    ("-mu", "--model-url"): "give a Hugging Face id, or download the file",
    ("--mlock", "--no-mmap", "--no-warmup"): "leave it out",
}
_TEXT_FLAGS = "afmop"  # their value may be attached, as in -pHello


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        takes_value = {
            spelling: not getattr(parameter, "is_flag", False)
            for parameter in self.get_params(ctx)
            for spelling in parameter.opts
            if spelling.startswith("-")
        }
        return super().parse_args(ctx, translate(args, takes_value))


def translate(arguments: Sequence[str], takes_value: Mapping[str, bool]) -> list[str]:
    """`takes_value` has the command's own flags. Their values pass untouched."""
    given, translated = list(arguments), []
    while given and given[0] != "--":
        word = given.pop(0)
        flag, equals, attached = word.partition("=")
        if _SAME.get(flag) in takes_value:
            flag = _SAME[flag]
        if flag in takes_value:
            translated.append(flag + equals + attached)
            if takes_value[flag] and not equals and given:
                translated.append(given.pop(0))
        elif flag in _GPU_LAYERS and "--vram-budget" in takes_value:
            layers = attached if equals or not given else given.pop(0)
            translated += _placement(flag, layers)
        else:
            _refuse_foreign(flag, takes_value)
            translated.append(word)
    return translated + given


def _placement(flag: str, layers: str) -> list[str]:
    if not re.fullmatch(r"-?\d+|all|auto", layers):
        raise InputError(f"{flag} takes a number of layers, not {layers!r}")
    if layers == "0":
        return ["--vram-budget", "0"]
    say(f"{flag} is not needed: hotcold fills a GPU by itself, up to --vram-budget.")
    return []


def _refuse_foreign(flag: str, own: Mapping[str, bool]) -> None:
    for flags, advice in _ADVICE.items():
        if flag in flags:
            raise InputError(f"{flag} is a flag of llama.cpp's: {advice}")
    if re.fullmatch("-[a-z][a-z-]+", flag) and not (flag[1] in _TEXT_FLAGS and flag[:2] in own):
        hint = f"use -{flag}" if f"-{flag}" in own else "see --help"
        raise InputError(f"this command has no flag {flag}: {hint}")
    if re.match(r"-\d", flag) and "--prompt" in own:
        raise InputError(f"{flag} looks like a flag: put the whole prompt in quotes, after -p")
