"""A file on the Hub, read by HTTP range.

Requests go through huggingface_hub's session, which knows the user's token, mirror and proxy.
"""

import hashlib
import io
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from hotcold.errors import ReadError
from hotcold.formats.container import storing
from hotcold.progress import Advance
from hotcold.sources.hub_errors import DOWNLOAD_PAUSES, Patience, explain
from hotcold.sources.hub_link import Link

_TRIES = 3  # at a whole file whose hash is wrong
_LONGEST_RANGE = 1 << 30  # bytes: the Hub refuses to send a huge file in one answer
_SHA256 = 64  # digits
_EXPIRED = (400, 401, 403, 404, 410)  # the statuses with which a link may be refused


class Copies(Protocol):
    """Parts of files that have been fetched ahead of their use."""

    def read(self, file: "HubFile", start: int, end: int) -> np.ndarray | None: ...

    def fetch_again(self, file: "HubFile", start: int, end: int) -> None: ...


class _BadAnswer(Exception):
    """One that is not what was asked for. Asking again may mend it."""


class HubFile:
    """A `ByteFile`, which any thread may read."""

    def __init__(
        self, repo: str, commit: str, name: str, size: int | None, digest: str | None
    ) -> None:
        """Some mirrors list no `size` and no `digest`. That is the SHA-256 of a large file, and
        Git's hash of a small one."""
        self.name, self._repo, self._commit = name, repo, commit
        self.listed_size = self._size = size
        self.digest = digest if re.fullmatch("[0-9a-f]{40}|[0-9a-f]{64}", digest or "") else None
        self.copies: Copies | None = None
        self._has_ranges: bool | None = None
        self._tag = ""  # by which the server knew the file so far
        self._link = Link(self._head)

    def __str__(self) -> str:
        return f"{self._repo}/{self.name}"

    @property
    def size(self) -> int:
        if self._size is None:
            self._ask()
        if self._size is None:
            raise ReadError(f"cannot download {self}: the server does not give its size")
        return self._size

    @property
    def has_ranges(self) -> bool:
        """If not, a read costs all the bytes before it."""
        if self._has_ranges is None:
            self._ask()
        return bool(self._has_ranges)

    def read(self, start: int, end: int) -> np.ndarray:
        copy = self.copies.read(self, start, end) if self.copies else None
        return np.frombuffer(b"".join(self.chunks(start, end)), np.uint8) if copy is None else copy

    def fetch_again(self, start: int, end: int) -> bool:
        if self.copies:
            self.copies.fetch_again(self, start, end)
        return True

    def read_bytes(self) -> bytes:
        """All of a small file, which is fetched only once."""
        return self._contents

    def whole(self) -> bytes:
        for _ in range(_TRIES):
            data = b"".join(self.chunks())
            if self._matches(io.BytesIO(data)):
                return data
        raise self._damaged()

    def download(self, target: Path, advance: Advance) -> None:
        """All of it, going on from what `target` has. `advance` counts bytes."""
        for _ in range(_TRIES):
            with storing(target), target.open("a+b") as file:
                advance(done := file.tell(), earlier=True)
                step = (
                    _LONGEST_RANGE
                    if self.size > _LONGEST_RANGE and self.has_ranges
                    else self.size or 1
                )
                for start in range(done, self.size, step):
                    end = start + step if start + step < self.size else None
                    for chunk in self.chunks(start, end):
                        file.write(chunk)
                        advance(len(chunk))
                if self._matches(file):
                    return
                advance(-file.tell(), earlier=True)
                file.truncate(0)
        raise self._damaged()

    def chunks(self, start: int = 0, end: int | None = None) -> Iterator[bytes]:
        """From the server, up to `end` or to the file's end. It goes on where an answer is cut."""
        patience = Patience(DOWNLOAD_PAUSES)
        while end is None or start < end:
            try:
                for chunk in self._answer(start, end):
                    start += len(chunk)
                    yield chunk
                    if self._has_ranges:  # otherwise each try may end at the same place
                        patience = Patience(DOWNLOAD_PAUSES)
                if start == end or (end is None and self._size in (None, start)):
                    return
                raise _BadAnswer(f"{self.name} ended early")
            except Exception as error:  # the HTTP library, and so the type, varies by version
                if start == (self._size if end is None else end):
                    return
                try:
                    patience.wait_or_raise(error)
                except Exception:
                    raise explain(error, self._repo, self._commit) from error

    @cached_property
    def _contents(self) -> bytes:
        return self.whole()

    def _ask(self) -> None:
        """For the first byte, whose answer tells the size and whether the server has ranges."""
        if self._size != 0:
            b"".join(self.chunks(0, 1))

    def _answer(self, start: int, end: int | None) -> Iterator[bytes]:
        import huggingface_hub as hub

        link = self._link.address() if end else None
        request = self._request(link)
        if is_part := bool(start or end):
            request["headers"]["Range"] = f"bytes={start}-{'' if end is None else end - 1}"
        with hub.get_session().stream("GET", **request, follow_redirects=True) as response:
            if link:
                self._link.note(link, served=response.status_code not in _EXPIRED)
                if response.status_code in _EXPIRED:
                    raise _BadAnswer(f"the link to {self.name} has expired")
            hub.hf_raise_for_status(response)
            if not link:
                self._check_version(response)
            at = self._first_byte(response, start, end)
            if is_part:
                self._has_ranges = response.status_code == 206
            for chunk in response.iter_bytes():
                if wanted := chunk[max(0, start - at) : None if end is None else end - at]:
                    yield wanted
                at += len(chunk)
                # Leaving an answer unfinished closes its connection, so a range is read out.
                if end is not None and at >= end + bool(self._has_ranges):
                    return

    def _head(self) -> Any:
        import huggingface_hub as hub

        response = hub.get_session().head(**self._request(None), follow_redirects=False)
        if response.is_redirect:
            self._check_version(response)
        return response

    def _request(self, link: str | None) -> dict[str, Any]:
        """Of the Hub, or of its `link`, which leads to another host and so gets no token."""
        import huggingface_hub as hub
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        headers = build_hf_headers(token=False if link else None, library_name="hotcold")
        return {
            "url": link or hub.hf_hub_url(self._repo, self.name, revision=self._commit),
            "headers": headers | {"Accept-Encoding": "identity"},
            "timeout": hub.constants.HF_HUB_DOWNLOAD_TIMEOUT,
        }

    def _check_version(self, response: Any) -> None:
        """A mirror may ignore the commit that a request names."""
        hops = [each.headers for each in (*response.history, response)]
        commits = {hop.get("X-Repo-Commit", self._commit) for hop in hops}
        linked = next((hop["X-Linked-ETag"] for hop in hops if "X-Linked-ETag" in hop), "")
        # After a redirect, the plain ETag is another server's.
        is_direct = not response.history and not response.is_redirect
        tag = linked or (response.headers.get("ETag", "") if is_direct else "")
        tag = tag.removeprefix("W/").strip('"')
        expected = self.digest if linked and self.digest else self._tag
        if commits != {self._commit} or (tag and expected and tag != expected):
            raise _BadAnswer(f"the server gave another version of {self.name}")
        self._tag = tag or self._tag

    def _first_byte(self, response: Any, start: int, end: int | None) -> int:
        """Where in the file the answer begins, once its size is found to be the file's."""
        headers, first = response.headers, 0
        size = "" if "Content-Encoding" in headers else headers.get("Content-Length", "")
        if response.status_code == 206:
            stated = re.fullmatch(r"bytes (\d+)-(\d+)/(\d+|\*)", headers.get("Content-Range", ""))
            if not stated or int(stated[1]) != start or (end and int(stated[2]) >= end):
                raise _BadAnswer(f"the server gave another part of {self.name}")
            first, size = start, stated[3]
        if size.isdecimal():
            if self._size not in (None, int(size)):
                raise _BadAnswer(f"the server gave {self.name} with another size")
            self._size = int(size)
        return first

    def _matches(self, file: io.BytesIO | io.BufferedRandom) -> bool:
        size = file.seek(0, io.SEEK_END)
        if self._size not in (None, size):
            return False
        if not self.digest:
            return True
        is_large = len(self.digest) == _SHA256
        digest = hashlib.sha256() if is_large else hashlib.sha1(b"blob %d\0" % size)
        file.seek(0)
        return hashlib.file_digest(file, lambda: digest).hexdigest() == self.digest

    def _damaged(self) -> ReadError:
        return ReadError(f"{self} arrived damaged {_TRIES} times: its hash is not the listed one")
