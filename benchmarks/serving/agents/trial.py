"""One agent in one scenario, with its server. `run.py` starts this in a network namespace."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

from starlette.responses import Response

import hotcold
from benchmarks.serving.agents.agents import AGENTS
from benchmarks.serving.agents.model import Dictation, Turn
from benchmarks.serving.agents.scenarios import ANSWER, SCENARIOS, Exchange, Scenario
from hotcold.engine.choice import Choice
from hotcold.errors import Error, PromptTooLong
from hotcold.server import app
from hotcold.server.catalog import catalog_of
from hotcold.server.listen import bind, listen
from hotcold.server.service import Service
from hotcold.server.settings import Settings

_PORT = 8000  # as in the manual
_CHAT_ROUTES = ("/v1/chat/completions", "/v1/responses", "/v1/messages")
_PATIENCE = 300  # seconds for an agent to finish, beyond those that it is made to wait
_TITLE = Turn("A trial")


class Director:
    """Sees each chat request on its way in, and gives the model its reply."""

    def __init__(self, service: Service, scenario: Scenario, wait: float, folder: Path) -> None:
        self._dictation, self._scenario = Dictation(service.model, wait), scenario
        self._folder = folder
        self._seen: list[tuple[Exchange, Choice | None]] = []
        for path in _CHAT_ROUTES:
            app.POSTS[path] = partial(self._handle, app.POSTS[path])

    def exchanges(self) -> list[Exchange]:
        """Those of the task, without requests for a title."""
        for exchange, choice in self._seen:
            if choice:
                exchange.prompt_tokens = len(choice.prompt)
                exchange.cached_tokens = choice.usage.cached_tokens
                exchange.call = next(((c.name, c.arguments) for c in choice.reply.tool_calls), None)
        return [exchange for exchange, _ in self._seen if exchange.turn is not _TITLE]

    def _handle(self, handler: app.Handler, service: Service, body: bytes) -> Response:
        name = f"{len(self._seen):02}"
        (self._folder / f"request-{name}.json").write_bytes(body)
        try:
            reply = handler(service, body)
        except Error as error:
            self._seen.append((Exchange(body, refusal=error), None))
            raise
        (choice,) = reply.choices
        prompt = service.tokenizer.decode(choice.prompt)
        (self._folder / f"prompt-{name}.txt").write_text(prompt)
        wants_title = b'"tools"' not in body and not self.exchanges()
        turn = _TITLE if wants_title else self._scenario.turn(prompt)
        self._dictation.dictate(choice.prompt, turn)
        self._seen.append((Exchange(body, turn=turn), choice))
        return reply


def _converse(scenario: Scenario, folder: Path, context: int, patience: float) -> tuple[str, str]:
    """Returns the agent's version, and all that it printed."""
    home, project = folder / "home", folder / "project"
    variables = {"HOME": str(home), "PATH": os.environ["PATH"], "PWD": str(project)}
    variables |= scenario.agent.configure(home, project, context) | scenario.variables
    options = {"cwd": project, "env": variables, "timeout": patience}
    version = subprocess.check_output([scenario.command[0], "--version"], text=True, **options)
    log = folder / "agent.log"
    with log.open("w") as output, suppress(subprocess.TimeoutExpired):
        subprocess.run(scenario.command, stdout=output, stderr=output, **options)
    return re.search(r"\d[\d.]+", version)[0], log.read_text()


def _fault(scenario: Scenario, exchanges: list[Exchange], output: str) -> str | None:
    for refusal in filter(None, (exchange.refusal for exchange in exchanges)):
        if not (scenario.overflows and isinstance(refusal, PromptTooLong)):
            return f"refused: {refusal}"
    if scenario.ending not in output:
        return f"it ended with {output.strip()[-200:]!r}"
    for exchange in exchanges:
        if exchange.turn and exchange.call != exchange.turn.call:
            return f"the model's call {exchange.turn.call} became {exchange.call}"
    return scenario.fault(exchanges)


def _figures(exchanges: list[Exchange]) -> str:
    answered = [exchange for exchange in exchanges if exchange.turn]
    if not answered:
        return "no request was answered"
    if len(exchanges) == 1:
        return f"one request, of {answered[0].prompt_tokens} tokens"
    figures = f"{len(exchanges)} requests, the first of {answered[0].prompt_tokens} tokens"
    steps = [
        (earlier, later)
        for earlier, later in zip(answered, answered[1:], strict=False)
        if earlier.turn.call and later.turn.call
    ]
    if steps:
        kept = min(later.cached_tokens / earlier.prompt_tokens for earlier, later in steps)
        figures += f", the longest of {max(each.prompt_tokens for each in answered)}"
        figures += f"; at least {min(kept, 1):.1%} of a prompt stayed cached"
    return figures


def main(
    agent_name: str, scenario_name: str, model: str, place: str, context: int, wait: float
) -> int:
    """Works in the folder `place`. Prints its row, and returns an exit status."""
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise SystemExit("an agent is run only in a network that has nothing but loopback")
    agent, folder = AGENTS[agent_name], Path(place)
    for name in ("home", "project"):
        (folder / name).mkdir()
    scenario = SCENARIOS[scenario_name](agent, folder / "project")
    served = context // 2 if scenario.overflows else context
    llm = hotcold.load(model, 1, served, device="cpu", speculate="off", quiet=True)
    catalog = catalog_of(llm.loaded, Settings())
    service = catalog.offers[0].running
    director, start = Director(service, scenario, wait, folder), time.monotonic()
    with bind("127.0.0.1", _PORT) as bound, ThreadPoolExecutor() as threads:
        bound.listen()
        running = threads.submit(_converse, scenario, folder, context, wait + _PATIENCE)
        running.add_done_callback(lambda _: os.kill(os.getpid(), signal.SIGTERM))
        listen(catalog, bound, drain=0)
    (version, output), exchanges = running.result(), director.exchanges()
    fault = _fault(scenario, exchanges, output)
    outcome = f"{time.monotonic() - start:.0f} s, {_figures(exchanges)}"
    label = f"{agent.name} {version}, {scenario_name}"
    verdict = "ok" if scenario.ending == ANSWER.text else "stops"
    print(f"FAILED {label}: {fault}; {outcome}" if fault else f"{verdict:6} {label}: {outcome}")
    return 1 if fault else 0


if __name__ == "__main__":
    sys.exit(main(**json.loads(sys.argv[1])))
