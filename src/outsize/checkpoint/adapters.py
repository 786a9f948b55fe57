"""PEFT's LoRA adapters, read from their folders."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from outsize import _native
from outsize.checkpoint.adapter_tensors import AdapterTensors, match_tensors, unsupported
from outsize.checkpoint.expert_adapters import StoredBlocks, StoredExperts, changed, parts_of
from outsize.checkpoint.manifest import MANIFEST_FILE
from outsize.checkpoint.naming import Naming
from outsize.checkpoint.namings import PLAIN
from outsize.checkpoint.safetensors_file import StoredTensor, read_metadata
from outsize.checkpoint.source import (
    SHARD_INDEX,
    SINGLE_SHARD,
    Source,
    check_letter_case,
    latest_checkpoint,
)
from outsize.errors import InputError, ModelError
from outsize.formats.layouts import F32
from outsize.memory.adapters import Adapter, LowRank
from outsize.memory.drive import checksum
from outsize.memory.expert_blocks import least_bytes
from outsize.memory.factors import AdapterFactors, ExpertFactors, Factors
from outsize.memory.weight import ALIGNMENT, Weight
from outsize.options.loading import PRECISIONS
from outsize.reporting.progress import log
from outsize.system.files import is_in_memory, nearest_existing, read_json
from outsize.system.sizes import round_up

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
BASE_PRECISION_KEY = "outsize_base_weights"  # In the metadata of the weights file.
# Each of these makes an adapter compute something other than plain LoRA.
_UNSUPPORTED = (
    "alora_invocation_tokens",
    "arrow_config",
    "fan_in_fan_out",
    "kasa_config",
    "layer_replication",
    "lora_bias",
    "modules_to_save",
    "trainable_token_indices",
    "use_bdlora",
    "use_dora",
    "use_qalora",
)
_STARTS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")


class Update(NamedTuple):
    """What an adapter adds to a weight, scale * up @ down, in fp32."""

    down: np.ndarray
    up: np.ndarray
    scale: float

    def add_to(self, cpu: _native.Cpu, rows: np.ndarray, first: int) -> None:
        """To the weight's `rows` from the `first` on."""
        (count, columns), rank = rows.shape, len(self.down)
        down = np.empty(F32.matrix_bytes(rank, columns), np.uint8)
        cpu.pack(F32.code, F32.code, self.down.ctypes.data, rank, columns, down.ctypes.data)
        up = np.multiply(self.up[first : first + count], self.scale, order="C")
        cpu.linear_input_gradient(
            F32.code, down.ctypes.data, rank, columns, count,
            up.ctypes.data, rank, rows.ctypes.data, False,
        )  # fmt: skip


class AdapterFolder:
    """A LoRA adapter on disk. Making one reads the config and the header only. Blocks for experts
    that do not fit in memory are served from a file in `scratch`, if that is on a drive."""

    def __init__(
        self,
        folder: Path,
        weights: Sequence[Weight],
        isa: str,
        naming: Naming = PLAIN,
        scratch: Path | None = None,
    ) -> None:
        self._naming, self._scratch = naming, scratch
        self._folder, self._weights, self._isa = latest_checkpoint(folder), weights, isa
        if self._folder != folder:
            log.info("Using %s, the latest checkpoint.", self._folder)
        check_letter_case(self._folder)
        self._files = Source(str(self._folder), self._folder)
        self.eos_token_ids = self._files.eos_token_ids()
        self._known: tuple[object, Adapter] | None = None
        self._blocks: dict[bool, tuple[StoredExperts, np.ndarray]] = {}  # The last of each kind.
        self._first_version: object = None
        with suppress(ModelError):  # Reading it says more.
            self._first_version = self._version()
        self._tensors = self._read_tensors()
        self.size = self._least_size(self._tensors)
        self.expert_bytes = sum(each.factors.size for each in self._tensors.experts.values())

    def text_source(self, model: Source) -> Source:
        """Whose tokenizer and chat template it was trained with."""
        return self._files if (self._folder / "tokenizer.json").exists() else model

    def current(self) -> Adapter:
        """What the folder holds now. It is read again if its files have changed."""
        version = self._version()
        if self._known is None or self._known[0] != version:
            tensors = self._tensors if version == self._first_version else self._read_tensors()
            self._known = version, self._adapter(tensors)
        return self._known[1]

    @cached_property
    def factors(self) -> AdapterFactors:
        """Handles with its modules, ranks and scales. This and all below are as it was at first."""
        linear, experts = self._tensors
        own: dict[str, Factors | ExpertFactors] = {
            weight.name: Factors.of(weight, linear[weight.name].rank, linear[weight.name].scale)
            for weight in self._weights
            if weight.name in linear
        }
        return own | {name: each.factors for name, each in experts.items()}

    def values(self, handle: Weight) -> np.ndarray:
        """In fp32, for one that has the name of one of its `factors`' weights."""
        name, place = self._handles[handle.name]
        if pair := self._tensors.linear.get(name):
            return _floats((pair.down, pair.up)[place])
        blocks = self._blocks_of(self._tensors.experts[name])
        if place == len(blocks) - 1:
            self._blocks.clear()
        return np.asarray(blocks[place, : handle.shape[0]])

    def rank_of(self, name: str) -> int:
        """Of the update of the model's weight of that name, or 0."""
        if found := self._experts.get(name):
            return found[0].factors.rank
        return pair.rank if (pair := self._tensors.linear.get(name)) else 0

    def update_of(self, name: str) -> Update | None:
        """Of the model's weight of that name. A layer's experts are read together, and kept."""
        if pair := self._tensors.linear.get(name):
            return Update(_floats(pair.down), _floats(pair.up), pair.scale)
        if name not in self._experts:
            return None
        stored, kind, expert = self._experts[name]
        factors, block = stored.factors, self._blocks_of(stored)[expert]
        down, ups = factors.weights[expert].split(block, len(factors.matrices.kinds))
        return Update(down, ups[kind].T, factors.scale)

    @cached_property
    def _handles(self) -> dict[str, tuple[str, int]]:
        """Each one's weight, and its place among the handles for that."""
        every = self.factors.items()
        return {w.name: (name, n) for name, each in every for n, w in enumerate(each.weights)}

    @cached_property
    def _experts(self) -> dict[str, tuple[StoredExperts, int, int]]:
        """By the name of an expert's matrix, with its kind and the expert's number."""
        return {
            weight.name: (stored, kind, expert)
            for stored in self._tensors.experts.values()
            for kind, weights in enumerate(stored.factors.matrices.kinds)
            for expert, weight in enumerate(weights)
        }

    def _blocks_of(self, stored: StoredExperts) -> np.ndarray:
        kind = stored.factors.matrices.are_downs
        if kind not in self._blocks or self._blocks[kind][0] is not stored:
            self._blocks.pop(kind, None)
            self._blocks[kind] = stored, stored.blocks()
        return self._blocks[kind][1]

    def _version(self) -> object:
        try:
            stats = [(self._folder / name).stat() for name in (CONFIG_FILE, WEIGHTS_FILE)]
        except OSError as error:
            raise ModelError(f"Cannot read {error.filename}: {error.strerror}.") from error
        return [(stat.st_ino, stat.st_size, stat.st_ctime_ns) for stat in stats]

    def _read_tensors(self) -> AdapterTensors:
        config, path = _read_config(self._folder), self._folder / WEIGHTS_FILE
        if not path.is_file():
            reason = f"it has no {WEIGHTS_FILE}, and pickled files are not read"
            raise unsupported(self._folder, reason)
        return match_tensors(path, config, self._weights, self._naming)

    def _least_size(self, tensors: AdapterTensors) -> int:
        every = [each.factors for each in tensors.experts.values()]
        streams = every and self._scratch and _is_on_drive(self._scratch)
        return _lay_out(tensors)[1] + (
            least_bytes(every) if streams else sum(x.size for x in every)
        )

    def _adapter(self, tensors: AdapterTensors) -> Adapter:
        updates, end = _lay_out(tensors)
        placed = [
            (tensor, offset, checksum(tensor.read().data))
            for name, pair in tensors.linear.items()
            for tensor, offset in ((pair.down, updates[name].down), (pair.up, updates[name].up))
        ]
        experts = {name: each.factors for name, each in tensors.experts.items()}
        source = StoredBlocks(list(tensors.experts.values()), self._scratch)
        content: tuple[object, ...] = updates, [known for _, _, known in placed]
        if experts:
            content += ([pair.scale for x in tensors.experts.values() for pair in x.pairs],)
            content += list(experts), source.checksums
        digest, load = hashlib.sha256(repr(content).encode()).digest(), partial(self._load, placed)
        return Adapter(digest, self._least_size(tensors), updates, load, experts, source, end)

    def _load(self, placed: Sequence[tuple[StoredTensor, int, int]], address: int) -> None:
        cpu = _native.Cpu(self._isa, 1)
        for tensor, offset, known in placed:
            if checksum((data := tensor.read()).data) != known:
                raise changed(tensor)
            (rows, columns), code = tensor.shape, tensor.format.code
            cpu.pack(code, code, data.ctypes.data, rows, columns, address + offset)


def _lay_out(tensors: AdapterTensors) -> tuple[dict[str, LowRank], int]:
    """Where the linear layers' factors are packed to, and where they end."""
    updates, size = {}, 0
    for name, pair in tensors.linear.items():
        format = pair.down.format
        middle = size + format.matrix_bytes(*pair.down.shape)
        updates[name] = LowRank(pair.rank, format, size, middle, pair.scale)
        size = middle + format.matrix_bytes(*pair.up.shape)
    return updates, round_up(size, ALIGNMENT) if tensors.experts else size


def _is_on_drive(folder: Path) -> bool:
    place = nearest_existing(folder)
    return os.access(place, os.W_OK) and not is_in_memory(place)


def _floats(tensor: StoredTensor) -> np.ndarray:
    return np.concatenate([rows for _, rows in parts_of(tensor)])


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
        raise unsupported(folder, f"its peft_type is {config.get('peft_type')!r}, not LORA")
    for option in _UNSUPPORTED:
        if config.get(option):
            raise unsupported(folder, f"it sets {option}")
    if config.get("init_lora_weights", True) not in _STARTS_THAT_KEEP_THE_BASE:
        raise unsupported(folder, "its init_lora_weights changes the base model")
    return config
