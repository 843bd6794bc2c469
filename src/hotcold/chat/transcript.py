"""From a reply's tokens to its text, reasoning and calls, up to an end token or a stop string."""

from collections.abc import Collection, Mapping, Sequence

from hotcold.chat.parser import Parsed, ReplyParser
from hotcold.chat.prompt import ChatPrompt
from hotcold.chat.thinking_budget import ThinkingBudget
from hotcold.text.stops import StopFilter
from hotcold.text.stream import StreamDecoder
from hotcold.text.tokenizer import Tokenizer

_SURROGATES = range(0xD800, 0xE000)  # code points that decoded text never holds


class Transcript:
    """Takes a reply's tokens one at a time, and gives what is safe to send."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: ChatPrompt | Sequence[int],
        stop: Sequence[str] = (),
        ends: Collection[int] = (),
    ) -> None:
        """`prompt` is a chat's, or the tokens of a text to continue. Stop strings apply only to the
        answer, and not to reasoning or calls."""
        self._tokenizer, self._ends = tokenizer, ends
        self._budget: ThinkingBudget | None = None
        self._controls = tokenizer.control_tokens
        if isinstance(prompt, ChatPrompt):
            self._parser, self._controls = prompt.parser(), self._controls | prompt.marks
            if (budget := prompt.conversation.thinking_budget) is not None:
                self._budget = ThinkingBudget(budget, tokenizer, prompt)
            prompt = prompt.tokens if prompt.conversation.continues else []
        else:
            self._parser = ReplyParser(rules=(), schemas={})
        self._decoder = StreamDecoder(tokenizer, prompt)
        # A control token has no text. If a stop string spells one, a mark stands for it in the
        # search, and is taken out again of whatever is sent.
        stops = StopFilter(stop).stops
        self._marks = _marks(stops, tokenizer, self._controls)
        self._unmark = dict.fromkeys(map(ord, self._marks.values()))
        self._spellings = {_marked(stop, self._marks, tokenizer): stop for stop in stops}
        self._stops = StopFilter(list({*stops, *self._spellings}))
        self.ended = False  # by an end token
        self.length = 0  # characters of the answer, sent or not

    @property
    def stop_string(self) -> str | None:
        found = self._stops.found
        return found and self._spellings.get(found, found)

    @property
    def stopped(self) -> bool:
        return self.ended or self._stops.found is not None

    def dictated(self) -> int | None:
        """The token that must come next whatever the model wants, if there is one."""
        if self._budget is None:
            return None
        may_close = self._parser.is_thinking and not self._decoder.in_character
        return self._budget.next_token(may_close, self._parser.in_marker)

    def push(self, token: int) -> Parsed:
        self.ended = token in self._ends
        if self.ended:
            return Parsed()
        if self._budget:
            self._budget.spend(token, self._parser.is_thinking)
        parsed = self._parse(token)
        self.length += len(parsed.text)
        marked = parsed.text + self._marks.get(token, "")
        parsed.text = self._stops.push(marked).translate(self._unmark)
        return parsed

    def flush(self) -> Parsed:
        """What was held back, once the tokens have run out."""
        parsed = self._parser.push(self._decoder.flush())
        parsed.extend(self._parser.finish(self.ended))
        parsed.text = (self._stops.push(parsed.text) + self._stops.flush()).translate(self._unmark)
        return parsed

    def _parse(self, token: int) -> Parsed:
        name = self._tokenizer.token_name(token)
        if self._controls.get(name) == token:
            return self._parser.push(name, control=True)
        if not self._tokenizer.is_text(token):  # it only pads the embedding
            return Parsed()
        return self._parser.push(self._decoder.push(token))


def _marks(
    stops: Sequence[str], tokenizer: Tokenizer, controls: Mapping[str, int]
) -> dict[int, str]:
    """A character for each control token that a stop string spells."""
    spelled = {
        token
        for stop in stops
        for token in tokenizer.encode(stop.encode(errors="replace").decode())
        if (name := tokenizer.token_name(token)) in stop and controls.get(name) == token
    }
    return dict(zip(spelled, map(chr, _SURROGATES), strict=False))


def _marked(stop: str, marks: dict[int, str], tokenizer: Tokenizer) -> str:
    for token, mark in marks.items():
        stop = stop.replace(tokenizer.token_name(token), mark)
    return stop
