"""Processors that this machine may lack: other instruction sets, many cores, quotas and nodes."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.bench import ISAS, Bench

from outsize import _native
from outsize.formats.codebooks import tables
from outsize.formats.layouts import BF16, FORMATS, Q8
from outsize.memory import arena
from outsize.memory.kv import KVCache
from outsize.ops.batch import Batch, Segment
from outsize.ops.layers import Heads, Linear
from outsize.system import topology

ROOT = Path(__file__).parents[2]
FLAGS = ["-std=c++20", "-O1", "-ffp-contract=off", "-fsigned-char", "-pthread", f"-I{ROOT}/csrc"]
AVX2 = ["-DOUTSIZE_SIMD_AVX2", "-mavx2", "-mfma", "-mf16c"]
CODEBOOK_BYTES = 16 + 2 * 2050
ARM = "aarch64-linux-gnu-g++"


@pytest.fixture(scope="module")
def expected():
    assert all(each.code for each in FORMATS.values() if each.has_codebook)  # That loads them.
    return _native.Cpu("portable", 1).fingerprints()


def all_codebooks():
    """As they lie in memory, for another process."""
    own = {each.code: tables(each.name) for each in FORMATS.values() if each.has_codebook}
    return b"".join(own.get(code, b"").ljust(CODEBOOK_BYTES, b"\0") for code in range(len(FORMATS)))


def printed(folder, source, flags, compiler="g++", runner=()):
    program, source = folder / "program", ROOT / "tests/native" / source
    subprocess.run(
        [compiler, *FLAGS, "-DOUTSIZE_ISA=tried", *flags, source, "-o", program], check=True
    )
    lines = subprocess.check_output([*runner, program], input=all_codebooks()).decode().splitlines()
    return {name: int(value) for name, value in map(str.split, lines)}


def test_every_build_here_has_the_same_fingerprints(isa, expected):
    assert _native.Cpu(isa, 3).fingerprints() == expected
    assert len(set(expected.values())) == 7


@pytest.mark.thorough
@pytest.mark.skipif("avx2" not in ISAS, reason="the models run on AVX2")
def test_avx_vnni_and_amx_on_their_models(tmp_path, expected):
    """Tokens that fill no tile go to the vectors, so one build tries both."""
    found = printed(tmp_path, "modelled.cpp", [*AVX2, "-DOUTSIZE_VNNI", "-DOUTSIZE_AMX"])
    assert found["quantised"] == expected["quantised"]
    assert found["products"] > 0


@pytest.mark.thorough
@pytest.mark.skipif("avx512" not in ISAS, reason="the models run on AVX-512")
def test_avx512_vnni_and_amx_on_their_models(tmp_path, expected):
    avx512 = ["-DOUTSIZE_SIMD_AVX512", *AVX2[1:], "-mavx512f", "-mavx512bw", "-mavx512vl"]
    found = printed(tmp_path, "modelled.cpp", [*avx512, "-DOUTSIZE_VNNI", "-DOUTSIZE_AMX"])
    assert found["quantised"] == expected["quantised"]


@pytest.mark.thorough
def test_neon_under_emulation(tmp_path, expected):
    assert all(map(shutil.which, [ARM, "qemu-aarch64"])), (
        "install g++-aarch64-linux-gnu and qemu-user"
    )
    strict = ["-Wall", "-Wextra", "-Werror", "-Wno-subobject-linkage"]
    others = [ROOT / "csrc" / name for name in ("dispatch.cpp", "os.cpp")]
    subprocess.run([ARM, *FLAGS, *strict, "-fsyntax-only", *others], check=True)
    flags = ["-O3", "-static", "-DOUTSIZE_SIMD_NEON", "-march=armv8.2-a+dotprod", *strict]
    assert (
        printed(tmp_path, "whole.cpp", flags, ARM, ["qemu-aarch64", "-cpu", "neoverse-n1"])
        == expected
    )


# QEMU's AVX2 will not do: unlike a processor, it flushes subnormals when it converts f16.
@pytest.mark.thorough
@pytest.mark.skipif("avx2" not in ISAS, reason="Valgrind needs AVX2 to offer it")
@pytest.mark.parametrize(
    ("emulator", "best"),
    [("valgrind -q --tool=none", "avx2"), ("qemu-x86_64 -cpu Nehalem", "portable")],
)
def test_older_processors_under_emulation(emulator, best, expected):
    assert shutil.which(emulator.split()[0]), "install valgrind and qemu-user"
    script = (
        "import json, sys; from outsize._native import *; isas = list(supported_isas()); "
        f"[set_codebook(n, sys.stdin.buffer.read({CODEBOOK_BYTES})) "
        f"for n in range({len(FORMATS)})]; "
        "print(json.dumps({isa: Cpu(isa, 1).fingerprints() for isa in isas}))"
    )
    command = [*emulator.split(), sys.executable, "-c", script]
    found = json.loads(subprocess.check_output(command, input=all_codebooks()))
    assert found == {best: expected, "portable": expected}


@pytest.mark.parametrize("format", [BF16, Q8], ids=["bf16", "q8"])
@pytest.mark.parametrize("tokens", [1, 16, 40, 512])
def test_64_threads_all_get_a_share_of_a_matmul(format, tokens):
    bench, x = Bench(), torch.randn(tokens, 32)
    layer = Linear(bench.matrix(torch.randn(2048, 32), format, slab_rows=960))
    alone = bench.native(ISAS[0], 1).linear(x, layer)[0].clone()
    ops = bench.native(ISAS[0], 64)
    assert torch.equal(ops.linear(x, layer)[0], alone)
    items = ops.compute.cpu.take_widest()
    assert items / (-(-items // 64) * 64) >= 0.75


@pytest.mark.parametrize("window", [None, 2100])
def test_64_threads_share_one_long_context(window):
    def last(threads):
        torch.manual_seed(0)
        ops, pages = Bench([cache]).native(ISAS[0], threads), list(range(256))
        for start, count in (0, 4000), (4000, 1):
            q, k, v = (torch.randn(count, 8 * heads) for heads in (8, 8, 8))
            ops.compute.cpu.take_widest()
            out = ops.attention(
                q, k, v, Heads(cache, 0.3), Batch([Segment([0] * count, start, pages)])
            )
        return out.clone(), ops.compute.cpu.take_widest()

    cache = KVCache(8, 8, window)
    (alone, _), (together, items) = last(1), last(64)
    assert torch.equal(together, alone)
    assert items >= 64


def machine(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


@pytest.mark.parametrize(
    ("membership", "quotas", "cores"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000"}, 4),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 2),
        ("0::/elsewhere", {"cpu.max": "10000 100000"}, 1),
        (
            "3:cpu,cpuacct:/a",
            {"cpu/a/cpu.cfs_quota_us": 290000, "cpu/a/cpu.cfs_period_us": 100000},
            3,
        ),
        ("3:cpu,cpuacct:/a", {"cpu/a/cpu.cfs_quota_us": -1, "cpu/a/cpu.cfs_period_us": 100000}, 4),
    ],
)
def test_threads_follow_physical_cores_and_quotas(tmp_path, monkeypatch, membership, quotas, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    files = {siblings.format(cpu): f"{cpu % 4},{cpu % 4 + 4}" for cpu in range(8)}
    files |= {f"sys/fs/cgroup/{name}": text for name, text in quotas.items()}
    assert (
        topology.usable_cores(machine(tmp_path, files | {"proc/self/cgroup": membership})) == cores
    )


def test_memory_is_spread_over_the_nodes_of_the_allowed_cores(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {1, 2})
    files = {f"sys/devices/system/cpu/cpu{cpu}/node{cpu // 2}/cpulist": "" for cpu in range(6)}
    nodes = topology.memory_nodes(machine(tmp_path, files))
    assert nodes == [0, 1]
    policies = Path("/proc/self/numa_maps")
    if not (policies.exists() and _native.Mapping(1).interleave([0])):
        pytest.skip("this kernel or container sets no memory policies")
    monkeypatch.setattr(arena, "_nodes", lambda: nodes)
    spread = arena.Arena(1)
    assert f"{spread.address:x} interleave:0" in policies.read_text()
