"""The files of `sentence-transformers`, which say how a model makes embeddings or scores."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from outsize.checkpoint.safetensors_file import FLOATS, TORCH_DTYPES, StoredTensor, read_header
from outsize.errors import ModelError
from outsize.system.files import read_json, read_text

MODULES_FILE, _MODEL_FILE = "modules.json", "config_sentence_transformers.json"
_TRANSFORMER_FILE = "sentence_bert_config.json"
FILES = (
    *(MODULES_FILE, _MODEL_FILE, _TRANSFORMER_FILE),
    *(f"[0-9]_{module}/config.json" for module in ("Pooling", "Dense", "LogitScore")),
    "[0-9]_Dense/model.safetensors",
)
# In the order in which they are joined, with the older flag for each.
MODES = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}
ACTIVATIONS = "Identity", "Sigmoid", "Tanh", "ReLU"
_FOLDER = re.compile(r"\d_\w+")


class Dense(NamedTuple):
    """A layer that follows pooling."""

    columns: np.ndarray  # The transpose of its weight.
    bias: np.ndarray | float
    activation: str


@dataclass(frozen=True)
class PoolingConfig:
    """What becomes of a text before the model, and of its rows after it."""

    modes: Sequence[str] = ()
    include_prompt: bool = True
    layers: Sequence[Dense | None] = ()  # None scales the vector to a length of 1.
    dimensions: int | None = None
    logit_tokens: Sequence[int] = ()  # A score is the first one's logit, less any second's.
    activation: str | None = None  # Of a score.
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str | None = None
    max_length: int | None = None
    lower_case: bool = False
    template_options: Mapping[str, Any] | None = None  # If texts go through the chat template.


def is_pooled(folder: Path) -> bool:
    return "Pooling" in dict(_modules(folder))


def read_pooling(folder: Path, config: Mapping[str, Any]) -> PoolingConfig:
    """`config` is the model's. What its files leave unsaid has the default."""
    own, transformer = (_optional(folder / name) for name in (_MODEL_FILE, _TRANSFORMER_FILE))
    prompts = own.get("prompts") or {}
    if not isinstance(prompts, dict) or not all(isinstance(x, str) for x in prompts.values()):
        raise _invalid(folder / _MODEL_FILE, "its prompts must be texts, by name")
    if (default := own.get("default_prompt_name")) not in (None, *prompts):
        raise _invalid(folder / _MODEL_FILE, "its default_prompt_name is not among its prompts")
    stated = _optional(folder / "tokenizer_config.json").get("model_max_length")
    template_options = None
    if "message" in (transformer.get("modality_config") or ()):
        template_options = (transformer.get("processing_kwargs") or {}).get("chat_template", {})
    activation = (
        own.get("activation_fn")
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
    )
    found = PoolingConfig(
        dimensions=_count(own.get("truncate_dim")),
        activation=activation and _activation(activation, folder),
        prompts=prompts,
        default_prompt=default,
        max_length=_count(transformer.get("max_seq_length")) or _count(stated),
        lower_case=bool(transformer.get("do_lower_case")),
        template_options=template_options,
    )
    for kind, path in _modules(folder):
        found = _with_module(found, kind, path)
    return found


def _modules(folder: Path) -> list[tuple[str, Path]]:
    """Each one's class, and its folder."""
    if not (path := folder / MODULES_FILE).is_file():
        return []
    try:
        rows = [(x["type"].rpartition(".")[2], x["path"]) for x in json.loads(read_text(path))]
        is_plain = all(not own or _FOLDER.fullmatch(own) for _, own in rows)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise _invalid(path, "it must list modules, each with a type and a path") from error
    if not is_plain:
        raise _invalid(path, "each path must be a folder beside it, like 1_Pooling")
    return [(kind, folder / own) for kind, own in rows]


def _with_module(found: PoolingConfig, kind: str, folder: Path) -> PoolingConfig:
    path = folder / "config.json"
    if kind == "Transformer":
        return found
    if kind == "Pooling" and not found.modes:
        own = read_json(path)
        flagged = [mode for mode, flag in MODES.items() if own.get(f"pooling_mode_{flag}")]
        modes = own.get("pooling_mode") or flagged or "mean"
        modes = modes if isinstance(modes, list) else [modes]
        if not all(mode in list(MODES) for mode in modes):
            raise _invalid(path, f"its pooling_mode must be among {', '.join(MODES)}")
        return replace(found, modes=modes, include_prompt=own.get("include_prompt", True))
    if kind in ("Dense", "Normalize") and found.modes:
        return replace(found, layers=[*found.layers, _dense(folder) if kind == "Dense" else None])
    if kind == "LogitScore":
        tokens = [read_json(path).get(f"{name}_token_id") for name in ("true", "false")]
        if type(tokens[0]) is not int or not isinstance(tokens[1], int | None):
            raise _invalid(path, "it must give true_token_id, and perhaps false_token_id")
        return replace(found, logit_tokens=[token for token in tokens if token is not None])
    raise ModelError(
        f"The model's {MODULES_FILE} has a {kind[:60]} module that is not supported. After the "
        "Transformer there may be Pooling, and then Dense and Normalize, or else LogitScore."
    )


def _dense(folder: Path) -> Dense:
    own, path = read_json(folder / "config.json"), folder / "model.safetensors"
    tensors = read_header(path)
    weight, bias = tensors.get("linear.weight"), tensors.get("linear.bias")
    if own.get("use_residual") or not weight or len(weight.shape) != 2:
        raise _invalid(path, "it must hold a plain linear layer")
    if bias and bias.shape != weight.shape[:1]:
        raise _invalid(path, "its bias does not fit its weight")
    activation = _activation(own.get("activation_function", "Tanh"), folder)
    return Dense(_floats(weight).T.copy(), _floats(bias) if bias else 0.0, activation)


def _floats(tensor: StoredTensor) -> np.ndarray:
    if tensor.dtype not in FLOATS:
        raise _invalid(tensor.path, f"{tensor.name} must be BF16, F16 or F32")
    values = torch.from_numpy(tensor.read()).view(TORCH_DTYPES[tensor.dtype])
    return values.float().numpy().reshape(tensor.shape)


def _activation(name: object, folder: Path) -> str:
    """Of a class's full name. Nothing is imported by it."""
    if (kind := str(name).rpartition(".")[2]) not in ACTIVATIONS:
        raise _invalid(folder, f"the activation {kind[:60]} is not among {', '.join(ACTIVATIONS)}")
    return kind


def _count(value: object) -> int | None:
    return value if type(value) is int and value > 0 else None


def _optional(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}


def _invalid(path: Path, problem: str) -> ModelError:
    return ModelError(f"Cannot use {path}: {problem}. Mend or fetch it again.")
