"""Reads lines of a slab's panels. A line holds one value for each of a panel's 16 rows.

Places and sizes count units of 32 bytes, and what lies past a panel's `size` reads as 0. With no
`size`, nothing is masked.

Integer formats are unpacked by groups of 32 columns. A tile has two in each row, so a vector with
an entry for each group gives every thread of a panel's warp one group to itself, whose scales it
works out just once. The functions from `sides` on give such vectors.
"""

import triton
import triton.language as tl


@triton.jit
def at(address, kind: tl.constexpr):
    return address.to(tl.int64).to(tl.pointer_type(kind))


@triton.jit
def aligned_at(address, kind: tl.constexpr):
    """A pointer that the compiler knows to be aligned, so that it may load 16 bytes at once.

    It cannot call `at`: a hint on a call's result is lost when the call is inlined.
    """
    return tl.multiple_of(address.to(tl.int64).to(tl.pointer_type(kind)), 16)


@triton.jit
def floats_at(address, aligned: tl.constexpr):
    return aligned_at(address, tl.float32) if aligned else at(address, tl.float32)


@triton.jit
def _load(panels, size, place, kind: tl.constexpr):
    """[panels, places], where a `place` counts values."""
    pointers = aligned_at(panels, kind)[:, None] + place
    each: tl.constexpr = 256 // kind.primitive_bitwidth
    return tl.load(pointers) if size is None else tl.load(pointers, place < size * each, 0)


@triton.jit
def read_lines(panels, size, start, count: tl.constexpr, kind: tl.constexpr):
    """[rows, count], from `start` on in each of the `panels`. The load keeps the order of memory,
    or Triton would copy it to shared memory one word at a time."""
    place = start * (256 // kind.primitive_bitwidth) + tl.arange(0, 16 * count)[None, :]
    values = tl.reshape(_load(panels, size, place, kind), (panels.shape[0], count, 16))
    return tl.reshape(tl.permute(values, (0, 2, 1)), (16 * panels.shape[0], count))


@triton.jit
def read_pairs(panels, size, start, kind: tl.constexpr):
    """[rows, 64], from lines that hold two 16-bit values for each row. Tensor cores take eight rows
    of four lines at once, so those are copied together, to different banks of shared memory."""
    i = tl.arange(0, 1024)[None, :]
    place = start * 16 + i // 128 * 128 + i // 16 % 4 * 32 + i // 64 % 2 * 16 + i % 16
    values = tl.reshape(_load(panels, size, place, kind), (panels.shape[0], 8, 2, 4, 8, 2))
    return tl.reshape(tl.permute(values, (0, 2, 4, 1, 3, 5)), (16 * panels.shape[0], 64))


@triton.jit
def sides(panels):
    """For each group, 0 if it is the first of its row in the tile, and otherwise 1."""
    return tl.arange(0, 32 * panels.shape[0]) % 2


@triton.jit
def read_field(panels, size, start, line, bits: tl.constexpr):
    """Each group's value in its `line` from `start`, in the low `bits` of a word. It reads whole
    words, since nothing smaller can be copied asynchronously."""
    count: tl.constexpr = 32 * panels.shape[0]
    row = tl.arange(0, count) // 2 % 16
    place = start * 8 + line * (bits // 2) + row // (32 // bits)
    own = tl.reshape(tl.broadcast_to(panels[:, None], (panels.shape[0], 32)), (count,))
    pointers = at(own, tl.int32) + place
    words = tl.load(pointers) if size is None else tl.load(pointers, place < size * 8, 0)
    return words >> (row * bits % 32)


@triton.jit
def slots(count: tl.constexpr):
    """What `read_words_at` wants a place for: which of a group's words, and the group's side."""
    slot = tl.arange(0, 32 * count)[None, :] // 16
    return slot // 2, slot % 2


@triton.jit
def read_words_at(panels, size, starts, kind: tl.constexpr):
    """A tuple of each group's words, from the lines that the `slots` start at. Four or more of 32
    bits make a thread's share 16 bytes."""
    count: tl.constexpr = starts.shape[1] // 32
    place = starts * (256 // kind.primitive_bitwidth) + tl.arange(0, 32 * count)[None, :] % 16
    values = tl.reshape(_load(panels, size, place, kind), (panels.shape[0], count, 2, 16))
    return _apart(tl.reshape(tl.permute(values, (0, 3, 2, 1)), (32 * panels.shape[0], count)))


@triton.jit
def read_words(panels, size, start, step, count: tl.constexpr):
    """Consecutive ones, which for a row's second group start a `step` later."""
    word, side = slots(count)
    return read_words_at(panels, size, start + side * step + 2 * word, tl.int32)


@triton.jit
def read_shared(panels, size, start, count: tl.constexpr):
    """Consecutive ones, which are the same for both of a row's groups."""
    words = read_lines(panels, size, start, count, tl.int32)
    words = tl.broadcast_to(words[:, None, :], (words.shape[0], 2, count))
    return _apart(tl.reshape(words, (32 * panels.shape[0], count)))


@triton.jit
def one_word(panels, size, start, quarter, step: tl.constexpr = 8):
    """Where each of a block's eight groups has one, and the last four's lie a `step` later. It
    reads those of every quarter, which makes 16 bytes."""
    slot, side = slots(4)
    starts = start + slot // 2 * step + slot % 2 * 4 + 2 * side
    return _one_of(read_words_at(panels, size, starts, tl.int32), quarter)


@triton.jit
def two_words(panels, size, start, quarter, step: tl.constexpr = 8):
    """Where each has two, and the next quarter's lie a `step` later. It reads two quarters'."""
    slot, side = slots(4)
    starts = start + (quarter // 2 * 2 + slot // 2) * step + 4 * side + slot % 2 * 2
    return _two_of(read_words_at(panels, size, starts, tl.int32), quarter % 2)


@triton.jit
def half_word(panels, size, start, quarter):
    """Where each has 16 bits, which it gives lowest."""
    return _one_of(read_shared(panels, size, start, 4), quarter) >> (16 * sides(panels))


@triton.jit
def one_byte(panels, size, start, quarter):
    """Where each has 8 bits, which it gives lowest."""
    word = read_field(panels, size, start, quarter // 2, 32)
    return word >> (quarter % 2 * 16 + 8 * sides(panels))


@triton.jit
def _two_of(words, second):
    return tl.where(second == 0, words[0], words[2]), tl.where(second == 0, words[1], words[3])


@triton.jit
def _one_of(words, quarter):
    first, second = _two_of(words, quarter // 2)
    return tl.where(quarter % 2 == 0, first, second)


@triton.jit
def _apart(x):
    """A tuple of the 4, 8 or 16 columns. Splitting makes Triton give each thread a row."""
    parts = (x,)
    for _ in tl.static_range(2 + x.shape[1] // 8):
        pairs = [tl.split(tl.reshape(p, (p.shape[0], p.shape[1] // 2, 2))) for p in parts]
        parts = [pair[0] for pair in pairs] + [pair[1] for pair in pairs]
    return [tl.reshape(part, (x.shape[0],)) for part in parts]
