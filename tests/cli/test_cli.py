"""`hotcold run`, `prepare`, `list` and `rm`: what they print, where, and with which status."""

import io
import os
import re
import shutil
import socket
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from unittest.mock import Mock

import huggingface_hub
import pytest
from commands import (
    HOTCOLD,
    PATIENCE,
    call,
    edit_json,
    save_scripted,
    save_small,
    save_thinker,
    spawn,
    token_counts,
    user,
)
from consoles import INTERRUPTIBLE, interrupt
from platforms import WINDOWS, posix_only
from tiny import CHATML, TRAINING_TEXT

import hotcold
from hotcold.cli.prompt import gather
from hotcold.offline.recipe import DEFAULT_BITS

GREEDY = ["--temp", "0", "-n", "16"]
PROMPT = "The café’s user asks,\nand the assistant answers."


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("used the network"))
    monkeypatch.setattr(huggingface_hub, "model_info", Mock(side_effect=ConnectionError))


@pytest.fixture(scope="module")
def llm(tiny_packed):
    return hotcold.load(tiny_packed)


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    return save_scripted(tmp_path_factory.mktemp("models") / "scripted", "\nH🙂!<|im_end|>")


@pytest.fixture
def folder(scripted, tmp_path):
    return shutil.copytree(scripted, tmp_path / "model")


def feed(monkeypatch, data):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))


def test_a_first_run_prepares_and_prints_only_the_answer_to_stdout(folder):
    ascii_locale = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    status, out, err = spawn("run", folder, input="Café?\n", env=ascii_locale)
    assert (status, out) == (0, "H🙂!\n")
    forecast, title, closing = err.splitlines()
    assert forecast.startswith(f"{title} should take") and title == f"Preparing {folder}"
    assert closing.startswith("[prefill")

    status, out, err = spawn(
        "run", folder, "-p", "Hi", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    )
    assert (status, out) == (0, "H🙂!\n") and "Preparing" not in err
    imported = set(re.findall(r"\| +(\w+)$", err, re.MULTILINE))
    assert "numpy" in imported
    assert not imported & {"torch", "transformers", "huggingface_hub", "scipy", "rich"}


@pytest.mark.parametrize("raw", [[], ["--raw"]], ids=["message", "raw"])
def test_every_way_to_give_a_prompt_gives_the_librarys_answer(
    llm, raw, tmp_path, capsys, monkeypatch
):
    expected = (llm.generate(PROMPT, 16) if raw else llm.chat([user(PROMPT)], 16)).text + "\n"
    command = ["run", "-m", llm.path, *GREEDY, *raw]
    assert call(capsys, *command, "-p", PROMPT)[:2] == (0, expected)
    windows = (PROMPT + "\n").replace("\n", "\r\n")
    for data in (PROMPT.encode(), windows.encode("utf-8-sig"), windows.encode("utf-16")):
        (tmp_path / "prompt.txt").write_bytes(data)
        assert call(capsys, *command, "-f", tmp_path / "prompt.txt")[:2] == (0, expected)
        feed(monkeypatch, data)
        assert call(capsys, *command)[:2] == (0, expected)


def test_piped_text_and_a_file_come_before_the_question(llm, tmp_path, capsys, monkeypatch):
    (tmp_path / "notes.txt").write_text("More notes\n")
    expected = llm.chat([user("Notes\n\nMore notes\n\nsum them up")], 16).text + "\n"
    for question in (["-p", "sum them up"], ["sum", "them", "up"]):
        reader, writer = os.pipe()
        os.write(writer, b"Notes\n")
        os.close(writer)
        with os.fdopen(reader) as pipe:
            monkeypatch.setattr(sys, "stdin", pipe)
            done = call(capsys, "run", llm.path, *question, "-f", tmp_path / "notes.txt", *GREEDY)
        assert done.out == expected


def test_repeated_files_prompts_and_system_messages_all_count_in_order(
    llm, tmp_path, capsys, monkeypatch
):
    for name in "ab":
        (tmp_path / name).write_text(f"File {name}\n")
    sent, chat = [], hotcold.Model.chat
    monkeypatch.setattr(
        hotcold.Model,
        "chat",
        lambda self, messages, **settings: (
            sent.append(messages) or chat(self, messages, **settings)
        ),
    )
    feed(monkeypatch, b"Piped\n")
    files = ["-f", tmp_path / "b", "-f", "-", "-f", tmp_path / "a"]
    texts = ["-p", "One", "--system", "Be", "-p", "Two", "-sys", "brief"]
    assert call(capsys, "run", llm.path, *files, *texts, *GREEDY).status == 0
    system = {"role": "system", "content": "Be\n\nbrief"}
    assert sent == [[system, user("File b\n\nPiped\n\nFile a\n\nOne\n\nTwo")]]


def test_a_missing_file_among_several_is_an_error(llm, tmp_path, capsys):
    (tmp_path / "a").write_text("File a\n")
    assert "gone" in call(capsys, "run", llm.path, "-f", "gone", "-f", tmp_path / "a").error()


def test_an_empty_pipe_gets_a_note(llm, capsys, monkeypatch):
    reader, writer = os.pipe()
    os.close(writer)
    with os.fdopen(reader) as pipe:
        monkeypatch.setattr(sys, "stdin", pipe)
        assert "input was empty" in call(capsys, "run", llm.path, "Summarise", *GREEDY).err


def test_a_negative_number_in_the_words_gets_advice(llm, capsys):
    assert "in quotes" in call(capsys, "run", llm.path, "what", "is", "-5", "squared").error()


def test_a_slow_pipe_is_waited_for_and_a_note_says_so(llm):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [*HOTCOLD, "run", llm.path, "-p", "sum them up", *GREEDY]
    with subprocess.Popen(command, encoding="utf-8", **pipes) as process:
        note = process.stderr.readline()  # nothing is written until it comes
        out, _ = process.communicate("Notes\n", timeout=PATIENCE)
    assert "Waiting for standard input" in note and f"< {os.devnull}" in note
    assert out == llm.chat([user("Notes\n\nsum them up")], 16).text + "\n"


@pytest.mark.skipif(not hasattr(os, "set_blocking"), reason="on Windows, needs Python 3.12")
def test_a_pipe_that_was_left_non_blocking_is_read_to_its_end(monkeypatch):
    reader, writer = os.pipe()
    os.set_blocking(reader, False)
    os.write(writer, b"First half. ")

    def finish(note):  # once the read has had to wait
        os.write(writer, b"Second half.")
        os.close(writer)

    monkeypatch.setattr("hotcold.cli.prompt._PATIENCE", 0.2)
    monkeypatch.setattr("hotcold.progress.say", finish)
    with os.fdopen(reader) as pipe:
        monkeypatch.setattr(sys, "stdin", pipe)
        assert gather("Sum up", []).documents == ["First half. Second half."]


def test_the_null_device_is_not_waited_for_or_mentioned(llm, capsys, monkeypatch):
    with Path(os.devnull).open() as nothing:
        monkeypatch.setattr(sys, "stdin", nothing)
        _, out, err = call(capsys, "run", llm.path, "-p", PROMPT, *GREEDY)
    assert out == llm.chat([user(PROMPT)], 16).text + "\n" and "input" not in err


def test_llama_cpps_flags_are_translated_but_not_inside_a_value(llm, capsys):
    expected = llm.chat([{"role": "system", "content": "-ngl"}, user("-cnv")], 16).text + "\n"
    flags = ["-ngl", 99, "-cnv", "-sys", "-ngl", "-p", "-cnv", *GREEDY]
    status, out, err = call(capsys, "run", "-hf", llm.path, *flags)
    assert (status, out) == (0, expected) and "-ngl is not needed" in err


def test_a_schema_binds_the_answer(llm, tmp_path, capsys):
    schema = '{"properties": {"a": {"enum": [7]}}, "required": ["a"], "type": "object"}'
    (tmp_path / "schema.json").write_text(schema, "utf-16")
    for given in (tmp_path / "schema.json", schema):
        assert call(capsys, "run", llm.path, "Hi", "--json-schema", given).json() == {"a": 7}
    status, _, err = call(capsys, "run", llm.path, "Hi", "--json-schema", schema, "-n", 1)
    assert status == 1 and "incomplete" in err


def test_thinking_goes_to_stderr_and_can_be_turned_off(tmp_path, capsys):
    folder = save_thinker(tmp_path / "model")
    command = ["run", folder, "Hi", "--temp", 0]
    _, out, err = call(capsys, *command, "--think")
    assert out == "A!\n" and "Um\n\n[prefill" in err
    _, out, err = call(capsys, *command, "--no-think")
    assert out == "A!\n" and "Um" not in err
    assert "still thinking" in call(capsys, *command, "-n", 2).err


def test_the_models_own_sampling_applies_where_no_flag_is_given(tmp_path, capsys):
    folder = save_small(tmp_path / "model")
    (folder / "generation_config.json").write_text('{"do_sample": true, "top_k": 1}')
    greedy = call(capsys, "run", folder, "Hi", *GREEDY).out
    command = ["run", folder, "Hi", "-n", 16, "-s", 1, "--temp", 5]
    assert call(capsys, *command).out == greedy != call(capsys, *command, "--top-k", 40).out


def test_ctrl_c_during_the_imports_exits_quietly():
    interrupt_at_numpy = (
        "import runpy, signal, sys;"
        "sys.addaudithook(lambda event, details: event == 'import' and details[0] == 'numpy'"
        " and signal.raise_signal(signal.SIGINT));"
        "runpy.run_module('hotcold', run_name='__main__')"
    )
    done = subprocess.run([sys.executable, "-c", interrupt_at_numpy, "list"], capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (130, b"", b"")


@posix_only
def test_an_escape_sequence_in_a_folders_name_stays_text(folder, capsys):
    renamed = folder.rename(folder.with_name("a\x1b[2Jb"))
    shown = call(capsys, "run", renamed, "Hi").err + call(capsys, "list").out
    assert "a\ufffd[2Jb" in shown and "\x1b" not in shown


def test_blank_lines_that_end_a_file_count_only_in_raw_text(llm, tmp_path, capsys):
    (tmp_path / "prompt.txt").write_text("Hello \n\n\n")
    command = ["run", llm.path, "-f", tmp_path / "prompt.txt", *GREEDY]
    assert call(capsys, *command).out == llm.chat([user("Hello")], 16).text + "\n"
    assert call(capsys, *command, "--raw").out == llm.generate("Hello \n\n", 16).text + "\n"


def test_the_flags_are_the_librarys_settings(tiny_packed, capsys):
    flags = (
        "-n 40 -t 1 -c 99 -s 5 --temp 1.5 --top-k 9 --top-p 0.8 --min-p 0.2 --repeat-penalty 1.3 "
        "--ignore-eos --sparsity 0.4 --sparse-prefill --device cpu --system Rules -p Hello"
    )
    llm = hotcold.load(tiny_packed, 1, 99, 0.4, sparse_prefill=True)
    messages = [{"role": "system", "content": "Rules"}, user("Hello")]
    filters = {"top_k": 9, "top_p": 0.8, "min_p": 0.2, "repeat_penalty": 1.3}
    text = llm.chat(messages, 40, 1.5, 5, ignore_eos=True, **filters).text
    assert call(capsys, "run", tiny_packed, *flags.split()).out == text + "\n"
    stop = re.findall("[a-z]", text)[1]
    stopped = call(capsys, "run", tiny_packed, *flags.split(), "--stop", stop, "--stop", "absent")
    assert stopped.out == text[: text.index(stop)] + "\n"


@pytest.mark.parametrize("sparsity", [0, 0.4])
def test_the_closing_line_has_the_rates_and_the_skipped_share(llm, sparsity, capsys):
    flags = ["--raw", "--ignore-eos", "--sparsity", sparsity, *GREEDY]
    err = call(capsys, "run", llm.path, "-p", PROMPT, *flags).err
    pattern = r"\[prefill (\d+) tokens at (.+)/s, decode 15 tokens at (.+)/s, (\d+)% .* skipped\]\n"
    tokens, prefill, decode, skipped = map(float, re.fullmatch(pattern, err).groups())
    assert tokens == len(llm.tokenize(PROMPT)) and prefill > 0 and decode > 0
    assert skipped == pytest.approx(100 * sparsity, rel=0.2)


def test_a_full_context_is_reported(tiny_packed, capsys):
    status, _, err = call(capsys, "run", tiny_packed, "-p", "Hi", "-c", 30, "--ignore-eos")
    assert status == 0 and "context of 30 tokens is full" in err


def test_a_base_model_continues_the_text_and_says_so(folder, capsys):
    (folder / "chat_template.jinja").unlink()
    status, out, err = call(capsys, "run", folder, "-p", "H")
    assert (status, out, token_counts(err)) == (0, "🙂!\n", (1, 0))
    assert "no chat template" in err
    assert "--system needs" in call(capsys, "run", folder, "-p", "H", "--system", "x").error()


def test_a_system_message_is_fitted_and_a_refusal_that_remains_is_quoted(folder, capsys):
    refusals = (
        "{% if messages[0].role == 'system' %}{{ raise_exception('No system!') }}{% endif %}"
        "{% if '#' in messages[0].content %}{{ raise_exception('No hash!') }}{% endif %}"
    )
    (folder / "chat_template.jinja").write_text(refusals + CHATML)
    assert call(capsys, "run", folder, "-p", "x", "--system", "#").error() == "hotcold: No hash!"
    assert call(capsys, "run", folder, "-p", "x", "--system", "y").out == "H🙂!\n"
    assert call(capsys, "run", folder, "-p", "x").out == "H🙂!\n"


@pytest.mark.parametrize("command", ["run {} -p Hi -n 5", "list --json"])
def test_output_that_cannot_be_written(tiny_packed, command):
    arguments = [word.format(tiny_packed) for word in command.split()]
    buffered = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    options = {"env": buffered, "input": None, "stdin": subprocess.DEVNULL}
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as closed_pipe:
        assert spawn(*arguments, stdout=closed_pipe, **options) == (1, "", "")
    if Path("/dev/full").exists():
        with Path("/dev/full").open("w") as full:
            assert "No space left" in spawn(*arguments, stdout=full, **options).error()


def test_closed_streams(llm, capsys, monkeypatch):
    command = ["run", llm.path, "-p", PROMPT, *GREEDY]
    monkeypatch.setattr(sys, "stderr", None)
    assert call(capsys, *command) == (0, llm.chat([user(PROMPT)], 16).text + "\n", "")
    monkeypatch.setattr(sys, "stdout", None)
    assert call(capsys, *command).status == 0


def test_ctrl_c_ends_the_line_and_exits_with_130(tmp_path):
    folder = save_small(tmp_path / "model", max_position_embeddings=1 << 20)
    path = hotcold.prepare(folder, quiet=True)
    command = [*HOTCOLD, "run", path, "-p", "Hi", "--ignore-eos", "-c", str(1 << 20), "-t", "1"]
    pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, **pipes, **INTERRUPTIBLE) as process:
        try:
            assert os.read(process.stdout.fileno(), 1)  # so the text is streamed
            interrupt(process)
            out, err = process.communicate(timeout=PATIENCE)
        finally:
            process.kill()
    assert process.returncode == 130 and out.endswith(b"\n")
    assert re.fullmatch(rb"\[prefill .*\]\n", err)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("run absent -p Hi", "absent does not exist"),
        ("run owner/absent -p Hi", "owner/absent .*check the network"),
        ("run empty.txt -p Hi", "empty.txt is empty"),
        ("run . -p Hi", "no config.json"),
        ("run {} Hi -p there", "unexpected argument 'Hi'"),
        ("run {} -m other -p Hi", "two models"),
        ("run {} Hi --raw --no-think", "--no-think needs the chat template"),
        ("run {} Hi --json-schema long.txt", "long.txt is not JSON"),
        ("run {} Hi --json-schema absent.json", "absent.json: No such file"),
        ("run {} Hi -ctk q8_0", "-ctk .*use --kv-cache"),
        ("run {} Hi -ngl all-of-them", "-ngl takes a number"),
        ("run {} Hi -seed 1", "no flag -seed: use --seed"),
        ("run -hf owner/absent -p Hi", "owner/absent .*check the network"),
        ("run {}", "prompt is empty"),
        ("run {} -f empty.txt", "empty.txt is empty"),
        ("run {} -f absent.txt", "absent.txt: No such file"),
        ("run {} -f old.txt", "old.txt .*save it as UTF-8"),
        ("run {} -f long.txt --raw", "3000 tokens.* 2048"),
        ("run {} -p 0123456789 --raw -c 8", "10 tokens.* 8"),
        ("run {} -p Hi -c 4096", "context .*2048, not 4096"),
        ("run {} -p Hi --raw --system Rules", "--system"),
        ("run {} -p Hi --temp -1", "temperature"),
        ("run {} -p Hi -n many", "-n.*integer"),
        ("run {} -p Hi -t 0", "threads"),
        ("run {} -p Hi --sparsity 30%", "sparsity.*30%"),
        ("run {} -p Hi --stop=", "stop string"),
        ("run {} -p Hi --tmp 1", r"no flag --tmp: did you mean --temp\?$"),
        ("run {} -p Hi --top_k=1", r"no flag --top_k: did you mean --top-k\?$"),
        ("run {} -p Hi --ram 1G", r"did you mean --ram-budget\?$"),
        ("run {} -p Hi --nothink", r"did you mean --no-think\?$"),
        ("run {} -p Hi --format json", "no flag --format: see --help$"),
        ("run {} -p Hi --no-stream", "no flag --no-stream: see --help$"),
        ("run {} -p Hi -z", "no flag -z: see --help$"),
        ("--verison", r"did you mean --version\?$"),
        ("walk", "walk"),
        ("prepare", "name a model"),
        ("prepare . --weights q3", "q3"),
        ("prepare . --weights q8 --bits 5", "bits"),
        ("prepare . --text old.txt", "old.txt .*save it as UTF-8"),
        ("rm", "MODEL"),
        ("rm {}", "not in the cache"),
        ("rm \x1b[2J", "\ufffd.2J is not in the cache"),
    ],
    ids=ascii,
)
def test_a_mistake_gets_one_line(tiny_packed, command, cause, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    feed(monkeypatch, b"")
    for name, data in {"empty": b"", "old": "café".encode("cp1252"), "long": b"0" * 3000}.items():
        Path(f"{name}.txt").write_bytes(data)
    arguments = [word.format(tiny_packed) for word in command.split()]
    assert re.search(cause, call(capsys, *arguments).error())
    assert tiny_packed.exists()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "mamba", "architectures": ["MambaForCausalLM"]}, "mamba"),
        ({"hidden_act": "tanh"}, "tanh"),
    ],
)
def test_an_unsupported_model_is_refused_by_name(folder, changes, cause, home, capsys):
    edit_json(folder / "config.json", **changes)
    assert cause in call(capsys, "run", folder, "-p", "Hi").error()
    assert not list(home.rglob("*hotcold*"))


def test_help_and_version(capsys):
    listed = re.findall(r"^  (\w+) ", call(capsys).out.split("Commands:")[1], re.MULTILINE)
    assert {"run", "prepare", "bench", "eval", "list", "rm"} <= set(listed)
    for command in listed:
        assert call(capsys, command, "-h").out.startswith(f"Usage: hotcold {command}")
    assert call(capsys, "--version") == (0, f"hotcold {version('hotcold')}\n", "")


def test_prepare_list_and_rm(folder, home, capsys):
    assert call(capsys, "list")[:2] == (0, "") and call(capsys, "list", "--json").json() == []
    status, out, err = call(capsys, "prepare", folder)
    q4 = Path(out.removesuffix("\n"))
    assert status == 0 and "KL" in err and "(auto)" in err
    q8 = call(capsys, "prepare", folder, "--weights", "q8", "--json").json()
    assert (q8["source"], q8["recipe"]["weights"]) == (str(folder), "q8")
    assert set(q4.parent.iterdir()) == {q4, Path(q8["path"])}  # and no lock file

    assert call(capsys, "list", "--json").json()[1] == q8
    rows = [line.split() for line in call(capsys, "list").out.splitlines()[1:]]
    assert [(row[0], row[-1]) for row in rows] == [(n, str(folder)) for n in (q4.stem, q8["name"])]
    assert [row[3] for row in rows] == [f"{DEFAULT_BITS:g}", "8"]  # bits
    assert call(capsys, "run", q8["name"], "-p", "Hi").out == "H🙂!\n"
    assert call(capsys, "run", "Model-q8", "-p", "Hi").out == "H🙂!\n"
    for command in (["run", "mod", "Hi"], ["rm", "mod"]):
        assert f"could be {q4.stem} or {q8['name']}" in call(capsys, *command).error()

    assert "absent" in call(capsys, "rm", q4.stem, "absent").error() and q4.exists()
    assert call(capsys, "rm", "model-q8").status == 0
    assert list(q4.parent.iterdir()) == [q4]
    assert call(capsys, "rm", f"{folder}/").status == 0
    assert not list(q4.parent.iterdir()) and (folder / "model.safetensors").exists()


def test_a_damaged_file_can_be_listed_and_removed(home, capsys):
    (home / "models" / "folder.hotcold").mkdir(parents=True)
    if not WINDOWS:
        (home / "models" / "link.hotcold").symlink_to("nowhere")
    (home / "models" / "broken.hotcold").write_bytes(b"junk")
    assert re.fullmatch(r"name.*\nbroken .*damaged.*\n", call(capsys, "list").out)
    assert call(capsys, "rm", "broken").status == 0
    assert call(capsys, "list", "--json").json() == []


def test_calibration_files_are_read_however_they_were_saved(folder, tmp_path, capsys):
    one, two = tmp_path / "one.txt", tmp_path / "two.txt"
    text = (TRAINING_TEXT + " Café.\n") * 2
    one.write_text(text, "utf-8")
    assert "at least 512" in call(capsys, "prepare", folder, "--text", one).error()
    two.write_text(text.upper(), "utf-8")
    clean = call(capsys, "prepare", folder, "--text", one, two, "--json").json()
    one.write_text(text, "utf-16", newline="\r\n")
    assert call(capsys, "prepare", "--text", one, two, "-m", folder, "--json").json() == clean
    assert clean["recipe"]["text"]


def test_a_cached_hub_model_runs_with_no_network(folder, tmp_path, capsys, monkeypatch):
    repository, commit = tmp_path / "hub" / "models--owner--model", "c0ffee" * 6 + "c0de"
    shutil.copytree(folder, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(repository.parent))
    assert call(capsys, "run", "owner/model", "-p", "Hi")[:2] == (0, "H🙂!\n")

    # Once it is packed, neither the Hub nor the snapshot is needed.
    shutil.rmtree(repository)
    huggingface_hub.model_info.reset_mock()
    for spelling in ("owner/model", "hf.co/owner/model:latest", "owner/model@main"):
        assert call(capsys, "run", spelling, "-p", "Hi")[:2] == (0, "H🙂!\n")
    huggingface_hub.model_info.assert_not_called()
    assert call(capsys, "rm", "https://huggingface.co/owner/model/tree/main").status == 0
    assert "not fully cached" in call(capsys, "run", "owner/model", "-p", "Hi").error()
