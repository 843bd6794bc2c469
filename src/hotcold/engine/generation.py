"""From a stream of tokens to text: end tokens, stop strings and the length limit."""

from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice

from hotcold.engine.engine import Engine, Usage
from hotcold.engine.sampler import Sampler, Sampling, check_number
from hotcold.text.stops import StopFilter
from hotcold.text.stream import StreamDecoder
from hotcold.text.tokenizer import Tokenizer


@dataclass
class Generation:
    text: str = ""
    token_ids: list[int] = field(default_factory=list)  # without the end token
    finish_reason: str | None = None  # "stop" or "length"; None until it has finished
    usage: Usage = field(default_factory=Usage)


def end_tokens(engine: Engine, tokenizer: Tokenizer) -> list[int]:
    listed = (*engine.config.end_tokens, tokenizer.eos_token_id)
    return sorted({end for end in listed if end is not None and end < engine.config.vocab_size})


class Transcript:
    """Takes a reply's tokens one at a time, and gives the text that is safe to send."""

    def __init__(
        self, tokenizer: Tokenizer, before: Sequence[int], ends: Sequence[int], stop: Sequence[str]
    ) -> None:
        """`before` holds the tokens whose text the reply continues."""
        self._decoder, self._stops = StreamDecoder(tokenizer, before), StopFilter(stop)
        self._ends = ends
        self.ended = False  # by an end token
        self.length = 0  # characters decoded, sent or not

    @property
    def stop_string(self) -> str | None:
        return self._stops.found

    @property
    def stopped(self) -> bool:
        return self.ended or self._stops.stopped

    @property
    def finish_reason(self) -> str:
        return "stop" if self.stopped else "length"

    def push(self, token: int) -> str:
        self.ended = token in self._ends
        text = "" if self.ended else self._decoder.push(token)
        self.length += len(text)
        return self._stops.push(text)

    def flush(self) -> str:
        """What was held back, once the tokens have run out."""
        return self._stops.push(self._decoder.flush()) + self._stops.flush()


class Stream:
    """Pieces of text as they are generated. `result` is whole once they run out."""

    def __init__(
        self,
        engine: Engine,
        tokenizer: Tokenizer,
        prompt: list[int],
        sampling: Sampling,
        max_tokens: int | None,
        stop: Sequence[str],
        ignore_eos: bool,
        continues: bool,
    ) -> None:
        """`continues` says that the text follows the prompt's, and does not start a message."""
        if max_tokens is not None:
            check_number("max_tokens", max_tokens, 0, whole=True)
            max_tokens = min(max_tokens, engine.context)
        ends = end_tokens(engine, tokenizer)
        self.result = Generation()
        sampler = Sampler(sampling, banned=ends if ignore_eos else ())
        tokens = engine.generate(prompt, sampler, self.result.usage)
        transcript = Transcript(tokenizer, prompt if continues else [], ends, stop)
        self._pieces = _pieces(tokens, max_tokens, transcript, self.result)

    def __iter__(self) -> "Stream":
        return self

    def __next__(self) -> str:
        while not (piece := next(self._pieces)):
            pass
        self.result.text += piece
        return piece

    def finish(self) -> Generation:
        """Generates the rest."""
        for _ in self:
            pass
        return self.result

    def close(self) -> None:
        """Stops early, and frees the KV cache for the next request."""
        self._pieces.close()


def _pieces(
    tokens: Generator[int, None, None],
    limit: int | None,
    transcript: Transcript,
    result: Generation,
) -> Generator[str, None, None]:
    with closing(tokens):
        for token in islice(tokens, limit):
            text = transcript.push(token)
            if not transcript.ended:
                result.token_ids.append(token)
                yield text
            if transcript.stopped:
                break
    rest = transcript.flush()
    result.finish_reason = transcript.finish_reason
    yield rest
