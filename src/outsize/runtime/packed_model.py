"""A model and where its weights are read from: its own files, or a packed copy."""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from weakref import WeakKeyDictionary

from outsize.checkpoint.cache import Cache, Entry
from outsize.checkpoint.hub import find_source
from outsize.checkpoint.in_place import InPlaceModel, converts_slowly, download, missing_shards
from outsize.checkpoint.locator import TensorLocator, fingerprint
from outsize.checkpoint.manifest import (
    JOURNAL_FILE,
    MANIFEST_FILE,
    WEIGHTS_FILE,
    Manifest,
    read_packed,
)
from outsize.checkpoint.packing import DISK_MARGIN, Packing
from outsize.checkpoint.quantisation import read_quantisation
from outsize.checkpoint.records import digest
from outsize.checkpoint.safetensors_file import read_header
from outsize.checkpoint.sensitivity import Mix
from outsize.checkpoint.source import Source
from outsize.errors import DamagedError, InputError, ModelError, OutsizeError
from outsize.formats.layouts import BF16, F16, F32, FP8, Activations, Format
from outsize.memory.drive import ReadPattern, SlabFile, SlabSource
from outsize.memory.parts import PartFile
from outsize.memory.weight import LOSSLESS, Role, Weight
from outsize.models.families import build_model, read_config
from outsize.models.model import MakeWeight, Model
from outsize.models.rope import for_context
from outsize.planning.probe import PROBE_BYTES
from outsize.planning.profile import HardwareProfile
from outsize.reporting.progress import log
from outsize.runtime.options import Options
from outsize.runtime.shard import Shard
from outsize.system.collecting import without_collecting
from outsize.system.files import check_unused, is_in_memory, nearest_existing

NUMERICS = "cpu 1"  # Change it with any bit of the arithmetic: KV pages on disk depend on it.
# Each source's models as they would be once packed. A plan opens one source under many budgets.
_FORECASTS = WeakKeyDictionary[Source, dict[str, Model]]()
_CONVERT_SLOWLY = WeakKeyDictionary[Source, bool]()


class PackedModel:
    """A model and its stored weights. Making one reads only the model's small files.

    Weights are packed if that changes their bytes, or if it `always_copies`. Otherwise they are
    used in place, unless the cache has a packed copy of them already.
    """

    part = ""  # For weights that are stored beside a model's: their folder within its own.

    @without_collecting()
    def __init__(self, model: str | Source, options: Options) -> None:
        self.options, self.shard = options, Shard()
        self.cache = Cache(options.cache_dir)
        self.source = find_source(model, self.cache.root) if isinstance(model, str) else model
        root = self.cache.root
        self.profile = HardwareProfile(root, options.hardware)
        self._wholes: dict[Weight, Weight] = {}  # For the parts of weights in `model`.
        self.packed_as, self.folder = "original", self.source.folder / self.part
        self.can_pack = not (self.source.folder / MANIFEST_FILE).exists()
        self.always_copies = False
        self._manifest: Manifest | None = None
        self._in_place: InPlaceModel | None = None
        if (self.source.folder / JOURNAL_FILE).exists():
            raise ModelError(
                f"{self.source.name} is only partly packed. Run the same `outsize pack` again."
            )
        self._quantisation = read_quantisation(self.source.config())
        self.config = for_context(read_config(self.source.config(), root), options.max_model_len)
        if self.can_pack:
            self.select(options.weights or "original")
        else:
            self._find_packed()
        if options.caps_context and (options.max_model_len or 0) > self.model.context:
            self.options = replace(options, max_model_len=None)

    def declare(self, make_weight: MakeWeight) -> Model:
        return build_model(self.config, make_weight)

    def prepare(self) -> None:
        """Downloads or packs whatever has to be, and finds each weight's true format."""
        if self.is_in_place:
            self._found_in_place()
        else:
            self.packed()

    def packed(self) -> Manifest:
        """The packed copy, which it makes if need be."""
        if self._manifest:
            return self._manifest
        self.always_copies, self._in_place = True, None
        self.cache.check_room(self.folder, self.bytes_to_pack(), self.options.disk)
        manifest = self._packing().run(self.folder, self.options.processor, keep_downloads=True)
        self._use(manifest)
        return manifest

    @property
    def is_packed(self) -> bool:
        return self._manifest is not None

    @property
    def is_in_place(self) -> bool:
        return self.packed_as == "original" and not (self._manifest or self.always_copies)

    @property
    def is_ready(self) -> bool:
        return bool(self._in_place if self.is_in_place else self._manifest)

    @property
    def precision(self) -> str:
        return "original" if self.packed_as == LOSSLESS else self.packed_as

    @property
    def activations(self) -> str:
        """That option as it comes out: "auto" only if it makes a difference."""
        kinds = {weight.format.activations for weight, _ in self.whole.kinds}
        return "auto" if Activations.INT8 in kinds else "fp32"

    @property
    def needs_download(self) -> bool:
        return not (self._manifest or self._in_place) and bool(missing_shards(self.source))

    @property
    def weights_place(self) -> Path:
        """Where the weights are read from, or will be."""
        return self._shards()[0].parent if self.is_in_place else self.folder

    @property
    def file_to_probe(self) -> Path:
        """The probe writes beside a file that is too small, so then it is the cache's."""
        if self.is_in_place:
            for path in self._shards():
                if path.is_file() and path.stat().st_size >= PROBE_BYTES // 4:
                    return path
        return self.folder / WEIGHTS_FILE

    def bytes_to_pack(self) -> int:
        return 0 if self._manifest or self.is_in_place else self._size()

    def bytes_to_store(self, place: Path) -> int:
        """What its packed copy, or else its download, will yet take of that folder's drive."""
        drives = {nearest_existing(path).stat().st_dev for path in (place, self.weights_place)}
        if self.is_in_place and len(drives) == 1 and self.needs_download:
            return self._size() * len(missing_shards(self.source)) // len(self.source.shards())
        return self.bytes_to_pack() * (len(drives) == 1)

    def disk_left(self) -> int:
        """In the cache, once the model is stored."""
        root, limit = self.cache.root, self.options.disk
        room = self.profile.free_disk(root) - DISK_MARGIN - self.bytes_to_store(root)
        if limit is None:
            return room
        return min(room, limit - sum(e.size for e in self.cache.entries()) - self.bytes_to_pack())

    def copy_to_stream(self) -> bool:
        """Turns to a packed copy if the model cannot stream well in place, and says if it has."""
        if not self.is_in_place or is_in_memory(self.cache.root):
            return False
        if not (is_in_memory(self.weights_place) or self._converts_slowly()):
            return False
        if self.disk_left() < self._size():
            log.info("A packed copy would stream faster, but the cache has no room for one.")
            return False
        self.always_copies = True
        return True

    def read_pattern(self, streams: bool) -> ReadPattern:
        """In place, the bounce buffers decide it, so no start waits for a probe."""
        self.prepare()
        if streams and not self.is_in_place and self._size() >= PROBE_BYTES:
            return self.profile.drive(self.file_to_probe).pattern
        return ReadPattern()

    def open_file(self, streams: bool = False) -> SlabSource:
        pattern = self.read_pattern(streams)
        if self.is_in_place:
            return self._found_in_place().open(pattern, self._wholes)
        extent, path = self.packed().extent, self.folder / WEIGHTS_FILE
        if self._wholes:
            return PartFile(path, extent, pattern, self._wholes)
        return SlabFile(path, extent, pattern)

    def keep_only(self, shard: Shard) -> None:
        """From now on, `model` is that share of the `whole`."""
        self.shard = shard
        self.prepare()
        self._use(self._manifest or self._found_in_place())

    def contents(self) -> dict[str, tuple[str, list[str]]]:
        """Stands for every bit of the weights, wherever they lie. It may have to read them all."""
        if self.is_in_place:
            return self._found_in_place().contents(self.whole.weights)
        return self.packed().contents()

    def version(self) -> str:
        """Changes whenever a bit of the weights may have. It reads none of them."""
        return self._found_in_place().version if self.is_in_place else digest(self.contents())

    def pack_into(self, out: Path) -> None:
        if not (packing := self._packing()).find(out):
            if not (out / JOURNAL_FILE).exists():
                check_unused(out)
            packing.run(out, self.options.processor, keep_downloads=False)

    @without_collecting()
    def identity(self, portable: bool = False) -> bytes:
        """Stands for all that its keys and values depend on, besides tokens and adapters. One that
        is `portable` is the same for other copies of its files, and may take reading them."""
        weights = self.version() if self.is_in_place and not portable else self.contents()
        formats = NUMERICS, version("outsize"), self.options.kv_format.name
        facts = [formats, self.activations, weights, self.config.values]
        return hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode()).digest()

    def damaged(self, error: DamagedError) -> DamagedError:
        """Drops a cached copy, and adds the mend to the error. A checkpoint's have their own."""
        if not self.can_pack:
            return DamagedError(f"{error} Copy or pack the model again.")
        if self.is_in_place:
            return error
        self._drop_copy()
        self._manifest = None
        mend = "read from its source" if self.packed_as == "original" else "packed afresh"
        return DamagedError(f"{error} Load the model again, and it will be {mend}.")

    def _drop_copy(self) -> None:
        with suppress(OutsizeError):  # Another process may be packing it again already.
            self.cache.remove(Entry(self.folder, self.source.name, self.packed_as, 0, True))

    def _found_in_place(self) -> InPlaceModel:
        if self._in_place:
            return self._in_place
        locator = self._locator()
        if self.needs_download:
            locator.check()
            download(self.source)
        if self._is_outdated:  # Nothing would ever replace it.
            self._drop_copy()
        with suppress(OSError):  # Memos are kept only in a cache that is there.
            self.cache.root.mkdir(parents=True, exist_ok=True)
        with without_collecting():
            self._in_place = found = InPlaceModel(locator, self.cache.root)
            self._use(found, self.whole if found.holds_as_they_are(self.whole.weights) else None)
        return found

    def _converts_slowly(self) -> bool:
        if self.needs_download:
            return False  # Its headers will tell.
        whole = self.whole
        unusual = any(w.format is FP8 or not w.format.gguf for w, _ in whole.kinds)
        if not (unusual or any(stack.transposed for stack in whole.stacks.values())):
            return False
        if self.source not in _CONVERT_SLOWLY:
            _CONVERT_SLOWLY[self.source] = converts_slowly(self._locator().check())
        return _CONVERT_SLOWLY[self.source]

    def _shards(self) -> list[Path]:
        return [(self.source.folder / shard).resolve() for shard in self.source.shards()]

    def _size(self) -> int:
        return self.whole.total(lambda weight: weight.size)

    def _find_packed(self) -> None:
        try:
            self._use(read_packed(self.folder))
        except DamagedError as error:
            raise self.damaged(error) from error
        if self.options.weights not in (None, self.precision):
            raise InputError(
                f"{self.source.name} is packed as {self.precision}. Leave out --weights, or use "
                "the model that it was packed from."
            )
        if self.packed_as == LOSSLESS and not self.options.compression:
            raise InputError(
                f"{self.source.name} is packed with compression. Leave out --compression off, or "
                "pack the model again with it."
            )

    @without_collecting()
    def select(self, precision: str) -> None:
        """From now on it stands for the weights at that precision, whether stored yet or not."""
        self.packed_as, self._manifest, self._in_place = precision, None, None
        self._is_outdated = False  # Whether the cache has a copy of other weights.
        self.folder = self.cache.folder_for(self.source.name, precision) / self.part
        stamp = self.source.fingerprint()
        with suppress(ModelError):
            manifest = read_packed(self.folder)
            model = self._build(manifest.weight)
            wanted = fingerprint(stamp, model.weights, precision, self._quantisation)
            if manifest.fingerprint == wanted:
                return self._use(manifest, model)
            self._is_outdated = True
        self.model = self.whole = self._forecast(precision)
        return None

    def _forecast(self, precision: str) -> Model:
        """The model as it would be once packed."""
        stated, quantisation = self._likely_format(), self._quantisation
        known = _FORECASTS.setdefault(self.source, {})
        key = digest([self.config.values, stated.name, precision, self.options.int8, self.part])
        if key not in known:
            lay_out: Callable[..., Weight] = partial(Weight.lay_out, precision=precision)
            if precision == "q4":  # The mix has to see the whole model first.
                lay_out = Mix(self._forecast("original").weights, precision).lay_out

            def forecast(name: str, shape: tuple[int, ...], role: Role) -> Weight:
                likely = quantisation.forecast(name, role, stated) if quantisation else stated
                return lay_out(name, shape, role, self.source.format_of(name) or likely)

            known[key] = self._build(forecast)
        return known[key]

    def _build(self, make_weight: MakeWeight) -> Model:
        """With each weight's activations. Routers and latent matrices never see theirs rounded."""

        def with_int8(name: str, shape: tuple[int, ...], role: Role) -> Weight:
            weight = make_weight(name, shape, role)
            if role not in (Role.ROUTER, Role.LATENT):
                weight.format = weight.format.with_int8
            return weight

        return self.declare(with_int8 if self.options.int8 else make_weight)

    def _locator(self) -> TensorLocator:
        """It is large, and so it is not kept."""
        model = self.whole
        stored = model.weights, model.stored(), model.tied
        return TensorLocator(self.source, *stored, self._quantisation, model.alternatives)

    def _packing(self) -> Packing:
        return Packing(self._locator(), self.packed_as, side_files=not self.part)

    def _likely_format(self) -> Format:
        """That of the first shard's largest tensor, or before a download, the config's."""
        with suppress(ModelError, ValueError, IndexError):
            tensors = read_header(self.source.folder / self.source.shards()[0]).values()
            return max(tensors, key=lambda tensor: tensor.size).format
        return {"float32": F32, "float16": F16}.get(str(self.config.get("dtype")), BF16)

    def _use(self, stored: Manifest | InPlaceModel, whole: Model | None = None) -> None:
        _FORECASTS.pop(self.source, None)
        if isinstance(stored, Manifest):
            self._manifest, self.packed_as = stored, stored.precision
        self.whole = whole or self._build(stored.weight)
        self.model = self.shard.cut(self.whole)
        self._wholes = self.shard.wholes
