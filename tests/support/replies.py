"""A scripted reply on its way through a conversation's grammar and parser."""

from functools import cache

import numpy as np
from chat_templates import styled

from hotcold.chat.messages import Conversation, read_messages
from hotcold.chat.parser import Parsed
from hotcold.chat.prompt import Chat
from hotcold.chat.tools import read_tools
from hotcold.chat.transcript import Transcript
from hotcold.grammar.masks import Grammars
from hotcold.grammar.reply import reply_grammar

THOUGHTS = {
    "hermes": "<think>\nHm {\n</think>\n\n",
    "qwen-xml": "Hm {\n</think>\n\n",
    "glm": "\n<think>Hm {</think>\n",
    "nemotron": "Hm {\n</think>\n\n",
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
        self.transcript, self.parsed = Transcript(tokenizer, prompt, ends=[self.end]), Parsed()

    @property
    def text(self):
        return self.parsed.text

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
        self.parsed.extend(self.transcript.push(token))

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
        self.transcript.push(self.end)
        self.parsed.extend(self.transcript.flush())
        self.reasoning = self.parsed.reasoning
        self.calls = [(call.name, call.arguments) for call in self.parsed.tool_calls]
        return self
