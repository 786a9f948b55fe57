"""What a config says of a checkpoint that was saved quantised."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from outsize.checkpoint.safetensors_file import StoredTensor
from outsize.errors import ModelError
from outsize.formats.layouts import FORMATS, Format, SafetensorsForm
from outsize.memory.stack import Stack
from outsize.memory.weight import Role
from outsize.system.files import read_json

CONFIG_KEY = "quantization_config"
# Other places where tools declare it, and the tool that writes each.
DECLARING_FILES = {
    "hf_quant_config.json": "ModelOpt",
    "quantize_config.json": "GPTQ",
    "quant_config.json": "AWQ",
    "quantization_config.json": "an unknown method",
}
_DECLARING_KEYS = {"compression_config": "compressed-tensors", "quantization": "MLX"}


class Quantisation(NamedTuple):
    """The format that a checkpoint's config declares for its matrices."""

    format: Format
    form: SafetensorsForm
    block: tuple[int, int]  # The rows and columns that share a scale.

    def covers(self, role: Role) -> bool:
        """A forecast: each tensor's own type decides."""
        dense = role in (Role.PROJECTION, Role.LATENT) and not self.form.experts_only
        return dense or role is Role.EXPERT

    def holds(self, tensor: StoredTensor, stack: Stack) -> bool:
        """Whether that tensor is of its codes."""
        suffix = self.form.codes_suffix
        suits = tensor.name.endswith(suffix) if suffix else len(stack.shape) == 2
        return suits and tensor.dtype == self.form.dtype and stack.parts[0].role is not Role.VECTOR


def with_quantisation(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The config, with what is declared elsewhere under its usual key."""
    if config.get(CONFIG_KEY):
        return config
    for key, tool in _DECLARING_KEYS.items():
        if config.get(key):
            return config | {CONFIG_KEY: {"quant_method": f"{tool} (says {key} in config.json)"}}
    for name, tool in DECLARING_FILES.items():
        stated = read_json(folder / name) if (folder / name).is_file() else {}
        method = stated.get("quant_method") or tool
        if isinstance(own := stated.get("quantization"), dict):
            # Without an algorithm, it speaks only of the KV cache.
            method = own.get("quant_algo") and f"{tool}'s {own['quant_algo']}"
        if stated and method:
            return config | {CONFIG_KEY: {"quant_method": f"{method} (says {name})"}}
    return config


def read_quantisation(config: Mapping[str, object]) -> Quantisation | None:
    if not (stated := config.get(CONFIG_KEY)):
        return None
    settings = stated if isinstance(stated, dict) else {}
    method = settings.get("quant_method") or "an unknown method"
    if isinstance(algorithm := settings.get("quant_algo"), str):
        method = f"ModelOpt's {algorithm}"
    for format in FORMATS.values():
        if (form := format.safetensors) and form.method == method:
            width = format.group_columns
            match settings.get(form.block_key) if form.block_key else [1, width]:
                case [int(rows), int(columns)] if min(rows, columns) > 0 == columns % width:
                    return Quantisation(format, form, (rows, columns))
            method = f"{method} but not in blocks of {width} columns"
    raise ModelError(
        f"This checkpoint is quantised with {method}, which is not supported. Use one in block "
        "FP8 or MXFP4, or the unquantised model with --weights q8 or q4 to make it smaller."
    )
