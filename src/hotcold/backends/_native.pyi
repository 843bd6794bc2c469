from collections.abc import Sequence
from typing import TypeAlias

from numpy import ndarray

def instruction_sets() -> list[str]: ...

class MappingGuard:
    def __init__(self, mapping: ndarray) -> None: ...
    @property
    def faulted(self) -> bool: ...

class Rows:
    def __init__(
        self,
        format: str,
        length: int,
        data: ndarray,
        scales: ndarray,
        columns: ndarray,
        thin6: ndarray,
        thin5: ndarray,
        trellis5: ndarray,
        trellis4: ndarray,
        trellis3: ndarray,
        trellis2: ndarray,
        /,
    ) -> None: ...

class Site:
    def __init__(
        self, rows: Rows, order: ndarray, centre: ndarray, norms: ndarray, bias: ndarray, /
    ) -> None: ...

class Router:
    def __init__(
        self,
        rows: Rows,
        preference: ndarray | None,
        picks: int,
        scoring: str,
        renormalize: bool,
        scale: float,
        bias: ndarray | None = None,
        groups: int = 1,
        kept_groups: int = 1,
    ) -> None: ...

class Indexed:
    def __init__(
        self,
        heads: int,
        kv_heads: int,
        frequencies: ndarray,
        index_heads: int,
        pairs: int,
        group: int,
        groups: int,
        key_norm: ndarray,
        eps: float,
    ) -> None: ...

class Latent:
    def __init__(
        self,
        heads: int,
        rank: int,
        frequencies: ndarray,
        keys: ndarray,
        values: ndarray,
        eight_bits: bool,
    ) -> None: ...

class Experts:
    def __init__(
        self, count: int, width: int, neurons: int, gated: bool, activation: str, threshold: float
    ) -> None: ...

class Delta:
    def __init__(
        self,
        key_heads: int,
        convolution: ndarray,
        decay_bias: ndarray,
        decay_scale: ndarray,
        norm: ndarray,
        eps: float,
        sigmoid_gates: bool = False,
    ) -> None: ...
    @property
    def snapshot_floats(self) -> int: ...

class NGram:
    def __init__(
        self,
        streams: int,
        dilation: int,
        convolution: ndarray,
        key_norm: ndarray,
        query_norm: ndarray,
        convolution_norm: ndarray,
        eps: float,
    ) -> None: ...
    @property
    def snapshot_floats(self) -> int: ...

class Mamba:
    def __init__(
        self,
        groups: int,
        convolution: ndarray,
        convolution_bias: ndarray,
        step_bias: ndarray,
        decay_scale: ndarray,
        skip: ndarray,
        norm: ndarray,
        eps: float,
        least_step: float,
        most_step: float,
    ) -> None: ...
    @property
    def snapshot_floats(self) -> int: ...

# The number of an array, the width of the matrix in it, and the first column and their number.
_Columns: TypeAlias = tuple[int, int, int, int]
_Cutoff: TypeAlias = tuple[float, float, float]
# The snapshot before, each stop's tokens and snapshot, and any room for the inputs and rates.
_Recurrence: TypeAlias = tuple[
    ndarray | None, Sequence[tuple[int, ndarray]], tuple[ndarray, ndarray] | None
]

class Program:
    def project(
        self, site: Site, cutoff: _Cutoff, flagged: bool, x: _Columns, out: _Columns, add: bool, /
    ) -> None: ...
    def dot(
        self,
        rows: Rows,
        bias: ndarray | None,
        x: _Columns,
        selected: _Columns | None,
        out: _Columns,
    ) -> None: ...
    def attend(
        self,
        frequencies: ndarray,
        keys: int,
        window: int,
        cap: float,
        growth: tuple[float, int],
        sinks: ndarray | None,
        borrows: bool,
        qkv: _Columns,
        out: _Columns,
    ) -> None: ...
    def attend_indexed(
        self, kernel: Indexed, qkv: _Columns, index: _Columns, out: _Columns, /
    ) -> None: ...
    def attend_latent(
        self, kernel: Latent, queries: _Columns, latents: _Columns, out: _Columns, /
    ) -> None: ...
    def recur(
        self, mixer: Delta | Mamba | NGram, x: _Columns, rates: _Columns, out: _Columns, /
    ) -> None: ...
    def route(
        self, router: Router, x: _Columns, picked: _Columns, weights: _Columns, /
    ) -> None: ...
    def mix(
        self,
        experts: Experts,
        cutoffs: Sequence[_Cutoff],
        x: _Columns,
        picked: _Columns,
        weights: _Columns,
        out: _Columns,
        add: bool,
        /,
    ) -> None: ...
    def norm(
        self, weight: ndarray, bias: ndarray | None, eps: float, x: _Columns, out: _Columns
    ) -> None: ...
    def activate(
        self, activation: str, threshold: float, gate: _Columns, up: _Columns | None, out: _Columns
    ) -> None: ...
    def combine(
        self, kind: str, a: _Columns, b: _Columns | None, constant: float, out: _Columns
    ) -> None: ...
    def copy(self, x: _Columns, out: _Columns, /) -> None: ...
    def where(self, flags: _Columns, x: _Columns, other: ndarray, out: _Columns, /) -> None: ...
    def flag_sparse(self, out: _Columns, /) -> None: ...
    def count_firings(self, fired: _Columns, totals: ndarray) -> None: ...
    def count_picks(self, picked: _Columns, totals: ndarray) -> None: ...
    def count_ruled_out(self, neurons: _Columns, /) -> None: ...
    def mark(self) -> None: ...
    def narrow(self, x: _Columns, out: _Columns, /) -> None: ...
    def finish(self, logits: _Columns, cap: float, candidates: _Columns, /) -> None: ...

class Cpu:
    def __init__(self, threads: int, kernels: str, /) -> None: ...
    @property
    def weights_skipped(self) -> int: ...
    @property
    def bytes_read(self) -> int: ...
    def use(self, method: str, /) -> None: ...
    def axpy(self, rows: Rows, x: ndarray, out: ndarray) -> None: ...
    def matmul(self, rows: Rows, x: ndarray, out: ndarray) -> None: ...
    @property
    def multiplies_sources(self) -> bool: ...
    def multiply_source(
        self, matrix: ndarray, bias: ndarray | None, x: ndarray, out: ndarray
    ) -> None: ...
    def rotate(self, matrix: ndarray, which: ndarray, factors: ndarray, out: ndarray) -> None: ...
    def encode(self, bits: int, values: ndarray, rows: ndarray, scales: ndarray) -> None: ...
    def codes(self, bits: int, rows: ndarray, columns: int, out: ndarray) -> None: ...
    def dot(
        self,
        rows: Rows,
        x: ndarray,
        selected: ndarray | None,
        out: ndarray,
        bias: ndarray | None = None,
    ) -> None: ...
    def project(
        self,
        site: Site,
        x: ndarray,
        threshold: float,
        limit: float,
        sparse: ndarray,
        out: ndarray,
        add: bool,
        fine: float = 0,
    ) -> None: ...
    def attend(
        self,
        qkv: ndarray,
        frequencies: ndarray,
        cache: ndarray,
        start: int,
        out: ndarray,
        window: int = 0,
        cap: float = 0,
        growth: tuple[float, int] = (0, 1),
        sinks: ndarray | None = None,
        borrows: bool = False,
    ) -> None: ...
    def attend_indexed(
        self,
        kernel: Indexed,
        qkv: ndarray,
        index: ndarray,
        cache: ndarray,
        start: int,
        out: ndarray,
    ) -> None: ...
    def attend_latent(
        self,
        kernel: Latent,
        queries: ndarray,
        latents: ndarray,
        cache: ndarray,
        start: int,
        out: ndarray,
    ) -> None: ...
    def recur(
        self,
        mixer: Delta | Mamba | NGram,
        x: ndarray,
        rates: ndarray,
        before: ndarray | None,
        after: ndarray,
        out: ndarray,
    ) -> None: ...
    def norm(
        self, x: ndarray, weight: ndarray, bias: ndarray | None, eps: float, out: ndarray
    ) -> None: ...
    def activate(
        self, gate: ndarray, up: ndarray | None, activation: str, threshold: float, out: ndarray
    ) -> None: ...
    def route(self, router: Router, x: ndarray, experts: ndarray, weights: ndarray) -> None: ...
    def place(self, experts: Experts, number: int, sites: tuple[Site, Site] | None) -> None: ...
    def mix(
        self,
        experts: Experts,
        x: ndarray,
        picked: ndarray,
        weights: ndarray,
        cutoffs: Sequence[tuple[float, float, float]],
        sparse: ndarray,
        out: ndarray,
        add: bool,
    ) -> None: ...
    def look_up(self, rows: Rows, which: Sequence[int], out: ndarray) -> None: ...
    def run(
        self,
        program: Program,
        arrays: Sequence[ndarray],
        sparse: ndarray,
        spans: Sequence[tuple[int, int]],
        wanted: Sequence[int],
        caches: Sequence[ndarray],
        recurrences: Sequence[_Recurrence],
    ) -> list[tuple[int, int]]: ...
    def start_timing(self) -> None: ...
    def stop_timing(self) -> list[tuple[str, float, float]]: ...
    def read(self, x: ndarray) -> float: ...
