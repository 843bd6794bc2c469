"""Points huggingface_hub at a stand-in for the Hub. Every test may use these fixtures."""

import os
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants, hf_api

from benchmarks.common.stand_in_hub import StandInHub
from hotcold.sources import hub_errors

REPO = "owner/model"


@contextmanager
def using_stand_in(folder):
    """An empty Hub and empty caches in `folder`, for this process and those that it starts."""
    with StandInHub() as hub, pytest.MonkeyPatch.context() as patch:
        environment = hub.environment(folder)
        for name in os.environ.keys() - environment.keys():
            patch.delenv(name)
        for name, value in environment.items():
            patch.setenv(name, value)

        # The library read the variables when it was imported.
        home = Path(environment["HF_HOME"])
        settings = {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_TOKEN_PATH": str(home / "token"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            patch.setattr(constants, name, value)
        patch.setattr(hf_api.api, "endpoint", hub.url)
        huggingface_hub.close_session()  # a session reads the proxies when it begins
        try:
            yield hub
        finally:
            huggingface_hub.close_session()


@pytest.fixture
def hub(tmp_path, home):
    """The Hub's cache is tmp_path/hf/hub, and ours is `home`. Subprocesses inherit both."""
    with using_stand_in(tmp_path) as stand_in:
        yield stand_in


@pytest.fixture
def pauses(monkeypatch):
    """The seconds that would have passed before each further try at a request."""
    seconds = []
    monkeypatch.setattr(hub_errors, "time", SimpleNamespace(sleep=seconds.append))
    return seconds
