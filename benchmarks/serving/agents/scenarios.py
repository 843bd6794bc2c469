"""What the model does in each trial, and what must have happened by its end."""

import struct
import zlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.serving.agents.agents import Agent, Call
from benchmarks.serving.agents.model import Turn

TASK = "Carry out the trial."
ANSWER = Turn("The trial is over.")


@dataclass
class Exchange:
    """One request, and what became of it."""

    body: bytes
    refusal: Exception | None = None
    turn: Turn | None = None  # what the model was told to say
    call: Call | None = None  # what the server made of its call
    prompt_tokens: int = 0
    cached_tokens: int = 0


class Scenario(ABC):
    overflows = False  # whether the server has only half the context that the agent is told of

    def __init__(self, agent: Agent, project: Path) -> None:
        self.agent = agent
        self.command = [*agent.command, TASK]
        self.ending = ANSWER.text  # what the agent must show
        self.variables: dict[str, str] = {}

    @abstractmethod
    def turn(self, prompt: str) -> Turn:
        """The model's reply to a prompt of the task's conversation."""

    @abstractmethod
    def fault(self, exchanges: Sequence[Exchange]) -> str | None:
        """What went wrong, although the agent showed its ending."""


class Image(Scenario):
    """The agent reads a picture, writes a file and runs a command."""

    _LINE = "The picture was seen."

    def __init__(self, agent: Agent, project: Path) -> None:
        super().__init__(agent, project)
        self.command = [*agent.command, *agent.image_options, TASK]
        self.variables = agent.image_variables
        picture, self._note = project / "picture.png", project / "note.txt"
        picture.write_bytes(_png(64))
        self._turns = [
            Turn("First I look.", agent.look(picture)),
            Turn("Then I write.", agent.write(self._note, self._LINE)),
            Turn("Then I count.", agent.shell("seq 3")),
        ]

    def turn(self, prompt: str) -> Turn:
        return next((turn for turn in self._turns if turn.text not in prompt), ANSWER)

    def fault(self, exchanges: Sequence[Exchange]) -> str | None:
        if b"image/" not in exchanges[-1].body or b"base64" not in exchanges[-1].body:
            return "the last request held no image"
        if not (self._note.exists() and self._LINE in self._note.read_text()):
            return "the file was not written"
        return None


class Wait(Scenario):
    """The first token takes minutes."""

    def turn(self, prompt: str) -> Turn:
        return replace(ANSWER, pause_at=0)

    def fault(self, exchanges: Sequence[Exchange]) -> str | None:
        return f"it asked {len(exchanges)} times" if len(exchanges) > 1 else None


class LongCall(Scenario):
    """A call, which is held back until it is whole, takes minutes."""

    def turn(self, prompt: str) -> Turn:
        call = Turn("This takes a while.", self.agent.shell("seq 3"), pause_at=-10)
        return ANSWER if call.text in prompt else call

    def fault(self, exchanges: Sequence[Exchange]) -> str | None:
        return None if len(exchanges) == 2 else f"it asked {len(exchanges)} times, and not twice"


class Compaction(Scenario):
    """Results pile up until the agent asks for a summary, which it must do in time."""

    _STEP, _SUMMARY = "I read on.", Turn("<summary>Many numbers were read.</summary>")
    _steps = 0

    def turn(self, prompt: str) -> Turn:
        if "Many numbers were read." in prompt:
            return ANSWER
        _, stepped, since = prompt.rpartition(self._STEP)
        if stepped and "summar" in since.lower():
            return self._SUMMARY
        self._steps += 1  # since agents stop a model that repeats a call
        return Turn(self._STEP, self.agent.shell(f"seq {self._steps} {self._steps + 500}"))

    def fault(self, exchanges: Sequence[Exchange]) -> str | None:
        return None  # only a summary leads to the answer


class Overflow(Compaction):
    """The context ends before the agent expects, so only the server's refusal can warn it."""

    overflows = True

    def __init__(self, agent: Agent, project: Path) -> None:
        super().__init__(agent, project)
        self.ending = agent.out_of_room or ANSWER.text

    def fault(self, exchanges: Sequence[Exchange]) -> str | None:
        return None if any(each.refusal for each in exchanges) else "the context never overflowed"


SCENARIOS: dict[str, type[Scenario]] = {
    "wait": Wait,
    "long-call": LongCall,
    "image": Image,
    "compaction": Compaction,
    "overflow": Overflow,
}


def _png(side: int) -> bytes:
    """A grey square."""

    def chunk(data: bytes) -> bytes:
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    header = struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0)
    rows = zlib.compress((b"\0" + b"\x80" * side) * side)
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, (b"IHDR" + header, b"IDAT" + rows, b"IEND")))
