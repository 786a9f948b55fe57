"""The record of what a packed model holds. Writing it is what makes the model complete."""

from dataclasses import asdict, dataclass, field
from pathlib import Path

from outsize._native import PANEL_ROWS
from outsize.checkpoint.records import RecordFormat
from outsize.errors import DamagedError, ModelError
from outsize.formats.layouts import COMPRESSED, FORMATS
from outsize.memory.drive import Extent
from outsize.memory.weight import ALIGNMENT, LOSSLESS, PRECISIONS, Role, Weight
from outsize.sizes import ceil_div

VERSION = 4  # Each only adds to the one before.
MANIFEST_FILE = "outsize.json"
JOURNAL_FILE = "outsize-partial.json"  # The manifest so far, while packing.
WEIGHTS_FILE = "weights.outsize"
LOCK_FILE = ".outsize.lock"
_RECORD = RecordFormat("model", VERSION)


@dataclass(frozen=True)
class PackedTensor:
    shape: list[int]
    format: str
    slab_rows: int
    offset: int
    checksums: list[str]
    sizes: list[int] = field(default_factory=list)  # Of each slab, if it is compressed.


@dataclass
class Manifest:
    source: str
    fingerprint: str  # Of the source's weights, and of which tensors the model takes from them.
    precision: str
    size: int = 0
    tensors: dict[str, PackedTensor] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> "Manifest":
        body = _RECORD.read(path)
        try:
            tensors = {name: PackedTensor(**entry) for name, entry in body["tensors"].items()}
            manifest = cls(**{**body, "tensors": tensors})
            if not manifest._is_well_formed():
                raise ValueError("types")
            return manifest
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise DamagedError(f"{path} is damaged.") from error

    def _is_well_formed(self) -> bool:
        def counts(*values: object) -> bool:
            return all(type(value) is int and 0 <= value < 1 << 60 for value in values)

        return (
            counts(self.size)
            and type(self.source) is type(self.fingerprint) is str
            and self.precision in (*PRECISIONS, LOSSLESS)
            and all(
                counts(*each.shape, each.slab_rows, each.offset, *each.sizes)
                and type(each.format) is str
                and all(0 <= int(text, 16) < 1 << 64 for text in each.checksums)
                for each in self.tensors.values()
            )
        )

    def write(self, path: Path) -> None:
        _RECORD.write(path, asdict(self))

    def contents(self) -> dict[str, tuple[str, list[str]]]:
        """Stands for every bit of the weights."""
        return {name: (tensor.format, tensor.checksums) for name, tensor in self.tensors.items()}

    def weight(self, name: str, shape: tuple[int, ...], role: Role) -> Weight:
        tensor = self.tensors.get(name)
        if tensor is None or tuple(tensor.shape) != shape:
            raise ModelError(
                f"config.json asks for {name} of shape {list(shape)}, which the packed model "
                "does not hold. Restore config.json, or pack the model again."
            )
        format, sizes = FORMATS.get(tensor.format, FORMATS["f32"]), tuple(tensor.sizes)
        weight = Weight(name, shape, role, format, tensor.slab_rows, sizes)
        # The kernels trust this geometry, and a packed model may come from anyone.
        step = shape[0] if role is Role.VECTOR else PANEL_ROWS
        if (
            tensor.format not in FORMATS
            or tensor.slab_rows <= 0
            or tensor.slab_rows % step
            or ceil_div(shape[0], tensor.slab_rows) != len(tensor.checksums)
            or len(sizes) != (len(tensor.checksums) if format is COMPRESSED else 0)
            or any(size == 0 or size % ALIGNMENT for size in sizes)
            or (format is COMPRESSED and role in (Role.VECTOR, Role.LATENT))
        ):
            raise DamagedError(f"The packed model's record of {name} is damaged.")
        return weight

    def extents(self, weight: Weight) -> list[Extent]:
        tensor = self.tensors[weight.name]
        extents, offset = [], tensor.offset
        for slab, expected in zip(weight.slabs, tensor.checksums, strict=True):
            shape = (slab.rows, weight.shape[1]) if weight.format is COMPRESSED else None
            extents.append(Extent(offset, int(expected, 16), shape))
            offset += slab.size
        return extents


def read_packed(folder: Path) -> Manifest:
    """The manifest of a complete packed model."""
    manifest, path = Manifest.read(folder / MANIFEST_FILE), folder / WEIGHTS_FILE
    if not path.is_file() or path.stat().st_size < manifest.size:
        raise DamagedError(f"{path} is missing or cut short.")
    return manifest
