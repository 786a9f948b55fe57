"""gpu/cuda.py, against a stand-in for `torch.cuda` whose streams run only when they must."""

import ast
import gc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import torch
from support import tuning
from support.driving import signature
from support.fake_cuda import POISON, FakeCuda, gpu_of
from support.native_kernels import NativeKernels
from support.simulator import Queued

import outsize
from outsize.errors import BudgetError, InputError
from outsize.gpu import cuda
from outsize.ranks import direct
from outsize.runtime import accelerator

SIZE = 64


@pytest.fixture
def driver(monkeypatch):
    return FakeCuda().install(monkeypatch)


@pytest.fixture
def device(driver):
    return cuda.open_device()


@pytest.fixture
def ram(device):
    """Two pinned buffers: one of sevens, and one of zeros."""
    memory = torch.tensor([7] * SIZE + [0] * SIZE, dtype=torch.uint8)
    with device.pinned(memory):
        yield memory.split(SIZE)


def values(x):
    """As they are now, with no wait."""
    return set(x.numpy().tolist())


def elsewhere(work):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()


def test_no_other_file_uses_torch_cuda():
    def uses(node):
        if isinstance(node, ast.Attribute):  # Also `x.cuda()`.
            ours = ast.unparse(node) != "tl.extra.cuda"  # That is Triton's, within a kernel.
            return (node.attr == "cuda" and ours) or ast.unparse(node) == "torch.accelerator"
        names = [each.name for each in getattr(node, "names", ()) if isinstance(each, ast.alias)]
        prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
        return any(f"{prefix}{name}".startswith("torch.cuda") for name in names)

    root = Path(outsize.__file__).parent
    texts = {path: path.read_text() for path in root.rglob("*.py")}
    suspects = {path: text for path, text in texts.items() if "cuda" in text or "accel" in text}
    users = [path for path, text in suspects.items() if any(map(uses, ast.walk(ast.parse(text))))]
    assert users == [root / "gpu" / "cuda.py"]


def test_copies_are_queued_and_a_mark_waits_for_those_before_it(driver, device, ram):
    (sevens, _), memory = ram, device.allocate(2 * SIZE)
    device.uploads.copy(memory.data_ptr(), sevens.data_ptr(), SIZE)
    mark = device.uploads.mark()
    device.uploads.copy(memory.data_ptr() + SIZE, sevens.data_ptr(), SIZE)
    device.compute.mark().wait()
    assert (values(memory), driver.host_waits) == ({POISON}, 1)

    elsewhere(mark.wait)
    assert (values(memory[:SIZE]), values(memory[SIZE:])) == ({7}, {POISON})


@pytest.mark.parametrize("ordered", [True, False])
def test_a_stream_waits_for_another_only_if_told_to(ordered, driver, device, ram):
    (sevens, back), memory = ram, device.allocate(SIZE)
    device.uploads.copy(memory.data_ptr(), sevens.data_ptr(), SIZE)
    if ordered:
        device.downloads.wait_for(device.uploads.mark())
    device.downloads.copy(back.data_ptr(), memory.data_ptr(), SIZE)
    assert driver.host_waits == 0
    device.downloads.mark().wait()
    assert values(back) == {7 if ordered else POISON}


def test_kernels_go_to_this_threads_present_stream(driver, device):
    ran, other = [], device.stream()
    with other.present():
        driver.present.add(lambda: ran.append("other"))
        elsewhere(lambda: driver.present.add(lambda: ran.append("thread")))
    driver.present.add(lambda: ran.append("compute"))
    device.compute.mark().wait()
    assert ran == ["thread", "compute"]
    other.mark().wait()
    assert ran[2:] == ["other"]


def test_tables_arrive_in_order_without_a_wait_though_their_arrays_change(driver, device):
    seen, array = [], np.arange(4, dtype=np.int32)
    with (stream := device.stream()).present():
        table = device.put(array)
        for _ in range(3):
            driver.present.add(lambda: seen.append(table.tolist()))
            array += 10
            device.put_into(table, array[:2])
    assert (gpu_of(table), table.dtype, driver.host_waits) == (0, torch.int32, 0)
    stream.mark().wait()
    assert seen == [[0, 1, 2, 3], [10, 11, 2, 3], [20, 21, 2, 3]]


def test_memory_is_found_by_its_address_until_it_is_freed(device):
    first, second = device.allocate(SIZE), device.allocate(SIZE)
    for memory in first, second:
        view = device.view(memory.data_ptr() + 8, 16)
        assert (view.data_ptr(), len(view), gpu_of(view)) == (memory.data_ptr() + 8, 16, 0)
        with pytest.raises(AssertionError):
            device.view(memory.data_ptr() + 8, SIZE)
    address = second.data_ptr()
    device.free(second)
    assert view.untyped_storage().nbytes() == 0
    with pytest.raises((AssertionError, ValueError)):
        device.view(address, 1)


def test_memory_that_cannot_be_had_names_its_option(driver, device):
    with pytest.raises(BudgetError, match="lower --vram"):
        device.allocate(driver.size + 1)
    memory = torch.zeros(SIZE, dtype=torch.uint8)
    with pytest.raises(KeyboardInterrupt), device.pinned(memory):  # noqa: PT012
        assert driver.registered == {memory.data_ptr(): SIZE}
        raise KeyboardInterrupt
    assert not driver.registered
    driver.can_pin = False
    with pytest.raises(BudgetError, match="lower --ram"), device.pinned(memory):
        pass


def test_a_recording_runs_once_and_then_at_each_replay_on_the_present_stream(driver, device):
    ran = []
    replay = device.record(lambda: driver.present.add(lambda: ran.append(1)))
    assert driver.host_waits == 0
    device.compute.mark().wait()
    assert len(ran) == 1

    with (other := device.stream()).present():
        replay()
    replay(), replay()
    device.compute.mark().wait()
    assert len(ran) == 3
    other.mark().wait()
    assert len(ran) == 4


def test_the_host_works_between_graphs_in_its_turn_and_may_wait_there(driver, device):
    ran = []

    def host():
        assert gc.isenabled()
        device.compute.mark().wait()
        ran.append("host")
        return 5

    def work():
        driver.present.add(lambda: ran.append("before"))
        assert device.between_graphs(host) == 5
        assert not gc.isenabled()
        driver.present.add(lambda: ran.append("after"))

    device.record(work)()
    assert device.between_graphs(host) == 5
    assert ran == ["before", "host", "after"] * 2 + ["host"]


def test_other_threads_may_transfer_during_a_capture(device, ram):
    memory = device.allocate(SIZE)

    def upload():
        device.uploads.copy(memory.data_ptr(), ram[0].data_ptr(), SIZE)
        device.uploads.mark().wait()

    device.record(lambda: elsewhere(upload))
    assert values(memory) == {7}
    with pytest.raises(RuntimeError, match="the host waited"):
        device.record(upload)


def test_garbage_is_not_collected_during_a_capture(device):
    def work():
        cycle = [earlier.pop()]
        cycle.append(cycle)
        del cycle
        return [[] for _ in range(20 * gc.get_threshold()[0])]  # Enough to start a collection.

    earlier = [device.record(lambda: None)]
    device.record(work)
    assert gc.isenabled()
    earlier = [device.record(lambda: None)]
    with pytest.raises(RuntimeError, match="was destroyed"):
        device.record(lambda: (work(), gc.collect(0)))


@pytest.mark.parametrize("between", [False, True])
def test_a_capture_that_raises_is_ended(between, driver, device):
    with pytest.raises(ZeroDivisionError):
        device.record(lambda: device.between_graphs(lambda: 1 / 0) if between else 1 / 0)
    assert gc.isenabled()
    assert driver.current_stream() is driver.default_stream()
    assert not any(stream.graph for stream in driver.streams)


def test_a_hidden_gpu_is_not_present(driver, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert cuda.is_present()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert not cuda.is_present()


def test_an_old_card_is_refused(driver):
    driver.capability = (7, 5)
    with pytest.raises(InputError, match="fake GPU 0 is older than Ampere"):
        cuda.open_device()


@pytest.mark.parametrize("compiler", [None, "no-such-compiler"])
def test_a_missing_c_compiler_is_an_error_and_not_a_slow_run(
    compiler, driver, tiny_folder, tmp_path, monkeypatch
):
    pytest.importorskip("triton")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CC", compiler) if compiler else monkeypatch.delenv("CC", raising=False)
    with pytest.raises(InputError, match="needs a C compiler"):
        outsize.LLM(tiny_folder, device="cuda")


def test_nccl_is_left_alone_if_the_caller_has_a_process_group(driver, monkeypatch):
    monkeypatch.setattr(direct.dist, "is_nccl_available", lambda: True)
    assert cuda.open_device().direct_name == "uuid 0"
    monkeypatch.setattr(direct.dist, "is_initialized", lambda: True)
    assert cuda.open_device().direct_name is None


@pytest.fixture
def whole(driver, small_reserves, monkeypatch):
    """The product runs on the real device class, with the CPU's kernels on the fake's streams."""
    kernels = Queued(driver, NativeKernels())
    monkeypatch.setattr(cuda.CudaDevice, "kernels", lambda *_, **__: kernels)
    for name in "cases", "gradient_cases", "model_cases":
        monkeypatch.setattr(accelerator, name, lambda *_, **__: [])


def in_callers_context(driver, context, work):
    """Gives its result, once sure that it has left the caller's things as they were."""
    with ExitStack() as stack:
        if "inference mode" in context:
            stack.enter_context(torch.inference_mode())
        if "second GPU" in context:
            driver.set_device(1)
        if "stream" in context:
            stack.enter_context(driver.stream(driver.Stream()))
        before = driver.current_stream(), torch.is_inference_mode_enabled()
        result = work()
        assert (driver.current_stream(), torch.is_inference_mode_enabled()) == before
    assert before[0] is driver.defaults[0] or not before[0].added
    assert driver.used_gpus == {0}
    assert not driver.registered
    return result


@pytest.mark.usefixtures("whole")
@pytest.mark.parametrize("vram", [None, "900KiB"], ids=["resident", "streamed"])
@pytest.mark.parametrize("context", ["inference mode", "stream", "second GPU"])
def test_the_callers_context_changes_no_bit(context, vram, driver, tiny_folder):
    options = {"device": "cuda", "placement": "gpu", "vram": vram, "max_model_len": 640}
    found = in_callers_context(driver, context, lambda: signature(tiny_folder, **options))
    assert found == signature(tiny_folder, max_model_len=640)


@pytest.mark.usefixtures("whole", "fixed_rates")
def test_nor_in_training(driver, tiny_folder, tmp_path):
    def train(name, **options):
        rows = tuning.chats(2, longest=12)
        out = outsize.train(tiny_folder, rows, tmp_path / name, max_steps=2, **options)
        return tuning.signature(out)

    context = "inference mode, a stream and the second GPU"
    assert in_callers_context(driver, context, lambda: train("gpu", device="cuda")) == train("cpu")
