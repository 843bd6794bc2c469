from types import SimpleNamespace

import numpy as np
import pytest
import torch

from hotcold.errors import ModelError
from hotcold.sources.predictors import PredictorRepository

CONFIG = SimpleNamespace(layers=11, width=8, ffn_units=24)  # by name, 10 would come before 2


def matrices(rank):
    first = torch.arange(rank * 8, dtype=torch.float16).reshape(rank, 8)
    return {"fc1.weight": first, "fc2.weight": torch.ones(24, rank)}


@pytest.fixture
def folder(tmp_path):
    for layer in range(CONFIG.layers):
        torch.save(matrices(layer + 1), tmp_path / f"model_{layer}.pt")
    return tmp_path


def test_predictors_come_in_order_of_their_numbers(folder):
    repository = PredictorRepository(folder, CONFIG)
    predictors = list(map(repository.predictor, range(CONFIG.layers)))
    assert [predictor.width for predictor in predictors] == list(range(1, 12))
    last = predictors[-1]
    assert np.array_equal(last.first.rows.decode().T, matrices(11)["fc1.weight"])
    assert (last.second.rows.length, last.relu, last.normed) == (24, True, False)
    assert (repository.name, set(last.thresholds)) == (str(folder.resolve()), {0})

    (folder / "config.json").write_text('{"sparse_threshold": -0.5}')
    changed = PredictorRepository(str(folder), CONFIG)
    assert set(changed.predictor(0).thresholds) == {-0.5}
    assert changed.revision != repository.revision


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (matrices(2) | {"fc2.weight": torch.ones(9, 2)}, r"\(9, 2\), but.*\(2, 8\) and \(24, 2\)"),
        (matrices(2) | {"fc1.bias": torch.ones(2)}, "holds 'fc1.bias'"),
        (matrices(2) | {"fc2.weight": torch.ones(24, 2) / 0}, "holds NaN"),
        ({"weight": torch.ones(2)}, "has no tensor 'fc1.weight'"),
        (torch.nn.Linear(2, 2), "refers to code"),
    ],
)
def test_a_predictor_that_does_not_fit(folder, contents, message):
    torch.save(contents, folder / "model_3.pt")
    with pytest.raises(ModelError, match=f"model_3.pt.*{message}"):
        PredictorRepository(folder, CONFIG).predictor(3)


def test_every_layer_needs_its_file(folder):
    (folder / "model_3.pt").rename(folder / "model_11.pt")
    with pytest.raises(ModelError, match="has no model_3.pt"):
        PredictorRepository(folder, CONFIG)
    (folder / "model_11.pt").unlink()
    with pytest.raises(ModelError, match="has 10 files named model_N.pt, but the model has 11"):
        PredictorRepository(folder, CONFIG)
