"""The kernels, in Triton's interpreter and through its compiler."""

import json

import pytest
import torch
from support import tiny, uninterpreted
from support.driving import prompt_logprobs
from support.marks import thorough
from support.simulator import Simulator

from outsize import LLM
from outsize.formats.layouts import FORMATS
from outsize.gpu.problems import MatmulProblem
from outsize.gpu.trust import TOLERANCES, check
from outsize.kernels.interface import KERNEL_NAMES
from outsize.kernels.reference.sparse import SparseKernels
from outsize.ops.elementwise import FUNCTIONS
from outsize.runtime.accelerator import all_cases

pytestmark = [pytest.mark.triton, pytest.mark.filterwarnings("ignore::RuntimeWarning")]
interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="they run on the GPU instead")
CASES = all_cases()
SHARED_LIMITS = {"sm_80": 163 << 10, "sm_89": 99 << 10, "sm_90": 227 << 10, "gfx942": 64 << 10}
MATMULS = {
    "matmul",
    "per_head",
    "attend",
    "input_gradient",
    "weight_gradient",
    "attention_gradient",
}


def interpreting(device, kind):
    from outsize.gpu.triton.launch_gradients import TritonKernels
    from outsize.gpu.triton.tuning import Card

    device.implementation = TritonKernels(device.put, kind, Card())
    return device


def is_slow(case):
    """To interpret. Few formats are needed, since every kernel reads them through `load_tile`."""
    if case.kernel in vars(SparseKernels):
        return (case.kernel, case.label) != ("choose_entries", "f16")
    if "gradient" in case.kernel or "aligned" in case.label or "gated" in case.label:
        return True
    if case.kernel in ("delta_rule", "convolve", "route", "grouped_mlp"):
        return True
    if "attention" in case.kernel and case.kernel != "rotary_attention":
        return True
    format = case.label.split(",")[0]
    quick = {"matmul": ("f16", "q4z"), "embed": ("q4z", "iq2_xs")}.get(case.kernel, ())
    return format in FORMATS and format not in ("bf16", *quick)


def is_interpreted(case):
    """Most formats take only the cases that differ in how they call `load_tile`. A GPU runs all."""
    format, _, rest = case.label.partition(", ")
    sample = "f32", "f16", "bf16", "q8", "q4z", "fp8", "mxfp4", "q4_k", "iq2_xs"
    is_distinct = case.kernel == "embed" or rest == "aligned, 1"
    return is_distinct or format in sample or format not in FORMATS


def test_every_kernel_has_a_case():
    tried = {case.kernel for case in CASES} | {"prepare"}  # Only a matmul can read its result.
    assert tried == set(KERNEL_NAMES)


@interpreted
@pytest.mark.parametrize(
    "case",
    [
        pytest.param(c, marks=[pytest.mark.thorough] * is_slow(c))
        for c in CASES
        if is_interpreted(c)
    ],
    ids=lambda case: f"{case.kernel} {case.label}",
)
def test_against_the_reference(case):
    def error(kind):
        device = interpreting(Simulator(delays=0), kind)
        (verdict,) = check(device, device.kernels(), [case])
        assert verdict.fault is None
        return verdict.error

    # Attention is slow to interpret, so its formats share the two kinds out.
    attends = "attention" in case.kernel
    if case.rounds and (not attends or case.label == "f16"):
        error("rounded")
    if not attends or case.label != "f16":  # In q8, a tie may round either way.
        assert error("f32") <= (1e-3 if attends and "q8" in case.label else TOLERANCES[0])


@interpreted
@pytest.mark.parametrize(
    ("family", "weights"), [("gpt_oss", "q8"), thorough("deepseek_v3", "original")]
)
def test_a_whole_model_is_close_to_the_cpu(family, weights, save, simulate):
    small = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    folder = save(tiny.random_model(family, first_k_dense_replace=0, **small))

    def logprobs(**options):
        with LLM(folder, weights=weights, kv_cache="f32", max_model_len=32, **options) as llm:
            return prompt_logprobs(llm, [5, 70, 200, 9], tiny.VOCAB_SIZE)

    interpreting(simulate(), "f32")
    tolerance = 1e-4 if weights == "original" else 0.1  # Only the CPU rounds its activations.
    torch.testing.assert_close(logprobs(device="cuda"), logprobs(), rtol=0, atol=tolerance)


def compiled(*arguments):
    done = uninterpreted.python("-m", "support.compiling", *arguments)
    assert done.returncode == 0, done.stderr[-3000:]
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.mark.thorough
@pytest.mark.parametrize("target", SHARED_LIMITS)
def test_they_compile(target):
    reports = compiled(target, "--share")
    for report in reports:
        assert report["shared"] <= SHARED_LIMITS[target], report
        assert not report["float_atomics"], report
        if report["kernel"] in MATMULS and report["constants"]["kind"] != "f32":
            assert report["tensor_cores"], report
    kernels = {report["kernel"] for report in reports}
    assert kernels > set(MATMULS)
    assert len(kernels) >= 36
    assert any(report["approximate"] for report in reports) == target.startswith("sm")


@pytest.mark.thorough
def test_portable_math_compiles_to_ieee_operations_alone():
    reports = compiled("sm_89", "--portable")
    assert {report["kernel"] for report in reports} >= {"attend", "attention_gradient", "apply"}
    for report in reports:
        assert report["shared"] <= SHARED_LIMITS["sm_89"], report
        assert not report["approximate"], report
        assert not report["tensor_cores"], report


@interpreted
@pytest.mark.thorough
@pytest.mark.parametrize("rows", [(64,), (32, 32)], ids=["added", "gated"])
def test_hoppers_widest_tile_writes_every_part_of_its_result(rows, monkeypatch):
    from outsize.gpu.triton import launch_matmul
    from outsize.gpu.triton.tuning import MatmulTile

    monkeypatch.setattr(launch_matmul, "matmul_tile", lambda *_: MatmulTile(64, 256, 1, 4, 1))
    function = FUNCTIONS["add"].with_constants(0.7)
    case = MatmulProblem(250, FORMATS["bf16"], 256, rows, function).case()
    device = interpreting(Simulator(delays=0), "f32")
    assert check(device, device.kernels(), [case])[0].error <= TOLERANCES[0]
