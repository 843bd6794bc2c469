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
        listed = (*engine.config.end_tokens, tokenizer.eos_token_id)
        ends = {end for end in listed if end is not None and end < engine.config.vocab_size}
        self.result = Generation()
        sampler = Sampler(sampling, banned=sorted(ends) if ignore_eos else ())
        tokens = engine.generate(prompt, sampler, self.result.usage)
        decoder = StreamDecoder(tokenizer, prompt if continues else [])
        self._pieces = _pieces(tokens, max_tokens, ends, decoder, StopFilter(stop), self.result)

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
    ends: set[int],
    decoder: StreamDecoder,
    stops: StopFilter,
    result: Generation,
) -> Generator[str, None, None]:
    ended = False
    with closing(tokens):
        for token in islice(tokens, limit):
            if ended := token in ends:
                break
            result.token_ids.append(token)
            yield stops.push(decoder.push(token))
            if stops.stopped:
                break
    rest = stops.push(decoder.flush()) + stops.flush()
    result.finish_reason = "stop" if ended or stops.stopped else "length"
    yield rest
