"""Shared fixtures. This file also puts tests/ on the import path."""

import pytest
from tiny import save_llama

import hotcold


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Keeps every test out of the user's own cache."""
    monkeypatch.setenv("HOTCOLD_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("tiny") / "llama")


@pytest.fixture(scope="session")
def tiny_packed(tiny_folder):
    return hotcold.prepare(tiny_folder, tiny_folder.parent / "tiny.hotcold", quiet=True)
