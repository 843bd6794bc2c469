"""huggingface_hub itself, against a stand-in for the Hub on 127.0.0.1 that answers with errors."""

import json
import os
import select
import socket
import threading
import tomllib
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from socketserver import BaseRequestHandler, TCPServer
from types import SimpleNamespace

import huggingface_hub
import pytest

from hotcold.errors import ModelError
from hotcold.sources import hub as our_hub

REPO = "owner/model"
LISTING = {"id": REPO, "sha": "c0ffee" + "0" * 34, "siblings": [{"rfilename": "a", "size": 1}]}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Each request takes the next of `faults`, a status and headers, and then gets the listing."""
    state = SimpleNamespace(faults=[], pauses=[])

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers = state.faults.pop(0) if state.faults else (200, {})
            body = json.dumps(LISTING if status == 200 else {"error": "Out of\nquota"}).encode()
            self.send_response(status)
            usual = {"Content-Type": "application/json", "Content-Length": len(body)}
            usual |= {"X-Repo-Commit": LISTING["sha"], "ETag": "1"}  # so it serves as a file too
            for name, value in (usual | headers).items():
                self.send_header(name, value)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        state.address = server.server_address
        api = huggingface_hub.HfApi(f"http://127.0.0.1:{server.server_port}", token=False)
        monkeypatch.setattr(huggingface_hub, "model_info", api.model_info)
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", api.hf_hub_download)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(our_hub, "time", SimpleNamespace(sleep=state.pauses.append))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield state
        server.shutdown()


def test_a_busy_hub_is_asked_again_when_it_says(hub, capsys):
    hub.faults = [(503, {}), (429, {"Retry-After": "7"})]
    assert our_hub.Repository(REPO, None).present == {"a"}
    assert hub.pauses == [1, 7]
    assert "HTTP 429; trying again in 7 s" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("status", "headers", "pauses"),
    [(503, {}, [1, 2, 4]), (429, {"Retry-After": "3600"}, []), (402, {}, [])],
)
def test_a_lasting_refusal_gives_the_hubs_own_words(hub, status, headers, pauses):
    hub.faults = [(status, headers)] * 10
    assert str(our_hub.Repository(REPO, None).failure).endswith(f"HTTP {status}: Out of quota")
    assert hub.pauses == pauses


def test_a_refused_file_is_not_blamed_on_the_network(hub):
    repository = our_hub.Repository(REPO, None)
    hub.faults = [(402, {"X-Error-Message": "Out of quota"})] * 10
    with pytest.raises(ModelError, match="HTTP 402: Out of quota$"):
        repository.fetch(["a"])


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
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("ALL_PROXY", f"{scheme}://127.0.0.1:{proxy.port}")
    folder = our_hub.Repository(REPO, None).fetch(["a"])
    assert json.loads((folder / "a").read_text()) == LISTING
    assert f"GET /api/models/{REPO}".encode() in proxy.sent
    assert f"GET /{REPO}/resolve/".encode() in proxy.sent


def test_a_plain_install_can_use_socks_with_any_http_library():
    required = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
    names = {line.partition(">")[0] for line in required["project"]["dependencies"]}
    assert {"socksio", "pysocks"} <= names
