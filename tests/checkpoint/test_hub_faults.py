"""huggingface_hub itself, against a stand-in for the Hub on 127.0.0.1 that answers with errors."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import huggingface_hub
import pytest

from hotcold.checkpoint import hub as our_hub
from hotcold.errors import ModelError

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
            for name, value in ({"Content-Type": "application/json"} | headers).items():
                self.send_header(name, value)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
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
