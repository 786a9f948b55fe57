"""What a config says of a checkpoint that was saved in FP8 or MXFP4."""

from collections.abc import Mapping
from typing import NamedTuple

from outsize.errors import ModelError
from outsize.formats.layouts import FP8, MXFP4, Format
from outsize.memory.weight import Role

CONFIG_KEY = "quantization_config"


class Quantisation(NamedTuple):
    format: Format
    block: tuple[int, int]  # The rows and columns that share a scale.

    def covers(self, role: Role) -> bool:
        """A forecast: each tensor's own type decides."""
        dense = role in (Role.PROJECTION, Role.LATENT) and self.format is FP8
        return dense or role is Role.EXPERT


def read_quantisation(config: Mapping[str, object]) -> Quantisation | None:
    if not (stated := config.get(CONFIG_KEY)):
        return None
    settings = stated if isinstance(stated, dict) else {}
    method = settings.get("quant_method") or "an unknown method"
    if method == "mxfp4":
        return Quantisation(MXFP4, (1, 32))
    if method == "fp8":
        match settings.get("weight_block_size"):
            case [int(rows), int(columns)] if min(rows, columns) > 0 == columns % FP8.block_columns:
                return Quantisation(FP8, (rows, columns))
        method = f"fp8 but not in blocks of {FP8.block_columns} columns"
    raise ModelError(
        f"This checkpoint is quantised with {method}, which is not supported. Use one in block "
        "FP8 or MXFP4, or the unquantised model with --weights q8 or q4 to make it smaller."
    )
