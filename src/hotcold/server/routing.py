"""A request's way to its model, which stays loaded until the answer has been sent."""

import asyncio
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from hotcold.errors import WeightsLost
from hotcold.server.bodies import Bodies
from hotcold.server.bounded_json import json_object
from hotcold.server.catalog import Catalog
from hotcold.server.refusal import Refusal
from hotcold.server.reply import Reply, departure
from hotcold.server.residency import Residency, Ticket

Handler = Callable[[Any, bytes], Response]  # of a `Service` or an `Encoder`, and a body


class ModelRoute:
    """An ASGI application."""

    def __init__(
        self,
        catalog: Catalog,
        residency: Residency,
        bodies: Bodies,
        handler: Handler,
        embeds: bool = False,
    ) -> None:
        self._catalog, self._residency, self._bodies = catalog, residency, bodies
        self._handler, self._embeds = handler, embeds

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with ExitStack() as tickets:
            async with self._bodies.reading(Request(scope, receive)) as run:
                name = await run(_model_name) if len(self._catalog.offers) > 1 else None
                offer = self._catalog.choose(name, self._embeds)

                async def respond() -> Response:
                    ticket = self._residency.ask(offer)
                    tickets.callback(self._residency.give_back, ticket)
                    await _admission(ticket, receive)
                    return await run(partial(self._handle, offer.running))

                try:
                    response = await respond()
                except WeightsLost:  # its file has changed, so it is loaded anew
                    response = None
                if response is None:  # out here, where no traceback keeps the old model
                    tickets.close()
                    response = await respond()
            await response(scope, receive, send)

    def _handle(self, running: Any, body: bytes) -> Response:
        if isinstance(self._handler, type) and issubclass(self._handler, Reply):
            running.model.check_weights()
            running.check_room()  # before any work is spent on it
        return self._handler(running, body)


def _model_name(body: bytes) -> str | None:
    name = json_object(body, mends_text=True).get("model")
    if not isinstance(name, str | None):
        raise Refusal("model must be a string", "model")
    return name


async def _admission(ticket: Ticket, receive: Receive) -> None:
    """No model leaves for a client that has left."""
    if not ticket.answered.is_set():
        tasks = [asyncio.create_task(wait) for wait in (ticket.answered.wait(), departure(receive))]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
    if refusal := ticket.refusal:  # a copy, since requests share it and each adds a traceback
        raise Refusal(str(refusal), status=refusal.status, code=refusal.code)
    if not ticket.admitted:
        raise Refusal("the client left before its model was loaded", code="incomplete_request")
