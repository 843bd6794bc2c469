"""The files that may hold a chat template, in a folder and on the Hub."""

import json
import shutil

import pytest
from tiny import CHATML, save_llama
from transformers import AutoTokenizer

import hotcold
from hotcold.errors import ModelError
from hotcold.sources.reader import Checkpoint
from hotcold.sources.source import locate
from hotcold.text.tokenizer import Tokenizer

JINJA, CONFIG, JSON = "chat_template.jinja", "tokenizer_config.json", "chat_template.json"
TOOL_USE = "additional_chat_templates/tool_use.jinja"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = save_llama(tmp_path_factory.mktemp("llama"))
    (folder / JINJA).unlink()
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def write(folder, name, template):
    path = folder / name
    path.parent.mkdir(exist_ok=True)
    if name.endswith(".json"):
        others = json.loads(path.read_text()) if path.exists() else {}
        template = json.dumps(others | {"chat_template": template})
    path.write_text(template)


def settings_of(model):
    return Tokenizer(Checkpoint(locate(model)).tokenizer_files).settings


def test_a_template_only_in_chat_template_json_chats(folder, tmp_path):
    write(folder, JSON, CHATML)
    (text := tmp_path / "calibration.txt").write_text(" ".join(map(str, range(1000, 1160))))
    path = hotcold.prepare(folder, weights="f16", text=text, threads=1, quiet=True)
    messages = [{"role": "user", "content": "Hello"}]
    expected = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        messages, chat_template=CHATML, add_generation_prompt=True, return_dict=False
    )
    with hotcold.load(path, threads=1, context=128) as llm:
        assert llm.chat(messages, max_tokens=2).usage.prompt_tokens == len(expected)


@pytest.mark.parametrize("names", [(JINJA, CONFIG, JSON), (CONFIG, JSON), (JINJA, TOOL_USE)])
def test_the_order_is_that_of_transformers(folder, names):
    for name in names:
        write(folder, name, f"From {name}")
    theirs, ours = AutoTokenizer.from_pretrained(folder), settings_of(folder)
    for tools, found in ((None, ours.template), ([{}], ours.tool_template or ours.template)):
        text = found.decode() if isinstance(found, bytes) else found
        assert text == theirs.get_chat_template(tools=tools)


@pytest.mark.parametrize("names", [(JSON,), (JINJA, TOOL_USE)])
def test_they_are_downloaded(folder, hub, names):
    for name in names:
        write(folder, name, f"From {name}")
    hub.commit("owner/model", folder)
    ours, local = settings_of("owner/model"), settings_of(folder)
    assert ours.template
    assert (ours.template, ours.tool_template) == (local.template, local.tool_template)


def test_a_damaged_chat_template_json_matters_only_where_it_is_used(folder):
    (folder / JSON).write_text("{")
    with pytest.raises(ModelError, match=f"{JSON} is damaged"):
        settings_of(folder)
    write(folder, CONFIG, CHATML)
    assert settings_of(folder).template == CHATML


def test_an_unused_chat_template_json_is_no_part_of_the_revision(folder):
    write(folder, CONFIG, CHATML)
    revision = locate(folder).revision
    write(folder, JSON, "Another")
    assert locate(folder).revision == revision
