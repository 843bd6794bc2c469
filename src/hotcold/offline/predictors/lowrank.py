"""Predictors in closed form: the gate's best approximation of low rank, on its real inputs."""

import numpy as np
from scipy.linalg import cholesky, eigh

from hotcold.offline.predictors.problem import Fitted, Problem, spread


class LowRank:
    """One decomposition, from which a predictor of any width up to `most_width` is cut."""

    def __init__(self, problem: Problem, most_width: int) -> None:
        config = problem.config
        neurons = config.ffn_width
        self._mean, root = _moments(problem.train)
        gate = np.asarray(problem.weight[:neurons], np.float32)
        self._centres = gate @ self._mean + problem.bias[:neurons] - config.relu_threshold
        white = gate @ root
        self._variances = np.einsum("nc,nc->n", white, white) + np.float32(1e-12)
        scales = self._variances[:, None] ** -0.5
        scaled = white * scales
        span = (config.width - most_width, config.width - 1)
        axes = eigh(scaled.T @ scaled, subset_by_index=span)[1][:, ::-1]
        self._loadings = white @ axes
        mix = self._loadings * scales
        mix /= np.maximum(np.einsum("nr,nr->r", mix, mix), 1e-6)
        self._first = (mix * scales).T @ gate
        self.resting = np.zeros(neurons, np.float32)
        if not config.rectified:
            self.resting = problem.values(spread(problem.train, 2048)).mean(axis=0)

    def cut(self, width: int) -> Fitted:
        first, loadings = self._first[:width], self._loadings[:, :width]
        left = self._variances - np.einsum("nr,nr->n", loadings, loadings)
        deviations = np.sqrt(np.maximum(left, 0) + 0.01 * self._variances)
        second, bias = loadings / deviations[:, None], self._centres / deviations
        bias = np.clip(bias, -1e3, 1e3).astype(np.float32)
        return Fitted(first, -first @ self._mean, second, bias, False, self.resting)


def _moments(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean, and a root of the covariance, shrunk the more the fewer tokens there are."""
    tokens, width = x.shape
    mean = x.mean(axis=0, dtype=np.float64).astype(np.float32)
    covariance = np.zeros((width, width), np.float32)
    for first in range(0, tokens, 4096):
        part = x[first : first + 4096] - mean
        covariance += part.T @ part
    variances = np.diag(covariance) + 1e-4 * np.trace(covariance) / width + 1e-12
    shrink = max(0.01, width / (width + tokens))
    covariance *= (1 - shrink) / tokens
    covariance[np.diag_indices(width)] += shrink / tokens * variances
    return mean, cholesky(covariance, lower=True, overwrite_a=True)
