"""Upstream PowerInfer's predictors, and the files that it saves a layer at a time."""

import re
from collections.abc import Collection
from pathlib import Path

import numpy as np

from hotcold.config import ModelConfig
from hotcold.errors import ModelError
from hotcold.parts.common.weights import SETTINGS, Predictor, Site
from hotcold.sources import files, pickles, source
from hotcold.sources.address import hub_address
from hotcold.sources.hub import File, Folder, Repository
from hotcold.sources.settings import Settings

_MATRICES = ("fc1.weight", "fc2.weight")
_LARGEST = float(np.finfo(np.float32).max)


class PredictorRepository:
    """A folder or Hub id with a model_N.pt for each layer. Opening checks them all, but on the
    Hub only the first, since each is fetched when its layer is packed."""

    def __init__(self, location: str | Path, config: ModelConfig) -> None:
        self._config = config
        self._folder: Folder
        if address := hub_address(location):
            self._folder = repository = Repository(address.repo, address.revision)
            self.name, self.revision = address.name, repository.commit
            self._names = self._names_on_hub(repository)
        else:
            self._folder = source.existing(location)
            present = files.list_folder(self._folder)
            self.name = str(self._folder)
            self._names = layer_files(self.name, present, "model", config.layers)
            used = [*self._names, *present.intersection([files.CONFIG])]
            self.revision = source.fingerprint(self._folder, used)
        self._threshold = 0.0
        if files.CONFIG in files.list_folder(self._folder):
            settings = Settings.read(self._folder / files.CONFIG)
            self._threshold = threshold(settings, "sparse_threshold")
        for layer, name in enumerate(self._names):
            if layer == 0 or isinstance(self._folder / name, Path):
                self._matrices(layer)

    def predictor(self, layer: int) -> Predictor:
        """In `Plain` float32 rows."""
        path = self._folder / self._names[layer]
        first, second = (Site.unquantized(floats(m, path)) for m in self._matrices(layer))
        return upstream_predictor(first, second, self._threshold)

    def _names_on_hub(self, repository: Repository) -> list[str]:
        try:
            names = layer_files(repository.name, repository.present, "model", self._config.layers)
        except ModelError as error:
            raise repository.failure or error from None
        pickles.require_torch(repository.name)
        return names

    def _matrices(self, layer: int) -> list[np.ndarray]:
        file, config = pickles.PickleFile(self._folder / self._names[layer]), self._config
        first, second = map(file.array, _MATRICES)
        if others := sorted(set(file.names).difference(_MATRICES)):
            raise ModelError(f"{file.path} holds {others[0]!r}, which has no place in a predictor")
        hidden = len(first) if first.ndim == 2 and len(first) else "r"
        expected = (hidden, config.width), (config.ffn_units, hidden)
        if (first.shape, second.shape) != expected:
            raise ModelError(
                f"{file.path} has matrices of {first.shape} and {second.shape}, but a model of "
                f"width {config.width} with {config.ffn_units} neurons a layer needs "
                f"({hidden}, {config.width}) and ({config.ffn_units}, {hidden})"
            )
        return [first, second]


def upstream_predictor(first: Site, second: Site, threshold: float) -> Predictor:
    """It reads the residual before the FFN's norm, and has one threshold at every setting."""
    thresholds = np.full(len(SETTINGS), threshold, np.float32)
    return Predictor(first, second, relu=True, normed=False, thresholds=thresholds)


def threshold(settings: Settings, key: str) -> float:
    """Of either sign, and 0 if absent."""
    value = settings.values.get(key) or 0
    if type(value) not in (int, float) or not abs(value) <= _LARGEST:
        raise settings.unsupported(key, "a finite number")
    return float(value)


def layer_files(where: str, present: Collection[str], stem: str, layers: int) -> list[str]:
    """The files `stem`_N.pt in order of N, once there is found to be one for each layer."""
    matches = filter(None, (re.fullmatch(rf"{stem}_(\d+)\.pt", name) for name in present))
    found = sorted((int(match[1]), match[0]) for match in matches)
    if len(found) != layers:
        raise ModelError(
            f"{where} has {len(found)} files named {stem}_N.pt, but the model has {layers} layers"
        )
    if missing := set(range(layers)).difference(number for number, _ in found):
        raise ModelError(f"{where} has no {stem}_{min(missing)}.pt")
    return [name for _, name in found]


def floats(array: np.ndarray, path: File) -> np.ndarray:
    """A float32 copy of the numbers that `path` gave."""
    with np.errstate(over="ignore"):
        values = np.array(array.real, np.float32)
    if np.iscomplexobj(array) or not np.isfinite(values).all():
        raise ModelError(f"{path} holds NaN, infinity or complex numbers")
    return values
