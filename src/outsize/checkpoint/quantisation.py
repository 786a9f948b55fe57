"""What a config says of a checkpoint that was saved quantised."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from outsize._native import GROUP_COLUMNS
from outsize.checkpoint.multimodal import text_name
from outsize.checkpoint.naming import Naming
from outsize.checkpoint.namings import naming_of
from outsize.checkpoint.schemes import WHOLE, Modules, Packing, Scheme
from outsize.errors import ModelError
from outsize.formats.layouts import Format
from outsize.memory.weight import Role
from outsize.system.files import read_json

CONFIG_KEY = "quantization_config"
OLDER_KEY = "compression_config"  # Of compressed-tensors.
_MODELOPT_FILE, _INKLING = "hf_quant_config.json", "inkling2_loop_text"
# Other places where tools declare it, and the method that each stands for.
DECLARING_FILES = {
    _MODELOPT_FILE: "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "quantization_config.json": None,
}
ACT_ORDER = "activation order (g_idx)"
_PLACE = "declared_in"
_EXPERT_NUMBER = re.compile(r"\.experts\.\d+\.")
FP8_TENSOR, _FP8_CHANNEL = Scheme("fp8", 8, (WHOLE, WHOLE)), Scheme("fp8", 8, (1, WHOLE))
_MXFP8 = Scheme("fp8", 8, (1, 32))
_NVFP4, _MXFP4 = Scheme("nvfp4", 4, (1, 16)), Scheme("mxfp4", 4, (1, 32))

_Settings = Mapping[str, Any]
_Rules = list[tuple[Modules, Scheme | None]]  # The first that includes a module decides.


class Quantisation:
    """The schemes that a checkpoint's config declares, and the modules that each is for."""

    def __init__(self, method: str, rules: _Rules, naming: Naming) -> None:
        self._method, self._rules, self._naming = method, rules, naming
        self.schemes = list(dict.fromkeys(scheme for _, scheme in rules if scheme))
        self._known: dict[str, Scheme | None] = {}

    @property
    def identity(self) -> tuple[object, ...]:
        """All that decides what the same tensors mean."""
        return self.schemes[0].block if self._method in ("fp8", "mxfp4") else (*self.schemes,)

    def aliases(self, name: str) -> tuple[str, ...]:
        """Other names that a tensor may have once it is quantised."""
        if self._method in ("awq", "gptq"):
            return (name.removesuffix("weight") + "qweight",)
        suffix = {"mxfp4": "_blocks", "compressed-tensors": "_packed"}.get(self._method)
        return (name + suffix,) if suffix else ()

    def scheme_of(self, name: str, role: Role) -> Scheme | None:
        """A forecast for a weight, as its own tensors decide. An expert counts as the first."""
        if role in (Role.VECTOR, Role.ROUTER):
            return None
        if role is Role.EXPERT:
            name = _EXPERT_NUMBER.sub(".experts.0.", name)
        if name not in self._known:
            module = name.rpartition(".")[0]
            is_table = role in (Role.EMBEDDING, Role.TABLE) or module.endswith("embed_tokens")
            kind = "Embedding" if is_table else "Linear"
            stored = text_name(self._naming.checkpoint_name(name)).rpartition(".")[0]
            found = (
                scheme
                for modules, scheme in self._rules
                if any(modules.include(each, kind) for each in {module, stored})
            )
            self._known[name] = next(found, None)
        return self._known[name]

    def forecast(self, name: str, role: Role, floats: Format) -> Format:
        """A weight's format, if the checkpoint's other tensors and its scales are `floats`."""
        if (scheme := self.scheme_of(name, role)) is None:
            return floats
        scales = torch.float16 if floats.dtype is torch.float16 else torch.bfloat16
        return scheme.format(scales) or floats


def with_quantisation(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The config, with what is declared elsewhere under its usual key."""
    own = config.get(CONFIG_KEY)
    if own and config.get("model_type") == _INKLING and (folder / _MODELOPT_FILE).is_file():
        groups = read_json(folder / _MODELOPT_FILE).get("model")  # Its config names one scheme.
        if isinstance(groups, dict):
            return config | {
                CONFIG_KEY: groups | {"quant_method": "inkling2", _PLACE: _MODELOPT_FILE}
            }
    if own and own != {"quant_method": "modelopt"}:
        return config
    for key, method in (OLDER_KEY, "compressed-tensors"), ("quantization", "MLX"):
        if stated := config.get(key):
            stated = stated if isinstance(stated, dict) else {}
            return config | {CONFIG_KEY: stated | {"quant_method": method, _PLACE: "config.json"}}
    for name, usual in DECLARING_FILES.items():
        stated = read_json(folder / name) if (folder / name).is_file() else {}
        if isinstance(inner := stated.get("quantization"), dict):
            stated = inner if inner.get("quant_algo") else {}  # Or it is only for the KV cache.
        if stated:
            return config | {CONFIG_KEY: {"quant_method": usual, _PLACE: name} | stated}
    return config


def read_quantisation(config: Mapping[str, object]) -> Quantisation | None:
    if not (stated := config.get(CONFIG_KEY)):
        return None
    settings = stated if isinstance(stated, dict) else {}
    method = str(settings.get("quant_method") or "an unknown method")
    if method.startswith("modelopt") or settings.get("quant_algo"):
        method = "modelopt"
    place = settings.get(_PLACE)
    try:
        if method not in _METHODS:
            raise _UnsupportedError(method)
        rules = _of_family(config, method, _METHODS[method](settings))
        quantisation = Quantisation(method, rules, naming_of(config))
    except _UnsupportedError as error:
        raise unsupported(f"{error} (says {place})" if place else str(error)) from None
    except (KeyError, TypeError, ValueError, AttributeError, re.error) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ModelError(
            f"Cannot read the {method} settings in {place or 'config.json'}: {cause}. "
            "Restore that file."
        ) from error
    return quantisation if quantisation.schemes else None


def unsupported(method: str, subject: str = "This checkpoint") -> ModelError:
    return ModelError(
        f"{subject} is quantised with {method}, which is not supported. Use another quantisation "
        "of the model, or the unquantised one with --weights q8 or q4 to make it smaller."
    )


class _UnsupportedError(Exception):
    """Names a method, or the variant of one."""


def _of_family(config: Mapping[str, object], method: str, rules: _Rules) -> _Rules:
    """With what the family's published checkpoints do, but their settings do not say."""
    family, experts = config.get("model_type"), Modules(["experts"])
    if (family, method) == ("deepseek_v4", "fp8"):
        floats = Modules(["compressor.wkv", "compressor.wgate", "weights_proj"])
        own: _Rules = [(experts, _MXFP4)] if config.get("expert_dtype") == "fp4" else []
        return [(floats, None), *own, *rules]
    if (family, method) == ("qwen4_exp_text", "fp8"):
        return [*rules, (Modules(["ngram_embedding"]), FP8_TENSOR)]
    if (family, method) == (_INKLING, "modelopt"):  # Only experts, and the last ones in MXFP8.
        return [*((experts, scheme) for _, scheme in rules if scheme), (Modules([]), _MXFP8)]
    return rules


def _block(method: str, rows: object, columns: object) -> tuple[int, int]:
    if type(rows) is type(columns) is int and min(rows, columns) > 0 == columns % GROUP_COLUMNS:
        return rows, columns
    raise _UnsupportedError(f"{method} in groups that are not a multiple of 32 columns")


def _everywhere(scheme: Scheme, settings: _Settings) -> _Rules:
    """`transformers` leaves the head alone."""
    left = settings.get("modules_to_not_convert") or settings.get("ignored_layers") or []
    return [(Modules(["lm_head", *left]), None), (Modules(["Linear"]), scheme)]


def _fp8(settings: _Settings) -> _Rules:
    if (block := settings.get("weight_block_size")) is None:
        return [*_everywhere(FP8_TENSOR, settings), (Modules([]), _FP8_CHANNEL)]
    rows, columns = block
    return _everywhere(Scheme("fp8", 8, _block("fp8", rows, columns)), settings)


def _words(method: str, packing: Packing, bits: object, group: object) -> Scheme:
    if bits not in ((4,) if packing == "awq" else (4, 8)):
        raise _UnsupportedError(f"{method} in {bits} bits")
    block = _block(method, 1, WHOLE if group == -1 else group)
    return Scheme("int", 4 if bits == 4 else 8, block, False, packing)


def _awq(settings: _Settings) -> _Rules:
    version = str(settings.get("version") or settings.get("format") or "gemm").lower()
    if version != "gemm" or settings.get("backend") == "llm-awq":
        raise _UnsupportedError(f"AWQ for {'llm-awq' if version == 'gemm' else version} kernels")
    if not settings.get("zero_point", True):
        raise _UnsupportedError("AWQ without zero points")
    bits = settings.get("bits", settings.get("w_bit", 4))
    group = settings.get("group_size", settings.get("q_group_size", 128))
    return _everywhere(_words("AWQ", "awq", bits, group), settings)


def _gptq(settings: _Settings) -> _Rules:
    stored = settings.get("checkpoint_format") or settings.get("format") or "gptq"
    if stored not in ("gptq", "gptq_v2") or settings.get("is_marlin_format"):
        raise _UnsupportedError(f"GPTQ for {'marlin' if stored == 'gptq' else stored} kernels")

    def scheme(own: _Settings) -> Scheme:
        group = own.get("group_size", 128)
        if own.get("desc_act") and group != -1 and not own.get("static_groups"):
            raise _UnsupportedError(f"GPTQ in {ACT_ORDER}")
        return _words("GPTQ", "gptq" if stored == "gptq" else "gptq_v2", own["bits"], group)

    rules: _Rules = []
    for key, changes in (settings.get("dynamic") or {}).items():
        modules = Modules(["re:" + key.removeprefix("-:").removeprefix("+:")])
        rules.append((modules, None if key.startswith("-:") else scheme({**settings, **changes})))
    listed = [
        name for names in settings.get("modules_in_block_to_quantize") or () for name in names
    ]
    head = (Modules(["lm_head"]), scheme(settings) if settings.get("lm_head") else None)
    return [*rules, head, (Modules(listed or ["Linear"]), scheme(settings))]


def _modelopt(settings: _Settings) -> _Rules:
    settings = settings.get("quantization") or settings

    def scheme(own: _Settings) -> Scheme:
        algorithm = own["quant_algo"]
        if algorithm not in _MODELOPT or (
            "NVFP4" in algorithm and own.get("group_size") not in (16, None)
        ):
            raise _UnsupportedError(f"ModelOpt's {algorithm}")
        return _MODELOPT[algorithm]

    rules: _Rules = [(Modules(settings.get("exclude_modules") or settings.get("ignore")), None)]
    if settings["quant_algo"] is None:  # Then only the KV cache is quantised.
        return rules
    if settings["quant_algo"] != "MIXED_PRECISION":
        return [*rules, (Modules(["Linear"]), scheme(settings))]
    layers: dict[Scheme, list[str]] = {}
    for name, own in settings["quantized_layers"].items():
        layers.setdefault(scheme(own), []).append(name)
    return [*rules, *((Modules(names), own) for own, names in layers.items())]


def _inkling(settings: _Settings) -> _Rules:
    schemes = {"nvfp4_nearest": _NVFP4, "mxfp8_nearest": _MXFP8, "cast": None}
    rules: _Rules = []
    for group in settings["parameter_groups"]:
        if (rounding := group["weight_transform"]) not in schemes:
            raise _UnsupportedError(f"Inkling's {rounding}")
        if scheme := schemes[rounding]:
            rules.append((Modules(name.rpartition(".")[0] for name in group["tensors"]), scheme))
    return rules


def _compressed_tensors(settings: _Settings) -> _Rules:
    if (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise _UnsupportedError("compressed-tensors' sparse storage")
    if settings.get("transform_config"):
        raise _UnsupportedError("compressed-tensors' transforms")
    by_name: _Rules = []
    by_class: _Rules = []
    for group in (settings.get("config_groups") or {}).values():
        stored = group.get("format") or settings.get("format")
        if group.get("weights") and stored != "dense":
            scheme = _config_group(group["weights"], stored)
            classes = {"Linear", "Embedding"}.intersection(group["targets"])
            by_name.append((Modules(set(group["targets"]) - classes), scheme))
            by_class.append((Modules(classes), scheme))
    return [(Modules(settings.get("ignore")), None), *by_name, *by_class]


def _config_group(weights: _Settings, stored: str | None) -> Scheme:
    method, size = "compressed-tensors", weights.get("group_size")
    kind, bits = weights.get("type", "int"), weights.get("num_bits", 8)
    symmetric = bool(weights.get("symmetric", True))
    if weights.get("actorder") in ("group", "dynamic", True):
        raise _UnsupportedError(f"{method} in {ACT_ORDER}")
    if str(stored).startswith("marlin"):
        raise _UnsupportedError(f"{method}' {stored}")
    if (kind, bits, symmetric) == ("float", 4, True) and size in (16, 32):
        return _NVFP4 if size == 16 else _MXFP4
    strategy = weights.get("strategy") or {None: "tensor", -1: "channel"}.get(size, "group")
    blocks = {"tensor": (WHOLE, WHOLE), "channel": (1, WHOLE), "group": (1, size)}
    if strategy not in (*blocks, "block"):
        raise _UnsupportedError(f"{method}' {kind}{bits} by {strategy}")
    rows, columns = blocks.get(strategy) or weights["block_structure"]
    block = _block(method, rows, columns)
    if (kind, bits, symmetric) == ("float", 8, True):
        return Scheme("fp8", 8, block)
    if kind == "int" and stored in ("int-quantized", "naive-quantized"):
        return Scheme("int", 8, block, symmetric)  # However few of its bits a byte uses.
    if kind == "int" and bits in (4, 8):
        return Scheme("int", bits, block, symmetric, "rows")
    raise _UnsupportedError(f"{method}' {'' if symmetric else 'asymmetric '}{kind}{bits}")


_MODELOPT = {
    "FP8": FP8_TENSOR,
    "FP8_PER_CHANNEL_PER_TOKEN": _FP8_CHANNEL,
    "FP8_PB_WO": Scheme("fp8", 8, (128, 128)),
    "MXFP8": _MXFP8,
    "NVFP4": _NVFP4,
    "W4A16_NVFP4": _NVFP4,
}
_METHODS: dict[str, Callable[[_Settings], _Rules]] = {
    "fp8": _fp8,
    "fbgemm_fp8": lambda settings: _everywhere(_FP8_CHANNEL, settings),
    "mxfp4": lambda _: [(Modules(["experts"]), _MXFP4)],
    "awq": _awq,
    "gptq": _gptq,
    "modelopt": _modelopt,
    "compressed-tensors": _compressed_tensors,
    "inkling2": _inkling,
}
