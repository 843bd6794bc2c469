"""The signed address to which the Hub redirects the requests for a large file.

Asking the Hub for every range would double the round trips, and the Hub limits such requests.
"""

import threading
from collections.abc import Callable
from typing import Any

from hotcold.sources.hub_errors import PASSING

_DIRECT_AFTER = 4  # ranges, so that reading a header costs no further request


class Link:
    def __init__(self, head: Callable[[], Any]) -> None:
        """`head` asks the Hub for the file without a range, and follows no redirect."""
        self._head, self._lock = head, threading.Lock()
        self._address: str | None = None
        self._asked, self._is_offered, self._has_served = 0, True, False

    def address(self) -> str | None:
        """None if the range is to be asked of the Hub."""
        with self._lock:
            self._asked += 1
            if not self._address and self._is_offered and self._asked > _DIRECT_AFTER:
                response = self._head()
                location = response.headers.get("Location", "") if response.is_redirect else ""
                if location.startswith(("https://", "http://")):
                    self._address, self._has_served = location, False
                self._is_offered = bool(self._address) or response.status_code in PASSING
            return self._address

    def note(self, address: str, served: bool) -> None:
        """One that has expired is replaced. If it never served, neither would another."""
        with self._lock:
            if address == self._address and served:
                self._has_served = True
            elif address == self._address:
                self._address, self._is_offered = None, self._has_served
