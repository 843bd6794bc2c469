"""A scripted reply on its way through a conversation's grammar and parser."""

from functools import cache

import numpy as np
from chat_templates import styled

from hotcold.chat.messages import Conversation, read_messages
from hotcold.chat.prompt import Chat
from hotcold.chat.tokens import TokenParser
from hotcold.chat.tools import ToolCall, read_tools
from hotcold.grammar.masks import Grammars
from hotcold.grammar.reply import reply_grammar

THOUGHTS = {
    "hermes": "<think>\nHm {\n</think>\n\n",
    "qwen-xml": "Hm {\n</think>\n\n",
    "glm": "\n<think>Hm {</think>\n",
    "mistral": "[THINK]Hm {[/THINK]",
    "gemma-4": "<|channel>thought\nHm {\n<channel|>",
    "harmony": "<|channel|>analysis<|message|>Hm {<|end|><|start|>assistant",
}
chat_of = cache(Chat)


@cache
def grammars_of(tokenizer):
    return Grammars(tokenizer, tokenizer.vocab_size, [tokenizer.eos_token_id])


class Reply:
    """Tokens go through a conversation's grammar and its parser, as in the engine."""

    def __init__(self, style, tools, choice="auto", parallel=True, after=(), **fields):
        self.tokenizer = tokenizer = styled(style) if isinstance(style, str) else style
        messages = read_messages([{"role": "user", "content": "Hi"}, *after])
        conversation = Conversation(messages, read_tools(tools, choice, parallel), **fields)
        prompt, self.end = chat_of(tokenizer).prompt(conversation), tokenizer.eos_token_id
        self.prompt = prompt
        self.grammar = reply_grammar(grammars_of(tokenizer), prompt)
        self.parser, self.text = TokenParser(tokenizer, prompt), ""

    def takes(self, text):
        return self.takes_tokens(self.tokenizer.encode(text))

    def takes_tokens(self, tokens):
        for token in tokens:
            if not self.grammar.allowed()[token]:
                return False
            self.push(token)
        return True

    def push(self, token):
        self.grammar.advance(token)
        self.text += self.parser.push(token)

    def wander(self, random):
        """On at random, but quick to close a string or a tag, and quick to end."""
        closers = [
            '"',
            '<|"|>',
            ':<|"|>',
            "}",
            "]",
            "\n</parameter>\n</function>\n</tool_call>",
            "</arg_value></tool_call>",
        ]
        for _ in range(2000):
            allowed = self.grammar.allowed()
            if allowed[self.end] and random.random() < 0.6:
                return self.finish()
            closer = self.tokenizer.encode(closers[random.integers(len(closers))])
            if random.random() < 0.5 and allowed[closer[0]] and self._can_take(closer):
                for token in closer:
                    self.push(token)
            elif len(choices := np.setdiff1d(np.flatnonzero(allowed), [self.end])):
                self.push(int(random.choice(choices)))
        raise AssertionError("the reply did not end")

    def _can_take(self, tokens):
        trial = self.grammar.copy()
        return all(trial.allowed()[token] and not trial.advance(token) for token in tokens)

    def can_end(self):
        return self.grammar.allowed()[self.end]

    def finish(self):
        assert self.can_end()
        self.text += self.parser.flush(ended=True)
        parts = self.parser.take()
        self.reasoning = "".join(part for part in parts if isinstance(part, str))
        self.calls = [(p.name, p.arguments) for p in parts if isinstance(p, ToolCall)]
        return self
