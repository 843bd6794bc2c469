"""The frontier's points: a file, and for ours a sparsity level."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from benchmarks.common.ledger import Ledger
from hotcold.formats.packed import PackedFile

OURS, THEIRS = "hotcold", "llama.cpp"
KINDS = "IQ2_M", "IQ3_XXS", "Q3_K_M", "Q4_0", "IQ4_XS", "Q4_K_M", "Q8_0"
MATRIX = "+imatrix"
# The first two need an importance matrix, and Q8_0 ignores it.
BASELINES = [*KINDS[2:], *(kind + MATRIX for kind in KINDS if kind != "Q8_0")]
ANCHORS = "Q4_0", "Q4_K_M" + MATRIX  # every point is compared with these


@dataclass(frozen=True)
class Point:
    name: str
    engine: str
    series: str  # a quantization type, or our bits
    path: Path
    identity: str  # of the file, and for theirs of llama.cpp too
    sparsity: float | None = None
    auto: bool = False

    @property
    def headline(self) -> bool:
        """Whether it is scored on every text."""
        return self.name in ANCHORS or self.sparsity == 0 or self.auto


def their_point(name: str, path: Path, ledger: Ledger) -> Point:
    identity = f"{ledger.checksum(path)} {version('llama-cpp-python')}"
    return Point(name, THEIRS, name.removesuffix(MATRIX), path, identity)


def our_points(path: Path, levels: Sequence[float], ledger: Ledger) -> list[Point]:
    packed = PackedFile(path, check=False)
    series, auto = f"{packed.manifest.recipe.bits:g} bits", packed.auto_sparsity
    if auto is None:
        raise SystemExit(f"{path} has no sparsity levels: `prepare --calibrate` adds them")
    checksum = ledger.checksum(path)
    return [
        Point(f"{series}, sparsity {level:g}", OURS, series, path, checksum, level, level == auto)
        for level in sorted({*map(float, levels), float(auto)})
    ]
