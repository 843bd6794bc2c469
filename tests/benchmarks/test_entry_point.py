import importlib
import subprocess
import sys
from pathlib import Path

import pytest
from platforms import linux_only

from benchmarks.__main__ import BENCHMARKS, main


def test_the_list_names_every_benchmark_and_imports_none():
    command = [sys.executable, "-X", "importtime", "-m", "benchmarks"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0 and all(f"  {name} " in done.stdout for name in BENCHMARKS)
    assert "numpy" not in done.stderr


def test_an_unknown_name_fails_with_the_list(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["benchmarks", "fronteir"])
    assert "'fronteir'" in main() and "  frontier " in main()


@linux_only
@pytest.mark.parametrize("name", BENCHMARKS)
def test_each_benchmark_imports_and_gets_its_own_options(name, monkeypatch, capsys):
    try:
        importlib.import_module(f"benchmarks.{BENCHMARKS[name][0]}")
    except ModuleNotFoundError as error:
        if error.name not in ("llama_cpp", "lm_eval", "langchain_openai", "atheris"):
            raise
        pytest.skip(f"{error.name} is not in the test extra")
    monkeypatch.setattr(sys, "argv", ["benchmarks", name, "--help"])
    with pytest.raises(SystemExit) as stopped:
        main()
    assert stopped.value.code == 0
    assert capsys.readouterr().out.startswith(f"usage: python -m benchmarks {name} ")
