"""Matches the tensors of a PEFT adapter with a model's weights, by its header and config."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from outsize.checkpoint.expert_adapters import Pair, StoredExperts, fused_shapes, layer_of
from outsize.checkpoint.multimodal import is_for_images
from outsize.checkpoint.naming import Naming
from outsize.checkpoint.safetensors_file import StoredTensor, read_header
from outsize.errors import ModelError
from outsize.memory.factors import PEFT_PREFIX, ExpertMatrices, expert_matrices, module_of
from outsize.memory.weight import Role, Weight
from outsize.options.training import MAX_RANK

_MATRIX = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
# PEFT saves these beside an adapter on the head. They are frozen, so the model has them too.
_FROZEN = re.compile(r"base_model\.model\..*lm_head\.base_layer\.weight")
_FUSED = re.compile(r"(.*\.experts)(\.base_layer)?")

_Tensors = Mapping[str, StoredTensor]  # A module's, by their letters.


class AdapterTensors(NamedTuple):
    """An adapter's, by the name of the weight as in `AdapterFactors`."""

    linear: Mapping[str, Pair]
    experts: Mapping[str, StoredExperts]


def match_tensors(
    path: Path, config: Mapping[str, Any], weights: Sequence[Weight], naming: Naming
) -> AdapterTensors:
    return _Matcher(path, config, weights, naming).match()


def unsupported(folder: Path, reason: str) -> ModelError:
    return ModelError(
        f"Cannot use the adapter in {folder}: {reason}. Save it as plain LoRA, or merge it into "
        "its model with PEFT."
    )


class _Matcher:
    def __init__(
        self, path: Path, config: Mapping[str, Any], weights: Sequence[Weight], naming: Naming
    ) -> None:
        self._folder, self._config, self._naming = path.parent, config, naming
        self._weights, self._modules = weights, self._read_modules(path)
        on_experts = any(".experts" in module for module in self._modules)
        self._matrices = list(expert_matrices(weights)) if on_experts else []
        roles = Role.PROJECTION, Role.HEAD, *[Role.EXPERT] * on_experts
        self._targets = {f"{module_of(w)}.weight": w for w in weights if w.role in roles}
        self._parameters = config.get("target_parameters") or []
        if not isinstance(self._parameters, list) or not all(
            str(name).endswith("_proj") for name in self._parameters
        ):
            raise unsupported(self._folder, "it sets target_parameters to more than experts")

    def match(self) -> AdapterTensors:
        pairs, fused = dict[str, Pair](), dict[str, StoredExperts]()
        for module, tensors in sorted(self._modules.items()):
            name = self._naming.module_name(f"{module}.weight")
            if found := _FUSED.fullmatch(module):
                stored = self._fused(module, found[1], layer_of(name), tensors)
                fused[stored.factors.matrices.first.name] = stored
            else:
                weight = self._target(module, name)
                pairs[weight.name] = self._linear(module, weight, tensors)
        experts = {}
        for matrices in self._matrices:
            name, separate = matrices.first.name, _take_separate(matrices, pairs)
            if separate and name in fused:
                raise unsupported(self._folder, f"it adapts {matrices.module} twice")
            if separate or name in fused:
                experts[name] = fused.get(name) or StoredExperts.of_separate(matrices, separate)
                self._check_rank(matrices.module, experts[name].factors.rank, True)
        if not pairs and not experts:
            raise unsupported(self._folder, "it holds no LoRA matrices")
        return AdapterTensors(pairs, experts)

    def _read_modules(self, path: Path) -> dict[str, dict[str, StoredTensor]]:
        modules: dict[str, dict[str, StoredTensor]] = {}
        for name, tensor in read_header(path).items():
            if is_for_images(name.removeprefix(PEFT_PREFIX)) or _FROZEN.fullmatch(name):
                continue
            if not (match := _MATRIX.fullmatch(name)):
                raise unsupported(self._folder, f"{name} is not a LoRA matrix of a linear layer")
            modules.setdefault(match[1], {})[match[2]] = tensor
        return modules

    def _target(self, module: str, name: str) -> Weight:
        if name in self._targets:
            return self._targets[name]
        if any(weight.name.startswith(name.removesuffix("weight")) for weight in self._weights):
            raise unsupported(self._folder, f"{module} is not a layer that takes an adapter")
        raise self._misfit(module)

    def _linear(self, module: str, weight: Weight, tensors: _Tensors) -> Pair:
        down, up, rank = self._pair(module, tensors)
        if (down.shape, up.shape) != ((rank, weight.shape[1]), (weight.shape[0], rank)):
            raise self._misfit(module)
        self._check_rank(module, rank, up.format is down.format)
        return Pair(down, up, self._scale(module, rank))

    def _fused(self, module: str, experts: str, layer: str, tensors: _Tensors) -> StoredExperts:
        """PEFT wraps a layer's `experts` once for each parameter, the downs' outermost."""
        down, up, ranks = self._pair(module, tensors)
        fitting = [
            each
            for each in self._matrices
            if layer_of(each.module) == layer
            and (down.shape, up.shape) == fused_shapes(each, ranks // len(each.kinds[0]))
        ]
        if f"{experts}.base_layer" in self._modules:
            fitting = [each for each in fitting if each.are_downs == (module == experts)]
        elif len(fitting) > 1:
            on_downs = any(str(name).endswith("down_proj") for name in self._parameters)
            fitting = [each for each in fitting if each.are_downs == on_downs]
        if not fitting:
            raise self._misfit(module)
        matrices = fitting[0]
        rank = ranks // len(matrices.kinds[0])
        self._check_rank(module, rank, up.format is down.format)
        scale = self._scale(f"{experts}.{matrices.module.rpartition('.')[2]}", rank)
        interleaved = self._naming.interleaves_experts
        return StoredExperts.of_fused(matrices, Pair(down, up, scale), interleaved)

    def _pair(self, module: str, tensors: _Tensors) -> tuple[StoredTensor, StoredTensor, int]:
        """A, B, and the rows of A."""
        down, up = tensors.get("A"), tensors.get("B")
        if not down or not up or not down.shape:
            raise self._misfit(module)
        return down, up, down.shape[0]

    def _check_rank(self, module: str, rank: int, has_one_type: bool) -> None:
        if not 0 < rank <= MAX_RANK or not has_one_type:
            raise unsupported(self._folder, f"{module} needs one type, and a rank up to {MAX_RANK}")

    def _scale(self, module: str, rank: int) -> float:
        try:
            patterns = (self._config.get("alpha_pattern") or {}).items()
            special = [alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", module)]
            alpha = float(special[0] if special else self._config.get("lora_alpha", 8))
        except (AttributeError, TypeError, ValueError, re.error) as error:
            raise unsupported(self._folder, "lora_alpha or alpha_pattern is not valid") from error
        return alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank)

    def _misfit(self, module: str) -> ModelError:
        return ModelError(
            f"The adapter in {self._folder} does not fit this model at {module}. Use it with the "
            "model that it was trained on."
        )


def _take_separate(matrices: ExpertMatrices, pairs: dict[str, Pair]) -> dict[tuple[int, int], Pair]:
    """Removes those of single experts' matrices from the `pairs`."""
    return {
        (kind, expert): pairs.pop(weight.name)
        for kind, weights in enumerate(matrices.kinds)
        for expert, weight in enumerate(weights)
        if weight.name in pairs
    }
