"""What preparing one model involves, as far as its config and headers tell."""

from dataclasses import dataclass

from hotcold.config import ModelConfig
from hotcold.formats.manifest import Recipe


@dataclass(frozen=True, kw_only=True)
class Job:
    name: str
    config: ModelConfig
    recipe: Recipe
    threads: int
    usual_bits: float  # the default for this source, on a machine that has room for any
    kept_experts: bool = False  # whether they can stay in the format that they were published in
    by_neuron: bool = False  # whether FFNs are stored by neuron, with predictors
    imported: bool = False  # whether its rows are copied as they are, with no calibration
    # These are in bytes, and 0 where they are unknown.
    source_bytes: int = 0  # of the tensors that are read
    tokenizer_bytes: int = 0  # of the files that the packed file takes in
    download_bytes: int = 0  # of what is not on this machine
    held_bytes: int = 0  # the most of the download that lies on disk at one time
