"""The native operations and their PyTorch reference, side by side on the same weights."""

import numpy as np
import torch

from outsize import _native
from outsize.formats.layouts import BF16, F16, F32, FORMATS, Q4Z, Q8
from outsize.formats.pack import random_matrix
from outsize.formats.unpack import unpack
from outsize.memory.kv import KVPages, PageLayout
from outsize.memory.store import Run
from outsize.memory.weight import Role, Weight
from outsize.memory.workspace import Workspace
from outsize.ops.compute import Compute
from outsize.ops.eager import EagerOps
from outsize.system.sizes import round_up
from support.reference import ReferenceOps

ISAS = _native.supported_isas()
# Each format, and again with int8 activations if it can take either kind.
EVERY_FORMAT = [*dict.fromkeys(x for each in FORMATS.values() for x in (each, each.with_int8))]


def pack(matrix, source, format, isa="portable"):
    rows, columns = matrix.shape
    values = matrix.to(source.dtype).contiguous()
    packed = torch.full([format.matrix_bytes(rows, columns)], 0xFF, dtype=torch.uint8)
    sound = _native.Cpu(isa, 2).pack(
        source.code, format.code, values.data_ptr(), rows, columns, packed.data_ptr()
    )
    return packed if sound else None


def compress(matrix):
    plain = pack(matrix, BF16, BF16)
    out = torch.full([_native.compressed_room(*matrix.shape)], 0xFF, dtype=torch.uint8)
    return out[
        : _native.Cpu("portable", 2).compress(plain.data_ptr(), *matrix.shape, out.data_ptr())
    ]


def in_format(matrix, format):
    """Formats that only checkpoints give get random codes, so that all of theirs are tried."""
    if format.compresses:
        return compress(matrix)
    if format.dtype or format in (Q8, Q4Z):
        return pack(matrix, F32 if format.rotated else format, format)
    rng = np.random.default_rng(int(torch.randint(999, [])))
    return torch.from_numpy(random_matrix(format, *matrix.shape, rng))


class Bench:
    """Stands in for the Store."""

    experts = spilled = None

    def __init__(self, caches=(), kv_format=F16):
        self._layout = PageLayout(caches, kv_format)
        self._packed, self._values = {}, {}

    def matrix(self, values, format, slab_rows=48):
        weight = Weight(
            str(len(self._values)), tuple(values.shape), Role.PROJECTION, format, slab_rows
        )
        self._packed[weight] = slabs = [in_format(part, format) for part in values.split(slab_rows)]
        columns = round_up(values.shape[1], 32 if format.rotated else 1)
        parts = [unpack(slabs[s.index], format, s.rows, columns) for s in weight.slabs]
        self._values[weight.name] = torch.cat(parts)
        return weight

    def gain(self, values):
        weight = Weight(str(len(self._values)), (len(values),), Role.VECTOR, F32, len(values))
        self._values[weight.name] = values
        return weight

    def lease(self, weight):
        return [Run(0, weight.shape[0], [slab.data_ptr() for slab in self._packed[weight]])]

    def lease_out_of_turn(self, slabs):
        (weight,) = [weight for weight in self._packed if weight.name == slabs[0].name]
        return (self._packed[weight][slab.index].data_ptr() for slab in slabs)

    def vector(self, weight):
        return self._values[weight.name].data_ptr()

    def native(self, isa, threads):
        self.kv, self.workspace = KVPages(self._layout, 256), Workspace(1 << 26)
        self.workspace.resize(1 << 26)
        return EagerOps(Compute(_native.Cpu(isa, threads)), self)

    def check(self, work, tolerance=2e-5):
        """`work(ops)` is close to the reference, and the same bits on every ISA and team."""
        expected = work(ReferenceOps(self._values, self._layout.format))
        results = [work(self.native(isa, n)).clone() for isa in ISAS for n in (1, 3)]
        scale = float(expected.abs().max())
        torch.testing.assert_close(results[0], expected, rtol=0, atol=tolerance * scale)
        for result in results[1:]:
            assert torch.equal(result.view(torch.int32), results[0].view(torch.int32))
        return results[0]
