"""`hotcold run`: one answer, or a chat."""

import json
import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

from hotcold import api
from hotcold.cli import options
from hotcold.cli.conversation import Conversation
from hotcold.cli.prompt import at_terminal, gather, paragraphs, read_document
from hotcold.engine.sampler import Sampling
from hotcold.errors import InputError
from hotcold.llm import Model
from hotcold.loading.options import LoadOptions
from hotcold.progress import say
from hotcold.system.paths import lexists
from hotcold.text.stops import StopFilter


@options.with_load_flags()
def run(
    invocation: Context,
    model: options.ModelArgument = None,
    words: Annotated[
        list[str] | None, Argument(metavar="PROMPT...", help="The prompt.", show_default=False)
    ] = None,
    model_option: options.ModelOption = None,
    prompts: Annotated[
        list[str] | None, Option("-p", "--prompt", help="The prompt too. Repeatable.")
    ] = None,
    files: Annotated[
        list[Path] | None,
        Option("-f", "--file", help="A file with text for the prompt; - is stdin. Repeatable."),
    ] = None,
    go_on: Annotated[
        bool, Option("--conversation", help="Go on to a chat after the prompt.")
    ] = False,
    raw: Annotated[bool, Option("--raw", help="Continue the text, with no chat template.")] = False,
    system_parts: Annotated[
        list[str] | None, Option("--system", help="A system message. Repeatable.")
    ] = None,
    think: Annotated[
        bool | None,
        Option("--think/--no-think", help="For a model that can think first.", show_default=False),
    ] = None,
    json_schema: Annotated[
        str | None,
        Option("-j", "--json-schema", metavar="FILE", help="Hold the answer to this JSON schema."),
    ] = None,
    tokens: Annotated[
        int, Option("-n", "--n-predict", min=-1, help="The most tokens to generate; -1: no limit.")
    ] = -1,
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
    *,
    loading: LoadOptions,
) -> None:
    """Answer a prompt, which follows any text from stdin and -f. With none, start a chat.

    Sampling flags that are not given follow the model's own recommendations, if it has any.
    """
    prompt = paragraphs(prompts) if prompts else None
    system = paragraphs(system_parts) if system_parts else None
    name, typed = _model_and_prompt(model, model_option, words or [], prompt)
    sampling = Sampling(
        temperature=temp,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repeat_penalty=repeat_penalty,
        seed=None if seed < 0 else seed,
    )
    StopFilter(stop or ())  # checked before any long work
    settings: dict[str, Any] = asdict(sampling)
    settings.update(max_tokens=None if tokens < 0 else tokens, stop=stop, ignore_eos=ignore_eos)
    chat_flags = {"--system": system, "--think or --no-think": think, "--json-schema": json_schema}
    chat_flag = next((flag for flag, value in chat_flags.items() if value is not None), None)
    if raw and chat_flag:
        raise InputError(f"{chat_flag} needs the chat template, which --raw turns off")
    if think is not None:
        settings["think"] = think
    if json_schema is not None:
        settings["response_format"] = {"type": "json_object", "schema": _schema(json_schema)}
    parts = gather(typed, files or [])

    # Nothing else runs on this model, so keeping its replies can change no other result.
    with Model(api.load_model(name, replace(loading, keep_replies=True))) as llm:
        if not raw and not llm.has_chat_template:
            if chat_flag:
                raise InputError(f"{chat_flag} needs a chat template, and {name} has none")
            say("This model has no chat template, so it continues your text.")
            raw = True
        text = None if parts is None else parts.joined(raw)
        conversation = Conversation(llm, settings | _recommended(llm, invocation), raw, system)
        if text is None or (go_on and at_terminal()):
            from hotcold.cli.chat import converse  # its line editor is slow to import

            converse(conversation, text)
        elif conversation.answer(text) == "length" and json_schema is not None:
            raise InputError("the JSON is incomplete, since the reply was cut: raise -n or -c")


def _model_and_prompt(
    argument: str | None, option: str | None, words: list[str], prompt: str | None
) -> tuple[str, str | None]:
    if words and prompt is not None:
        raise InputError(f"unexpected argument {words[0]!r}: put all of -p's prompt in quotes")
    if argument is not None and option is not None and prompt is None:
        return option, " ".join([argument, *words])
    is_words = argument and " " in argument and not {"/", os.sep} & set(argument)
    if argument and is_words and not lexists(argument):
        raise InputError(
            f"there is no model {argument!r}: name one first, or give a prompt with -p"
        )
    name = options.chosen_model(argument, option, required=False)
    return name, " ".join(words) if words else prompt


def _schema(given: str) -> dict[str, Any]:
    """From a file, or written in place, as llama.cpp takes it."""
    in_place = given.lstrip().startswith("{")
    name = "--json-schema" if in_place else given
    try:
        schema = json.loads(given if in_place else read_document(Path(given)))
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not JSON: {error}") from None
    if not isinstance(schema, dict):
        raise InputError(f"{name} must hold a JSON object")
    return schema


def _recommended(llm: Model, invocation: Context) -> dict[str, Any]:
    """The model's own sampling settings, for those flags that were not given."""

    def is_given(setting: str) -> bool:
        source = invocation.get_parameter_source("temp" if setting == "temperature" else setting)
        return source is not None and source.name != "DEFAULT"

    settings = asdict(llm.loaded.packed.manifest.sampling)
    return {name: own for name, own in settings.items() if own is not None and not is_given(name)}
