"""The manual's programs and command lines run as they are written, with a tiny model for theirs."""

import re
import shlex
from pathlib import Path

import pytest
from commands import call, save_small, save_speller

import hotcold

ROOT = Path(__file__).parents[2]
HUB_ID = re.compile(r"(HuggingFaceTB|ibm-granite)/[\w.-]+")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text("utf-8"), re.M | re.S)


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    folder = save_speller(tmp_path_factory.mktemp("speller"), max_position_embeddings=512)
    return hotcold.prepare(folder, folder / "speller.hotcold", quiet=True)


@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_the_first_program_prints_an_answer(page, packed, capsys):
    exec(HUB_ID.sub(packed.as_posix(), blocks(page, "python")[0]), {})
    assert re.match("[a-z]{20}", capsys.readouterr().out)


def test_prepare_and_load_take_the_arguments_that_the_manual_lists(packed, tmp_path):
    names = {"hotcold": hotcold, "source": save_small(tmp_path / "source"), "model": packed}
    exec(blocks("docs/python.md", "python")[1], names)
    assert names["path"].is_file() and names["llm"].path == packed


def test_the_commands_take_a_model_from_its_source_to_its_removal(tmp_path, capsys):
    source = save_speller(tmp_path / "speller", max_position_embeddings=128)

    def command(line):
        result = call(capsys, *shlex.split(line.replace("MODEL", shlex.quote(str(source)))))
        assert result.status == 0, result.err
        return result.out

    command("prepare MODEL --weights q8")
    assert "speller-q8" in command("list")
    assert re.fullmatch("[a-z]{8}\n", command("run speller-q8 -p 'Why?' -n 8 -c 64 --temp 0 -t 1"))
    assert "speller" in command("inspect speller-q8")
    command("rm MODEL")
    assert "speller" not in command("list")
