"""What streaming is built on: checked reads, the I/O threads, the ring and the expert cache."""

import ctypes
import multiprocessing
import os
import random
import signal
import threading
import time
from concurrent.futures import Future
from contextlib import closing
from itertools import accumulate, chain, cycle, islice
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
import xxhash
from support.driving import flip_byte

from outsize import _native
from outsize.errors import DamagedError
from outsize.formats.layouts import BF16
from outsize.memory.arena import GRANULE, Arena
from outsize.memory.drive import CheckedFile, Extent, ReadPattern, SlabFile, SlabSource, checksum
from outsize.memory.experts import ExpertCache, Experts
from outsize.memory.io_threads import IoExecutor
from outsize.memory.ring import Ring, SlabRing
from outsize.memory.space import RAM
from outsize.memory.weight import Role, Slab, Weight

PAGE = 4096
CPU = _native.Cpu("portable", 1)


def finished(error=None):
    future = Future()
    future.set_exception(error) if error else future.set_result(None)
    return future


def test_the_checksum_is_xxh3():
    data = np.frombuffer(random.Random(0).randbytes(3 << 20), np.uint8)
    edges = (size + off for size in (4096, 5120, 1 << 20) for off in (-65, -64, -1, 0, 1, 64))
    for size in chain(range(2200), edges):
        part = data[size % 7 :][:size]
        assert _native.xxh3_64(part.ctypes.data, size) == xxhash.xxh3_64_intdigest(part), size


class Packed:
    """A file of random slabs, in another order than they are given."""

    def __init__(self, path, slabs):
        rng = random.Random(0)
        self.path, self.data = path, {slab: rng.randbytes(slab.size) for slab in slabs}
        stored = slabs[2:] + slabs[:2]
        path.write_bytes(b"".join(map(self.data.get, stored)))
        starts = accumulate((slab.size for slab in stored), initial=0)
        pairs = zip(stored, starts, strict=False)
        self.extents = {slab: Extent(start, checksum(self.data[slab])) for slab, start in pairs}

    def open(self):
        return closing(SlabFile(self.path, self.extents.get, ReadPattern(PAGE, 3)))

    def holds(self, slab, address):
        return ctypes.string_at(address, slab.size) == self.data[slab]


def slabs_of(*pages):
    return [Slab(f"slab {n}", 0, 0, 16, count * PAGE) for n, count in enumerate(pages)]


def test_a_checked_read_names_its_fault(tmp_path):
    slabs, buffer = slabs_of(1, 9, 2), Arena(GRANULE)
    packed = Packed(tmp_path / os.fsdecode(b"\xff"), slabs)
    file, sizes = CheckedFile(packed.path, ReadPattern(PAGE, 3)), [slab.size for slab in slabs]
    extents = list(map(packed.extents.get, slabs))
    file.read_all(buffer.address, sizes, extents, "all")
    assert buffer.view(sum(sizes)) == b"".join(packed.data.values())
    for fault, extent in {
        "fails its checksum": extents[1]._replace(checksum=1),
        "is not well formed": extents[1]._replace(compressed=(16, 64)),
        "cannot be read (No data available)": extents[1]._replace(offset=8 * PAGE),
    }.items():
        with pytest.raises(DamagedError) as raised:
            file.read(buffer.address, sizes[1], extent, "it")
        assert str(raised.value) == f"{packed.path} is damaged: it {fault}."
    file.close()
    with pytest.raises(RuntimeError, match="closed"):
        file.read(buffer.address, sizes[0], extents[0], "it")


def test_a_full_queue_keeps_to_its_width_and_holds_up_no_other():
    full, gate, started = IoExecutor(2), threading.Event(), threading.Semaphore(0)
    jobs = [full.submit(lambda: started.release() or gate.wait(30)) for _ in range(5)]
    assert all(started.acquire(timeout=30) for _ in range(2))
    assert isinstance(IoExecutor(1).submit(divmod, 1, 0).exception(30), ZeroDivisionError)
    full.shutdown(wait=False, cancel_futures=True)
    gate.set()
    full.shutdown(cancel_futures=True)
    assert [job.cancelled() for job in jobs] == [False, False, True, True, True]


def test_a_forked_child_has_io_threads_of_its_own():
    def use():
        assert IoExecutor(1).submit(os.getpid).result(20) == os.getpid()

    use()
    (child := multiprocessing.get_context("fork").Process(target=use, daemon=True)).start()
    child.join(30)
    assert child.exitcode == 0


class Item(NamedTuple):
    number: int
    size: int


@pytest.mark.parametrize("seed", range(3))
def test_the_ring_gives_each_item_whole_in_any_order(seed):
    """Reads and writes are slow, and a write checks that nothing has landed on its item."""
    rng, io, writes = random.Random(seed), IoExecutor(4), []
    items = [Item(number, rng.randrange(1, GRANULE // 5)) for number in range(1, 20)]

    def fill(item, address):
        time.sleep(rng.random() / 2000)
        ctypes.memset(address, item.number, item.size)

    def check(item, address):
        time.sleep(rng.random() / 2000)
        assert ctypes.string_at(address, item.size) == bytes([item.number]) * item.size

    ring = Ring(GRANULE, lambda *given: io.submit(fill, *given))
    ring.follow(cycle(items))
    for _ in range(150):
        first = Item(*ring.upcoming) if rng.random() < 0.7 else rng.choice(items)
        held = {first: ring.take(first)}
        if (second := ring.upcoming) != first:
            held[second] = ring.take(second)
        for item, address in held.items():
            check(item, address)
            writes.append(io.submit(check, item, address) if rng.random() < 0.3 else None)
            ring.release(item, writes[-1])
    assert not any(write.exception() for write in writes if write)
    ring.empty()


def test_the_ring_reports_a_failed_read_a_failed_write_and_too_much_held():
    good, bad, large = Item(0, 1), Item(1, 1), Item(2, GRANULE)
    ring = Ring(GRANULE, lambda item, _: finished(OSError("read") if item == bad else None))
    with pytest.raises(OSError, match="read"):
        ring.take(bad)
    ring.follow([good, good])
    ring.take(good)
    with pytest.raises(OSError, match="write"):
        ring.release(good, finished(OSError("write")))
    ring.take(good)
    with pytest.raises(ValueError, match="more is held"):
        ring.take(large)


class Noted(SlabSource):
    """Reads nothing, at once, and notes what it is asked for."""

    def __init__(self):
        super().__init__()
        self.fetched = []

    def read(self, slab, address):
        self.fetched.append(slab)

    def fetch_all(self, slabs, address):
        self.read(slabs[0], address)
        return finished()


@pytest.mark.parametrize(("count", "ahead"), [(1, 1), (5, 5), (8, 8), (9, 4), (17, 5), (81, 7)])
def test_streamed_slabs_have_fixed_places_and_reading_runs_on_into_the_next_pass(count, ahead):
    """The ring has room for 8."""
    slabs, source = slabs_of(*[GRANULE // 8 // PAGE] * count), Noted()
    ring, places = SlabRing(GRANULE, source, 0, RAM), {}
    ring.cycle(slabs)
    for taken, slab in enumerate(slabs * 3, 1):
        assert places.setdefault(slab, address := ring.take(slab)) == address
        ring.release(slab)
        assert len(source.fetched) - taken >= ahead
    assert source.fetched == list(islice(cycle(slabs), len(source.fetched)))
    assert ring.streamed_bytes == 3 * count * GRANULE // 8


def record_pass(ring, slabs, out):
    """It copies the slabs end to end."""
    (program := _native.Program()).start_recording([])
    for slab, start in zip(slabs, accumulate((s.size for s in slabs), initial=0), strict=False):
        CPU.copy(out.address + start, ring.take(slab), slab.size)
        ring.release(slab)
    program.stop_recording()
    assert program.whole
    return program


def test_a_streamed_pass_is_replayed_also_after_one_that_failed(tmp_path):
    slabs = slabs_of(*random.Random(0).choices(range(1, 120), k=40))
    packed, out = Packed(tmp_path / "file", slabs), Arena(sum(slab.size for slab in slabs))
    expected = b"".join(packed.data.values())
    with packed.open() as file:
        (ring := SlabRing(GRANULE, file, 0, RAM)).cycle(slabs)
        program = record_pass(ring, slabs, out)
        flip_byte(packed.path, packed.extents[slabs[25]].offset)
        with pytest.raises(DamagedError, match="slab 25 fails its checksum"):
            CPU.replay(program, [])
        flip_byte(packed.path, packed.extents[slabs[25]].offset)
        for _ in range(2):
            out.keep_first(0)
            CPU.replay(program, [])
            assert out.view(len(expected)) == expected
        ring.empty()


def test_ctrl_c_ends_a_long_replay(tmp_path):
    slabs = slabs_of(*[100] * 8)
    packed, out = Packed(tmp_path / "file", slabs), Arena(800 * PAGE)
    with packed.open() as file:
        with mock.patch.object(file, "numbered", Noted().numbered):  # To record it quickly.
            (ring := SlabRing(GRANULE, file, 0, RAM)).cycle(slabs)
        (program := _native.Program()).start_recording([])
        for slab in slabs * 400:
            ring.take(slab)
            ring.release(slab)
        program.stop_recording()
        ring.cycle(slabs)
        whole = ring.streamed_bytes
        handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.01)
            with pytest.raises(KeyboardInterrupt):
                CPU.replay(program, [])
        finally:
            signal.signal(signal.SIGALRM, handler)
        assert ring.streamed_bytes < 2 * whole
        record_pass(ring, slabs, out)
        assert out.view(800 * PAGE) == b"".join(packed.data.values())
        ring.empty()


def expert_weights(count):
    """Each matrix has two slabs."""
    names = (f"experts.{n}.{kind}.weight" for n in range(count) for kind in ("gate", "up", "down"))
    return [Weight(name, (32, 32), Role.EXPERT, BF16, 16) for name in names]


def layer_of(numbers):
    matrix = _native.ExpertMatrix(BF16.code, BF16.activations, 32, 32, 16)
    return _native.ExpertLayer([matrix] * 3, "glu", (1, 0, 0), numbers, [])


def routed(logits, top_k):
    routing = _native.Routing(len(logits), top_k, False, 0, 0, 1)
    logits, weights = logits.astype(np.float32), np.empty(top_k, np.float32)
    CPU.route(routing, logits.ctypes.data, 0, 1, weights.ctypes.data)
    return routing


def test_the_cache_evicts_the_lowest_score_that_no_layer_is_waiting_for():
    layers, count, slots, rng = 7, 100, 150, np.random.default_rng(0)
    experts, source = Experts(expert_weights(layers * count)), Noted()
    (cache := ExpertCache(experts, source, Arena(experts.total_bytes))).resize(slots)
    held, scores, loaded = set(), np.zeros(layers * count, np.float32), []

    def load(numbers, spared):
        for number in (number for number in numbers if number not in held):
            if len(held) == slots:
                held.remove(min(held - set(spared), key=lambda n: (scores[n], n)))
            held.add(number)
            loaded.append(experts.matrices[number][0].slabs[0])

    for first in islice(cycle(range(0, layers * count, count)), 300):
        own, following = (range(n, n + count) for n in (first, (first + count) % len(scores)))
        routing, likely = (
            routed(rng.normal(size=count) + np.arange(count) / 30, k) for k in (8, 6)
        )
        cache.request(layer_of(own), routing)
        load(wanted := [own[expert] for expert in routing.used()], wanted)
        cache.observe(layer_of(own), routing)
        scores[own] += 0.04 * (np.diff(routing.starts) - scores[own])
        np.testing.assert_allclose(cache.scores, scores, rtol=1e-4)
        scores[:] = cache.scores  # Or rounding would break ties differently.
        cache.prefetch(layer_of(following), likely)
        load(expected := [following[expert] for expert in likely.used()], wanted + expected)
        given = [expert for wave in iter(cache.next_wave, []) for expert, _ in wave]
        assert sorted(given) == routing.used()
    assert source.fetched == loaded
    assert min(cache.hits, cache.prefetched, cache.misses) > 0
    assert cache.hits + cache.prefetched + cache.misses == 300 * 8


def test_waves_hold_the_right_bytes_through_resizing_faults_and_resident_experts(tmp_path):
    weights, rng = expert_weights(12), np.random.default_rng(0)
    slabs = [slab for weight in weights for slab in weight.slabs]
    packed, layer = Packed(tmp_path / "file", slabs), layer_of(range(12))
    # The last expert is resident, and the one before it only in part.
    resident = {slab: np.frombuffer(packed.data[slab], np.uint8) for slab in slabs[-8:]}

    def step(top_k):
        cache.request(layer, routing := routed(rng.normal(size=12), top_k))
        cache.observe(layer, routing)
        for expert, addresses in chain.from_iterable(iter(cache.next_wave, [])):
            assert all(map(packed.holds, slabs[6 * expert :][:6], addresses))
            assert (addresses[0] == file.resident(slabs[-6])) == (expert == 11)

    with packed.open() as file:
        file.resident = lambda slab: resident[slab].ctypes.data if slab in resident else None
        experts = Experts(weights, file.resident)
        cache = ExpertCache(experts, file, Arena(experts.total_bytes))
        for slots in 1, 9, 3, 11, 2:
            cache.resize(slots)
            for _ in range(9):
                step(5)
        flip_byte(packed.path, packed.extents[slabs[20]].offset)
        cache.resize(0)
        cache.resize(2)
        with pytest.raises(DamagedError, match=r"experts\.3 fails its checksum"):
            step(12)
        flip_byte(packed.path, packed.extents[slabs[20]].offset)
        step(12)
        cache.resize(experts.count)
        assert (experts.count, cache.is_whole) == (11, False)
        step(12)
        assert cache.is_whole
