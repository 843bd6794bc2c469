"""A stand-in for the Hugging Face Hub on 127.0.0.1, which huggingface_hub itself works against.

with StandInHub() as hub:
    hub.commit("owner/model", folder)
    hub.fault = in_turn(Fault(status=429, headers={"Retry-After": "1"}), Fault(cut_after=100))
    subprocess.run([...], env=hub.environment(scratch))
    print(hub.bytes_sent())
"""

import hashlib
import io
import json
import os
import re
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, BinaryIO, Self
from urllib.parse import parse_qs, quote, unquote, urlsplit

Spans = dict[str, list[range]]  # by the name of a file: ranges of its bytes that do not overlap

_LARGE_SUFFIXES = (".safetensors", ".bin", ".gguf", ".hotcold", ".pt", ".model")
_LARGE_SIZE = 10_000_000  # the Hub keeps a larger file in LFS whatever its name
_CHUNK = 1 << 16
_LISTING = re.compile(r"/api/models/([^/]+/[^/]+)(?:/revision/([^/]+))?")
_FILE = re.compile(r"(/cdn)?/([^/]+/[^/]+)/resolve/([^/]+)/(.+)")


@dataclass(frozen=True)
class Fault:
    """What goes wrong with one answer."""

    status: int | None = None  # an error, in place of the answer
    headers: Mapping[str, str] = field(default_factory=dict)  # added, or replacing the right ones
    message: str = "A planned fault"  # goes with `status`
    cut_after: int | None = None  # bytes of the body before the connection closes
    damage: Callable[[bytes], bytes] | None = None  # rewrites the body
    stall: float = 0  # seconds between the headers and the body


@dataclass
class Request:
    """A line of the log. A GET of a large file makes two: a "redirect", and then a "file"."""

    method: str
    path: str
    headers: Mapping[str, str]  # by lower-case name
    kind: str = "other"  # or "listing", "redirect", "head" or "file"; only the last has its bytes
    repo: str = ""
    commit: str = ""
    file: str = ""
    asked: range = range(0)  # the file's bytes that a whole answer holds
    sent: range = range(0)  # those given to the socket, which the client may not have read
    status: int = 0


def in_turn(
    *faults: Fault | None, when: Callable[[Request], bool] = lambda request: request.kind == "file"
) -> Callable[[Request], Fault | None]:
    """A hook that gives the chosen requests one of these each, and later ones none."""
    left = iter(faults)
    return lambda request: next(left, None) if when(request) else None


def merged(requests: Iterable[Request]) -> Spans:
    """The bytes that these requests were sent, each counted once."""
    spans: Spans = {}
    for request in sorted(requests, key=lambda request: request.sent.start):
        own, sent = spans.setdefault(request.file, []), request.sent
        if own and sent.start <= own[-1].stop:
            own[-1] = range(own[-1].start, max(own[-1].stop, sent.stop))
        elif sent:
            own.append(sent)
    return spans


def shared_bytes(some: Spans, others: Spans) -> int:
    pairs = ((a, b) for name in some for a in some[name] for b in others.get(name, ()))
    return sum(max(0, min(a.stop, b.stop) - max(a.start, b.start)) for a, b in pairs)


class Blob:
    """A file's content and hashes. A file on disk stays there, and must not change."""

    def __init__(self, content: bytes | Path, name: str = "") -> None:
        self._content = content
        self.size = len(content) if isinstance(content, bytes) else content.stat().st_size
        self.sha256: str | None = None  # only of a file in LFS
        with self.open() as stream:
            if name.endswith(_LARGE_SUFFIXES) or self.size > _LARGE_SIZE:
                self.sha256 = hashlib.file_digest(stream, "sha256").hexdigest()
                version = "version https://git-lfs.github.com/spec/v1"
                in_git = f"{version}\noid sha256:{self.sha256}\nsize {self.size}\n".encode()
            else:
                in_git = stream.read()
        blob_id = hashlib.sha1(b"blob %d\0" % len(in_git) + in_git).hexdigest()
        self.listed: dict[str, Any] = {"size": self.size, "blobId": blob_id}
        if self.sha256:
            lfs = {"sha256": self.sha256, "size": self.size, "pointerSize": len(in_git)}
            self.listed["lfs"] = lfs
        # The CDN's ETag is stable, but is none of the listing's hashes.
        self.etag = hashlib.sha256(in_git).hexdigest() if self.sha256 else blob_id

    def open(self) -> BinaryIO:
        content = self._content
        return io.BytesIO(content) if isinstance(content, bytes) else content.open("rb")


@dataclass
class Repository:
    commits: dict[str, dict[str, Blob]] = field(default_factory=dict)
    refs: dict[str, str] = field(default_factory=dict)  # from branches and tags to commits
    gguf: dict[str, Any] | None = None  # the listing's field, such as {"architecture": "llama"}
    gated: bool = False  # anyone may list it, but its files need the hub's `token`


class StandInHub:
    def __init__(self) -> None:
        self.repos: dict[str, Repository] = {}
        self.log: list[Request] = []
        self.ranges = True  # False: a request for a range gets 200 and the whole file
        self.rate: float | None = None  # bytes a second, over all connections
        self.latency = 0.0  # seconds before each answer
        self.bare_listing = False  # True: names without sizes or hashes, as some mirrors give
        self.down = False  # True: it hangs up on every request
        self.token = "hf_stand_in"
        self.fault: Callable[[Request], Fault | None] = lambda request: None
        self._line_free_at, self._lock, self._closed = 0.0, threading.Lock(), threading.Event()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), lambda *given: _Handler(self, *given))
        self._server.socket.listen(128)
        self.address = ("127.0.0.1", self._server.server_port)
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self) -> Self:
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._server.shutdown()
        self._server.server_close()

    def commit(self, repo: str, files: Path | Mapping[str, bytes | Path], ref: str = "main") -> str:
        """Moves a branch or tag to a new commit with exactly these files, and returns its id."""
        if isinstance(files, Path):
            paths = sorted(filter(Path.is_file, files.rglob("*")))
            files = {path.relative_to(files).as_posix(): path for path in paths}
        repository = self.repos.setdefault(repo, Repository())
        blobs = {name: Blob(content, name) for name, content in files.items()}
        tree = [len(repository.commits), {name: blob.etag for name, blob in blobs.items()}]
        commit = hashlib.sha1(json.dumps(tree).encode()).hexdigest()
        repository.commits[commit] = blobs
        repository.refs[ref] = commit
        return commit

    def transfers(self, suffix: str = "") -> list[Request]:
        """The requests for the bytes of files whose names end so."""
        return [r for r in self.log if r.kind == "file" and r.file.endswith(suffix)]

    def bytes_sent(self, suffix: str = "") -> int:
        return sum(len(request.sent) for request in self.transfers(suffix))

    def environment(self, folder: Path) -> dict[str, str]:
        """This process's variables, but with this Hub, caches in `folder`, no token or proxy."""
        replaced = re.compile(r"HF_.*|HUGGING_?FACE_.*|TRANSFORMERS_OFFLINE|.*_PROXY", re.I)
        return {
            name: value for name, value in os.environ.items() if not replaced.fullmatch(name)
        } | {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(folder / "hf"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HOTCOLD_HOME": str(folder / "home"),
        }

    def _wait_for_line(self, size: int) -> None:
        if rate := self.rate:
            with self._lock:
                # The slack makes up for sleeps that end late, or the rate would fall short.
                begin = max(self._line_free_at, time.monotonic() - 0.02)
                self._line_free_at = end = begin + size / rate
            self._closed.wait(end - time.monotonic())


@dataclass
class _Answer:
    status: int
    headers: dict[str, str]
    body: Blob
    span: range | None = None  # all of it, if None


def _json(status: int, content: object, headers: Mapping[str, str] | None = None) -> _Answer:
    body = Blob(json.dumps(content).encode())
    return _Answer(status, {"Content-Type": "application/json", **(headers or {})}, body)


def _error(status: int, message: str, code: str | None = None) -> _Answer:
    headers = {"X-Error-Message": message} if message.isprintable() else {}
    return _json(status, {"error": message}, headers | ({"X-Error-Code": code} if code else {}))


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def __init__(self, hub: StandInHub, *given: Any) -> None:
        self.hub = hub
        with suppress(ConnectionError):  # clients hang up, and are killed
            super().__init__(*given)

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def do_GET(self) -> None:
        hub = self.hub
        if hub._closed.wait(hub.latency) or hub.down:
            self.close_connection = True
            return
        request = Request(self.command, self.path, {k.lower(): v for k, v in self.headers.items()})
        answer = self._answer(request)
        with hub._lock:  # so that a hook sees one request at a time
            hub.log.append(request)
            fault = hub.fault(request) or Fault()
        if fault.status:
            answer = _error(fault.status, fault.message)
        request.status = answer.status
        self._send(request, answer, fault)

    do_HEAD = do_GET

    def _answer(self, request: Request) -> _Answer:
        url = urlsplit(request.path)
        if match := _LISTING.fullmatch(url.path):
            request.kind, on_cdn, name = "listing", None, ""
            repo, revision = match.groups("main")
        elif match := _FILE.fullmatch(url.path):
            on_cdn, repo, revision, name = match.groups()
        else:
            return _error(404, "Sorry, we can't find the page you are looking for.")
        request.repo, request.file = repo, unquote(name)
        token = request.headers.get("authorization")
        if not (repository := self.hub.repos.get(repo)):
            # The Hub's 401 has no code, but the library knows it without one only over HTTPS.
            return _error(404 if token else 401, "Repository not found", "RepoNotFound")
        commit = repository.refs.get(unquote(revision), revision)
        if commit not in repository.commits:
            return _error(404, f"Invalid rev id: {revision}", "RevisionNotFound")
        request.commit = commit
        if request.kind == "listing":
            return self._listing(request, repository, "blobs" in parse_qs(url.query))
        if repository.gated and not on_cdn and token != f"Bearer {self.hub.token}":
            return _error(403 if token else 401, f"Access to {repo} is restricted.", "GatedRepo")

        blob = repository.commits[commit].get(request.file)
        if blob is None:
            answer = _error(404, "Entry not found", "EntryNotFound")
        elif blob.sha256 and not on_cdn:
            request.kind = "redirect"
            target = f"{self.hub.url}/cdn/{repo}/resolve/{commit}/{quote(request.file)}"
            linked = {"X-Linked-ETag": f'"{blob.sha256}"', "X-Linked-Size": str(blob.size)}
            answer = _Answer(302, {"Location": target} | linked, Blob(b"Found."))
        else:
            answer = self._content(request, blob)
        if not on_cdn:
            answer.headers["X-Repo-Commit"] = commit
        return answer

    def _listing(self, request: Request, repository: Repository, with_metadata: bool) -> _Answer:
        with_metadata = with_metadata and not self.hub.bare_listing
        siblings = [
            {"rfilename": name} | (blob.listed if with_metadata else {})
            for name, blob in repository.commits[request.commit].items()
        ]
        listing = {"id": request.repo, "sha": request.commit, "siblings": siblings}
        listing |= {"gated": "manual" if repository.gated else False}
        return _json(200, listing | ({"gguf": repository.gguf} if repository.gguf else {}))

    def _content(self, request: Request, blob: Blob) -> _Answer:
        request.kind = "file" if request.method == "GET" else "head"
        status, span, headers = 200, range(blob.size), {"ETag": f'"{blob.etag}"'}
        if self.hub.ranges:
            headers["Accept-Ranges"] = "bytes"
            wanted = re.fullmatch(r"bytes=(\d*)-(\d*)", request.headers.get("range", ""))
            if wanted and request.headers.get("if-range") in (None, headers["ETag"]):
                first, last = wanted.groups()
                stop = int(last) + 1 if last else None
                span = span[int(first) : stop] if first else span[-int(last or 0) :]
                if not span:
                    return _Answer(416, {"Content-Range": f"bytes */{blob.size}"}, Blob(b""))
                status, headers["Content-Range"] = 206, f"bytes {span[0]}-{span[-1]}/{blob.size}"
        request.asked = span
        return _Answer(status, headers, blob, span)

    def _send(self, request: Request, answer: _Answer, fault: Fault) -> None:
        span = range(answer.body.size) if answer.span is None else answer.span
        with answer.body.open() as stream:
            stream.seek(span.start)
            size, body = len(span), stream
            if fault.damage:
                damaged = fault.damage(stream.read(size))
                size, body = len(damaged), io.BytesIO(damaged)
            self.send_response(answer.status)
            for name, value in {"Content-Length": size, **answer.headers, **fault.headers}.items():
                self.send_header(name, str(value))
            self.end_headers()
            if request.method == "HEAD":
                return
            self.hub._closed.wait(fault.stall)
            if fault.cut_after is not None and fault.cut_after < size:
                size, self.close_connection = fault.cut_after, True
            for done in range(0, size, _CHUNK):
                chunk = body.read(min(_CHUNK, size - done))
                self.hub._wait_for_line(len(chunk))
                if answer.span is not None:  # first, or a client could finish before the log did
                    request.sent = range(span.start, span.start + done + len(chunk))
                self.wfile.write(chunk)
