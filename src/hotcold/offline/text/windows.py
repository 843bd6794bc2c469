"""The windows of tokens that one `prepare` works on."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hotcold.offline.text.corpus import Window


class Texts(NamedTuple):
    fit: Sequence[Window]
    check: Sequence[Window] = ()  # to measure on
    generated: Sequence[Window] = ()  # by the model itself: see `Calibration`

    def tokens(self) -> np.ndarray:
        """Each one that occurs, in rising order."""
        return np.unique(np.concatenate([window for text in self for window in text]))
