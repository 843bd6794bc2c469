"""`hotcold run`: one answer, or a chat."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from hotcold import api
from hotcold.cli import options
from hotcold.cli.chat import Conversation, converse
from hotcold.engine.options import LoadOptions
from hotcold.engine.sampler import Sampling
from hotcold.errors import InputError
from hotcold.progress import say
from hotcold.text.files import decode_text, read_text
from hotcold.text.stops import StopFilter


def run(
    model: options.ModelArgument = None,
    model_option: options.ModelOption = None,
    prompt: Annotated[str | None, Option("-p", "--prompt", help="The prompt.")] = None,
    file: Annotated[Path | None, Option("-f", "--file", help="A file with the prompt.")] = None,
    raw: Annotated[bool, Option("--raw", help="Continue the text, with no chat template.")] = False,
    system: Annotated[str | None, Option(help="A system message.")] = None,
    tokens: Annotated[
        int, Option("-n", "--n-predict", min=-1, help="The most tokens to generate; -1: no limit.")
    ] = -1,
    threads: options.Threads = None,
    context: options.Context = 0,
    seed: Annotated[int, Option("-s", "--seed", min=-1, help="-1: a random one.")] = -1,
    temp: Annotated[float, Option(help="0 picks the likeliest token.")] = 0.8,
    top_k: Annotated[int, Option(help="0 turns it off.")] = 40,
    top_p: Annotated[float, Option(help="1 turns it off.")] = 0.95,
    min_p: Annotated[float, Option(help="0 turns it off.")] = 0.05,
    repeat_penalty: Annotated[float, Option(help="For the last 64 tokens; 1: none.")] = 1.0,
    stop: Annotated[
        list[str] | None, Option(metavar="TEXT", help="Stop before this text. Repeatable.")
    ] = None,
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Never pick an end token.")] = False,
    sparsity: options.Sparsity = "auto",
    sparse_prefill: options.SparsePrefill = False,
    device: options.Device = "auto",
    vram_budget: options.VramBudget = None,
    reset_gpu_index: options.ResetGpuIndex = False,
    disable_gpu_index: options.DisableGpuIndex = False,
    kv_cache: options.KvCache = "f16",
    speculate: options.Speculate = "auto",
) -> None:
    """Answer a prompt from -p, -f or stdin. With none, on a terminal, start a chat."""
    name = options.chosen_model(model, model_option, required=False)
    loading = LoadOptions(
        threads=threads,
        context=context or None,
        sparsity=options.parsed_sparsity(sparsity),
        sparse_prefill=sparse_prefill,
        device=device,
        vram_budget=vram_budget,
        reset_gpu_index=reset_gpu_index,
        disable_gpu_index=disable_gpu_index,
        kv_cache=kv_cache,
        speculate=speculate,
        keep_replies=True,  # nothing else runs on this model, so no other result can change
    )
    sampling = Sampling(temp, top_k, top_p, min_p, repeat_penalty, None if seed < 0 else seed)
    StopFilter(stop or ())  # checked before any long work
    settings: dict[str, Any] = asdict(sampling)
    settings.update(max_tokens=None if tokens < 0 else tokens, stop=stop, ignore_eos=ignore_eos)
    if raw and system is not None:
        raise InputError("--system needs the chat template, which --raw turns off")
    text = _prompt(prompt, file)

    with api.load_model(name, loading) as llm:
        if not raw and not llm.has_chat_template:
            if system is not None:
                raise InputError(f"--system needs a chat template, and {name} has none")
            say("This model has no chat template, so it continues your text.")
            raw = True
        conversation = Conversation(llm, settings, raw, system)
        if text is None:
            converse(conversation)
        else:
            # Blank lines at a file's end are no part of a message, but raw text keeps them.
            conversation.answer(text if raw or prompt is not None else text.rstrip())


def _prompt(prompt: str | None, file: Path | None) -> str | None:
    """None for a chat."""
    if prompt is not None and file is not None:
        raise InputError("give the prompt with -p or with -f, not both")
    if prompt is None:
        if file is None and sys.stdin and sys.stdin.isatty():
            return None
        if file is not None:
            prompt = read_text(file)
        else:
            prompt = decode_text(sys.stdin.buffer.read(), "standard input") if sys.stdin else ""
        prompt = prompt.removesuffix("\n")  # the one that editors and `echo` add
        if file is not None and not prompt.strip():
            raise InputError(f"the prompt in {file} is empty")
    if not prompt:
        raise InputError("the prompt is empty: give one with -p, -f or standard input")
    return prompt
