"""The gates of `python -m benchmarks.gpu_static`."""

import pytest
from support import uninterpreted
from support.marks import thorough

from benchmarks.gpu_compiler import Instruction, inner_loop
from benchmarks.gpu_static import NVIDIA, WEIGHTS

pytestmark = pytest.mark.triton
QUICK = "--targets sm_90 --kernels decode prefill --formats bf16 q4_k"
SASS = """
.L_x_0:
        /*0010*/                   HMMA.16816.F32.BF16 R4, R8, R12, R4 ;
.L_x_1:
        /*0020*/                   LDG.E R2, desc[UR4][R2.64] ;
.L_x_2:
        /*0030*/               @P0 BRA `(.L_x_2) ;
        /*0040*/                   HGMMA.64x128x16.F32.BF16 R24, R88, gdesc[UR8], R24, gsb0 ;
        /*0050*/              @!P1 BRA `(.L_x_1) ;
        /*0060*/               @P2 BRA `(.L_x_0) ;
"""
SPOILED = """
from benchmarks import gpu_compiler, gpu_static

launch = gpu_compiler.Compiler.launch
gpu_compiler.Compiler.launch = lambda *x, **constants: launch(*x, **constants | {})
gpu_static.main()
"""
UNPREPARED = """
from benchmarks.gpu_static import *

for target in map(TARGETS.get, NVIDIA):
    x, out = torch.empty(2, 300, 4096)
    (compiler := Compiler(target)).matmul(x, 0, [(matrix(BF16, 4096, 4096), out)])
    print(target.card.shared_bytes - compiler.launches[0].compiled.metadata.shared)
"""


def test_the_inner_loop_is_the_innermost_on_tensor_cores():
    loop = inner_loop(SASS)
    assert [each.text[:3] for each in loop] == ["LDG", "BRA", "HGM", "BRA"]
    assert sum(each.multiply_adds for each in loop) == 64 * 128 * 16 // 4


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("cp.async.cg.shared.global [ %r2 + 0 ], [ %rd6 + 0 ], 0x10, %r3", 16),
        ("cp.async.ca.shared.global [ %r2 + 0 ], [ %rd6 + 0 ], 0x4", 4),
        ("ld.global.v2.b32 { %r1, %r2 }, [ %rd6 + 0 ]", 8),
        ("ld.global.nc.b8 %rs1, [%rd6]", 1),
        ("ld.shared.b32 %r1, [%r2]", 0),
    ],
)
def test_the_widths_of_loads(text, size):
    assert Instruction(text, "").loaded_bytes == size


@pytest.mark.parametrize(
    "options",
    [
        QUICK,
        thorough("--targets sm_80 sm_89 sm_120 --kernels prefill --formats bf16"),
        thorough("--targets sm_80 sm_89 sm_90 sm_120 --kernels attention-decode attention-prefill"),
        # The targets share the formats out.
        *(
            thorough(f"--targets {target} --kernels decode --formats {' '.join(WEIGHTS[n::4])}")
            for n, target in enumerate(NVIDIA)
        ),
    ],
    ids=["quick", "bf16", "attention", *NVIDIA],
)
def test_the_hot_kernels_pass(options):
    done = uninterpreted.python("-m", "benchmarks.gpu_static", *options.split())
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]
    assert len(done.stdout.splitlines()) > 6


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("constants", "missed"),
    [
        ({"num_stages": 1}, {"pipelined"}),
        thorough({"maxnreg": 96}, {"spill"}),
        thorough({"prepared": False, "aligned": False, "even": False}, {"loop"}),
    ],
)
def test_a_spoiled_kernel_fails(constants, missed):
    options = "--targets sm_89 --kernels prefill --formats bf16"
    done = uninterpreted.python("-c", SPOILED.format(constants), *options.split())
    assert done.returncode == 1
    assert "missed a gate" in done.stderr
    assert missed <= set(done.stdout.splitlines()[-1].split())


@pytest.mark.thorough
def test_an_input_in_fp32_fits_shared_memory():
    done = uninterpreted.python("-c", UNPREPARED)
    assert [int(spare) >= 0 for spare in done.stdout.split()] == [True] * len(NVIDIA), done
