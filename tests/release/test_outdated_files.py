"""What becomes of the files that earlier releases left in the cache."""

import shlex
from dataclasses import replace

import pytest
from commands import call, save_small
from released import OWNER, Release

import hotcold
from hotcold import api, store

FIRST, SECOND = Release("0.1.0"), Release("399ba7e")


def leave(release, name):
    cached = release.files[name].get("in the cache", f"{name}-x.hotcold")
    return release.unpack(name, store.folder() / cached)


def load(model, **options):
    return hotcold.load(model, threads=1, device="cpu", quiet=True, **options).path


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_small(tmp_path_factory.mktemp("outdated") / "small")


@pytest.fixture
def hub(folder, monkeypatch):
    """Every Hub id is a tiny model, at the revision of the released files."""
    found = replace(api.locate(folder), revision="0123456789" * 4)
    monkeypatch.setattr(api, "locate", lambda name: replace(found, name=name))


def test_list_marks_what_preparing_again_would_improve(capsys):
    flags = {
        "sketch": "",
        "nope": " --effort full",
        "longrope": " --bits 5",
        "gemma2": " --weights q8",
        "fatrelu": " --bits 4.25 --hot-weights f16",
        "gemma3": " --bits 4.25",
        "masked": "",  # it brought predictors, but we quantized it, by a ReLU model's default
    }
    for name in (*flags, "parallel"):  # which is f16
        leave(SECOND, name)
    leave(FIRST, "import")
    wanted = {name: f"hotcold prepare {OWNER}/{name}{flags[name]}" for name in flags}
    listed = call(capsys, "list", "--json").json()
    commands = {model["source"].split("/")[1]: model["improved_by"] for model in listed}
    assert commands == wanted | {"parallel": None, "import": None}
    _, out, err = call(capsys, "list")
    assert {row.split("-")[0] for row in out.splitlines() if "(outdated)" in row} == set(flags)
    assert all(f"  {command}\n" in err for command in wanted.values())


@pytest.mark.parametrize(
    ("name", "bits"), [("sketch", 5.6), ("longrope", 5), ("gemma2", 8)], ids=["mixed", "q4", "q8"]
)
def test_an_old_file_runs_until_lists_advice_is_followed(name, bits, hub, capsys):
    old, model = leave(SECOND, name), f"{OWNER}/{name}"
    assert load(model) == load(model, bits=bits) == old and store.paths() == [old]
    command = call(capsys, "list", "--json").json()[0]["improved_by"]
    new = call(capsys, *shlex.split(command)[1:], "--json").json()
    assert new["improved_by"] is None and old.exists()
    assert str(load(model)) == new["path"]


@pytest.mark.parametrize(
    ("release", "name"), [(SECOND, "sketch"), (SECOND, "masked"), (FIRST, "thresholds")]
)
def test_only_the_new_default_displaces_an_old_default(release, name, hub):
    old, model = leave(release, name), f"{OWNER}/{name}"
    assert load(model, bits=3) != old == load(model)
    assert hotcold.prepare(model, quiet=True) == load(model)


def test_prepare_replaces_an_old_file_of_the_same_settings(hub, tmp_path):
    path = SECOND.unpack("gemma2", tmp_path / "own.hotcold")
    hotcold.prepare(f"{OWNER}/gemma2", path, "q8", quiet=True)
    assert api.open_packed(path).version == 3
