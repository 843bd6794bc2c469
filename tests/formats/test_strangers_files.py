"""Packed files whose checksums are right, and whose contents are not."""

import json
from random import Random

import numpy as np
import pytest
from budgets import budget_for, count_only_the_model
from commands import call, user
from small_mixtures import EVERY_OPTION, small_mixture

import hotcold
from benchmarks.packed_fuzz import texts
from benchmarks.packed_fuzz.draft import Draft
from benchmarks.packed_fuzz.models import released
from benchmarks.packed_fuzz.mutations import case_bytes
from benchmarks.packed_fuzz.uses import Uses
from hotcold import store
from hotcold.chat import allowance, patterns
from hotcold.chat.parser import ReplyParser
from hotcold.chat.response_template import read_response_template
from hotcold.chat.template import ChatTemplate, RunawayTemplate
from hotcold.errors import InputError, ModelError, WeightsLost
from hotcold.formats.packed import PackedFile
from hotcold.system import in_use

NAMED = r"\A[^\n]*odd\.hotcold[^\n]*{}[^\n]*\Z"


def draft_of(name):
    return Draft.of(released()[name])


def saved(data):
    store.folder().mkdir(parents=True, exist_ok=True)
    path = store.folder() / "odd.hotcold"
    in_use.delete(path)  # garbage may still map it
    path.write_bytes(data if isinstance(data, bytes) else data.to_bytes())
    return path


def load(draft, **options):
    return hotcold.load(saved(draft), threads=1, device="cpu", quiet=True, **options)


def setting(*keys):
    """Of a place in the metadata, to the last."""

    def change(draft):
        *parents, key, value = keys
        place = draft.metadata
        for parent in parents:
            place = place[parent]
        place[key] = value

    return change


def replacing(name, change):
    return lambda draft: draft.tensors.update({name: change(draft.tensors[name])})


def bad_order_in_the_last_expert(draft):
    offset, _, _ = draft.metadata["experts"]["layers.1.experts"]["down"]["arrays"]["order"]
    draft.tensors["layers.1.experts"][-1, offset:].view(np.int32)[3] = -1


def entry_as_list(header):
    header["final_norm"] = list(header["final_norm"].values())


# A released file, what is done to it, and words of the error.
DAMAGE = [
    ("predictors", setting("manifest", "levels", 1, "kl", np.nan), "a KL must be"),
    ("predictors", setting("manifest", "levels", 1, "setting", "x"), "a share must be"),
    ("predictors", setting("manifest", "shares", [0.1]), "one share for each"),
    ("predictors", setting("manifest", "predictions", [None]), "number of predictions"),
    ("predictors", setting("manifest", "source", 5), "not a short text"),
    ("predictors", setting("manifest", "recipe", "bits", None), "bits cannot be"),
    ("predictors", setting("manifest", "sampling", {"top_k": 0.5}), "top_k must be"),
    ("predictors", setting("manifest", "auto", 0.99), "reach a sparsity"),
    ("predictors", setting("manifest", "config", "ffn_width", 2**40), "too small for the model"),
    ("predictors", setting("manifest", "config", "context", 2**40), "too many"),
    ("predictors", setting("manifest", "config", "borrowers", -(2**40)), "is negative"),
    ("predictors", setting("predictors", "layers.0.predictor", "relu", []), "neither true"),
    ("predictors", setting("rows", "embedding", 0, "q4_0_t"), "cannot have rows of the format"),
    ("predictors", setting("rows", "embedding", 1, 64.0), "cannot have the tensors"),
    ("predictors", replacing("layers.0.hot", lambda a: a + 2**30), "rising order"),
    ("predictors", replacing("layers.0.hot", np.float32), "values of int32"),
    ("predictors", replacing("layers.1.out.order", lambda a: a + 1), "order is out of range"),
    ("predictors", replacing("layers.1.out.thresholds", lambda a: a * np.nan), "holds NaN"),
    ("predictors", replacing("embedding.scales", np.int32), "cannot have the tensors"),
    ("predictors", replacing("final_norm", np.float64), "F64 tensor"),
    ("predictors", lambda d: setattr(d, "shifted", ("final_norm", 2)), "does not start on"),
    ("predictors", lambda d: setattr(d, "edit_header", entry_as_list), "list of tensors"),
    ("gpt-oss", setting("stacked", 7), "stacked tensors"),
    ("gpt-oss", replacing("layers.1.experts", lambda a: np.zeros((2**40, 0), "u1")), "number of"),
    ("gpt-oss", lambda d: setattr(d, "shifted", ("layers.1.experts", 64)), "whole pages"),
    ("gpt-oss", bad_order_in_the_last_expert, "order in layers.1.experts"),
]


@pytest.mark.parametrize(("name", "change", "cause"), DAMAGE, ids=[row[2] for row in DAMAGE])
def test_damage_is_named_by_validate_and_by_loading(name, change, cause):
    change(draft := draft_of(name))
    with pytest.raises(ModelError, match=NAMED.format(cause)):
        PackedFile(saved(draft)).validate()
    with pytest.raises(ModelError, match=NAMED.format(cause)):
        load(draft)


def test_every_released_file_is_valid():
    for data in released().values():
        packed = PackedFile(saved(data))
        packed.validate()
        assert packed.size == len(data)
        del packed  # or Windows would not let the next one take its place


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    path = tmp_path_factory.mktemp("mixture") / "m.hotcold"
    return small_mixture(EVERY_OPTION, "f16").save(path).read_bytes()


def test_an_expert_from_disk_is_checked_too(mixture, monkeypatch):
    count_only_the_model(monkeypatch)
    bad_order_in_the_last_expert(draft := Draft.of(mixture))
    budget = budget_for(saved(draft), 0, 64)
    with pytest.raises(WeightsLost, match=NAMED.format("out of range")):
        load(draft, context=64, ram_budget=budget).generate(range(0, 240, 4), 1)


def test_odd_advice_is_passed_over(capsys):
    draft = draft_of("gemma2")
    draft.manifest["config"]["end_tokens"] = [-5, 2**40]
    draft.manifest["source"] = "a\x1b[2Jb"
    draft.tensors["layers.0.counts"][3] = np.nan
    assert load(draft).loaded.ends == [2]
    for command in (["list"], ["inspect", saved(draft)]):
        assert "a\ufffd[2Jb" in call(capsys, *command).out


def test_counts_for_a_mixtures_dense_layer_are_passed_over(mixture, capsys):
    draft = Draft.of(mixture)
    draft.tensors["layers.0.counts"][:] = 5
    assert call(capsys, "plan", saved(draft), "--hardware", "pc-low").status == 0


def with_tokenizer(changes):
    draft = draft_of("gemma2")
    spec = json.loads(draft.text("tokenizer.json")) | changes
    draft.set_text("tokenizer.json", json.dumps(spec))
    return draft


@pytest.mark.parametrize("steps", texts.TOKENIZER_STEPS, ids=range(len(texts.TOKENIZER_STEPS)))
def test_a_tokenizer_that_swells_or_fails_late_is_named(steps):
    with pytest.raises(ModelError, match=NAMED.format("tokenizer.json is damaged")):
        model = load(with_tokenizer(steps))
        model.loaded.tokenizer.decode(model.tokenize("a banana"))
        model.loaded.grammars.compile({})


def test_escapes_do_not_hide_a_step_that_swells():
    draft = with_tokenizer(texts.TOKENIZER_STEPS[0])
    draft.set_text("tokenizer.json", draft.text("tokenizer.json").replace("zer", r"z\u0065r"))
    with pytest.raises(ModelError, match="thousands of times longer"):
        load(draft)


def test_a_model_must_have_a_token_to_write():
    draft = draft_of("gemma2")
    draft.set_text("suppressed_tokens.json", json.dumps({"ids": list(range(400))}))
    with pytest.raises(ModelError, match=NAMED.format("every token is suppressed")):
        load(draft)


def test_a_token_without_an_embedding_is_named():
    model = {"type": "WordLevel", "vocab": {"?": 9000}, "unk_token": "?"}
    with pytest.raises(InputError, match=NAMED.format("no embedding")):
        load(with_tokenizer({"model": model})).generate("a")


@pytest.mark.parametrize("source", texts.SWELLING_TEMPLATES)
def test_a_template_cannot_fill_the_memory(source):
    with pytest.raises(RunawayTemplate, match="too much text"):
        ChatTemplate(source, "a test", {}).render([user("Hi")], {})


@pytest.mark.parametrize("source", texts.ENDLESS_TEMPLATES)
def test_a_template_cannot_run_for_ever(source, monkeypatch):
    monkeypatch.setattr(allowance, "SECONDS", (0.05, 0))
    draft = draft_of("gemma2")
    draft.set_text("chat_template.jinja", source)
    with pytest.raises(ModelError, match=NAMED.format("runs for more than")):
        load(draft).chat([user("Hi")])


def test_a_long_conversation_is_allowed_more():
    source = "{% for m in messages %}{{ m.content | trim ~ '.' }}{% endfor %}"
    text = ChatTemplate(source, "a test", {}).render([user("a" * 2_000_000)] * 20, {})
    assert len(text) == 40_000_020


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [("(?P<body>a)", "without text"), ("(a|aa)+$", "too long"), ("(a{9999}){9999}", "too large")],
)
def test_a_response_template_cannot_run_for_ever(pattern, cause, monkeypatch):
    monkeypatch.setattr(patterns, "MODEL_SECONDS", 0.05)
    with pytest.raises(ModelError, match=cause):
        rules = read_response_template({"fields": {"content": {"open_pattern": pattern}}}).asides
        ReplyParser(rules, {}).push("a" * 200 + "b")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_some_of_the_fuzzers_cases_end_well():
    names = [f"0:{number}" for number in range(12)]
    passed = [Uses(saved(case_bytes(name)), Random(name)).try_all() for name in names]
    assert [] in passed and any("chat" in uses for uses in passed)
