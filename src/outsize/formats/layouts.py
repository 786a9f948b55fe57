"""The formats that a weight can be stored in, and their sizes."""

from dataclasses import dataclass

from outsize._native import GROUP_COLUMNS, PANEL_ROWS
from outsize.system.sizes import ceil_div


@dataclass(frozen=True)
class Format:
    name: str
    code: int  # `Format` in csrc/kernels/kernels.h.
    block_columns: int
    block_bytes: int  # For one panel of 16 rows.
    quantised: bool = False  # Whether it is multiplied by int8 activations, rather than fp32.

    @property
    def arithmetic(self) -> int:
        """`Arithmetic` in csrc/kernels/kernels.h."""
        return self.quantised + (self.quantised and self is not Q8)

    @property
    def value_bytes(self) -> int:
        """The size of one value of a float format."""
        return self.block_bytes // (self.block_columns * PANEL_ROWS)

    def matrix_bytes(self, rows: int, columns: int) -> int:
        return ceil_div(rows, PANEL_ROWS) * ceil_div(columns, self.block_columns) * self.block_bytes

    def prepared_bytes(self, tokens: int, columns: int) -> int:
        """The room that activations take once arranged for matmul with this format."""
        return tokens * ceil_div(columns, GROUP_COLUMNS) * (44 if self.quantised else 128)


F32 = Format("f32", 0, 32, 2048)
F16 = Format("f16", 1, 32, 1024)
BF16 = Format("bf16", 2, 32, 1024)
Q8 = Format("q8", 3, 64, 1088, quantised=True)
Q4 = Format("q4", 4, 32, 320, quantised=True)  # Only read, in models of versions 1 and 2.
COMPRESSED = Format("compressed", 5, 64, 1456)  # Its true size depends on the values.
FP8 = Format("fp8", 6, 128, 2112)
MXFP4 = Format("mxfp4", 7, 64, 544)
Q4Z = Format("q4z", 8, 64, 576, quantised=True)
# GGUF's, which only a GGUF file gives.
Q4_0 = Format("q4_0", 9, 64, 576)
Q4_1 = Format("q4_1", 10, 64, 640)
Q5_0 = Format("q5_0", 11, 64, 704)
Q5_1 = Format("q5_1", 12, 64, 768)
Q8_0 = Format("q8_0", 13, 64, 1088)
Q4_K = Format("q4_k", 14, 256, 2304)
Q5_K = Format("q5_k", 15, 256, 2816)
Q6_K = Format("q6_k", 16, 256, 3360)

_OWN = F32, F16, BF16, Q8, Q4, COMPRESSED, FP8, MXFP4, Q4Z
FORMATS = {each.name: each for each in (*_OWN, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q4_K, Q5_K, Q6_K)}
