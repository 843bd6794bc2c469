"""What `list` and `rm` make of unfinished work."""

import shutil

import pytest
from commands import call
from platforms import WINDOWS

from hotcold import store
from hotcold.formats.container import locked
from hotcold.formats.unfinished import Unfinished

SOURCE = "owner/model"


def begin(path, source=SOURCE, share=0.4):
    work = Unfinished(path, source, "c0ffee", share)
    work.record()
    (work.folder / "layers").write_bytes(bytes(2_000_000))
    return work


@pytest.fixture
def models(home):
    return home / "models"


def test_list_shows_unfinished_work_and_how_to_go_on(models, capsys):
    work = begin(models / "model-default-1.hotcold")
    begin(models / "model.v2-q3-2.hotcold", "/my models/x", share=1)
    Unfinished(models / "mute.hotcold").folder.mkdir()  # as an earlier release left it
    _, out, err = call(capsys, "list")
    assert [line.split() for line in out.splitlines()[1:]] == [
        ["model-default-1", "2", "MB", SOURCE, "(unfinished,", "40%)"],
        ["model.v2-q3-2", "2", "MB", "/my", "models/x", "(unfinished,", "99%)"],
        ["mute", "0", "MB", "(unfinished,", "0%)"],
    ]
    quoted = '"/my models/x"' if WINDOWS else "'/my models/x'"
    assert f"  hotcold prepare {SOURCE}\n  hotcold prepare {quoted}\n" in err
    assert call(capsys, "list", "--json").json()[0] == {
        "name": "model-default-1",
        "path": str(work.folder),
        "bytes": work.size(),
        "unfinished": True,
        "share": 0.4,
        "source": SOURCE,
        "revision": "c0ffee",
    }


@pytest.mark.parametrize("name", ["model-default-1", "MODEL-d", SOURCE, f"https://hf.co/{SOURCE}"])
def test_rm_takes_an_unfinished_models_name_or_source(models, name, capsys):
    begin(models / "model-default-1.hotcold")
    other = begin(models / "model-q3-2.hotcold", f"{SOURCE}:Q4_K_M")
    (models / ".model-default-1.hotcold.hotcold-lock").touch()  # of the process that was killed
    (models / ".model-default-1.hotcold.hotcold-partial").touch()
    status, _, err = call(capsys, "rm", name)
    assert (status, err) == (0, f"Removed the unfinished {models / 'model-default-1.hotcold'}\n")
    assert list(models.iterdir()) == [other.folder]


def test_rm_takes_all_of_a_source_or_nothing(models, tiny_folder, tiny_packed, capsys):
    in_use = begin(models / "llama-q8-1.hotcold", str(tiny_folder))
    begin(models / "llama-q3-2.hotcold", str(tiny_folder))
    shutil.copy(tiny_packed, models / "llama-default-3.hotcold")
    before = set(models.iterdir())
    with locked(in_use.path):
        line = call(capsys, "rm", tiny_folder).error()
    assert line == "hotcold: cannot remove llama-q8-1: another process is writing it"
    assert set(models.iterdir()) == before
    assert call(capsys, "rm", tiny_folder).status == 0 and not list(models.iterdir())


def test_rm_of_an_output_path_takes_only_its_unfinished_work(tmp_path, capsys):
    output = tmp_path / "out" / "mine.hotcold"
    begin(output)
    output.write_text("an earlier file")
    assert call(capsys, "rm", output).status == 0
    assert list(output.parent.iterdir()) == [output]
    assert "not in the cache" in call(capsys, "rm", output).error() and output.exists()


def test_only_work_that_a_prepare_could_use_counts_as_begun(models, tmp_path):
    cached = begin(models / "model-q3-2.hotcold")
    begin(models / "other-q3-3.hotcold", "owner/other")
    output = begin(tmp_path / "mine.hotcold")
    assert store.begun(SOURCE, None) == [cached]
    assert store.begun(SOURCE, output.path) == [output]
    assert store.begun("owner/other", output.path) == []
