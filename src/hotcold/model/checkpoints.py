"""The positions at which a sequence's recurrent layers keep their state.

A later prompt that shares its start with the sequence goes on from the last checkpoint that they
have in common. One costs as much memory as thousands of tokens of KV cache, so there are few.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import pairwise

INTERVAL = 256  # tokens
MOST_CHECKPOINTS = 16  # of one sequence
# How much likelier a prompt is to part from the sequence at a mark than at an interval's end.
_USUAL_MARK, _LIKELY_MARK = 2, 32
_LATEST_MARKS = 4  # the ends of the last prompt and of the messages around it


@dataclass(frozen=True)
class CheckpointRule:
    turn_ends: Collection[int] = ()  # the tokens that end a message
    in_replies: bool = True  # whether generated tokens can serve a later prompt
    interval: int = INTERVAL
    most: int = MOST_CHECKPOINTS


class Checkpoints:
    def __init__(self, rule: CheckpointRule | None = None) -> None:
        """Without a rule, there are only those that are asked for."""
        self.rule = rule
        # Whether each is a mark: the end of a turn or of a prompt, or where prompts have parted.
        # The layers hold on to this dictionary, so it is changed in place.
        self.positions: dict[int, bool] = {}
        self.partings: set[int] = set()  # the marks that were made where prompts have parted
        self._planned = 0  # the last position that `plan` has seen

    def mark(self, position: int) -> None:
        if position > 0:
            self.positions[position] = True

    def plan(self, start: int, tokens: Sequence[int], prompt_length: int) -> None:
        """Chooses among the positions that a step passes, once for each."""
        if (rule := self.rule) is None:
            return
        seen, self._planned = max(0, self._planned - start), start + len(tokens)
        for position, token in enumerate(tokens[seen:], start + seen + 1):
            if position >= prompt_length and not rule.in_replies:
                break
            # A prompt that comes again must still run its last token, for the logits.
            if token in rule.turn_ends or position == prompt_length - 1:
                self.mark(position)
            elif position % rule.interval == 0:
                self.positions.setdefault(position, False)
        while len(self.positions) > rule.most:
            self.shed(start + len(tokens))

    def shed(self, length: int) -> None:
        """Gives up the one that saves least in a sequence of this length.

        A checkpoint saves the tokens since the one before it. Prompts mostly part near their end,
        so the gaps may grow with the distance from there. The first mark is an exception: it ends
        the system prompt, which other conversations share.
        """
        interval = self.rule.interval if self.rule else INTERVAL
        positions = sorted(self.positions)
        marks = [position for position in positions if self.positions[position]]
        weights = dict.fromkeys(marks, _USUAL_MARK)
        weights |= dict.fromkeys([*marks[:1], *marks[-_LATEST_MARKS:]], _LIKELY_MARK)
        savings = {
            position: weights.get(position, 1)
            * (position - previous)
            / (max(length - position, 0) + interval)
            for previous, position in pairwise([0, *positions])
        }
        del self.positions[min(savings, key=savings.__getitem__)]

    def jump(self, start: int, end: int) -> None:
        """For a sequence that gets from `start` to `end` without running the tokens between."""
        for position in [position for position in self.positions if start < position < end]:
            del self.positions[position]
        self.mark(end)

    def cut(self, length: int) -> None:
        self._planned = min(self._planned, length)
        self.partings = {position for position in self.partings if position <= length}
        for position in [position for position in self.positions if position > length]:
            del self.positions[position]
