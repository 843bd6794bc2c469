"""Replacing and removing files under Windows' rule that they must not be open or mapped.

On Linux, `windows_rules` holds this process to that rule.
"""

import os
import shutil
import stat
import sys
from types import SimpleNamespace

import pytest
import stored_prompts
from commands import call, save_small
from platforms import windows_only
from tiny_encoders import save_outline
from windows_rules import windows_rules

import hotcold
from hotcold import store
from hotcold.engine.prompt_cache.folder import root
from hotcold.errors import ModelError, StorageError
from hotcold.formats.container import locked, replacing
from hotcold.formats.packed import PackedFile
from hotcold.offline import prepare as preparing
from hotcold.system import in_use
from hotcold.system.locks import holding

pytestmark = pytest.mark.skipif(sys.platform == "darwin", reason="cannot see what is mapped")


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    """The seconds that would have passed."""
    seconds = []
    monkeypatch.setattr(in_use, "time", SimpleNamespace(sleep=seconds.append))
    with windows_rules(monkeypatch):
        yield seconds


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_small(tmp_path_factory.mktemp("in_use") / "model")


def prepare(*arguments, weights="f16"):
    return hotcold.prepare(*arguments, weights=weights, threads=1, quiet=True)


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def test_a_scanner_that_soon_lets_go_is_waited_for(tmp_path, monkeypatch):
    (path := tmp_path / "file").write_bytes(b"old")
    scanner = path.open("rb")
    monkeypatch.setattr(in_use.time, "sleep", lambda _: scanner.close())
    with replacing(path) as file:
        file.write(b"new")
    assert scanner.closed and path.read_bytes() == b"new"


def test_a_mapping_that_is_garbage_is_no_obstacle(tiny_packed, tmp_path):
    cycle = [PackedFile(path := shutil.copy(tiny_packed, tmp_path / "copy.hotcold"))]
    cycle.append(cycle)
    del cycle
    in_use.delete(path)
    assert not path.exists()


def test_downloads_hold_nothing_that_they_rename_or_delete(hub, source, tmp_path, waits):
    hub.commit("owner/source", source)
    packed = prepare("owner/source")
    for name in ("first.hotcold", "renamed.hotcold"):
        hub.commit("owner/packed", {name: packed.read_bytes()})
        fetched = prepare("owner/packed")
    assert store.paths() == [packed, fetched] and not store.unfinished()
    hub.commit("owner/damaged", {"a.hotcold": packed.read_bytes()[:-100] + bytes(100)})
    with pytest.raises(ModelError, match="damaged"):
        prepare("owner/damaged")
    assert not store.unfinished() and not waits


def test_work_on_a_file_that_comes_into_use_is_kept(source, tiny_packed, tmp_path, monkeypatch):
    path = shutil.copy(tiny_packed, tmp_path / "model.hotcold")
    users, pack = [], preparing.pack_source
    with monkeypatch.context() as patch:
        patch.setattr(
            preparing, "pack_source", lambda *a: users.append(PackedFile(path)) or pack(*a)
        )
        with pytest.raises(StorageError, match="model.hotcold: .*is in use.* work so far is kept"):
            prepare(source, path)
    assert path.read_bytes() == tiny_packed.read_bytes()
    assert store.begun(str(source), path)[0].share > 0.9
    users.clear()
    assert PackedFile(prepare(source, path)).manifest.source == str(source)
    assert names_in(tmp_path) == ["model.hotcold"]


@windows_only
def test_a_file_in_use_or_read_only_is_refused_before_any_work(source, tiny_packed, tmp_path):
    user = PackedFile(path := shutil.copy(tiny_packed, tmp_path / "model.hotcold"))
    with pytest.raises(StorageError, match="model.hotcold: it is in use: stop [^.]*$"):
        prepare(source, path)
    user.verify()
    del user
    path.chmod(stat.S_IREAD)
    with pytest.raises(StorageError, match="model.hotcold: it is read-only$"):
        prepare(source, path)
    assert names_in(tmp_path) == ["model.hotcold"]


def test_rm_names_a_model_that_is_in_use(tiny_packed, capsys):
    store.folder().mkdir(parents=True)
    user = PackedFile(shutil.copy(tiny_packed, store.folder() / "busy.hotcold"))
    assert "busy.hotcold: it is in use" in call(capsys, "rm", "busy").error()
    user.verify()
    del user
    assert call(capsys, "rm", "busy").status == 0 and names_in(store.folder()) == []


@windows_only
def test_rm_removes_no_model_if_one_is_in_use(tiny_packed):
    store.folder().mkdir(parents=True)
    paths = [shutil.copy(tiny_packed, store.folder() / f"{name}.hotcold") for name in "ab"]
    with paths[1].open("rb"), pytest.raises(StorageError, match="b.hotcold: it is in use"):
        store.delete(paths)
    assert store.paths() == paths


def test_rm_never_leaves_half_an_embedding_model(capsys):
    save_outline(folder := store.encoder_path("owner/encoder"))
    whole = names_in(folder)
    with (folder / "model.safetensors").open("rb"):
        result = call(capsys, "rm", "owner/encoder")
    # Wine, unlike Windows, renames a folder whose files are open.
    assert "in use" in result.error() and (not store.encoders() or names_in(folder) == whole)


def test_eviction_passes_over_a_prompt_that_is_in_use(tmp_path):
    model = stored_prompts.load(stored_prompts.save("attention", tmp_path / "model.hotcold"))
    prompts = [stored_prompts.words(seed, 256) for seed in range(3)]
    for prompt in prompts[:2]:
        stored_prompts.ask(stored_prompts.start(model), prompt)
    newer, older = stored_prompts.files()
    limit = int((root() / "total").read_bytes()) * 5 // 4
    with older.open("rb"):
        stored_prompts.ask(stored_prompts.start(model, limit), prompts[2])
    assert older.exists() and not newer.exists() and len(stored_prompts.files()) == 2


def test_a_lock_excludes_others_and_leaves_no_file(tmp_path):
    with locked(tmp_path / "file"):
        (lock,) = tmp_path.iterdir()
        with pytest.raises(TimeoutError), holding(lock, on_wait=None):
            pass
        assert os.path.lexists(lock)
    assert names_in(tmp_path) == []
