"""tasks.py and the Makefile: when they make .venv, and what they ask pip for."""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from platforms import posix_only

import tasks

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
EXTRAS = PROJECT["optional-dependencies"]


@pytest.fixture
def clone(tmp_path, monkeypatch):
    """A clone whose .venv is this Python."""
    (tmp_path / ".venv").mkdir()
    (tmp_path / "csrc" / "isa").mkdir(parents=True)
    (tmp_path / "csrc" / "isa" / "kernel.h").touch()
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    monkeypatch.setattr(tasks, "ROOT", tmp_path)
    monkeypatch.setattr(tasks, "VENV", tmp_path / ".venv")
    monkeypatch.setattr(tasks, "PYTHON", Path(sys.executable))
    return tmp_path


@pytest.fixture
def calls(clone, monkeypatch):
    """The arguments that Python was to be run with, of which none ran."""
    made = []
    monkeypatch.setattr(tasks, "call", lambda _, *command, **streams: made.append(command))
    return made


def test_it_compiles_once_and_again_when_the_source_changes(clone, calls):
    tasks.main(["run"])
    tasks.main(["run"])
    assert [command[1] for command in calls] == ["pip", "hotcold", "hotcold"]
    assert calls[0][-2:] == ("--editable", ".")
    later = (clone / ".venv" / "base").stat().st_mtime + 10
    os.utime(clone / "csrc" / "isa" / "kernel.h", (later, later))
    tasks.main(["install"])
    assert calls[3:] == calls[:1]


def test_adding_an_extra_compiles_nothing_and_never_asks_an_index_for_hotcold(calls):
    tasks.main(["install"])
    tasks.main(["install", "test"])
    asked = set(calls[1][4:])
    assert "hotcold[test-base]" in EXTRAS["test"]
    wanted = {*PROJECT["dependencies"], *EXTRAS["test"], *EXTRAS["test-base"]}
    assert asked == wanted - {"hotcold[test-base]"}


def test_pytest_gets_the_remaining_arguments(calls):
    tasks.main(["test", "-k", "two words"])
    assert "pytest" in calls[0]
    assert calls[1][:2] + calls[1][-2:] == ("-m", "pytest", "-k", "two words")


def test_a_failed_install_is_tried_again(clone, monkeypatch):
    monkeypatch.setattr(tasks, "make_environment", lambda: None)
    (clone / "pip.py").write_text("raise SystemExit(7)")  # `python -m pip` finds this first
    for _ in range(2):
        with pytest.raises(SystemExit, match="7"):
            tasks.main(["run"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "tasks.py run"), (["run", "x"], "tasks.py run"), (["install", "gp"], "no extra gp.*gpu")],
)
def test_a_mistake_is_explained(calls, arguments, message):
    with pytest.raises(SystemExit, match=message):
        tasks.main(arguments)
    assert not calls


def test_an_unusable_environment_is_replaced_unless_python_is_too_old(clone, calls, monkeypatch):
    tasks.make_environment()
    assert not calls
    monkeypatch.setattr(tasks, "PYTHON", clone / "missing")
    tasks.make_environment()
    assert calls == [("-m", "venv", "--clear", clone / ".venv")]
    monkeypatch.setattr(tasks, "PYTHON", Path(sys.executable))
    monkeypatch.setattr(tasks, "OLDEST_PYTHON", (4, 0))
    with pytest.raises(SystemExit, match="needs Python 3.11"):
        tasks.make_environment()
    assert len(calls) == 1


@posix_only
@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
def test_make_hands_its_targets_to_the_chosen_python(tmp_path):
    shutil.copy(ROOT / "Makefile", tmp_path)
    command = [
        "make",
        "--silent",
        "PYTHON=echo",
        "run",
        "test",
        ".venv/bench",
        "install",
        "EXTRAS=a",
    ]
    lines = subprocess.check_output(command, cwd=tmp_path, text=True).splitlines()
    assert lines == [f"tasks.py {task}" for task in ("run", "test", "install bench", "install a")]
