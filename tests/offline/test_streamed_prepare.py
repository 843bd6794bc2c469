"""`prepare` from a stand-in for the Hub, which packs a layer while the next one arrives."""

import contextlib
import errno
import os
import shutil
from itertools import chain
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
from commands import call, save_small
from hubs import REPO, using_stand_in
from safetensors.numpy import load_file, save_file
from streaming import (
    EMBEDDING,
    HEAD,
    WEIGHTS,
    contents,
    files_in,
    prepare,
    size_of,
    spans,
    touching,
)

from benchmarks.common.stand_in_hub import Fault, in_turn, merged, shared_bytes
from hotcold.errors import ModelError, StorageError
from hotcold.formats.packed import PackedFile
from hotcold.formats.unfinished import Unfinished
from hotcold.offline import resources
from hotcold.offline.prepare import survey
from hotcold.offline.recipe import make_recipe
from hotcold.offline.resume import Resume
from hotcold.sources.source import locate

LAYERS = 3


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """A source in one file, and what an unbroken download makes of it."""
    folder = save_small(tmp_path_factory.mktemp("llama"), num_hidden_layers=LAYERS)
    scratch, held = tmp_path_factory.mktemp("unbroken"), []

    def sample(request):
        with contextlib.suppress(FileNotFoundError):  # a piece went meanwhile
            pieces = scratch.glob("home/**/source/*")
            held.append(len(request.asked) + sum(path.stat().st_size for path in pieces))

    with using_stand_in(scratch) as hub:
        hub.commit(REPO, folder)
        hub.fault = sample
        path = prepare(REPO)
    found = {"bytes": path.read_bytes(), "log": hub.transfers(), "held": max(held)}
    return SimpleNamespace(folder=folder, path=path, **found)


@pytest.fixture
def served(hub, llama, pauses):
    hub.commit(REPO, llama.folder)
    return hub


def interrupt_after(monkeypatch, steps):
    """Each `prepare` finishes so many steps, and writes one more that it never records."""
    save, left = Resume.save, steps

    def counted(self, name, *rest):
        nonlocal left
        if name == "checkpoint" and (left := left - 1) < 0:
            left = steps
            raise KeyboardInterrupt
        save(self, name, *rest)

    monkeypatch.setattr(Resume, "save", counted)


def interrupted(monkeypatch, steps):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_after(patch, steps)
        prepare(REPO)


def test_one_file_is_fetched_by_range_and_each_layer_once(llama):
    assert contents(llama.path) == contents(prepare(llama.folder))
    layers = spans(llama.folder, ".layers.")
    fetched = sum(shared_bytes({each.file: [each.sent]}, layers) for each in llama.log)
    assert fetched == size_of(layers)


def test_at_most_two_layers_of_the_source_lie_on_disk(llama):
    """Beside the calibration's rows of the tables, which in this model are all of them."""
    layer, every = (size_of(spans(llama.folder, part)) for part in (".layers.0.", "weight"))
    assert layer < llama.held <= every - (LAYERS - 2) * layer


def test_a_copy_in_the_hubs_cache_is_used_and_left_as_it_is(served, llama, tmp_path):
    for path in llama.folder.iterdir():
        huggingface_hub.hf_hub_download(REPO, path.name)
    cached = files_in(tmp_path / "hf")
    served.log.clear()
    assert prepare(REPO).read_bytes() == llama.bytes
    assert not served.transfers() and files_in(tmp_path / "hf") == cached


def test_interrupted_at_each_step_it_goes_on_to_the_same_bytes(served, llama, home, monkeypatch):
    interrupt_after(monkeypatch, steps=1)
    path, runs, layers = None, [], spans(llama.folder, ".layers.")
    while not path:
        with contextlib.suppress(KeyboardInterrupt):
            path = prepare(REPO)
        runs.append(list(filter(touching(layers), served.log)))
        served.log.clear()
        assert len(runs) < 20
    assert len(runs) >= LAYERS + 2  # and the two tables
    assert path.read_bytes() == llama.bytes and files_in(home) == {path}
    for count, run in enumerate(runs):  # only what was on its way is lost
        assert shared_bytes(merged(chain(*runs[:count])), merged(run)) <= size_of(layers) / LAYERS


def test_damaged_work_is_done_again(served, llama, home, monkeypatch):
    interrupted(monkeypatch, steps=1)
    pieces = list(home.glob("**/source/*"))
    assert pieces
    for path in [*pieces, *home.glob("**/model")]:
        data = path.read_bytes()
        path.write_bytes(data[: len(data) // 2] + data[len(data) // 2 :][::-1])
    assert prepare(REPO).read_bytes() == llama.bytes


@pytest.mark.parametrize("name", ["model", "last-states"])
def test_damage_after_the_last_layer_is_found_too(served, llama, home, monkeypatch, name):
    interrupted(monkeypatch, steps=LAYERS + 1)
    (path,) = home.glob(f"**/{name}")
    data, packed = bytearray(path.read_bytes()), PackedFile(llama.path)
    data[packed.file.span("embedding.trellis5")[0] if name == "model" else -100] ^= 1
    path.write_bytes(data)
    assert prepare(REPO).read_bytes() == llama.bytes


def test_unfinished_work_is_listed_and_removed(served, home, monkeypatch, capsys):
    interrupted(monkeypatch, steps=2)
    listed = call(capsys, "list").out
    assert REPO in listed and "unfinished" in listed
    assert call(capsys, "rm", REPO).status == 0 and not files_in(home)


FAULTS = {
    "transport": [
        Fault(cut_after=101),
        Fault(status=429, headers={"Retry-After": "7"}),
        Fault(cut_after=0),
        Fault(status=503),
        Fault(headers={"Content-Range": "bytes 0-99/100"}, damage=lambda data: bytes(len(data))),
        Fault(damage=lambda data: data[:-40]),
    ],
    "nan-then-absurd": [
        Fault(damage=lambda data: data[:-40] + b"\xff" * 40),
        Fault(damage=lambda data: data[:-40] + b"\x7e" * 40),
    ],
}


@pytest.mark.parametrize("kind", FAULTS)
def test_a_bad_answer_is_fetched_again_and_never_packed(served, llama, kind):
    parts = [".layers.1.mlp.up_proj", EMBEDDING, HEAD, ".layers.2.input_layernorm"]
    hooks = [in_turn(*FAULTS[kind], when=touching(spans(llama.folder, part))) for part in parts]
    served.fault = lambda request: next(filter(None, (hook(request) for hook in hooks)), None)
    assert prepare(REPO).read_bytes() == llama.bytes
    assert len(served.transfers()) >= len(llama.log) + len(parts) * len(FAULTS[kind])


def test_a_damaged_header_or_small_file_is_fetched_again(served, llama):
    noise = Fault(damage=lambda data: np.random.default_rng(0).bytes(len(data)))
    hooks = {name: in_turn(noise, noise) for name in (WEIGHTS, "config.json", "tokenizer.json")}
    served.fault = lambda request: hooks[request.file](request) if request.file in hooks else None
    assert prepare(REPO).read_bytes() == llama.bytes


def test_a_lost_connection_keeps_the_work(served, llama, home):
    is_last = touching(spans(llama.folder, ".layers.2.mlp.up_proj"))
    served.fault = lambda request: Fault(cut_after=0) if is_last(request) else None
    with pytest.raises(ModelError, match="check the network"):
        prepare(REPO)
    assert not list(home.glob("*/[!.]*.hotcold"))
    served.fault = in_turn()
    served.log.clear()
    assert prepare(REPO).read_bytes() == llama.bytes
    assert not any(map(touching(spans(llama.folder, ".layers.0.mlp")), served.log))


def test_a_source_that_has_nan_is_refused_and_leaves_nothing(hub, home, tmp_path):
    weights = load_file(save_small(folder := tmp_path / "model") / WEIGHTS)
    weights["model.layers.0.mlp.up_proj.weight"][3, 3] = np.nan
    save_file(weights, folder / WEIGHTS)
    hub.commit(REPO, folder)
    with pytest.raises(ModelError, match="up_proj.*NaN"):
        prepare(REPO)
    assert not files_in(home)


def test_without_ranges_the_whole_file_is_fetched_and_checked(served, llama, home, tmp_path):
    def is_whole(request):
        return request.kind == "file" and request.file == WEIGHTS and "range" not in request.headers

    served.ranges = False
    one_bit = Fault(damage=lambda data: data[:-4] + bytes([data[-4] ^ 1]) + data[-3:])
    served.fault = in_turn(one_bit, Fault(cut_after=100_000), when=is_whole)
    path = prepare(REPO)
    assert path.read_bytes() == llama.bytes and files_in(home, tmp_path / "hf") == {path}
    assert sum(map(is_whole, served.log)) == 2


def test_the_disk_is_checked_first_and_for_a_whole_download_if_need_be(served, llama, monkeypatch):
    def refused(free):
        usage = SimpleNamespace(free=free)
        monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
        served.log.clear()
        with pytest.raises(StorageError, match="needs about .* MB, but .* MB free"):
            prepare(REPO)

    refused(len(llama.bytes))
    assert served.bytes_sent(WEIGHTS) < 0.01 * (llama.folder / WEIGHTS).stat().st_size
    enough = resources.disk_bytes(survey(locate(REPO), make_recipe(), 1, sized=False))
    served.ranges = False
    refused(enough)
    assert all("range" in each.headers for each in served.transfers(WEIGHTS))
    served.ranges = True
    interrupted(monkeypatch, steps=0)  # it begins with that much


@pytest.fixture(scope="module")
def retrained(tmp_path_factory):
    return save_small(tmp_path_factory.mktemp("retrained"), seed=1)


@pytest.mark.parametrize("bare_listing", [False, True])
def test_a_branch_that_moves_during_a_run_changes_nothing(served, llama, retrained, bare_listing):
    served.bare_listing = bare_listing  # without sizes or hashes, which would show the change

    def move(request):
        if len(served.repos[REPO].commits) == 1:
            served.commit(REPO, retrained)

    served.fault = move  # at the listing, which has been answered
    assert prepare(REPO).read_bytes() == llama.bytes


def test_a_branch_that_moves_between_runs_gives_one_revision(
    served, llama, retrained, home, monkeypatch
):
    interrupted(monkeypatch, steps=2)
    served.commit(REPO, retrained)
    path = prepare(REPO)
    assert path.read_bytes() == llama.bytes and files_in(home) == {path}


def test_work_with_other_settings_holds_back_no_revision(served, retrained, monkeypatch):
    interrupted(monkeypatch, steps=0)
    new = served.commit(REPO, retrained)
    assert PackedFile(prepare(REPO, bits=8)).manifest.revision == new


def test_work_on_a_commit_that_has_gone_makes_way(served, retrained, home, monkeypatch):
    interrupted(monkeypatch, steps=2)
    old, new = served.repos[REPO].refs["main"], served.commit(REPO, retrained)
    del served.repos[REPO].commits[old]  # as when a history is squashed
    path = prepare(REPO)
    assert PackedFile(path).manifest.revision == new and files_in(home) == {path}
    assert contents(path) == contents(prepare(retrained))


@pytest.mark.parametrize("failing", [(os, "fsync"), (Path, "write_bytes")], ids=["file", "source"])
def test_a_full_disk_is_named_and_the_work_is_kept(served, llama, home, monkeypatch, failing):
    real = getattr(*failing)

    def write(*arguments):
        if any(work.share for folder in home.glob("*/") for work in Unfinished.all_in(folder)):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(*arguments)

    with monkeypatch.context() as patch, pytest.raises(StorageError, match="No space left"):
        patch.setattr(*failing, write)
        prepare(REPO)
    served.log.clear()
    assert prepare(REPO).read_bytes() == llama.bytes
    assert not any(map(touching(spans(llama.folder, ".layers.0.mlp")), served.log))
