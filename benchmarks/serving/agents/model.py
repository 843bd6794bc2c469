"""A model that says what it is told to. The template, grammar, parser and caches are real."""

import json
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

from benchmarks.common.synthetic_relu import SyntheticModel
from benchmarks.serving.agents.agents import Call
from hotcold.errors import Error
from hotcold.formats.manifest import Manifest, Prediction, Recipe
from hotcold.formats.packed_writer import PackedWriter
from hotcold.loading.loaded import LoadedModel
from hotcold.model.transformer import Chunk
from hotcold.sources.synthetic import relu_llama

# A real vocabulary, so that prompts have about as many tokens as the agents expect.
_VOCABULARY, _VOCAB_SIZE = "HuggingFaceTB/SmolLM2-135M-Instruct", 49152
_END, _END_TOKEN = "<|im_end|>", 2
_LONGEST_CONTEXT = 2**18
_CERTAIN = 50  # a logit that no sampler passes over


@dataclass(frozen=True)
class Turn:
    """What the model says, and the tool that it then calls, if any."""

    text: str
    call: Call | None = None
    pause_at: int | None = None  # the index of a token that is slow to come


def save_model(path: Path, template: str) -> None:
    config = relu_llama(96, 96, 1, _VOCAB_SIZE, _LONGEST_CONTEXT)
    config = replace(config, end_tokens=(_END_TOKEN,))
    weights, recipe = SyntheticModel(config), Recipe("q4_0", 4.5, "", None)
    unused = (Prediction(1, 1, 1),)
    manifest = Manifest("scripted", "0", recipe, config, predictions=unused, own_predictors=True)
    settings = {"eos_token": _END, "chat_template": template}
    tokenizer = {
        "tokenizer.json": Path(hf_hub_download(_VOCABULARY, "tokenizer.json")).read_bytes(),
        "tokenizer_config.json": json.dumps(settings).encode(),
    }
    with path.open("wb") as file:
        writer = PackedWriter(file, config.layers)
        writer.add_tokenizer(tokenizer)
        writer.add_outer(weights.outer())
        writer.add_layer(0, weights.layer(0))
        writer.finish(manifest)


class Dictation:
    """Takes the place of the transformer's step, which then computes nothing.

    A slow token takes `pause` seconds.
    """

    def __init__(self, model: LoadedModel, pause: float) -> None:
        self._tokenizer, self._pause = model.tokenizer, pause
        self._replies: dict[tuple[int, ...], list[int]] = {}  # by their prompts
        self._pauses: dict[tuple[int, ...], int] = {}
        model.transformer.step = self._step

    def dictate(self, prompt: Sequence[int], turn: Turn) -> None:
        """Sets the reply to this prompt."""
        text = turn.text + (self._written(*turn.call) if turn.call else "")
        if self._tokenizer.decode(prompt[-8:]).endswith("<think>\n"):
            text = f"Let me see.\n</think>\n\n{text}"
        self._replies[tuple(prompt)] = reply = [*self._tokenizer.encode(text), _END_TOKEN]
        if turn.pause_at is not None:
            self._pauses[tuple(prompt)] = turn.pause_at % len(reply)

    def _written(self, tool: str, arguments: dict[str, str]) -> str:
        """A call in the template's notation."""
        if "<function=" not in str(self._tokenizer.settings.template):
            call = json.dumps({"name": tool, "arguments": arguments})
            return f"\n<tool_call>\n{call}\n</tool_call>"
        values = (f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in arguments.items())
        return f"\n\n<tool_call>\n<function={tool}>\n{''.join(values)}</function>\n</tool_call>"

    def _step(self, chunks: Sequence[Chunk]) -> np.ndarray:
        for chunk in chunks:
            chunk.state.tokens += chunk.tokens
        tokens = [self._next_token(chunk) for chunk in chunks if chunk.outputs]
        logits = np.zeros((len(tokens), _VOCAB_SIZE), np.float32)
        logits[range(len(tokens)), tokens] = _CERTAIN
        return logits

    def _next_token(self, chunk: Chunk) -> int:
        prompt = tuple(chunk.state.tokens[: chunk.prompt_length])
        said, reply = chunk.state.tokens[len(prompt) :], self._replies[prompt]
        if said != reply[: len(said)]:  # the rest would be random, and the agent would run it
            raise Error(f"the grammar refused the script at {self._tokenizer.decode(said)!r}")
        if self._pauses.get(prompt) == len(said):
            time.sleep(self._pause)
            self._pause = 0  # so that an agent which asks again is not held up again
        return reply[len(said)]
