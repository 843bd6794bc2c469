"""The prompt cache's folder: its limit, its modes, removal, and whatever can go wrong there."""

import errno
import logging
import os
import shutil
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from commands import call
from platforms import linux_only, posix_only
from stored_prompts import END, MIXERS, Recorded, ask, files, load, run, save, start, words

from benchmarks.common.page_cache import cached_bytes
from hotcold import store
from hotcold.backends import _native
from hotcold.backends.cpu import CpuBackend
from hotcold.engine.prompt_cache import cache, identity, saver
from hotcold.engine.prompt_cache.blocks import BLOCK
from hotcold.engine.prompt_cache.folder import model_folders, root
from hotcold.formats import frames
from hotcold.system import private

PROMPT = [*words(1, 300), END, *words(2, 500), END, 5, 6]
WHOLE = len(PROMPT) - 1


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    return {kind: save(kind, folder / f"{kind}.hotcold") for kind in MIXERS}


@pytest.fixture(scope="module")
def model(packed):
    return load(packed["attention"])


def used():
    """A folder takes a page, though Windows gives it no size."""
    paths = root(), *root().rglob("*")
    return sum(path.stat().st_size or 4096 * path.is_dir() for path in paths)


def warnings(caplog):
    return [r.getMessage() for r in caplog.records if r.levelno >= logging.WARNING]


def flip(path, place):
    data = bytearray(path.read_bytes())
    data[place] ^= 1
    path.write_bytes(data)


HARMS = {
    "emptied": lambda path: path.write_bytes(b""),
    "cut": lambda path: os.truncate(path, path.stat().st_size - 100),
    "head": lambda path: flip(path, 5),
    "body": lambda path: flip(path, 5000),
    "renamed": lambda path: shutil.copy(next(p for p in files("*.keys") if p != path), path),
    "gone": Path.unlink,
}


@pytest.mark.parametrize("harm", HARMS)
def test_a_harmed_file_ends_the_prefix_and_is_replaced(model, harm):
    ask(start(model), PROMPT)
    for path in files()[2:]:
        HARMS[harm](path)
    assert [ask(start(model), PROMPT).cached for _ in range(2)] == [2 * BLOCK, WHOLE]


@pytest.mark.parametrize(
    ("kind", "harmed", "left"),
    [
        ("hybrid", "*.snapshot", 301),
        ("hybrid", "*-3[56].keys", 301),
        ("sliding", "*-36.window", 3 * BLOCK),
        ("sliding", "*.keys", 0),
    ],
)
def test_a_restore_that_fails_midway_takes_an_earlier_checkpoint(packed, kind, harmed, left):
    ask(start(model := load(packed[kind])), PROMPT)
    for path in files(harmed):
        flip(path, -9)
    assert [ask(start(model), PROMPT).cached for _ in range(2)] == [left, WHOLE]


def test_a_body_of_many_frames_comes_back_and_none_can_stand_for_another(tmp_path, monkeypatch):
    monkeypatch.setattr(frames, "FRAME", 8192)
    path, buffer, random = tmp_path / "file", frames.new_buffer(), np.random.default_rng(0)
    arrays = [random.integers(0, 255, size, np.uint8) for size in (5000, 20000, 3 * 8184 - 448)]
    frames.write(path, "label", b"head", arrays, buffer)
    size = sum(map(len, arrays))
    assert path.stat().st_size == frames.file_bytes(size)
    reader = frames.Reader(path, "label", size, buffer)
    for array, count in zip(arrays, (5000, 7, len(arrays[2])), strict=True):
        reader.read(into := np.zeros(count, np.uint8), len(array))
        assert np.array_equal(into, array[:count])
    data = path.read_bytes()
    path.write_bytes(data[:4096] + data[4096 + 8192 :])
    with pytest.raises(frames.Damaged):
        frames.Reader(path, "label", size, buffer).read(into, len(into))
    assert reader.head.startswith(b"head")


def test_other_weights_settings_kernels_and_builds_are_misses(tmp_path, monkeypatch):
    path, prompt = save("attention", tmp_path / "m.hotcold"), PROMPT[:260]
    ask(start(load(path)), prompt)
    (original,) = files("*-256.keys")
    others = [{"kv_cache": "q8"}, {"sparsity": 0.5}, {"sparse_prefill": True}]
    others += [{"keep_replies": True}]
    others += [{"backend": CpuBackend(1, name)} for name in _native.instruction_sets()[1:]]
    for options in others:
        assert ask(start(load(path, **options)), prompt).cached == 0, options
    assert ask(start(load(path, threads=2, context=1000)), prompt).cached == 259
    with monkeypatch.context() as patch:
        patch.setattr(identity, "BUILD", "another")
        assert ask(start(load(path)), prompt).cached == 0
    save("attention", path, seed=1)
    assert ask(start(load(path)), prompt).cached == 0
    shutil.copy(original, files()[0])  # of the same tokens and size
    assert ask(start(load(path)), prompt).cached == 0


def test_a_context_that_changes_the_rotation_is_a_miss(tmp_path, monkeypatch):
    (attention, _) = MIXERS["attention"]
    halved = tuple(frequency / 2 for frequency in attention.frequencies)
    mixers = [replace(attention, long_frequencies=halved, short_context=900)] * 2
    monkeypatch.setitem(MIXERS, "long", mixers)
    path = save("long", tmp_path / "m.hotcold")
    found = [ask(start(load(path, context=size)), PROMPT).cached for size in (900, 1000, 850)]
    assert found == [0, 0, WHOLE]


def test_nothing_is_stored_once_the_weights_were_overwritten(tmp_path):
    path, other = (save("attention", tmp_path / f"{seed}.hotcold", seed) for seed in (0, 1))
    engine = start(load(path))
    step = engine.model.transformer.step
    engine.model.transformer.step = lambda chunks: (shutil.copy(other, path), step(chunks))[1]
    engine.add(Recorded(engine.model, PROMPT))
    assert engine.step()[0].piece.error
    engine.close()
    assert not files()


def test_the_least_recently_used_prompt_loses_its_end_first(packed, model):
    first, second, third = (words(seed, 4 * BLOCK) for seed in range(3))
    ask(start(model), first)
    limit = int(used() * 2.6)
    other = load(packed["attention"], sparsity=0)
    for one, prompt in ((other, second), (model, first), (model, third)):
        ask(start(one, limit), prompt)
        assert used() <= limit
    assert [ask(start(model), p).cached for p in (first, third)] == [4 * BLOCK - 1] * 2
    assert ask(start(other), second).cached == 2 * BLOCK
    start(model, limit // 3)
    assert 0 < used() <= limit // 3


@pytest.mark.parametrize("kind", ["attention", "sliding", "hybrid"])
def test_a_prompt_beyond_the_limit_keeps_its_beginning(packed, kind):
    model, prompt = load(packed[kind]), words(1, 1500)
    ask(start(model), prompt)
    limit = used() // 2
    shutil.rmtree(root())
    ask(start(model, limit), prompt)
    ask(start(model, limit), prompt)  # a recurrent model may add a snapshot where the rest ends
    assert 2 * BLOCK <= ask(engine := start(model, limit), prompt).cached <= 750
    assert used() <= limit and engine.activity.stored_bytes == 0


@pytest.mark.parametrize("umask", [0, 0o277])
@posix_only
def test_only_the_owner_can_open_anything(model, home, umask):
    home.mkdir()
    before = os.umask(umask)
    try:
        ask(start(model), PROMPT)
    finally:
        os.umask(before)
    modes = {(path.is_dir(), path.stat().st_mode & 0o777) for path in (root(), *root().rglob("*"))}
    assert modes == {(True, 0o700), (False, 0o600)}


@pytest.mark.parametrize("direct", [True, False])
@linux_only
def test_the_page_cache_keeps_nothing(model, direct, monkeypatch):
    def refuse(descriptor, command, flags=0):
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, "refused")

    if not direct:
        monkeypatch.setattr("fcntl.fcntl", refuse)
    assert [ask(start(model), PROMPT).cached for _ in range(2)] == [0, WHOLE]
    assert sum(map(cached_bytes, files())) == 0


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EROFS])
def test_a_disk_that_refuses_fails_no_request_and_is_reported_once(
    model, number, monkeypatch, caplog
):
    write, calls = private.UncachedWriter.write, iter(range(100))

    def refuse_soon(self, data):
        if next(calls) >= 3:  # in the middle of the second file
            raise OSError(number, os.strerror(number))
        write(self, data)

    with monkeypatch.context() as patch:
        patch.setattr(private.UncachedWriter, "write", refuse_soon)
        ask(engine := start(model), PROMPT)
        ask(engine, words(3, 300))
    (line,) = warnings(caplog)
    assert os.strerror(number) in line and str(root()) in line
    assert not (root() / "partial").exists()
    assert ask(start(model), PROMPT).cached == BLOCK
    ask(engine, later := words(4, 300))
    assert ask(start(model), later).cached == 299


def test_a_folder_that_cannot_be_made_or_a_tiny_limit_is_reported(model, home, caplog):
    home.write_text("a file")
    ask(start(model), PROMPT)
    home.unlink()
    ask(start(model, 1000), PROMPT)
    assert len(lines := warnings(caplog)) == 2 and "limit is too small" in lines[1]


def test_what_a_killed_writer_left_is_swept_but_not_a_live_ones_file(model, monkeypatch, caplog):
    ask(start(model), PROMPT)
    (partial := root() / "partial").write_bytes(b"half")
    (root() / "total").write_text("?")
    monkeypatch.setattr(saver, "_URGENT_WAIT", 0.01)
    monkeypatch.setattr(cache, "WRITING_SHARE", 0)
    with private.locking(root() / "lock", 0):
        assert ask(engine := start(model), [*PROMPT, 7], settle=False).cached == len(PROMPT)
        engine.close()
        assert partial.exists() and "lock" in warnings(caplog)[0]
    start(model)
    assert not partial.exists()


def test_engines_write_and_evict_side_by_side(packed, caplog):
    def serve(kind):
        model = load(packed[kind])
        for seed in (1, 2, 1, 3, 2):
            answers.append(ask(start(model, limit), words(seed, 400)))

    answers, limit = [], 1_500_000
    kinds = "attention", "attention", "hybrid"
    threads = [threading.Thread(target=serve, args=[kind]) for kind in kinds]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(answers) == 15 and 0 < used() <= limit and not warnings(caplog)


@posix_only  # Windows removes no model that is loaded
def test_rm_removes_a_models_prompts_under_a_running_engine(packed, model, capsys):
    store.folder().mkdir(parents=True)
    path = Path(shutil.copy(packed["hybrid"], store.folder() / "tiny.hotcold"))
    ask(start(model), PROMPT)
    kept = files()
    ask(start(load(path, kv_cache="q8")), PROMPT)
    ask(start(own := load(path)), PROMPT)
    (engine := start(own)).add(choice := Recorded(own, PROMPT))
    engine.scheduler.plan()  # it has found the files, and has yet to read them
    path.unlink()
    path.write_bytes(b"damaged")
    assert "Removed the prompts" in call(capsys, "rm", "tiny").err
    assert files() == kept and not path.exists()
    run(engine)
    assert len(choice.tokens) == 3 and choice.usage.cached_tokens == 0
    assert files() == kept


def test_rm_of_a_source_reaches_the_prompts_of_its_files_that_are_gone(packed, capsys):
    store.folder().mkdir(parents=True)
    for source in ("tiny", "tiny-chat"):
        path = store.folder() / f"{source}-default-0123abcd-ffff.hotcold"
        ask(start(load(Path(shutil.copy(packed["mamba"], path)))), PROMPT[:260])
        path.unlink()
    assert call(capsys, "rm", "owner/tiny").status == 0
    assert [folder.name[:9] for folder in model_folders()] == ["tiny-chat"]


def test_other_files_in_the_folder_are_neither_evicted_nor_removed(model, capsys):
    (photo := root() / "photos-20201231" / "May" / "a.jpg").parent.mkdir(parents=True)
    photo.write_bytes(bytes(1 << 20))
    (root() / "empty").mkdir()
    ask(start(model, 1 << 20), PROMPT)
    assert files("*.keys") and call(capsys, "rm", "--prompts").status == 0
    assert files() == [photo] and (root() / "empty").exists()


def test_an_error_that_passes_discards_nothing(model, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EMFILE, "too many open files")

    ask(start(model), PROMPT)
    with monkeypatch.context() as patch:
        patch.setattr(frames, "Reader", refuse)
        assert ask(engine := start(model), PROMPT).cached == 0
    assert engine.activity.stored_bytes == 0 and ask(start(model), PROMPT).cached == WHOLE


def test_an_idle_engine_gives_up_on_a_lock_that_stays_held(model, monkeypatch, caplog):
    ask(start(model), PROMPT[:260])
    monkeypatch.setattr(saver, "_URGENT_WAIT", 0.03)
    with private.locking(root() / "lock", 0):
        ask(start(model), PROMPT)
    assert "lock" in warnings(caplog)[0]


def test_nothing_is_stored_once_the_model_has_left_its_device(packed):
    engine = start(own := load(packed["attention"]))
    own._device = "elsewhere"
    ask(engine, PROMPT)
    assert not files()


def test_rm_reaches_the_prompts_of_files_elsewhere_and_leaves_those_files(packed, capsys):
    for path in packed.values():
        ask(start(load(path)), PROMPT[:260])
    assert len(model_folders()) == (count := len(packed))
    assert call(capsys, "rm", packed["hybrid"]).status == 0 and len(model_folders()) == count - 1
    assert call(capsys, "rm", "--prompts", "mamba").status == 0
    assert len(model_folders()) == count - 2
    assert call(capsys, "rm", "--prompts").status == 0 and not model_folders()
    assert "No prompts" in call(capsys, "rm", "--prompts").err
    assert all(path.exists() for path in packed.values())
