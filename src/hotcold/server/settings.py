"""A server's limits and choices. The command line imports this, so it must stay light."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from hotcold.engine.sampler import Sampling
from hotcold.errors import InputError, check_number
from hotcold.formats.manifest import SamplingDefaults

MOST_CHOICES = 16  # `n`
MOST_SEQUENCES = 128  # in one request: its prompts times `n`
MOST_STOPS, LONGEST_STOP = 64, 256
MOST_VALUES = 100_000  # in a request's JSON, apart from token ids
MOST_SCORES = 300_000  # log-probabilities that one request holds at once, of 500 bytes each
MOST_TOKENIZED = 2**17  # tokens to count or convert, unless the context is longer
LONGEST_MARKDOWN = 100_000  # characters
_MAX_BODY, _MAX_MEDIA = 2 << 20, 256 << 20  # bytes, by default
_YEAR = 365 * 24 * 3600  # seconds
BATCHING = ("look-ahead", "first-come")


@dataclass(frozen=True)
class Settings:
    alias: str | Sequence[str] = ()  # the models' names, in order; by default, their sources'
    parallel: int = 8  # sequences in a step
    queue: int = 128  # sequences that may wait beyond those
    max_body: int = _MAX_BODY  # bytes, apart from the media that are dropped
    max_media: int | None = None  # bytes of those; see `most_received`
    batching: str = BATCHING[0]
    live_profile: Path | None = None  # the file that firing counts are added to
    api_key: str | None = field(default=None, repr=False)
    allow_origin: str | Sequence[str] = ()  # other sites whose pages may call the server
    local: bool = True  # whether it is bound to loopback, and answers only to local names
    timeout: int = 60  # seconds for a request to arrive, and for a client to read on
    idle_unload: float | None = None  # seconds without a request, after which a model leaves
    prompt_cache: float | None = None  # GiB on disk, for all models together
    # For requests that are silent. These come before what a model's makers recommend.
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    think: bool | None = None

    def __post_init__(self) -> None:
        check_number("parallel", self.parallel, 1, 256, whole=True)
        check_number("queue", self.queue, 0, whole=True)
        check_number("max_body", self.max_body, 1, whole=True)
        if self.max_media is not None:
            check_number("max_media", self.max_media, 0, whole=True)
        check_number("timeout", self.timeout, 1, whole=True)
        if self.idle_unload is not None:
            check_number("idle_unload", self.idle_unload, 0, _YEAR)
        if self.prompt_cache is not None:
            check_number("prompt_cache", self.prompt_cache, 0, 2**30)
        Sampling(**self._sampling)  # checks them
        if not all(alias.strip() and alias.isprintable() for alias in self.aliases):
            raise InputError("an alias must be printable text, and not empty")
        if self.batching not in BATCHING:
            raise InputError(f"batching must be {' or '.join(BATCHING)}, not {self.batching!r}")
        key = self.api_key
        if key is not None and not (key and all("!" <= character <= "~" for character in key)):
            raise InputError("an API key must be ASCII text, not empty and without spaces")
        for origin in self.origins:
            if origin != "*" and not (host_of(origin) and origin.count("/") == 2):
                raise InputError(f"an origin looks like https://example.org:8080, not {origin!r}")

    @property
    def aliases(self) -> list[str]:
        return [self.alias] if isinstance(self.alias, str) else list(self.alias)

    def sampling(self, recommended: SamplingDefaults) -> SamplingDefaults:
        """The defaults for a model whose makers recommend these."""
        return replace(recommended, **self._sampling)

    @property
    def _sampling(self) -> dict[str, Any]:
        given = {name: getattr(self, name) for name in ("temperature", "top_k", "top_p", "min_p")}
        return {name: value for name, value in given.items() if value is not None}

    @property
    def origins(self) -> list[str]:
        """`allow_origin`, as browsers spell an origin."""
        given = [self.allow_origin] if isinstance(self.allow_origin, str) else self.allow_origin
        return [origin.rstrip("/").lower() for origin in given]

    @property
    def most_received(self) -> int:
        """Bytes of a request with its media. Whoever lowers `max_body` wants small requests."""
        if self.max_media is not None:
            return self.max_body + self.max_media
        return self.max_body + _MAX_MEDIA if self.max_body >= _MAX_BODY else self.max_body


def host_of(address: str) -> str:
    """The host name in a URL, or nothing."""
    try:
        return urlsplit(address).hostname or ""
    except ValueError:
        return ""
