"""A step's tokens as the layers on a GPU see them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from hotcold.parts.common.batch import Batch
from hotcold.rows.base import Rows


@dataclass(frozen=True, kw_only=True)
class GpuBatch(Batch):
    """A recorded step keeps its batch. So the arrays are views of buffers that each step refills,
    and the other fields are part of the step's shape."""

    host_sparse: np.ndarray  # `sparse`, for the CPU's share of an FFN
    live: Callable[[], int]  # how many of the tokens are real; the others pad the step
    any_sparse: bool
    streaming: bool  # whether cold weights come to the GPU, as they do for a long prompt
    looked_up: Mapping[Rows, Tensor]  # each token's row of the layers' own embeddings

    def rows_of(self, table: Rows) -> Tensor:
        return self.looked_up[table]
