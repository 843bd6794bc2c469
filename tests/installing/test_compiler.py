"""Which compiler an install from source takes. The systems are simulated."""

import subprocess
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest

from tools import compiler, zig


@pytest.fixture
def machine(monkeypatch):
    """Pretends to be a system with these programs, and with the package ziglang."""

    def pretend(system, *programs, has_apples_tools=True):
        done = subprocess.CompletedProcess([], 0 if has_apples_tools else 2)
        monkeypatch.setattr(compiler.platform, "system", lambda: system)
        monkeypatch.setattr(compiler.shutil, "which", lambda name: name in programs)
        monkeypatch.setattr(compiler.subprocess, "run", lambda *_, **options: done)

    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.delenv("CMAKE_TOOLCHAIN_FILE", raising=False)
    monkeypatch.setattr(zig, "own_target", lambda: "this-machine")
    monkeypatch.setattr(zig, "find_spec", lambda name: SimpleNamespace(origin="zig/__init__.py"))
    return pretend


def takes_zig():
    target = compiler.environment().get("HOTCOLD_ZIG_TARGET")
    assert compiler.requirements() == ([zig.REQUIREMENT] if target else [])
    return target == "this-machine"


@pytest.mark.parametrize("system", ["Linux", "Darwin"])
def test_the_systems_compiler_is_kept_and_zig_replaces_a_missing_one(machine, system):
    machine(system, "clang++")
    assert not takes_zig()
    assert compiler.environment() == {"CXX": "clang++"}
    machine(system, "cc")
    assert takes_zig()


def test_apples_placeholder_and_mingw_do_not_count(machine):
    machine("Darwin", "c++", has_apples_tools=False)
    assert takes_zig()
    machine("Windows", "c++", "g++")
    assert takes_zig()


@pytest.mark.parametrize("variable", ["CXX", "CMAKE_TOOLCHAIN_FILE"])
def test_the_users_choice_stands(machine, monkeypatch, variable):
    machine("Windows")
    monkeypatch.setenv(variable, "mine")
    assert (compiler.requirements(), compiler.environment()) == ([], {})


def test_a_build_without_isolation_says_what_to_install(machine, monkeypatch):
    machine("Linux")
    monkeypatch.setattr(zig, "find_spec", lambda name: None)
    with pytest.raises(SystemExit, match='pip install "ziglang'):
        compiler.environment()


@pytest.mark.parametrize(
    ("python", "processor", "library", "target"),
    [
        ("win-amd64", "ARM64", "", "x86_64-windows-gnu"),
        ("macosx-10.13-universal2", "arm64", "", "aarch64-macos.13.0"),
        ("linux-aarch64", "aarch64", "glibc", "aarch64-linux-gnu.2.28"),
        ("linux-x86_64", "x86_64", "", "x86_64-linux-musl"),
    ],
)
def test_zig_compiles_for_this_python(monkeypatch, python, processor, library, target):
    monkeypatch.setattr(zig.sysconfig, "get_platform", lambda: python)
    monkeypatch.setattr(zig.platform, "machine", lambda: processor)
    monkeypatch.setattr(zig.platform, "libc_ver", lambda: (library, ""))
    assert zig.own_target() == target


def test_a_python_of_32_bits_is_refused(monkeypatch):
    monkeypatch.setattr(zig.sysconfig, "get_platform", lambda: "win32")
    with pytest.raises(SystemExit, match="64-bit Python"):
        zig.own_target()


def test_wheels_are_built_with_the_zig_that_installs_use():
    text = (Path(__file__).parents[2] / "pyproject.toml").read_text(encoding="utf-8")
    assert zig.REQUIREMENT in tomllib.loads(text)["project"]["optional-dependencies"]["wheels"]
