"""A reply as a row of blocks, which is how OpenAI's responses and Anthropic's messages see it."""

import uuid
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from hotcold.chat.tools import ToolCall
from hotcold.chat.values import Json, to_json
from hotcold.engine.choice import Piece
from hotcold.server.chatting import Chatting
from hotcold.server.refusal import Refusal
from hotcold.server.reply import Reply
from hotcold.server.service import Service


@dataclass
class Block:
    kind: Literal["reasoning", "text", "call"]
    text: str  # of a call, its arguments as JSON
    call: ToolCall | None = None
    id: str = field(default_factory=lambda: uuid.uuid4().hex)


def blocks_of(piece: Piece) -> list[Block]:
    blocks = [Block("reasoning", piece.reasoning), Block("text", piece.text)]
    blocks += [Block("call", to_json(call.arguments), call) for call in piece.tool_calls]
    return [block for block in blocks if block.text]


class BlockReply(Reply):
    """In a stream each block begins, grows and ends before the next one begins."""

    names_events = True

    def __init__(self, service: Service, fields: Chatting, max_tokens: int | None) -> None:
        conversation = fields.conversation(service.settings.think)
        if fields.n != 1:
            raise Refusal("this route gives one reply, so n must be 1", "n")
        chat = service.chat_prompt(conversation)
        choices = service.choices(fields, [service.prompt(chat.tokens)], max_tokens, chat=chat)
        super().__init__(service, choices, fields.stream, chat)
        self.choice, self.id = self.choices[0], uuid.uuid4().hex
        self.blocks: list[Block] = []
        self.finish_reason: str | None = None

    @abstractmethod
    def so_far(self) -> Json:
        """The whole reply, as far as it has come."""

    @abstractmethod
    def block_begins(self, index: int, block: Block) -> Iterable[Json]: ...

    @abstractmethod
    def block_grows(self, index: int, block: Block, text: str) -> Iterable[Json]: ...

    @abstractmethod
    def block_ends(self, index: int, block: Block) -> Iterable[Json]: ...

    def whole(self, pieces: Sequence[Piece]) -> Json:
        self.blocks, self.finish_reason = blocks_of(pieces[0]), pieces[0].finish_reason
        return self.so_far()

    def events(self, index: int, piece: Piece) -> Iterator[Json]:
        for block in blocks_of(piece):
            if self.blocks and self.blocks[-1].kind == block.kind != "call":
                self.blocks[-1].text += block.text
            else:
                yield from self._end_last()
                self.blocks.append(block)
                yield from self.block_begins(len(self.blocks) - 1, block)
            yield from self.block_grows(len(self.blocks) - 1, self.blocks[-1], block.text)
        if piece.finish_reason:
            self.finish_reason = piece.finish_reason
            yield from self._end_last()

    def _end_last(self) -> Iterable[Json]:
        return self.block_ends(len(self.blocks) - 1, self.blocks[-1]) if self.blocks else ()
