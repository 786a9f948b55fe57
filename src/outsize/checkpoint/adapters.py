"""PEFT's LoRA adapters, read from their folders."""

import hashlib
import math
import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from outsize import _native
from outsize.checkpoint.manifest import MANIFEST_FILE
from outsize.checkpoint.multimodal import is_for_images
from outsize.checkpoint.naming import Naming
from outsize.checkpoint.namings import PLAIN
from outsize.checkpoint.safetensors_file import StoredTensor, read_header, read_metadata
from outsize.checkpoint.source import (
    SHARD_INDEX,
    SINGLE_SHARD,
    Source,
    check_letter_case,
    latest_checkpoint,
)
from outsize.errors import InputError, ModelError
from outsize.memory.adapters import Adapter, LowRank
from outsize.memory.drive import checksum
from outsize.memory.weight import Role, Weight
from outsize.options.loading import PRECISIONS
from outsize.options.training import MAX_RANK
from outsize.reporting.progress import log
from outsize.system.files import read_json

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
BASE_PRECISION_KEY = "outsize_base_weights"  # In the metadata of the weights file.
_MATRIX = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
# PEFT saves these beside an adapter on the head. They are frozen, so the model has them too.
_FROZEN = re.compile(r"base_model\.model\..*lm_head\.base_layer\.weight")
# Each of these makes an adapter compute something other than plain LoRA.
_UNSUPPORTED = (
    "alora_invocation_tokens",
    "arrow_config",
    "fan_in_fan_out",
    "kasa_config",
    "layer_replication",
    "lora_bias",
    "modules_to_save",
    "target_parameters",
    "trainable_token_indices",
    "use_bdlora",
    "use_dora",
    "use_qalora",
)
_STARTS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")


class _Layout(NamedTuple):
    updates: dict[str, LowRank]
    tensors: list[tuple[StoredTensor, int]]  # And where each is packed to.
    size: int


class AdapterFolder:
    """A LoRA adapter on disk. Making one reads the config and the header only."""

    def __init__(
        self, folder: Path, weights: Sequence[Weight], isa: str, naming: Naming = PLAIN
    ) -> None:
        self._naming = naming
        self._folder, self._weights, self._isa = latest_checkpoint(folder), weights, isa
        if self._folder != folder:
            log.info("Using %s, the latest checkpoint.", self._folder)
        check_letter_case(self._folder)
        self._files = Source(str(self._folder), self._folder)
        self.eos_token_ids = self._files.eos_token_ids()
        self._known: tuple[object, Adapter] | None = None
        self.size = self._lay_out().size

    def text_source(self, model: Source) -> Source:
        """Whose tokenizer and chat template it was trained with."""
        return self._files if (self._folder / "tokenizer.json").exists() else model

    def current(self) -> Adapter:
        """What the folder holds now. It is read again if its files have changed."""
        try:
            stats = [(self._folder / name).stat() for name in (CONFIG_FILE, WEIGHTS_FILE)]
        except OSError as error:
            raise ModelError(f"Cannot read {error.filename}: {error.strerror}.") from error
        version = [(stat.st_ino, stat.st_size, stat.st_ctime_ns) for stat in stats]
        if self._known is None or self._known[0] != version:
            layout = self._lay_out()
            sums = [checksum(tensor.read().data) for tensor, _ in layout.tensors]
            digest = hashlib.sha256(repr((layout.updates, sums)).encode()).digest()
            load = partial(self._load, layout, sums)
            self._known = version, Adapter(digest, layout.size, layout.updates, load)
        return self._known[1]

    def _load(self, layout: _Layout, sums: list[int], address: int) -> None:
        cpu = _native.Cpu(self._isa, 1)
        for (tensor, offset), known in zip(layout.tensors, sums, strict=True):
            if checksum((data := tensor.read()).data) != known:
                raise ModelError(f"{tensor.path} changed while in use. Send the request again.")
            (rows, columns), code = tensor.shape, tensor.format.code
            cpu.pack(code, code, data.ctypes.data, rows, columns, address + offset)

    def _lay_out(self) -> _Layout:
        config = _read_config(self._folder)
        targets = {w.name: w.shape for w in self._weights if w.role is Role.PROJECTION}
        (head,) = [weight for weight in self._weights if weight.role is Role.HEAD]
        targets["lm_head.weight"] = head.shape
        updates, tensors, size = {}, [], 0
        for module, pair in sorted(self._pairs().items()):
            name = self._naming.module_name(f"{module}.weight")
            down, up = pair.get("A"), pair.get("B")
            rank = down.shape[0] if down and down.shape else 0
            within = name.removesuffix("weight")
            if name not in targets and any(w.name.startswith(within) for w in self._weights):
                raise self._unsupported(f"{module} is not a layer that takes an adapter")
            rows, columns = targets.get(name, (-1, -1))
            if not down or not up or (down.shape, up.shape) != ((rank, columns), (rows, rank)):
                raise ModelError(
                    f"The adapter in {self._folder} does not fit this model at {module}. Use it "
                    "with the model that it was trained on."
                )
            if not 0 < rank <= MAX_RANK or up.format is not down.format:
                raise self._unsupported(f"{module} needs one type, and a rank up to {MAX_RANK}")
            middle = size + down.format.matrix_bytes(rank, columns)
            update = LowRank(rank, down.format, size, middle, self._scale(config, module, rank))
            updates[head.name if name == "lm_head.weight" else name] = update
            tensors += [(down, size), (up, middle)]
            size = middle + up.format.matrix_bytes(rows, rank)
        if not updates:
            raise self._unsupported("it holds no LoRA matrices")
        return _Layout(updates, tensors, size)

    def _pairs(self) -> dict[str, dict[str, StoredTensor]]:
        if not (self._folder / WEIGHTS_FILE).is_file():
            raise self._unsupported(f"it has no {WEIGHTS_FILE}, and pickled files are not read")
        pairs: dict[str, dict[str, StoredTensor]] = {}
        for name, tensor in read_header(self._folder / WEIGHTS_FILE).items():
            if is_for_images(name.removeprefix("base_model.model.")) or _FROZEN.fullmatch(name):
                continue
            if not (match := _MATRIX.fullmatch(name)):
                raise self._unsupported(f"{name} is not a LoRA matrix of a linear layer")
            pairs.setdefault(match[1], {})[match[2]] = tensor
        return pairs

    def _scale(self, config: Mapping[str, Any], module: str, rank: int) -> float:
        try:
            patterns = (config.get("alpha_pattern") or {}).items()
            special = [alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", module)]
            alpha = float(special[0] if special else config.get("lora_alpha", 8))
        except (AttributeError, TypeError, ValueError, re.error) as error:
            raise self._unsupported("lora_alpha or alpha_pattern is not valid") from error
        return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)

    def _unsupported(self, reason: str) -> ModelError:
        return _unsupported(self._folder, reason)


def is_adapter(folder: Path) -> bool:
    """Some trainers put the model's config.json beside one, so weights decide."""
    folder, weights = latest_checkpoint(folder), (SINGLE_SHARD, SHARD_INDEX, MANIFEST_FILE)
    return (folder / CONFIG_FILE).is_file() and not any((folder / w).exists() for w in weights)


def base_model(folder: Path) -> str:
    config = _read_config(latest_checkpoint(folder))
    name, revision = config.get("base_model_name_or_path"), config.get("revision")
    if not name or not isinstance(name, str):
        raise ModelError(
            f"The adapter in {folder} does not say which model it is for. Name that too."
        )
    return f"{name}@{revision}" if revision and not Path(name).exists() else name


def base_precision(folder: Path) -> str | None:
    """The `--weights` that it was trained over, if Outsize trained it."""
    path = latest_checkpoint(folder) / WEIGHTS_FILE
    stated = read_metadata(path).get(BASE_PRECISION_KEY) if path.is_file() else None
    return stated if stated in PRECISIONS else None


def find_adapters(specs: Sequence[str] | Mapping[str, str | Path]) -> dict[str, Path]:
    """Each spec is NAME=PATH, an adapter's folder, or a folder of such folders."""
    found: list[tuple[str, Path]] = []
    for spec in specs:
        name, equals, place = spec.partition("=")
        if isinstance(specs, Mapping):
            found.append((spec, Path(specs[spec]).expanduser()))
        elif equals and name and not Path(spec).expanduser().is_dir():
            found.append((name, Path(place).expanduser()))
        else:
            root = Path(spec).expanduser().resolve()
            places = [root] if (root / CONFIG_FILE).exists() else [root, *sorted(root.glob("*/"))]
            held = [each for each in places if (latest_checkpoint(each) / CONFIG_FILE).exists()]
            if not held:
                raise InputError(f"--lora {spec} is not NAME=PATH, or a folder with adapters.")
            found += [(each.name, each) for each in held]
    folders: dict[str, Path] = {}
    for name, folder in found:
        if folders.setdefault(name, folder.absolute()) != folder.absolute():
            raise InputError(f"Two adapters are named {name}. Name one with --lora NAME=PATH.")
    return folders


def _read_config(folder: Path) -> dict[str, Any]:
    config = read_json(folder / CONFIG_FILE)
    if config.get("peft_type") != "LORA":
        raise _unsupported(folder, f"its peft_type is {config.get('peft_type')!r}, not LORA")
    for option in _UNSUPPORTED:
        if config.get(option):
            raise _unsupported(folder, f"it sets {option}")
    if config.get("init_lora_weights", True) not in _STARTS_THAT_KEEP_THE_BASE:
        raise _unsupported(folder, "its init_lora_weights changes the base model")
    return config


def _unsupported(folder: Path, reason: str) -> ModelError:
    return ModelError(
        f"Cannot use the adapter in {folder}: {reason}. Save it as plain LoRA, or merge it into "
        "its model with PEFT."
    )
