"""Which weights a new adapter changes, and the values that it starts with."""

import hashlib
import re
from collections.abc import Sequence

import numpy as np

from outsize.errors import InputError
from outsize.memory.factors import (
    AdapterFactors,
    ExpertBlock,
    ExpertFactors,
    ExpertMatrices,
    Factors,
    expert_matrices,
    module_of,
)
from outsize.memory.weight import Role, Weight
from outsize.models.model import Model
from outsize.options.training import TARGET_GROUPS

Target = Weight | ExpertMatrices

# Nemotron-H calls every kind of block a mixer.
_MLP = re.compile(r"\.mlp\.|\.mixer\.(up_proj|down_proj|shared_experts|fc\d_latent_proj)\.")
_ATTENTION = re.compile(r"\.(self_attn|linear_attn|mixer)\.")


def choose_factors(model: Model, rank: int, alpha: float, names: Sequence[str]) -> AdapterFactors:
    """For the groups and modules of those `names`. With none, for the usual ones."""
    chosen = _named(model, names) if names else _usual(model)
    return {
        _first(target).name: Factors.of(target, rank, alpha / rank)
        if isinstance(target, Weight)
        else ExpertFactors.of(target, rank, alpha / rank)
        for target in chosen
    }


def target_groups(model: Model) -> list[str]:
    """Those of TARGET_GROUPS that the model has."""
    found = set(map(_group, _targets(model)))
    return [group for group in TARGET_GROUPS if group in found]


def first_factor(weight: Weight, seed: int) -> np.ndarray:
    """As PEFT starts them: B is zero, and A is uniform within 1 / sqrt(its columns)."""
    values = np.zeros(weight.shape, np.float32)
    if isinstance(weight, ExpertBlock):
        down = _uniform(weight.name, (weight.rank, weight.columns), seed)
        values[: down.size] = down.ravel()
    elif ".lora_A." in weight.name:
        values[:] = _uniform(weight.name, weight.shape, seed)
    return values


def _uniform(name: str, shape: tuple[int, ...], seed: int) -> np.ndarray:
    number = int.from_bytes(hashlib.sha256(name.encode()).digest())
    # NumPy promises that raw bits stay the same, but not what its distributions make of them.
    bits = np.random.PCG64([seed, number]).random_raw(shape) >> np.uint64(40)
    return np.asarray((bits / 2**23 - 1) / shape[1] ** 0.5, np.float32)


def _projections(model: Model) -> list[Weight]:
    unreached = {weight.name for weight in model.frozen}
    return [
        weight
        for weight in model.weights
        if weight.role is Role.PROJECTION
        and weight.name not in unreached
        and ".mixer.out_proj." not in weight.name  # PEFT refuses Mamba's.
    ]


def _usual(model: Model) -> Sequence[Target]:
    return [each for each in _projections(model) if not (model.moe_layers and ".mlp." in each.name)]


def _targets(model: Model) -> list[Target]:
    """All that can take an adapter."""
    heads = (weight for weight in model.weights if weight.role is Role.HEAD)
    return [*_projections(model), *expert_matrices(model.weights), *heads]


def _named(model: Model, names: Sequence[str]) -> Sequence[Target]:
    targets, chosen, unused = _targets(model), [], dict.fromkeys(names)
    for target in targets:
        group, (module, *parts) = _group(target), _modules(target)
        whole = [name for name in names if name == group or _ends_in(module, name)]
        by_part = [[name for name in names if _ends_in(part, name)] for part in parts]
        if not whole and any(by_part) and not all(by_part):
            both = " and ".join(part.rpartition(".")[2] for part in parts)
            raise InputError(
                f"An expert's {both} share their adapter's A, as in PEFT. "
                "Name both in --lora-targets."
            )
        if matching := whole + [name for own in by_part for name in own]:
            chosen.append(target)
            unused = {name: None for name in unused if name not in matching}
    if unused:
        ends = {module.rpartition(".")[2] for target in targets for module in _modules(target)}
        raise InputError(
            f"--lora-targets has {next(iter(unused))[:80]!r}, which matches nothing that takes an "
            f"adapter in this model. Choose from {', '.join(target_groups(model) + sorted(ends))}."
        )
    return chosen


def _group(target: Target) -> str | None:
    if isinstance(target, ExpertMatrices):
        return "experts"
    if target.role is Role.HEAD:
        return "head"
    if _MLP.search(target.name):
        return "mlp"
    return "attention" if _ATTENTION.search(target.name) else None


def _modules(target: Target) -> list[str]:
    """Its name. Those of experts' matrices follow, like ...experts.gate_proj."""
    if isinstance(target, Weight):
        return [module_of(target)]
    layer = target.module.rpartition(".")[0]
    return [target.module, *(f"{layer}.{kind[0].name.split('.')[-2]}" for kind in target.kinds)]


def _ends_in(module: str, name: str) -> bool:
    """As PEFT matches a list of `target_modules`."""
    return f".{module}".endswith(f".{name}")


def _first(target: Target) -> Weight:
    return target if isinstance(target, Weight) else target.first
