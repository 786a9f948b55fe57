"""One weight's rows, wherever they lie in a checkpoint's tensor."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
import torch

from outsize.checkpoint.quantisation import FP8_TENSOR, Quantisation
from outsize.checkpoint.quantised import CompanionNames, QuantisedTensor, check_shape, codes_types
from outsize.checkpoint.safetensors_file import StoredTensor
from outsize.checkpoint.schemes import Scheme
from outsize.checkpoint.stored_rows import StoredRows, rows_in
from outsize.errors import ModelError
from outsize.formats.interleaving import RowField
from outsize.formats.layouts import F32, Format
from outsize.formats.pack import widen
from outsize.memory.stack import Stack
from outsize.memory.weight import Role, Weight

_INTEGERS = {"I32": "<i4", "I64": "<i8"}


@dataclass(frozen=True)
class TensorSlice:
    """A weight in a safetensors file: the part at `index` of a tensor's `stack`.

    A quantised one has the `schemes` that it may be in, the likeliest first. Its format is a
    forecast, and it cannot be read, until it has been given its companions.
    """

    tensor: StoredTensor
    format: Format
    stack: Stack
    index: int
    schemes: tuple[Scheme, ...] = ()
    quantised: QuantisedTensor | None = None

    @property
    def weight(self) -> Weight:
        return self.stack.parts[self.index]

    @property
    def companions(self) -> tuple[str, ...]:
        """The names that its scales, zero points and the like may have."""
        return tuple(chain(*CompanionNames.of(self.tensor))) if self.schemes else ()

    @property
    def tensors(self) -> list[StoredTensor]:
        return self.quantised.tensors if self.quantised else [self.tensor]

    def with_companions(self, found: Mapping[str, StoredTensor]) -> "TensorSlice":
        """A config may name modules in a way of its own, so the scheme is the first that fits."""
        if not (schemes := self.schemes):
            return self
        if any(name in found for name in CompanionNames.of(self.tensor).zeros):
            schemes = tuple(sorted(schemes, key=lambda scheme: scheme.symmetric))
        elif not schemes[0].symmetric:
            schemes = schemes[:1]
        stack, errors = self.stack, []
        shape = *stack.shape[:-2], stack.matrix_rows, self.weight.shape[1]
        for scheme in schemes:
            try:
                whole = QuantisedTensor(self.tensor, scheme, shape, found)
                return TensorSlice(self.tensor, whole.format, stack, self.index, (scheme,), whole)
            except ModelError as error:
                errors.append(error)
        raise errors[0]

    def stored_rows(self) -> StoredRows | None:
        """None if it takes more than interleaving, and so has to come through `read`."""
        stack, format = self.stack, self.format
        first, order = rows_in(stack, self.index)
        if self.schemes:
            assert self.quantised
            matrix, first = divmod(first, stack.matrix_rows)
            fields = self.quantised.fields(matrix)
            return StoredRows(fields, first, order, -format.nibble_run) if fields else None
        if stack.transposed or self.weight.role is Role.VECTOR:
            return None
        row_bytes, size = self.weight.shape[1] * format.value_bytes, format.code_bytes
        field = RowField(self.tensor.start, row_bytes, size, size)
        return StoredRows([(self.tensor.path, field)], first, order)

    def read_vector(self) -> np.ndarray:
        if self.stack.integer:
            return _integers(self.tensor).astype(np.float32)
        values = widen(self._read(0, self.weight.shape[0]), self.format.dtype)
        return values + self.stack.shift if self.stack.shift else values

    def read(self, first: int, count: int) -> np.ndarray | None:
        """Rows of floats as they are, and codes packed. None if those hold what is not a number."""
        if not self.schemes:
            return self._read(first, count)
        assert self.quantised
        return self.quantised.read(*self.stack.locate(self.index, first, count))

    def _read(self, first: int, count: int) -> np.ndarray:
        """The bytes of each row of floats."""
        stack, height = self.stack, self.stack.matrix_rows
        matrix, rows = stack.locate(self.index, first, count)
        if not stack.transposed:
            row_bytes = self.format.value_bytes * math.prod(self.weight.shape[1:])
            return self.tensor.read_rows(matrix * height + rows, row_bytes)
        size, columns = self.format.value_bytes, self.weight.shape[1]
        start, length = matrix * height * columns + int(rows[0]), int(rows[-1] + 1 - rows[0])
        lines = self.tensor.read_lines(start * size, columns, length * size, height * size)
        return np.ascontiguousarray(lines.view(f"u{size}").T[rows - rows[0]]).view(np.uint8)


@dataclass(frozen=True)
class JoinedVector(TensorSlice):
    """A vector whose equal pieces are its `tensor` and those named in `following`."""

    following: Sequence[str] = ()
    others: Sequence[StoredTensor] = ()

    @property
    def companions(self) -> tuple[str, ...]:
        return tuple(self.following)

    @property
    def tensors(self) -> list[StoredTensor]:
        return [self.tensor, *self.others]

    def with_companions(self, found: Mapping[str, StoredTensor]) -> "JoinedVector":
        if lacking := [name for name in self.following if name not in found]:
            raise ModelError(f"The checkpoint lacks {lacking[0]}. Check that it is complete.")
        whole = replace(self, others=[found[name] for name in self.following])
        rows, *rest = self.stack.shape
        for tensor in whole.tensors:
            check_shape(tensor, (rows // len(whole.tensors), *rest))
        return whole

    def read_vector(self) -> np.ndarray:
        return np.concatenate([widen(x.read()[None], x.format.dtype).ravel() for x in self.tensors])


def parts_of(
    tensor: StoredTensor, stack: Stack, quantisation: Quantisation | None
) -> list[TensorSlice]:
    if stack.integer:
        if tensor.dtype not in _INTEGERS:
            raise ModelError(f"{tensor.name} in {tensor.path} is {tensor.dtype}, not I32 or I64.")
        check_shape(tensor, stack.shape)
        if stack.values and (found := _integers(tensor).tolist()) != list(stack.values):
            raise ModelError(
                f"{tensor.name} in {tensor.path} is {found}, but config.json gives "
                f"{list(stack.values)}. Use the config.json that the model was made with."
            )
        return [TensorSlice(tensor, F32, stack, 0) for _ in stack.parts]
    schemes = _schemes(tensor, stack, quantisation) if quantisation else ()
    format = (schemes and schemes[0].format(torch.bfloat16)) or tensor.format
    # Releases differ in the dimensions of 1 that they give a vector.
    is_vector = stack.parts[0].role is Role.VECTOR
    if not (schemes or (is_vector and _squeezed(tensor.shape) == _squeezed(stack.shape))):
        check_shape(tensor, stack.shape)
    return [TensorSlice(tensor, format, stack, index, schemes) for index in range(len(stack.parts))]


def _integers(tensor: StoredTensor) -> np.ndarray:
    return tensor.read().view(_INTEGERS[tensor.dtype])


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [side for side in shape if side != 1]


def _schemes(tensor: StoredTensor, stack: Stack, quantisation: Quantisation) -> tuple[Scheme, ...]:
    """Those whose codes that tensor may hold."""
    weight = stack.parts[0]
    if tensor.own_format or weight.role is Role.VECTOR:
        return ()
    if stack.transposed and not tensor.name.endswith("_blocks"):  # Only those have their own order.
        return ()
    named = quantisation.scheme_of(weight.name, weight.role)
    suited = (
        scheme
        for scheme in quantisation.schemes
        if tensor.dtype in codes_types(scheme) and not (scheme.transposed and stack.shape[2:])
    )
    schemes = tuple(sorted(suited, key=lambda scheme: scheme != named))
    # A table may be in FP8 with one scale, whatever the config says of the other matrices.
    if weight.role is Role.TABLE and tensor.dtype in codes_types(FP8_TENSOR):
        return *schemes, FP8_TENSOR
    return schemes
