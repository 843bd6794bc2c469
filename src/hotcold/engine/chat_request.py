"""A conversation as a request for the engine, the same from the library and from every route."""

from dataclasses import replace
from functools import partial

from hotcold.chat.prompt import ChatPrompt
from hotcold.chat.tokens import TokenParser
from hotcold.engine.request import Request
from hotcold.errors import InputError
from hotcold.grammar.reply import needs_grammar, reply_grammar
from hotcold.loading.loaded import LoadedModel


def chat_request(model: LoadedModel, prompt: ChatPrompt, plain: Request) -> Request:
    """Adds the reply's grammar and parser to `plain`, a request for the prompt's tokens."""
    grammar = None
    if needs_grammar(prompt):
        is_only_text = prompt.conversation.schema is None and not prompt.conversation.tools.allowed
        if plain.ignore_eos and not is_only_text:
            raise InputError("JSON and tool calls must be able to end, so ignore_eos cannot be set")
        grammar = reply_grammar(model.grammars, prompt)
    return replace(
        plain,
        grammar=grammar,
        continues=prompt.conversation.continues,
        parser=partial(TokenParser, model.tokenizer, prompt) if prompt.rules else None,
    )
