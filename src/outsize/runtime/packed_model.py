"""A model and its packed copy, which is made when it is first needed."""

import hashlib
import json
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from weakref import WeakKeyDictionary

from outsize.checkpoint.cache import Cache
from outsize.checkpoint.hub import find_source
from outsize.checkpoint.manifest import (
    JOURNAL_FILE,
    MANIFEST_FILE,
    WEIGHTS_FILE,
    Manifest,
    read_packed,
)
from outsize.checkpoint.packing import Packing, fingerprint
from outsize.checkpoint.quantisation import read_quantisation
from outsize.checkpoint.records import digest
from outsize.checkpoint.safetensors_file import read_header
from outsize.checkpoint.sensitivity import Mix
from outsize.checkpoint.source import Source
from outsize.errors import DamagedError, InputError, ModelError
from outsize.formats.layouts import BF16, F16, F32, Activations, Format
from outsize.memory.drive import ReadPattern, SlabFile
from outsize.memory.parts import PartFile
from outsize.memory.weight import LOSSLESS, Role, Weight
from outsize.models.families import build_model, read_config
from outsize.models.model import MakeWeight, Model
from outsize.models.rope import for_context
from outsize.planning.probe import PROBE_BYTES
from outsize.planning.profile import HardwareProfile
from outsize.runtime.options import Options
from outsize.runtime.shard import Shard
from outsize.system.collecting import without_collecting
from outsize.system.files import check_unused

NUMERICS = "cpu 1"  # Change it with any bit of the arithmetic: KV pages on disk depend on it.
# Each source's models as they would be once packed. A plan opens one source under many budgets.
_FORECASTS = WeakKeyDictionary[Source, dict[str, Model]]()


class PackedModel:
    """A model and its packed copy. Making one reads only the model's small files."""

    def __init__(self, model: str | Source, options: Options) -> None:
        self.options, self.shard = options, Shard()
        self.cache = Cache(options.cache_dir)
        self.source = find_source(model, self.cache.root) if isinstance(model, str) else model
        root = self.cache.root
        self.profile = HardwareProfile(root, options.hardware)
        self._wholes: dict[Weight, Weight] = {}  # For the parts of weights in `model`.
        self.can_pack = not (self.source.folder / MANIFEST_FILE).exists()
        self._manifest: Manifest | None = None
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

    def packed(self) -> Manifest:
        if self._manifest:
            return self._manifest
        self.cache.check_room(self.folder, self.bytes_to_pack(), self.options.disk)
        manifest = self._packing().run(self.folder, self.options.processor, keep_downloads=True)
        self._use(manifest)
        return manifest

    @property
    def is_packed(self) -> bool:
        return self._manifest is not None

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
        folder = self.source.folder
        return bool(self.bytes_to_pack()) and not all(
            (folder / shard).is_file() for shard in self.source.shards()
        )

    def bytes_to_pack(self) -> int:
        return 0 if self._manifest else self.whole.total(lambda weight: weight.size)

    def read_pattern(self, streams: bool) -> ReadPattern:
        if streams and self.packed().size >= PROBE_BYTES:
            return self.profile.drive(self.folder / WEIGHTS_FILE).pattern
        return ReadPattern()

    def open_file(self, streams: bool = False) -> SlabFile:
        extent = self.packed().extent
        path, pattern = self.folder / WEIGHTS_FILE, self.read_pattern(streams)
        if self._wholes:
            return PartFile(path, extent, pattern, self._wholes)
        return SlabFile(path, extent, pattern)

    def keep_only(self, shard: Shard) -> None:
        """From now on, `model` is that share of the `whole`."""
        self.shard = shard
        self._use(self.packed())

    def pack_into(self, out: Path) -> None:
        if not (packing := self._packing()).find(out):
            if not (out / JOURNAL_FILE).exists():
                check_unused(out)
            packing.run(out, self.options.processor, keep_downloads=False)

    @without_collecting()
    def identity(self) -> bytes:
        """Stands for all that its keys and values depend on, besides tokens and adapters."""
        formats = NUMERICS, version("outsize"), self.options.kv_format.name
        facts = [formats, self.activations, self.packed().contents(), self.config.values]
        return hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode()).digest()

    def damaged(self, error: DamagedError) -> DamagedError:
        """Marks a cached copy to be packed again, and adds the mend to the error."""
        if not self.can_pack:
            return DamagedError(f"{error} Copy or pack the model again.")
        (self.folder / MANIFEST_FILE).unlink(missing_ok=True)
        self._manifest = None
        return DamagedError(f"{error} Load the model again, and it will be packed afresh.")

    def _find_packed(self) -> None:
        self.folder = self.source.folder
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
        """From now on it stands for the copy at that precision, whether packed yet or not."""
        self.packed_as, self._manifest = precision, None
        self.folder = self.cache.folder_for(self.source.name, precision)
        stamp = self.source.fingerprint()
        with suppress(ModelError):
            manifest = read_packed(self.folder)
            model = self._build(manifest.weight)
            wanted = fingerprint(stamp, model.weights, precision, self._quantisation)
            if manifest.fingerprint == wanted:
                return self._use(manifest, model)
        self.model = self.whole = self._forecast(precision)
        return None

    def _forecast(self, precision: str) -> Model:
        """The model as it would be once packed."""
        stated, quantisation = self._likely_format(), self._quantisation
        known = _FORECASTS.setdefault(self.source, {})
        if (
            key := digest([self.config.values, stated.name, precision, self.options.int8])
        ) not in known:
            # For q4, the mix has to see the whole model first.
            mix = Mix(self._forecast("original").weights if precision == "q4" else [], precision)
            formats = {
                role: quantisation.format if quantisation and quantisation.covers(role) else stated
                for role in Role
            }

            def forecast(name: str, shape: tuple[int, ...], role: Role) -> Weight:
                return mix.lay_out(name, shape, role, self.source.format_of(name) or formats[role])

            known[key] = self._build(forecast)
        return known[key]

    def _build(self, make_weight: MakeWeight) -> Model:
        """With each weight's activations. Routers and latent matrices never see theirs rounded."""

        def with_int8(name: str, shape: tuple[int, ...], role: Role) -> Weight:
            weight = make_weight(name, shape, role)
            if role not in (Role.ROUTER, Role.LATENT):
                weight.format = weight.format.with_int8
            return weight

        return build_model(self.config, with_int8 if self.options.int8 else make_weight)

    def _packing(self) -> Packing:
        """It is large, and so it is not kept."""
        model = self.whole
        return Packing(
            self.source, model.weights, model.stored(), model.tied, self.packed_as,
            self._quantisation, model.alternatives,
        )  # fmt: skip

    def _likely_format(self) -> Format:
        """That of the first shard's largest tensor, or before a download, the config's."""
        with suppress(ModelError, ValueError, IndexError):
            tensors = read_header(self.source.folder / self.source.shards()[0]).values()
            return max(tensors, key=lambda tensor: tensor.size).format
        return {"float32": F32, "float16": F16}.get(str(self.config.get("dtype")), BF16)

    def _use(self, manifest: Manifest, whole: Model | None = None) -> None:
        _FORECASTS.pop(self.source, None)
        self._manifest, self.packed_as = manifest, manifest.precision
        self.whole = whole or self._build(manifest.weight)
        self.model = self.shard.cut(self.whole)
        self._wholes = self.shard.wholes
