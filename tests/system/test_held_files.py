"""Reads and writes around the page cache, and memory that is taken only when it is written."""

import mmap
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import stored_prompts
from budgets import budget_for, count_only_the_model
from platforms import windows_only
from small_mixtures import small_mixture

import hotcold
from hotcold.engine import engine
from hotcold.model import windows
from hotcold.system import files
from hotcold.system.files import HeldFile, OpenFile, UncachedFile
from hotcold.system.mapping import give_back, lazy_bytes
from hotcold.system.private import UncachedWriter

SECTOR = 4096
# Text mode would change the line ends, and stop at Ctrl-Z.
DATA = b"\r\n\x1a\n" + np.random.default_rng(0).bytes(40 * SECTOR + 96)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "data").write_bytes(DATA)
    return tmp_path / "data"


@pytest.fixture
def transfers(monkeypatch):
    """Windows' rule for unbuffered files, which Wine and some of Linux's file systems lack."""
    seen, opening, read, append = [], OpenFile.__init__, OpenFile.read, OpenFile.append

    def note_kind(file, path, **kind):
        opening(file, path, **kind)
        file.strict = kind["uncached"]

    def check(file, verb, offset, buffer):
        if file.strict:
            assert [offset % SECTOR, buffer.ctypes.data % SECTOR, buffer.nbytes % SECTOR] == [0] * 3
            seen.append(verb)

    def checked_read(file, offset, into):
        check(file, "read", offset, into)
        return read(file, offset, into)

    def checked_append(file, data):
        check(file, "write", 0, data)
        append(file, data)

    monkeypatch.setattr(OpenFile, "__init__", note_kind)
    monkeypatch.setattr(OpenFile, "read", checked_read)
    monkeypatch.setattr(OpenFile, "append", checked_append)
    return seen


def pages(count):
    return lazy_bytes(count * SECTOR, huge_pages=False)


def read(file, offset, count):
    buffer = pages(count)
    return buffer[: file.read(offset, buffer, len(buffer))].tobytes()


@pytest.mark.parametrize("kind", [HeldFile, UncachedFile])
def test_a_read_ends_with_the_file_even_within_a_sector(path, transfers, kind):
    file = kind(path)
    assert read(file, 0, 2) == DATA[: 2 * SECTOR]
    assert read(file, 39 * SECTOR, 4) == DATA[39 * SECTOR :]
    assert read(file, 41 * SECTOR, 1) == b""
    assert read(file, 1 << 32, 1) == b""  # and not what lies at 0


def test_a_long_read_is_made_of_several_calls(path, transfers, monkeypatch):
    monkeypatch.setattr(files, "_LONGEST_READ", 16 * SECTOR)
    assert read(UncachedFile(path), 0, 50) == DATA
    assert transfers == ["read"] * 3


def test_threads_read_one_file_together(path):
    file, starts = UncachedFile(path), [page % 38 * SECTOR for page in range(400)]
    with ThreadPoolExecutor(8) as threads:
        found = list(threads.map(lambda start: read(file, start, 2), starts))
    assert found == [DATA[start : start + 2 * SECTOR] for start in starts]


def test_a_held_file_can_be_moved_and_deleted(path):
    file = UncachedFile(path)
    path.rename(path.with_name("other")).unlink()
    assert read(file, 0, 41) == DATA


def test_a_stamp_shows_a_change_whose_time_was_set_back(path):
    file, status = HeldFile(path), path.stat()
    before = file.stamp()
    assert before[:2] == (len(DATA), status.st_mtime_ns)
    os.utime(path, ns=(0, 10**18))
    assert file.stamp().written == 10**18 < file.stamp().changed


def test_a_writer_appends_and_never_overwrites(tmp_path, transfers):
    buffer, writer = pages(2), UncachedWriter(tmp_path / "new")
    for start in (0, len(buffer)):
        buffer[:] = np.frombuffer(DATA, np.uint8, len(buffer), start)
        writer.write(buffer)
    writer.close()
    assert (tmp_path / "new").read_bytes() == DATA[: 4 * SECTOR]
    with pytest.raises(FileExistsError):
        UncachedWriter(tmp_path / "new")


@windows_only
@pytest.mark.parametrize("refusing", ["_open", "_transfer"])
def test_a_file_system_that_refuses_unbuffered_reads(path, monkeypatch, refusing):
    from hotcold.system import files_windows

    usual = getattr(files_windows, refusing)

    def refuse(*arguments):
        if refusing == "_transfer" or arguments[-1] & files_windows._FLAG_NO_BUFFERING:
            raise OSError(0, "The parameter is incorrect", None, 87)
        return usual(*arguments)

    assert UncachedFile(path).direct
    with monkeypatch.context() as patch:
        patch.setattr(files_windows, refusing, refuse)
        file = UncachedFile(path)
    assert not file.direct and read(file, 0, 41) == DATA


@pytest.mark.parametrize("kind", ["dense", "mixture"])
def test_weights_on_disk_are_read_in_whole_sectors(tmp_path, monkeypatch, transfers, kind):
    count_only_the_model(monkeypatch)
    path = tmp_path / "model.hotcold"
    stored_prompts.save("sliding", path) if kind == "dense" else small_mixture().save(path)
    texts = []
    for budget in (None, budget_for(path, 0, 64)):
        assert not transfers
        llm = hotcold.load(path, threads=1, context=64, ram_budget=budget, device="cpu", quiet=True)
        texts.append(llm.generate([5, 6, 7], 8, temperature=0, ignore_eos=True).token_ids)
    assert texts[0] == texts[1] and transfers


def test_prompts_are_stored_and_restored_in_whole_sectors(tmp_path, transfers):
    model = stored_prompts.load(stored_prompts.save("hybrid", tmp_path / "model.hotcold"))
    prompt = stored_prompts.words(0, 300)
    cached = [stored_prompts.ask(stored_prompts.start(model), prompt).cached for _ in range(2)]
    assert cached[0] == 0 and cached[1] > 200 and set(transfers) == {"read", "write"}


def test_only_whole_pages_are_given_back_and_they_can_be_written_again():
    page = mmap.PAGESIZE
    memory = lazy_bytes(4 * page, huge_pages=False)
    assert memory.ctypes.data % page == 0 and not memory.any()
    memory[:] = 7
    give_back(memory.view(np.uint16).reshape(8, -1), 1, 3 * page + 1)
    assert set(memory[:page]) == set(memory[3 * page :]) == {7} and set(memory) <= {0, 7}
    memory[:] = 9
    assert set(memory) == {9}


def test_too_much_memory_is_an_error():
    with pytest.raises(OSError):
        lazy_bytes(1 << 60, huge_pages=False)


def test_a_window_frees_pages_of_memory_that_are_larger_than_its_own(monkeypatch):
    """Here three of its pages make one of the system's, as may be on Apple's processors."""
    freed = np.zeros(40, bool)

    def release(cache, flags):
        freed[:] |= flags.reshape(-1, 3).all(axis=1)

    monkeypatch.setattr(windows, "release_pages", release)
    sliding = windows.Windows([None], [0], 120 * windows.PAGE, 64, ())
    for page in range(120):
        sliding.trim(page * windows.PAGE)
    assert freed.sum() > 30 and (freed == sliding.lost.reshape(-1, 3).all(axis=1)).all()


@pytest.mark.parametrize("is_free", [True, False])
def test_a_sequence_gets_a_whole_context_only_where_that_is_free(tmp_path, monkeypatch, is_free):
    monkeypatch.setattr(engine, "UNWRITTEN_IS_FREE", is_free)
    path = stored_prompts.save("attention", tmp_path / "model.hotcold")
    model = stored_prompts.load(path)
    model.ram.shares = model.ram.shares._replace(roomy=True)
    slot = engine.Engine(model, engine.Batching()).scheduler.pool.claim([5], 40)
    assert slot.state.capacity == (model.context if is_free else 40)
