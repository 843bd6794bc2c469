"""Which models are loaded: they come when requests need them, and leave to make room."""

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from hotcold.errors import Error
from hotcold.loading.sharing import Footprint, allot
from hotcold.server.catalog import Catalog
from hotcold.server.offers import Offer
from hotcold.server.refusal import Refusal

T = TypeVar("T")
_log = logging.getLogger("hotcold")


@dataclass(eq=False)
class Ticket:
    """A request's claim on a model. Once `admitted`, the model stays until the ticket is back."""

    offer: Offer
    answered: asyncio.Event
    admitted: bool = False
    refusal: Refusal | None = None


class Residency:
    """Only the event loop's thread may use it.

    Models are loaded in the order of their requests. One that has to leave takes no new request,
    so every request waits only for some that came before it.
    """

    def __init__(self, catalog: Catalog) -> None:
        self._catalog, self._settings = catalog, catalog.settings
        self.waiting: list[Ticket] = []
        # The loaded models, each with the memory that it may take.
        self._held = {offer: catalog.room for offer in catalog.offers if offer.running}
        self._leaving: set[Offer] = set()
        self._users: Counter[Offer] = Counter()
        self._used = dict.fromkeys(catalog.offers, time.perf_counter())  # when each last was
        self._changed = asyncio.Event()
        self._worker = ThreadPoolExecutor(1, "loader")

    @property
    def load(self) -> int:
        """Sequences in hand, and requests that wait for their model."""
        loaded = [offer.running for offer in self._catalog.offers]
        return len(self.waiting) + sum(running.load for running in loaded if running)

    def ask(self, offer: Offer) -> Ticket:
        ticket = Ticket(offer, asyncio.Event())
        if offer in self._held and offer not in self._leaving and not self._is_lost(offer):
            self._admit(ticket)
            return ticket
        if len(self.waiting) >= (most := self._settings.parallel + self._settings.queue):
            message = f"the server is full: {most} requests may wait for their models at once"
            raise Refusal(message, status=429, code="queue_full")
        self.waiting.append(ticket)
        self._changed.set()
        return ticket

    def give_back(self, ticket: Ticket) -> None:
        """At any stage."""
        if ticket.admitted:
            self._users[ticket.offer] -= 1
            self._used[ticket.offer] = time.perf_counter()
        elif ticket in self.waiting:
            self.waiting.remove(ticket)
        self._changed.set()

    def abort(self, error: Refusal) -> None:
        """Ends every request with this error."""
        for offer in self._catalog.offers:
            self._answer(offer, error)
            if running := offer.running:
                running.abort(error)

    async def may_load(self, offer: Offer) -> bool:
        """As far as can be told without trying."""
        try:
            await self._work(offer.measure)
        except Error:
            return False
        return True

    async def keep(self) -> None:
        """Loads and unloads, until it is cancelled."""
        while True:
            self._changed.clear()
            if not await self._advance():
                soonest = min(map(self._idle_left, self._held), default=math.inf)
                with suppress(TimeoutError):
                    async with asyncio.timeout(None if soonest == math.inf else soonest):
                        await self._changed.wait()

    async def close(self) -> None:
        for offer in self._catalog.offers:
            await self._work(offer.close)  # after any load that is under way
        self._worker.shutdown()

    async def _advance(self) -> bool:
        """Takes the next step towards the oldest waiting request's model. False if it must wait."""
        wanted = next((t.offer for t in self.waiting if t.offer not in self._held), None)
        allotment = Footprint()
        if wanted:
            try:
                allotment = self._allotment(wanted, await self._work(wanted.measure))
            except Exception as error:
                self._fail(wanted, error)
                return True
        self._leaving = self._victims(allotment) | set(filter(self._is_lost, self._held))
        for offer in self._held.keys() - self._leaving:
            self._answer(offer)
        for offer in self._held:
            if not self._users[offer] and (offer in self._leaving or self._idle_left(offer) <= 0):
                await self._unload(offer)
                return True
        if wanted and self._catalog.room.holds([*self._held.values(), allotment]):
            await self._load(wanted, allotment)
            return True
        return False

    def _allotment(self, wanted: Offer, need: Footprint) -> Footprint:
        others = [o.need for o in self._catalog.offers if o.need and o is not wanted]
        return allot(self._catalog.room, need, others)

    def _victims(self, allotment: Footprint) -> set[Offer]:
        """Those that must leave to make this room: idle ones first, the least recently used first.
        Among busy ones the choice stands, or none of them might ever run out of requests."""

        def worth(offer: Offer) -> tuple[bool, bool, float]:
            return self._users[offer] > 0, offer not in self._leaving, self._used[offer]

        kept, victims = [allotment], set()
        for offer in sorted(self._held, key=worth, reverse=True):
            if self._catalog.room.holds([*kept, self._held[offer]]):
                kept.append(self._held[offer])
            else:
                victims.add(offer)
        return victims

    async def _load(self, offer: Offer, allotment: Footprint) -> None:
        start = time.perf_counter()
        try:
            await self._work(lambda: offer.load(allotment))
        except Exception as error:
            self._fail(offer, error)
        else:
            _log.info(f"Loaded {offer.name} in {time.perf_counter() - start:.1f} s.")
            self._held[offer], self._used[offer] = allotment, time.perf_counter()
            offer.metrics.loads += 1
            self._answer(offer)
            return
        await self._unload(offer)  # out here, where no traceback keeps what it had read

    async def _unload(self, offer: Offer) -> None:
        was_loaded = self._held.pop(offer, None)
        try:
            await self._work(offer.unload)
        except Exception:  # the other models must go on
            _log.exception(f"Unloading {offer.name} failed")
        if was_loaded:
            _log.info(f"Unloaded {offer.name}.")

    def _fail(self, offer: Offer, error: Exception) -> None:
        foreseen = isinstance(error, Error)
        _log.error(f"{offer.name} cannot be loaded: {error}", exc_info=None if foreseen else error)
        # A folder's path is not for clients to see.
        cause = str(error).replace(str(offer.path), offer.path.name) if foreseen else "see the log"
        message = f"{offer.name} cannot be loaded: {cause}"
        self._answer(offer, Refusal(message, status=503, code="model_not_loaded"))

    def _answer(self, offer: Offer, refusal: Refusal | None = None) -> None:
        """Admits or refuses all that wait for this model."""
        for ticket in [ticket for ticket in self.waiting if ticket.offer is offer]:
            self.waiting.remove(ticket)
            if refusal:
                ticket.refusal = refusal
                ticket.answered.set()
            else:
                self._admit(ticket)

    def _admit(self, ticket: Ticket) -> None:
        self._users[ticket.offer] += 1
        self._used[ticket.offer], ticket.admitted = time.perf_counter(), True
        ticket.answered.set()

    def _is_lost(self, offer: Offer) -> bool:
        """Whether it can never run again, and is to be loaded anew. An only language model stays,
        so that /health goes on telling whoever supervises the server."""
        alone = self._catalog.language_models == list(self._catalog.offers) == [offer]
        return bool(offer.running and offer.running.failure) and not alone

    def _idle_left(self, offer: Offer) -> float:
        """Seconds until it is unloaded for want of requests."""
        if self._settings.idle_unload is None or self._users[offer]:
            return math.inf
        return self._used[offer] + self._settings.idle_unload - time.perf_counter()

    async def _work(self, job: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._worker, job)
