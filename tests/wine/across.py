"""The same models on both systems. Only `python -m tests.wine` starts these, on Linux."""

import json
import pickle
import re
import sys
from subprocess import run

import numpy as np
import pytest
from commands import spawn, user
from comparisons import kl
from servers import Client
from synthetic_layers import KINDS, synthetic

import hotcold
from benchmarks.common.checkpoints import on_disk
from tests.wine import wine
from tests.wine.wine import HOTCOLD, PYTHON, windows_path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "Où est Paris?\nAnswer in two sentences, and explain the word 模型."
GREEDY = ["--temp", "0", "-n", "64"]
SCORE = """
import sys, numpy, hotcold
from hotcold.offline.text.corpus import built_in
llm = hotcold.load(sys.argv[1], device="cpu")
tokens = sum(built_in("eval", llm.loaded.tokenizer)[:3], [])
numpy.savez(sys.argv[2], logits=llm.logits(tokens, 100))
"""
SCORE_SYNTHETIC = """
import pickle, sys, numpy
from hotcold.backends.cpu import CpuBackend
from hotcold.model.transformer import Chunk, Transformer
logits = {}
for kind, weights in pickle.load(open(sys.argv[1], "rb")).items():
    model = Transformer(CpuBackend(2), *weights)
    logits[kind] = model.step([Chunk(model.new_state(90), list(range(90)), 90, 90)])
numpy.savez(sys.argv[2], **logits)
"""


def on_both(program, given, folder):
    """What it saves on Linux, and under Wine."""
    here, there = folder / "linux.npz", folder / "windows.npz"
    run([sys.executable, "-c", program, given, here], check=True)
    wine.output(PYTHON, "-c", program, windows_path(given), windows_path(there))
    return np.load(here), np.load(there)


def test_synthetic_layers_of_each_kind_give_the_same_bits_on_both(tmp_path):
    (models := tmp_path / "models").write_bytes(pickle.dumps({k: synthetic(k) for k in KINDS}))
    ours, theirs = on_both(SCORE_SYNTHETIC, models, tmp_path)
    for kind in KINDS:
        np.testing.assert_array_equal(ours[kind], theirs[kind], err_msg=kind)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Of over 300 characters."""
    path = tmp_path_factory.mktemp("across").joinpath(*["My modèles 模型 " + "x" * 60] * 4)
    path.mkdir(parents=True)
    return path


@pytest.fixture(scope="module")
def files(folder):
    """By the system that prepared each. Windows downloads the model itself."""
    on_disk(MODEL)
    linux = hotcold.prepare(MODEL, folder / "linux.hotcold", quiet=True)
    home = {"HOTCOLD_HOME": windows_path(folder / "home")}
    printed = wine.output(HOTCOLD, "prepare", f"hf.co/{MODEL}:latest", variables=home)
    (windows,) = (folder / "home" / "models").iterdir()
    assert printed == f"{windows_path(windows)}\n"
    return {"linux": linux, "windows": windows}


@pytest.mark.parametrize("maker", ["linux", "windows"])
def test_a_packed_file_gives_the_same_text_and_logits_on_both(files, folder, maker, tmp_path):
    path, prompt = files[maker], folder / "prompt.txt"
    prompt.write_text(f"{QUESTION}\n", "utf-16", newline="\r\n")
    ours = spawn("run", path, "-p", QUESTION, *GREEDY).out
    theirs = wine.output(HOTCOLD, "run", windows_path(path), "-f", windows_path(prompt), *GREEDY)
    assert theirs == ours and len(ours.split()) > 10

    here, there = (saved["logits"] for saved in on_both(SCORE, path, tmp_path))
    divergence = kl(here, there).mean()
    print(f"KL {divergence:.2g} over {len(here)} tokens; {(here != there).sum()} logits differ")
    assert divergence < 1e-4


def test_windows_serves_the_openai_package_and_keeps_to_a_schema(files, tmp_path):
    options = "--port", 0, "--idle-unload", 600
    command = HOTCOLD, "serve", windows_path(files["windows"]), *options
    home = {"HOTCOLD_HOME": windows_path(tmp_path)}
    server = wine.start(*command, variables=home, encoding="utf-8")  # it ends with Wine's server
    log = ""
    while not (found := re.search(r"at http://127\.0\.0\.1:(\d+)\n", log)):
        log += (line := server.stderr.readline())
        assert line, log
    client, question = Client(int(found[1])), "What is the capital of France?"
    expected = hotcold.load(files["windows"]).chat([user(question)], 40, 0).text
    chunks = client.chat(question, temperature=0, max_tokens=40, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected

    city = {"city": {"enum": ["Lyon", "Paris", "Rome"]}}
    schema = {"type": "object", "properties": city, "required": ["city"]}
    wanted = {"name": "answer", "schema": schema | {"additionalProperties": False}}
    form = {"type": "json_schema", "json_schema": wanted}
    answer = client.chat(question, temperature=0, response_format=form).choices[0].message
    assert json.loads(answer.content) == {"city": "Paris"}
