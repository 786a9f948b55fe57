"""A model and its packed copy, which is made when it is first needed."""

import hashlib
import json
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from outsize.checkpoint.cache import Cache
from outsize.checkpoint.hub import find_source
from outsize.checkpoint.manifest import (
    JOURNAL_FILE,
    MANIFEST_FILE,
    WEIGHTS_FILE,
    Manifest,
    read_packed,
)
from outsize.checkpoint.packing import Packing
from outsize.checkpoint.quantisation import read_quantisation
from outsize.checkpoint.safetensors_file import read_header
from outsize.checkpoint.sensitivity import Mix
from outsize.checkpoint.source import Source
from outsize.errors import DamagedError, InputError, ModelError
from outsize.files import check_unused
from outsize.formats.layouts import BF16, F16, F32, Format
from outsize.memory.drive import ReadPattern, SlabFile
from outsize.memory.parts import PartFile
from outsize.memory.weight import LOSSLESS, Role, Weight
from outsize.models.families import build_model, read_config
from outsize.models.rope import for_context
from outsize.planning.described import DescribedProfile
from outsize.planning.probe import PROBE_BYTES
from outsize.planning.profile import HardwareProfile
from outsize.runtime.options import Options
from outsize.runtime.share import Share

NUMERICS = "cpu 1"  # Change it with any bit of the arithmetic: KV pages on disk depend on it.


class PackedModel:
    """Making one reads only the model's small files."""

    def __init__(self, model: str | Source, options: Options) -> None:
        self._options, self.share = options, Share()
        self._cache = Cache(options.cache_dir)
        self.source = find_source(model, self._cache.root) if isinstance(model, str) else model
        root, hardware = self._cache.root, options.hardware
        self.profile = DescribedProfile(root, hardware) if hardware else HardwareProfile(root)
        self._wholes: dict[Weight, Weight] = {}  # For the parts of weights in `model`.
        self._packing: Packing | None = None
        self._manifest: Manifest | None = None
        if (self.source.folder / JOURNAL_FILE).exists():
            raise ModelError(
                f"{self.source.name} is only partly packed. Run the same `outsize pack` again."
            )
        self._quantisation = read_quantisation(self.source.config())
        self.config = for_context(read_config(self.source.config(), root), options.max_model_len)
        if (self.source.folder / MANIFEST_FILE).exists():
            self._find_packed()
        else:
            self._find_checkpoint(options.precision or "original")

    def packed(self) -> Manifest:
        if self._manifest:
            return self._manifest
        assert self._packing
        self._cache.check_room(self.folder, self._packing.size, self._options.disk)
        manifest = self._packing.run(self.folder, self._options.processor, keep_downloads=True)
        self._use(manifest)
        return manifest

    @property
    def precision(self) -> str:
        return "original" if self.packed_as == LOSSLESS else self.packed_as

    @property
    def needs_download(self) -> bool:
        folder = self.source.folder
        return bool(self.bytes_to_pack()) and not all(
            (folder / shard).is_file() for shard in self.source.shards()
        )

    def bytes_to_pack(self) -> int:
        return self._packing.size if self._packing and not self._manifest else 0

    def read_pattern(self, streams: bool) -> ReadPattern:
        if streams and self.packed().size >= PROBE_BYTES:
            return self.profile.drive(self.folder / WEIGHTS_FILE).pattern
        return ReadPattern()

    def open_file(self, streams: bool = False) -> SlabFile:
        manifest = self.packed()
        extents = {weight.name: manifest.extents(weight) for weight in self.whole.weights}
        path, pattern = self.folder / WEIGHTS_FILE, self.read_pattern(streams)
        if self._wholes:
            return PartFile(path, extents, pattern, self._wholes)
        return SlabFile(path, extents, pattern)

    def keep_only(self, share: Share) -> None:
        """From now on, `model` is that share of the `whole`."""
        self.share = share
        self._use(self.packed())

    def pack_into(self, out: Path) -> None:
        assert self._packing
        if not self._packing.find(out):
            if not (out / JOURNAL_FILE).exists():
                check_unused(out)
            self._packing.run(out, self._options.processor, keep_downloads=False)

    def identity(self) -> bytes:
        """Stands for all that its keys and values depend on, besides tokens and adapters."""
        formats = NUMERICS, version("outsize"), self._options.kv_format.name
        facts = [formats, self.packed().contents(), self.config.values]
        return hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode()).digest()

    def damaged(self, error: DamagedError) -> DamagedError:
        """Marks a cached copy to be packed again, and adds the mend to the error."""
        if self._packing is None:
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
        if self._options.precision not in (None, self.precision):
            raise InputError(
                f"{self.source.name} is packed as {self.precision}. Leave out --weights, or use "
                "the model that it was packed from."
            )
        if self.packed_as == LOSSLESS and not self._options.compression:
            raise InputError(
                f"{self.source.name} is packed with compression. Leave out --compression off, or "
                "pack the model again with it."
            )

    def _find_checkpoint(self, precision: str) -> None:
        self.packed_as, self._manifest = precision, None
        self.folder = self._cache.folder_for(self.source.name, precision)
        stated, quantisation = self._likely_format(), self._quantisation

        def forecast(name: str, shape: tuple[int, ...], role: Role) -> Weight:
            source = quantisation.format if quantisation and quantisation.covers(role) else stated
            return mix.lay_out(name, shape, role, self.source.format_of(name) or source)

        mix = Mix([], precision)
        if precision == "q4":  # It has to see the whole model first.
            mix = Mix(build_model(self.config, forecast).weights, precision)
        self.model = self.whole = model = build_model(self.config, forecast)
        self._packing = Packing(
            self.source, model.stored(), model.tied, precision, quantisation, model.alternatives
        )
        if manifest := self._packing.find(self.folder):
            self._use(manifest)

    def _likely_format(self) -> Format:
        """That of the first shard's largest tensor, or before a download, the config's."""
        with suppress(ModelError, ValueError, IndexError):
            tensors = read_header(self.source.folder / self.source.shards()[0]).values()
            return max(tensors, key=lambda tensor: tensor.size).format
        return {"float32": F32, "float16": F16}.get(str(self.config.get("dtype")), BF16)

    def _use(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self.packed_as = manifest.precision
        self.whole = build_model(self.config, manifest.weight)
        self.model = self.share.cut(self.whole)
        self._wholes = self.share.wholes
