"""/v1/embeddings of a real server, against sentence-transformers itself, on a tiny model."""

import json
import shutil

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from servers import LOG_LINE, ask_to_stop, process
from tiny_encoders import DIMENSIONS, LONGEST, save_encoder

from hotcold.server.encoder_child import Library

PATH = "/v1/embeddings"
EXTRA = 4  # tokens: two special ones, and the default prompt
TEXTS = ["cat", "Dog days", "中文 🙂", " ", "a\nb\x00", "data:image/x", "z" * (LONGEST - EXTRA)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_encoder(tmp_path_factory.mktemp("encoder") / "mini")


@pytest.fixture(scope="module")
def reference(folder):
    return SentenceTransformer(str(folder), device="cpu")


@pytest.fixture(scope="module")
def served(folder):
    with process(folder) as client:
        yield client
        ask_to_stop(client)
        for line in client.child.communicate()[1].splitlines():
            assert LOG_LINE.fullmatch(line) or " mini" in line  # nothing of the library's


def vectors(served, texts, **fields):
    answer = served.openai.embeddings.create(model="mini", input=texts, **fields)
    assert [entry.index for entry in answer.data] == list(range(len(answer.data)))
    return np.array([entry.embedding for entry in answer.data])


@pytest.mark.parametrize("fields", [{}, {"encoding_format": "float", "user": "me"}])
def test_vectors_are_the_librarys(served, reference, fields):
    expected = reference.encode(TEXTS)
    assert (expected @ expected.T - np.eye(len(TEXTS))).max() < 0.99  # so a mix-up would show
    np.testing.assert_allclose(vectors(served, TEXTS, **fields), expected, atol=1e-5)


def test_the_most_texts_keep_their_order(served, reference):
    picks = np.random.default_rng(0).integers(len(TEXTS), size=2048)
    found = vectors(served, [TEXTS[pick] for pick in picks])
    np.testing.assert_allclose(found, reference.encode(TEXTS)[picks], atol=1e-5)


def test_the_answer_has_openais_shape(served):
    answer = served.json(PATH, {"input": "cat", "dimensions": None})
    (entry,) = answer.pop("data")
    usage = {"prompt_tokens": 3 + EXTRA, "total_tokens": 3 + EXTRA}
    assert answer == {"object": "list", "model": "mini", "usage": usage}
    assert len(entry.pop("embedding")) == DIMENSIONS
    assert entry == {"object": "embedding", "index": 0}


def test_fewer_dimensions_are_cut_and_normalised_again(served, reference):
    expected = reference.encode(TEXTS, truncate_dim=5, normalize_embeddings=True)
    np.testing.assert_allclose(vectors(served, TEXTS, dimensions=5), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (
            {"input": ["a"] * 200 + ["z" * 21]},
            "input[200] has 25 tokens, and mini takes at most 24",
        ),
        ({"input": ["a", "b " * 500_000]}, "input[1] has 1000000 characters"),
        ({}, "input: Field required"),
        ({"input": ""}, "input[0] is empty"),
        ({"input": []}, "from 1 to 2048 texts, not 0"),
        ({"input": ["a"] * 2049}, "from 1 to 2048 texts, not 2049"),
        ({"input": 5}, "a string or a list of strings"),
        ({"input": ["a", None]}, "input[1] must be a string"),
        ({"input": ["a", [1, 2]]}, "input[1] must be a string"),
        ({"input": "\ud83d"}, "invalid JSON"),
        ({"input": [1, 2]}, "check_embedding_ctx_length=False"),
        ({"input": [[1] * 200] * 1000}, "check_embedding_ctx_length=False"),
        ({"input": "a", "dimensions": DIMENSIONS + 1}, "mini has 12 dimensions, not 13"),
        ({"input": "a", "dimensions": 0}, "dimensions: "),
        ({"input": "a", "encoding_format": "int8"}, "'float' or 'base64'"),
        ({"input": "a", "truncate_prompt_tokens": 5}, "not supported"),
    ],
)
def test_bad_input_is_a_400_that_names_the_cause(served, fields, message):
    status, found = served.refusal(PATH, fields)
    assert status == 400 and message in found


def test_a_text_that_quotes_token_ids_is_a_text(served):
    assert served.json(PATH, {"input": '"input": [1]'})["data"]


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_model_cannot_ask_for_its_pickles_code_to_run(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "pickled")
    (copy / "model.safetensors").unlink()
    torch.save({"weight": Touches(tmp_path / "ran")}, copy / "pytorch_model.bin")
    config = copy / "sentence_bert_config.json"
    asks = {"model_args": {"weights_only": False}}
    config.write_text(json.dumps(json.loads(config.read_text()) | asks))
    with pytest.raises(Exception, match="Weights only load failed"):
        Library(str(copy), torch.get_num_threads())
    assert not (tmp_path / "ran").exists()
