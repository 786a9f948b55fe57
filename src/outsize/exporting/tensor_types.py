"""Which type each tensor gets, and rounding to it."""

import re
import shlex
from collections.abc import Sequence
from pathlib import Path

import gguf
import numpy as np

from outsize.checkpoint.gguf.file import TYPE_NUMBERS
from outsize.errors import InputError, ModelError
from outsize.exporting.layout import EMBEDDING, HEAD, Layout, Tensor
from outsize.formats.layouts import F16, F32, FORMATS, MXFP4, Q8_0, TQ1_0, TQ2_0, Format
from outsize.memory.weight import Role
from outsize.options.exporting import GGUF_TYPES

WRITABLE = [FORMATS[name.lower()] for name in GGUF_TYPES]
_ALSO_CALLED = {"FP32": "F32", "FP16": "F16", "MXFP4_MOE": "MXFP4"}
_OF_LLAMA_QUANTIZE = re.compile(
    r"Q[12]_0|Q2_K(_S)?|Q3_K(_[SML])?|Q[45]_K(_[SM])?|Q6_K|IQ1_[SM]|IQ[23]_(X{0,2}S|M)|IQ4_(NL|XS)"
)
_NEED_IMATRIX = "IQ1", "IQ2", "IQ3_XXS", "Q2_K_S"
# The matrices that llama.cpp's converter or its quantiser leaves in floats.
_NEVER_ROUNDED = re.compile(
    r"ffn_gate_inp|per_layer_model_proj|indexer\.([qk]_)?proj|attn_rel_bias|_conv_proj|\.loop_"
)
_NOR_IN_GLM5_NEXT = re.compile(r"hc_|indexer|ssm_([fg]_[ab]|beta)|attn_(kv_a_mqa|[kv]_b)")
_LARGEST_HALF = float(np.finfo(np.float16).max)


def parse_type(name: str, arguments: Sequence[str], out: Path) -> Format:
    """`arguments` are those of an `outsize export` that writes the whole model."""
    name = name.strip().upper()
    if (name := _ALSO_CALLED.get(name, name)) in GGUF_TYPES:
        return FORMATS[name.lower()]
    if not _OF_LLAMA_QUANTIZE.fullmatch(name):
        raise InputError(f"--type must be one of {', '.join(GGUF_TYPES)}, not {name[:40]!r}.")
    wide = str(out.with_stem(f"{out.stem}-F16"))  # BF16 would undo much of a short run.
    commands = [["outsize", "export", *arguments, "--out", wide, "--type", "F16"]]
    weighted = []
    if name.startswith(_NEED_IMATRIX):
        weighted = ["--imatrix", str(out.with_stem(f"{out.stem}-imatrix"))]
        commands += [["llama-imatrix", "-m", wide, "-f", "SAMPLE.txt", "-o", weighted[1]]]
    commands += [["llama-quantize", *weighted, wide, str(out), name]]
    lines = "".join(f"\n  {shlex.join(command)}" for command in commands)
    raise InputError(f"Only llama.cpp can round to {name}. Export in F16, and have it:{lines}")


def file_type(format: Format) -> int:
    """What `general.file_type` calls a file that is mostly in that format."""
    name = {F32: "ALL_F32", MXFP4: "MOSTLY_MXFP4_MOE"}.get(format, f"MOSTLY_{format.name.upper()}")
    return int(gguf.LlamaFileType[name])


def choose_formats(layout: Layout, wanted: Format | None, architecture: str) -> dict[str, Format]:
    """For each tensor that has to be made from its weights. The others are copied."""
    has_experts = any("_exps." in name for name in layout)
    head, formats = HEAD if HEAD in layout else EMBEDDING, {}
    for name, tensor in layout.items():
        unchanged = tensor.stored is not None and not tensor.adapted
        if not tensor.placements or _stays_in_floats(name, tensor, architecture):
            format = None if unchanged else F32
        elif wanted is None:
            format = None if unchanged else fitting(_own_format(tensor), tensor.shape)
        else:
            is_table = tensor.placements[0].weight.role in (Role.EMBEDDING, Role.HEAD, Role.TABLE)
            # llama-quantize spares the same ones, though with K-quants.
            spared = name == head or (is_table and wanted in (TQ1_0, TQ2_0, MXFP4))
            spared |= wanted is MXFP4 and has_experts and "_exps." not in name
            format = fitting(Q8_0 if spared and wanted.scales else wanted, tensor.shape)
            if unchanged and tensor.stored and tensor.stored.format is format:
                format = None
        if format:
            formats[name] = format
    return formats


def fitting(format: Format, shape: Sequence[int]) -> Format:
    """Rows that do not divide into blocks are in F16, as in llama.cpp."""
    return F16 if format.scales and shape[-1] % format.group_columns else format


def rounded(rows: np.ndarray, format: Format, name: str) -> np.ndarray:
    """The bytes of each row."""
    largest = float(np.maximum(rows.max(), -rows.min()))
    # Blocks have their scales in F16 too.
    limit = _LARGEST_HALF if format is F16 or format.scales else float(np.finfo(np.float32).max)
    if not largest <= limit:
        raise ModelError(
            f"{name} holds values that are not finite, or too large for {format.name.upper()}. "
            "Check the model, or use --type BF16."
        )
    data = gguf.quantize(rows, gguf.GGMLQuantizationType(TYPE_NUMBERS[format]))
    return np.ascontiguousarray(data).view(np.uint8).reshape(len(rows), -1)


def _stays_in_floats(name: str, tensor: Tensor, architecture: str) -> bool:
    if tensor.placements[0].weight.role is Role.VECTOR or _NEVER_ROUNDED.search(name):
        return True
    return architecture == "glm5-next" and bool(_NOR_IN_GLM5_NEXT.search(name))


def _own_format(tensor: Tensor) -> Format:
    """The weights' own, or else one that loses little.

    Rounding to the same blocks or to BF16 again would undo much of an adapter's small changes.
    """
    own = {FORMATS[each.weight.format.name] for each in tensor.placements}
    format = F32 if len(own) > 1 else own.pop()
    format = format.compresses or format
    if tensor.adapted and format is not F32:
        return F16 if format.bits >= 8 else Q8_0
    return format if format in WRITABLE else Q8_0
