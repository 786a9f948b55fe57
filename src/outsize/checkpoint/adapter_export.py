"""Writes an adapter as a PEFT folder. Its config, which makes it loadable, comes last."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from outsize.checkpoint import adapters
from outsize.checkpoint.expert_adapters import fused_module, fused_shapes, places_in_up
from outsize.checkpoint.export import Rows, write_tensors
from outsize.checkpoint.multimodal import has_text_half, loaded_name, whole_name
from outsize.checkpoint.namings import naming_of
from outsize.checkpoint.side_files import SideFiles, write_json
from outsize.checkpoint.source import Source
from outsize.formats.layouts import F32
from outsize.memory import weight as slabs
from outsize.memory.factors import (
    HEAD_MODULE,
    PEFT_PREFIX,
    AdapterFactors,
    ExpertFactors,
    Factors,
    module_of,
)
from outsize.memory.stack import Stack
from outsize.memory.weight import Role, Weight


def export_adapter(
    out: Path,
    source: Source,
    side_files: SideFiles | None,
    precision: str,
    weights: Sequence[Weight],
    factors: AdapterFactors,
    rows: Rows,
    dtype: torch.dtype,
    for_images: bool = False,
) -> None:
    """`weights` are the model's, and `rows` gives the values of the factors. An adapter
    `for_images` is for the whole of a multimodal model, even where its text half loads alone."""
    linear = [each for each in factors.values() if isinstance(each, Factors)]
    experts = [each for each in factors.values() if isinstance(each, ExpertFactors)]
    matrices, fused = [weight for each in linear for weight in each.weights], _fused(experts)
    interleaved = naming_of(source.config()).interleaves_experts

    def values(_: Sequence[Weight]) -> Iterator[np.ndarray]:
        yield from rows(matrices)
        for each in experts:
            yield from _fused_rows(each, rows, interleaved)

    whole, rename = source.whole_config(), whole_name if for_images else loaded_name
    tensors = {
        PEFT_PREFIX + rename(w.name.removeprefix(PEFT_PREFIX), whole): Stack(w.shape, [w])
        for w in matrices + fused
    }
    metadata = {adapters.BASE_PRECISION_KEY: precision}
    write_tensors(out / adapters.WEIGHTS_FILE, tensors, values, dtype, metadata)
    if side_files:
        side_files.write(out)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        **source.for_peft(),
        **_ranks_and_alphas([*linear, *experts]),
        "lora_dropout": 0.0,
        "bias": "none",
        **_targets(weights, linear, experts, has_text_half(whole)),
        "inference_mode": True,
    }
    write_json(out / adapters.CONFIG_FILE, config)


def _fused(experts: Sequence[ExpertFactors]) -> list[Weight]:
    """Their tensors. PEFT wraps a layer's experts once for each parameter, the downs' outermost."""
    wrappers = Counter(each.module.rpartition(".")[0] for each in experts)
    tensors = []
    for each in experts:
        module = fused_module(each.matrices).rpartition(".")[0]
        if wrappers[each.module.rpartition(".")[0]] == 2 and not each.matrices.are_downs:
            module += ".base_layer"
        for letter, shape in zip("AB", fused_shapes(each.matrices, each.rank), strict=True):
            name = f"{PEFT_PREFIX}{module}.lora_{letter}.weight"
            tensors.append(Weight(name, shape, Role.PROJECTION, F32, 0))
    return tensors


def _fused_rows(factors: ExpertFactors, rows: Rows, interleaved: bool) -> Iterator[np.ndarray]:
    """A, and then B. Each row of that has a part of every block, so it is gathered in slabs."""
    block, kinds = factors.weights[0], len(factors.matrices.kinds)
    for values in rows(factors.weights):
        yield block.split(values, kinds)[0]
    height, width = fused_shapes(factors.matrices, factors.rank)[1]
    step = max(1, slabs.SLAB_BYTES // (4 * width))
    for first in range(0, height, step):
        kind, row = places_in_up(factors, first, min(step, height - first), interleaved)
        part = np.empty((len(row), factors.rank, len(factors.weights)), np.float32)
        for expert, values in enumerate(rows(factors.weights)):
            part[..., expert] = block.split(values, kinds)[1][kind, :, row]
        yield part.reshape(len(row), width)


def _ranks_and_alphas(every: Sequence[Factors | ExpertFactors]) -> dict[str, Any]:
    """The commonest of each, and patterns for the modules that have others."""
    ranks = {_pattern(each): each.rank for each in every}
    alphas = {_pattern(each): _alpha(each) for each in every}
    config: dict[str, Any] = {}
    for key, patterns, own in ("r", "rank_pattern", ranks), ("lora_alpha", "alpha_pattern", alphas):
        config[key] = usual = Counter(own.values()).most_common(1)[0][0]
        if others := {pattern: value for pattern, value in own.items() if value != usual}:
            config[patterns] = others
    return config


def _alpha(factors: Factors | ExpertFactors) -> float:
    alpha = float(f"{factors.scale * factors.rank:.15g}")  # As it was before it was divided.
    return int(alpha) if alpha.is_integer() else alpha


def _pattern(factors: Factors | ExpertFactors) -> str:
    return re.escape(_peft_module(factors).removeprefix("model."))


def _peft_module(factors: Factors | ExpertFactors) -> str:
    return factors.module if isinstance(factors, Factors) else fused_module(factors.matrices)


def _targets(
    weights: Sequence[Weight],
    linear: Sequence[Factors],
    experts: Sequence[ExpertFactors],
    is_multimodal: bool,
) -> Mapping[str, Any]:
    """PEFT takes a bare `down_proj` to mean a mixture's experts too, so those count as modules."""
    modules = {re.sub(r"experts\.\d+", "experts", module_of(weight)) for weight in weights}
    names = _shortest_names([each.module for each in linear], modules)
    targets: dict[str, Any] = {"target_modules": names}
    if is_multimodal and names:  # The layers that read images have the same short names.
        within = "|".join(re.escape(name) for name in names if name != HEAD_MODULE)
        pattern = rf"model\.((language|text)_model\.)?(layers\..*\.)?({within})"
        targets["target_modules"] = pattern + f"|{HEAD_MODULE}" * (HEAD_MODULE in names)
    if experts:
        layers = {module.rpartition(".")[0] for module in modules if ".experts." in module}
        kinds = {each.module.rpartition(".")[2] for each in experts}
        if len(experts) == len(layers) * len(kinds):
            targets["target_parameters"] = [f"experts.{kind}" for kind in sorted(kinds)]
        else:
            targets["target_parameters"] = [_peft_module(x).removeprefix("model.") for x in experts]
    return targets


def _shortest_names(chosen: Collection[str], modules: Collection[str]) -> list[str]:
    """The ends of their names that match none of the other modules."""

    def ends(module: str) -> list[str]:
        words = module.split(".")
        return [".".join(words[first:]) for first in reversed(range(len(words)))]

    taken = {end for module in {*modules}.difference(chosen) for end in ends(module)}
    return sorted({next((x for x in ends(each) if x not in taken), each) for each in chosen})
