"""Listings and files, from a stand-in for the Hub that answers with errors."""

import hashlib
import select
import socket
import threading
import tomllib
from pathlib import Path
from socketserver import BaseRequestHandler, TCPServer
from types import SimpleNamespace

import huggingface_hub
import pytest
from hubs import REPO

from benchmarks.common.stand_in_hub import Fault, in_turn
from hotcold.errors import ModelError
from hotcold.progress import no_progress
from hotcold.sources import hub_file
from hotcold.sources.hub import Repository

SMALL, LARGE = "a.json", "b.safetensors"  # the second is behind a redirect
DATA = hashlib.shake_128().digest(200_000)


@pytest.fixture(autouse=True)
def published(hub, pauses):
    hub.commit(REPO, {SMALL: DATA, LARGE: DATA})


def is_listing(request):
    return request.kind == "listing"


def remote(name):
    return Repository(REPO, None) / name


def test_a_busy_hub_is_asked_again_when_it_says(hub, pauses, capsys):
    busy = Fault(status=503), Fault(status=429, headers={"Retry-After": "7"})
    hub.fault = in_turn(*busy, when=is_listing)
    assert Repository(REPO, None).present == {SMALL, LARGE}
    assert pauses == [1, 7]
    assert "HTTP 429; trying again in 7 s" in capsys.readouterr().err
    hub.fault = in_turn(Fault(status=429, headers={"RateLimit": '"resolvers";r=0;t=143'}))
    assert remote(LARGE).read_bytes() == DATA and pauses[2:] == [143]


@pytest.mark.parametrize(
    ("status", "headers", "expected"),
    [(503, {}, [1, 2, 4]), (429, {"Retry-After": "3600"}, []), (402, {}, [])],
)
def test_a_lasting_refusal_gives_the_hubs_own_words(hub, pauses, status, headers, expected):
    hub.fault = lambda request: Fault(status, headers, "Out of\nquota")
    assert str(Repository(REPO, None).failure).endswith(f"HTTP {status}: Out of quota")
    assert pauses == expected


def test_a_refused_file_is_not_blamed_on_the_network(hub):
    file = remote(SMALL)
    hub.fault = lambda request: Fault(status=402, message="Out of quota")
    with pytest.raises(ModelError, match="HTTP 402: Out of quota$"):
        file.read_bytes()


@pytest.mark.parametrize("name", [SMALL, LARGE])
def test_a_range_goes_on_where_it_was_cut_however_often(hub, name):
    hub.fault = lambda request: Fault(cut_after=1000)
    assert remote(name).read(500, 30_500).tobytes() == DATA[500:30_500]
    assert hub.bytes_sent() == 30_000


def test_a_stalled_answer_is_asked_for_again(hub, monkeypatch):
    file = remote(LARGE)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.3)
    hub.fault = in_turn(Fault(stall=1000))
    assert file.read(5, 50).tobytes() == DATA[5:50] and len(hub.transfers()) >= 2


@pytest.mark.parametrize(
    ("name", "kind", "headers"),
    [
        (LARGE, "file", {"Content-Range": f"bytes 0-44/{len(DATA)}"}),
        (LARGE, "file", {"Content-Range": f"bytes 5-50/{len(DATA)}"}),
        (LARGE, "file", {"Content-Range": "bytes 5-49/77"}),
        (LARGE, "file", {"Content-Range": "some"}),
        (LARGE, "redirect", {"X-Linked-ETag": '"another"'}),
        (LARGE, "redirect", {"X-Repo-Commit": "0" * 40}),
        (SMALL, "file", {"ETag": '"another"'}),
    ],
)
def test_another_part_or_version_is_never_taken(hub, name, kind, headers):
    file = remote(name)
    file.read(0, 5)
    hub.fault = lambda request: Fault(headers=headers) if request.kind == kind else None
    with pytest.raises(ModelError, match=f"the server gave .*{name}"):
        file.read(5, 50)


@pytest.mark.parametrize("name", [SMALL, LARGE])
def test_a_whole_file_must_have_the_listed_hash(hub, name, tmp_path):
    hub.fault = in_turn(Fault(damage=bytes.swapcase))
    assert remote(name).read_bytes() == DATA
    (target := tmp_path / "begun").write_bytes(DATA[:1000].swapcase())
    remote(name).download(target, no_progress)
    assert target.read_bytes() == DATA
    hub.fault = in_turn(*[Fault(damage=bytes.swapcase)] * 10)
    with pytest.raises(ModelError, match="arrived damaged"):
        remote(name).read_bytes()


@pytest.mark.parametrize("ranges", [True, False])
def test_a_whole_download_goes_on_from_what_it_has(hub, tmp_path, ranges):
    hub.ranges = ranges
    (target := tmp_path / "begun").write_bytes(DATA[:1000])
    remote(LARGE).download(target, no_progress)
    assert target.read_bytes() == DATA
    assert hub.bytes_sent() == len(DATA) - 1000 * ranges


def test_a_huge_file_comes_in_several_ranges(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(hub_file, "_LONGEST_RANGE", 70_000)
    remote(LARGE).download(tmp_path / "whole", no_progress)
    assert (tmp_path / "whole").read_bytes() == DATA
    assert max(len(request.asked) for request in hub.transfers()) == 70_000


def test_one_stale_answer_spoils_no_later_one(hub):
    stale = Fault(headers={"X-Linked-ETag": f'"{"0" * 64}"'})
    hub.fault = in_turn(stale, when=lambda request: request.kind == "redirect")
    assert remote(LARGE).read(5, 50).tobytes() == DATA[5:50] and len(hub.transfers()) == 2


def test_ranges_go_straight_to_the_hubs_link_which_gets_no_token(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", hub.token)
    file = remote(LARGE)

    def redirects_for(count):
        hub.log.clear()
        assert all(file.read(n, n + 9).tobytes() == DATA[n : n + 9] for n in range(count))
        return sum(request.kind == "redirect" for request in hub.log)

    assert redirects_for(30) == 5 and "authorization" in hub.log[0].headers
    assert redirects_for(10) == 0 and not any("authorization" in r.headers for r in hub.log)
    hub.fault = in_turn(Fault(status=403))  # it has expired
    assert redirects_for(10) == 1
    hub.fault = lambda request: None if "authorization" in request.headers else Fault(status=403)
    assert redirects_for(10) == 11  # a new link never serves, so each range goes by the Hub


@pytest.fixture
def proxy(hub):
    """A SOCKS5 proxy that leads only to the stand-in, and keeps what it was sent."""
    state = SimpleNamespace(sent=b"")

    class Handler(BaseRequestHandler):
        def handle(self):
            near = self.request
            for answer in (b"\5\0", b"\5\0\0\1" + bytes(6)):  # no password; connected
                near.recv(512)
                near.sendall(answer)
            with socket.create_connection(hub.address) as far:
                while data := (ready := select.select([near, far], [], [])[0][0]).recv(1 << 16):
                    if ready is near:
                        state.sent += data
                    (far if ready is near else near).sendall(data)

    with TCPServer(("127.0.0.1", 0), Handler) as server:
        state.port = server.server_address[1]
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        huggingface_hub.close_session()  # a session reads the variables when it begins
        yield state
        huggingface_hub.close_session()
        server.shutdown()


@pytest.mark.parametrize("scheme", ["socks5", "socks5h"])
def test_downloads_go_through_a_socks_proxy(proxy, monkeypatch, scheme):
    monkeypatch.setenv("ALL_PROXY", f"{scheme}://127.0.0.1:{proxy.port}")
    assert remote(LARGE).read(5, 50).tobytes() == DATA[5:50]
    assert f"GET /api/models/{REPO}".encode() in proxy.sent
    assert f"GET /{REPO}/resolve/".encode() in proxy.sent and b"GET /cdn/" in proxy.sent


def test_a_plain_install_can_use_socks():
    required = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
    names = {line.partition(">")[0] for line in required["project"]["dependencies"]}
    assert "socksio" in names
