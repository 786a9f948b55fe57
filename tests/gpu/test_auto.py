"""`--device auto`, beside a simulated accelerator."""

import json
import logging
import subprocess
import sys
from contextlib import closing

import pytest
from support import rewarding, tuning
from support.marks import thorough
from support.native_kernels import NativeKernels

import outsize
from outsize import OutsizeError
from outsize.engine.engine import Engine
from outsize.errors import InputError
from outsize.gpu import cuda
from outsize.gpu.cases import cases
from outsize.planning import forecast
from outsize.planning.probe import ComputeRates, Overheads
from outsize.planning.profile import HardwareProfile
from outsize.runtime import accelerator, device_choice
from outsize.runtime.options import Options
from outsize.system.sizes import KIB
from outsize.training.trainer import Trainer


@pytest.fixture(autouse=True)
def present(rates, monkeypatch, caplog):
    rates(1e10)
    monkeypatch.setattr(cuda, "is_present", lambda: True)
    monkeypatch.setattr(device_choice, "SMALLEST_BYTES", 0)
    monkeypatch.setattr(HardwareProfile, "overheads", lambda *_: Overheads(1e11, 1e-9))
    monkeypatch.setattr(HardwareProfile, "drive_writes", HardwareProfile.drive)
    for name in "BLOCK_SECONDS", "LAUNCH_SECONDS":  # They would be all of a tiny model's time.
        monkeypatch.setattr(forecast, name, 0)
    caplog.set_level(logging.INFO, "outsize")


def slow_down_the_gpu(monkeypatch):
    monkeypatch.setattr(HardwareProfile, "gpu", lambda *_: ComputeRates(1e6, 1e6, 1))


def opened(folder, **options):
    with closing(Engine.open(str(folder), Options.parse(max_model_len=64, **options))) as engine:
        return engine.runner.plan


def test_it_takes_a_gpu_that_is_faster(tiny_folder, simulate, monkeypatch, caplog):
    simulate(delays=0)
    plan = opened(tiny_folder)
    assert plan.gpu
    assert not plan.cpu
    assert caplog.messages == ["Using the simulated accelerator. --device cpu leaves it out."]
    assert not opened(tiny_folder, device="cpu").gpu
    slow_down_the_gpu(monkeypatch)
    assert not opened(tiny_folder).gpu
    assert "Using the CPU, which is predicted to be faster" in caplog.text
    assert "--placement" not in caplog.text


@pytest.mark.parametrize(("bus", "on_gpu", "named"), [(1e9, 0, 1), (2.2e10, 1, 1), (1e11, 1, 0)])
def test_it_names_a_placement_that_would_be_faster(
    bus, on_gpu, named, tiny_folder, simulate, rates, monkeypatch, caplog
):
    simulate(size=600 * KIB, delays=0), rates(bus)
    plan = opened(tiny_folder, speculation="off")
    assert (bool(plan.gpu), plan.cpu) == (on_gpu, None)
    assert (" times as fast, but its last bits depend" in caplog.text) == named


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (InputError("The T4 is older than Ampere."), "The T4 is older than Ampere."),
        (RuntimeError("CUDA error: busy\nCompile with..."), "CUDA error: busy"),
        ("vram", "of GPU memory is too little"),
        ("ram", "Its driver is tried only with 2.00 GiB of RAM"),
        ("kernel", "One of its kernels failed the check"),
    ],
)
def test_it_says_in_one_line_why_it_cannot_use_the_gpu(
    fault, reason, tiny_folder, simulate, monkeypatch, caplog
):
    def refuse():
        raise fault if isinstance(fault, Exception) else AssertionError("CUDA was started")

    device = simulate(size=100 * KIB if fault == "vram" else 1 << 26, delays=0)
    if fault == "kernel":
        checks = lambda *given: [each for each in cases(*given) if each.kernel == "rope"]  # noqa: E731
        monkeypatch.setattr(accelerator, "cases", checks)
        monkeypatch.setattr(NativeKernels, "rope", lambda *_: None)
    elif fault != "vram":
        monkeypatch.setattr(cuda, "open_device", refuse)
    assert not opened(tiny_folder, ram="1GiB" if fault == "ram" else None).gpu
    said = caplog.messages[-1]
    assert said.startswith("Using the CPU, and not the GPU. ")
    assert reason in said
    assert "\n" not in said
    assert device.used == 0


def test_a_small_model_does_not_start_the_gpu(tiny_folder, monkeypatch, caplog):
    monkeypatch.setattr(device_choice, "SMALLEST_BYTES", 1 << 25)
    monkeypatch.setattr(cuda, "open_device", pytest.fail)
    assert not opened(tiny_folder).gpu
    assert not caplog.messages


@pytest.mark.thorough
def test_without_a_gpu_nothing_is_started(tiny_folder):
    script = "import sys, torch, outsize; outsize.LLM(sys.argv[1]).close()"
    script += "; assert not torch.cuda.is_initialized() and 'triton' not in sys.modules"
    subprocess.run([sys.executable, "-c", script, tiny_folder], check=True)


@pytest.mark.parametrize("extra", [(), thorough(("--train",))])
def test_a_plan_is_for_the_device_that_a_run_would_take(extra, tiny_folder, simulate, call):
    simulate(delays=0)
    done = call("plan", tiny_folder, *extra, "--json")
    report = json.loads(done.out)
    assert any("vram" in each for each in report["budgets"])
    assert extra or report["placement"] == "gpu"
    assert done.err.count("Using the") == 1


@pytest.mark.thorough
def test_reinforcement_learning_takes_it_too(tiny_folder, simulate, plans, tmp_path):
    simulate(delays=0)
    job = tiny_folder, rewarding.PROMPTS, rewarding.varied, tmp_path / "out"
    outsize.rl(*job, **rewarding.STEPS | {"max_steps": 1})
    assert plans[-1].gpu


@pytest.mark.parametrize("begins_on_gpu", [True, False])
def test_a_run_resumes_on_the_device_that_it_began_on(
    begins_on_gpu, tiny_folder, simulate, plans, monkeypatch, tmp_path
):
    def train(slow_gpu, stop_at=None, **options):
        def stepping(trainer, *given):
            if len(steps) == stop_at:
                raise OutsizeError("stopped")
            steps.append(1)
            return step(trainer, *given)

        simulate(delays=0)
        with monkeypatch.context() as patch:
            patch.setattr(Trainer, "step", stepping)
            if slow_gpu:
                slow_down_the_gpu(patch)
            given = {"max_steps": 3, "save_steps": 1, "batch_size": 2} | options
            try:
                outsize.train(tiny_folder, tuning.chats(4, longest=10), tmp_path / "out", **given)
            except OutsizeError as error:
                assert str(error) == "stopped"  # noqa: PT017
        return bool(plans[-1].gpu)

    steps, step = [], Trainer.step
    assert train(slow_gpu=not begins_on_gpu, stop_at=1) == begins_on_gpu
    assert train(slow_gpu=begins_on_gpu, stop_at=2) == begins_on_gpu
    assert train(False, device="cpu" if begins_on_gpu else "cuda") != begins_on_gpu
