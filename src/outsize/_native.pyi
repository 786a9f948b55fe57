from collections.abc import Sequence
from typing import TypeAlias

_Address: TypeAlias = int
# The format, the slabs and their rows, the rows in all, the bias, the result and its stride.
Ending: TypeAlias = tuple[_Address, _Address, float, Gating] | None
Target: TypeAlias = tuple[int, Sequence[_Address], int, int, _Address, _Address, int, Ending]

PANEL_ROWS: int
STATE_LAG: int
MAX_TAPS: int
MAX_DELTA_DIM: int
GROUP_COLUMNS: int
PAGE_TOKENS: int
SEGMENT_TOKENS: int
MAX_HEAD_DIM: int
BLOCKED_TOKENS: int
MOST_FUSED_WEIGHTS: int
HUGE_PAGE: int

def supported_isas() -> list[str]: ...
def largest(values: _Address, size: int, count: int, /) -> list[int]: ...
def rank(values: _Address, size: int, token: int, /) -> int: ...
def is_memory_backed(path: bytes, /) -> bool: ...
def compressed_room(rows: int, columns: int, /) -> int: ...
def is_well_formed(slab: _Address, size: int, rows: int, columns: int, /) -> bool: ...
def trim_heap() -> None: ...
def start_timeline(descriptor: int, limit: int, /) -> None: ...
def stop_timeline() -> list[str]: ...
def timeline_is_on() -> bool: ...
def add_span(name: str, start: int, size: float, /) -> None: ...

class Program:
    @property
    def whole(self) -> bool: ...

class SamplingRule:
    def __init__(
        self,
        *,
        biases: Sequence[tuple[int, float]],
        repetition_penalty: float,
        frequency_penalty: float,
        presence_penalty: float,
        temperature: float,
        min_p: float,
        top_k: int,
        top_p: float,
        seed: int,
    ) -> None: ...

class AdamRule:
    def __init__(
        self,
        *,
        clip: float,
        first_rate: float,
        second_rate: float,
        second_decay: float,
        second_correction: float,
        epsilon: float,
        weight_decay: float,
        step: float,
    ) -> None: ...

class Gating:
    def __init__(
        self, steepness: float, limit: float, /, cubic: float = 0, bare: bool = False
    ) -> None: ...
    @property
    def cubic(self) -> float: ...
    @property
    def bare(self) -> bool: ...
    @property
    def steepness(self) -> float: ...
    @property
    def limit(self) -> float: ...

class AttentionShape:
    def __init__(
        self,
        heads: int,
        kv_heads: int,
        key_dim: int,
        value_dim: int,
        cache_format: int,
        window: int,
        scale: float,
        /,
    ) -> None: ...

class Routing:
    def __init__(
        self,
        experts: int,
        top_k: int,
        normalise: bool,
        groups: int,
        top_groups: int,
        scale: float,
        /,
    ) -> None: ...
    @property
    def starts(self) -> list[int]: ...
    @property
    def places(self) -> list[int]: ...
    @property
    def sources(self) -> list[int]: ...
    def used(self) -> list[int]: ...

class ExpertMatrix:
    def __init__(
        self,
        format: int,
        rows: int,
        columns: int,
        slab_rows: int,
        offsets: Sequence[Sequence[int]],
        /,
    ) -> None: ...

class ExpertShape:
    def __init__(
        self, gate: ExpertMatrix, up: ExpertMatrix, down: ExpertMatrix, gating: Gating, /
    ) -> None: ...
    @property
    def row_floats(self) -> int: ...

class Cpu:
    def __init__(self, isa: str, threads: int, /) -> None: ...
    def prepare(
        self, format: int, x: _Address, tokens: int, columns: int, prepared: _Address, /
    ) -> None: ...
    def matmul(
        self, prepared: _Address, tokens: int, columns: int, targets: Sequence[Target], /
    ) -> None: ...
    def linear(self, x: _Address, tokens: int, columns: int, target: Target, /) -> None: ...
    def record(self, program: Program, inputs: Sequence[_Address], /) -> None: ...
    def stop_recording(self) -> None: ...
    def replay(self, program: Program, inputs: Sequence[_Address], /) -> float:
        """Gives the seconds that attention took."""
    def read_memory(self, data: _Address, size: int, streams: int, ahead: int, /) -> None: ...
    def convolve(
        self,
        x: _Address,
        columns: int,
        taps: _Address,
        width: int,
        states: Sequence[int],
        out: _Address,
        /,
    ) -> None: ...
    def delta_inputs(
        self, shape: Sequence[int], tokens: int, inputs: Sequence[_Address], out: _Address, /
    ) -> None: ...
    def delta_rule(
        self, shape: Sequence[int], records: _Address, states: Sequence[int], out: _Address, /
    ) -> None: ...
    def convolve_gradient(
        self,
        x: _Address,
        columns: int,
        taps: _Address,
        width: int,
        bounds: Sequence[int],
        starts: Sequence[int],
        gradient: _Address,
        out: _Address,
        to_taps: _Address,
        /,
    ) -> None: ...
    def delta_inputs_gradient(
        self,
        shape: Sequence[int],
        tokens: int,
        inputs: Sequence[_Address],
        gradient: _Address,
        outs: Sequence[_Address],
        /,
    ) -> None: ...
    def delta_rule_gradient(
        self,
        shape: Sequence[int],
        records: _Address,
        bounds: Sequence[int],
        starts: Sequence[int],
        gradient: _Address,
        out: _Address,
        /,
    ) -> None: ...
    def spin(self, arithmetic: int, rounds: int, /) -> float: ...
    def take_widest(self) -> int: ...
    def fingerprints(self) -> dict[str, int]: ...
    def add_low_rank(
        self,
        updates: Sequence[tuple[int, int, int, int, _Address, _Address, float]],
        x: _Address,
        columns: int,
        out: _Address,
        rows: int,
        /,
    ) -> None: ...
    def pack(
        self,
        source_format: int,
        format: int,
        source: _Address,
        rows: int,
        columns: int,
        packed: _Address,
        /,
    ) -> bool: ...
    def unpack_row(
        self, format: int, slab: _Address, row: int, columns: int, out: _Address, /
    ) -> None: ...
    def compress(self, plain: _Address, rows: int, columns: int, out: _Address, /) -> int: ...
    def attention(
        self,
        shape: AttentionShape,
        sinks: _Address,
        tokens: int,
        rows: Sequence[_Address],
        page_table: _Address,
        cache: _Address,
        page_stride: int,
        start: int,
        until: int,
        /,
    ) -> None:
        """`rows` are q, k, v, the result, its softmax, the positions and the table starts."""
    def multiply_heads(
        self,
        result: int,
        format: int,
        slab: _Address,
        panel_bytes: int,
        first_row: int,
        rows: int,
        heads: int,
        head_rows: int,
        columns: int,
        tokens: int,
        narrow: _Address,
        wide: _Address,
        fresh: bool,
        /,
    ) -> None: ...
    def copy_columns(
        self,
        destination: _Address,
        destination_stride: int,
        source: _Address,
        source_stride: int,
        rows: int,
        columns: int,
        /,
    ) -> None: ...
    def rope_table(
        self,
        positions: _Address,
        tokens: int,
        frequencies: Sequence[float],
        amplitude: float,
        table: _Address,
        /,
    ) -> None: ...
    def rope(
        self,
        x: _Address,
        table: _Address,
        tokens: int,
        heads: int,
        head_dim: int,
        direction: float,
        out: _Address,
        /,
    ) -> None: ...
    def rms_norm(
        self, x: _Address, gain: _Address, epsilon: float, rows: int, columns: int, out: _Address, /
    ) -> None: ...
    def swiglu(
        self, gating: Gating, gate: _Address, up: _Address, count: int, out: _Address, /
    ) -> None: ...
    def add_scaled(
        self, x: _Address, y: _Address, factor: float, count: int, out: _Address, /
    ) -> None: ...
    def log_softmax(self, x: _Address, rows: int, columns: int, out: _Address, /) -> None: ...
    def linear_input_gradient(
        self,
        format: int,
        slab: _Address,
        rows: int,
        columns: int,
        tokens: int,
        gradient: _Address,
        gradient_stride: int,
        out: _Address,
        fresh: bool,
        /,
    ) -> None: ...
    def linear_weight_gradient(
        self,
        slab: _Address,
        rows: int,
        columns: int,
        tokens: int,
        gradient: _Address,
        gradient_stride: int,
        x: _Address,
        fresh: bool,
        /,
    ) -> None: ...
    def bias_gradient(
        self, gradient: _Address, rows: int, columns: int, sums: _Address, /
    ) -> None: ...
    def embedding_gradient(
        self,
        gradient: _Address,
        tokens: Sequence[int],
        rows: Sequence[int],
        columns: int,
        slab: _Address,
        /,
    ) -> None: ...
    def rms_norm_gradient(
        self,
        x: _Address,
        gain: _Address,
        epsilon: float,
        rows: int,
        columns: int,
        gradient: _Address,
        inverses: _Address,
        x_gradient: _Address,
        gain_gradient: _Address,
        /,
    ) -> None: ...
    def swiglu_gradient(
        self,
        gating: Gating,
        gate: _Address,
        up: _Address,
        gradient: _Address,
        count: int,
        gate_gradient: _Address,
        up_gradient: _Address,
        /,
    ) -> None: ...
    def attention_gradient(
        self,
        shape: AttentionShape,
        buffers: Sequence[_Address],
        bounds: Sequence[int],
        starts: Sequence[int],
        sinks: _Address,
        sink_gradient: _Address,
        /,
    ) -> None:
        """`buffers` are q, k, v, the result, its softmax and gradient, then room for three more."""
    def loss_gradient(
        self, logprobs: _Address, labels: Sequence[int], weights: Sequence[float], columns: int, /
    ) -> None: ...
    def adamw(
        self,
        rule: AdamRule,
        centre: float,
        weights: _Address,
        gradients: _Address,
        first: _Address,
        second: _Address,
        count: int,
        /,
    ) -> None: ...
    def sum_squares(self, x: _Address, count: int, /) -> float: ...
    def copy(self, destination: _Address, source: _Address, size: int, /) -> None:
        """A `source` of 0 gives zeros."""
    def copy_rows(
        self,
        destination: _Address,
        to: Sequence[int],
        source: _Address,
        rows: Sequence[int],
        columns: int,
        /,
    ) -> None: ...
    def unpack(
        self, format: int, slab: _Address, first_row: int, rows: int, columns: int, out: _Address, /
    ) -> None: ...
    def route(
        self,
        routing: Routing,
        logits: _Address,
        offsets: _Address,
        tokens: int,
        weights: _Address,
        /,
    ) -> None: ...
    def run_experts(
        self,
        shape: ExpertShape,
        routing: Routing,
        wave: Sequence[tuple[int, _Address]],
        biases: Sequence[_Address],
        x: _Address,
        scratch: _Address,
        out: _Address,
        /,
    ) -> None: ...
    def dispatch(self, routing: Routing, x: _Address, columns: int, out: _Address, /) -> None: ...
    def combine(
        self, routing: Routing, grouped: _Address, weights: _Address, columns: int, out: _Address, /
    ) -> None: ...
    def combine_gradient(
        self,
        routing: Routing,
        grouped: _Address,
        weights: _Address,
        columns: int,
        gradient: _Address,
        to_grouped: _Address,
        to_weights: _Address,
        /,
    ) -> None: ...
    def route_gradient(
        self,
        routing: Routing,
        logits: _Address,
        weights: _Address,
        gradient: _Address,
        out: _Address,
        /,
    ) -> None: ...
    def sample(
        self,
        logits: _Address,
        count: int,
        rule: SamplingRule,
        choice: int,
        position: int,
        history: Sequence[int],
        prompt_length: int,
        /,
    ) -> int: ...

class Mapping:
    def __init__(self, size: int, /) -> None: ...
    @property
    def address(self) -> _Address: ...
    def discard(self, offset: int, size: int, /) -> None: ...
    def interleave(self, nodes: Sequence[int], /) -> bool: ...

class UncachedFile:
    def __init__(self, path: bytes, try_direct: bool, /) -> None: ...
    @property
    def direct(self) -> bool: ...

class Reader:
    def __init__(self, file: UncachedFile, request_bytes: int, depth: int, /) -> None: ...
    def read(self, destination: _Address, size: int, offset: int, /) -> None: ...
