"""Models on the Hub, as people type or paste them."""

from pathlib import Path

import pytest

from hotcold.errors import ModelError
from hotcold.sources.address import HubAddress, hub_address

SITE, COMMIT = "https://huggingface.co", "c0ffee" + "0" * 34


@pytest.fixture(autouse=True)
def nothing_local(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("HF_ENDPOINT", raising=False)


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"),
        (" a/b\n", "a/b"),
        ("a/b@main", "a/b"),
        ("a/b@v2:Q4_0", "a/b@v2:Q4_0"),
        ("a/b@refs/pr/3", "a/b@refs/pr/3"),
        ("a/b:Q6_K/m.gguf", "a/b:Q6_K/m.gguf"),
        ("hf.co/a/b:Q4_K_M", "a/b:Q4_K_M"),
        ("hf.co/a/b:latest", "a/b"),
        ("hf://a/b", "a/b"),
        ("hf://models/a/b@v2/m.gguf", "a/b@v2:m.gguf"),
        ("HTTP://WWW.HuggingFace.co/A/b/", "A/b"),
        (f"{SITE}/a/b.git", "a/b"),
        (f"{SITE}/a/b?library=transformers#usage", "a/b"),
        (f"{SITE}/a/b?show_file_info=m-Q4_0.gguf", "a/b:m-Q4_0.gguf"),
        (f"{SITE}/a/b/tree/main?show_file_info=model.safetensors.index.json", "a/b"),
        (f"{SITE}/a/b/blob/main/m.gguf?show_file_info=m.gguf", "a/b:m.gguf"),
        (f"{SITE}/a/b/tree/main/Q4?show_file_info=Q4%2Fm.gguf", "a/b:Q4/m.gguf"),
        (f"{SITE}/a/b/resolve/refs/pr/1/m.gguf", "a/b@refs/pr/1:m.gguf"),
        ("hf://a/b@refs/pr/1/m.gguf", "a/b@refs/pr/1:m.gguf"),
        (f"{SITE}/a/b/discussions/4", "a/b"),
        (f"{SITE}/a/b/tree", "a/b"),
        (f"{SITE}/a/b/tree/main", "a/b"),
        (f"{SITE}/a/b/tree/refs%2Fpr%2F3", "a/b@refs/pr/3"),
        (f"{SITE}/a/b/tree/main/Q6_K", "a/b:Q6_K"),
        (f"{SITE}/a/b/commit/{COMMIT}", f"a/b@{COMMIT}"),
        (f"{SITE}/a/b/blob/main/config.json", "a/b"),
        (f"{SITE}/a/b/blob/v2/model-00001-of-00002.safetensors", "a/b@v2"),
        (f"{SITE}/a/b/blob/main/m.hotcold", "a/b:m.hotcold"),
        (f"{SITE}/a/b/resolve/main/Q6_K/m%201.gguf?download=true", "a/b:Q6_K/m 1.gguf"),
    ],
)
def test_each_spelling_has_one_name_which_reads_back(typed, name):
    address = hub_address(typed)
    assert address.name == name and hub_address(name) == address


def test_the_parts():
    assert hub_address("a/b@refs/pr/3:Q4_0") == HubAddress("a/b", "refs/pr/3", "Q4_0")


@pytest.mark.parametrize(
    "typed",
    [
        *["", "mine", "./a", "../a", "/a/b", "a/b/c", "~/a", "a/b c", "a/b--c", "a/b@../c", "é/b"],
        *["a/b.gguf", "a/b.hotcold", "a/config.json", r"C:\models\a", Path("a/b"), None],
    ],
    ids=ascii,
)
def test_a_path_is_no_address_even_if_it_is_mistyped(typed):
    assert hub_address(typed) is None


@pytest.mark.parametrize("name", ["models/mine", "hf.co/a/b"])
def test_what_exists_here_wins(name):
    assert hub_address(name)
    Path(name).mkdir(parents=True)
    assert hub_address(name) is None


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        (SITE, "needs an owner and a name"),
        (f"{SITE}/owner", "needs an owner and a name"),
        (f"{SITE}/datasets/a/b", "among the Hub's datasets"),
        ("hf://spaces/a/b", "among the Hub's spaces"),
        ("https://example.org/a/b", "not on the Hugging Face Hub"),
        (f"{SITE}.example.org/a/b", "not on the Hugging Face Hub"),
    ],
)
def test_a_link_to_anything_else_is_refused(typed, cause):
    with pytest.raises(ModelError, match=cause):
        hub_address(typed)


def test_a_link_to_the_users_mirror(monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", "https://example.org/hub/")
    assert hub_address("https://example.org/hub/a/b/tree/v2").name == "a/b@v2"
    assert hub_address(f"{SITE}/a/b").name == "a/b"
