"""Checkpoints and GGUF files that are used where they lie."""

import os
import shutil
import signal
import tempfile
import threading
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import torch
from support import gguf_files, tiny
from support.driving import flip_byte, greedy, signature

from outsize import LLM, OutsizeError, _native
from outsize.checkpoint import in_place
from outsize.checkpoint.source import file_stamp
from outsize.checkpoint.source_file import SourceFile, SourceIndex
from outsize.checkpoint.stored_rows import StoredRows
from outsize.errors import DamagedError
from outsize.formats.interleaving import RowField, gguf_fields, interleave_rows
from outsize.formats.layouts import BF16, FORMATS, FP8, MXFP4, Q4_K, Q8_0
from outsize.formats.pack import random_groups
from outsize.memory.arena import Arena
from outsize.memory.drive import ReadPattern
from outsize.memory.weight import Role, Weight
from outsize.runtime.model_files import ModelFiles
from outsize.runtime.model_planner import ModelPlanner
from outsize.runtime.options import Options
from outsize.runtime.runner import Runner

RNG = np.random.default_rng(0)
TIGHT = {"ram": "700KiB", "max_model_len": 64, "speculation": "off"}


def panels(format, scales, codes):
    """docs/formats.md in NumPy, from each row's bytes of both."""
    count, blocks = -(-len(codes) // 16), -(-codes.shape[1] // (format.groups * format.code_bytes))

    def lanes(data, group_bytes, lane_bytes):
        padded = np.zeros((count * 16, blocks * format.groups * group_bytes), np.uint8)
        padded[: len(data), : data.shape[1]] = data
        by_row = padded.reshape(count, 16, blocks, -1, lane_bytes)
        return by_row.transpose(0, 2, 3, 1, 4).reshape(count, blocks, -1)

    parts = [lanes(codes, format.code_bytes, format.lane_bytes)]
    if format.scales:
        parts.insert(0, lanes(scales, format.scale_bytes, format.scale_type.itemsize))
    return np.concatenate(parts, 2).tobytes()


def noise(*shape):
    """Bytes of which no scale and no code is refused."""
    return RNG.integers(256, size=shape, dtype=np.uint8) & 0xBF


def field(data, size, **others):
    return RowField(data.ctypes.data, data.shape[1], size, size, **others)


@pytest.mark.parametrize("format", [f for f in FORMATS.values() if not f.compresses], ids=str)
def test_every_format_is_interleaved_as_its_descriptor_says(format):
    for rows, groups, short in (1, 1, 0), (37, 3, 0), (32, 4, 12):
        codes = noise(rows, groups * format.code_bytes - short * (format.code_bytes > 12))
        scales = noise(rows, groups * format.scale_bytes)
        fields = [field(codes, format.code_bytes), field(scales, format.scale_bytes)]
        fields, columns = fields[: 1 + bool(format.scales)], groups * format.group_columns
        found = interleave_rows(format, fields, rows, columns)
        assert found.tobytes() == panels(format, scales, codes)


@pytest.mark.parametrize("run", [16, -4, -8, -16])
def test_nibbles_change_their_order(run):
    nibbles, scales = noise(19, 96) & 15, noise(19, 3)
    halves = nibbles.reshape(19, -1, 2, abs(run))
    halves = (halves[:, :, 0] | halves[:, :, 1] << 4).reshape(19, -1)
    adjacent = nibbles[:, ::2] | nibbles[:, 1::2] << 4
    given, expected = (halves, adjacent) if run > 0 else (adjacent, halves)
    found = interleave_rows(MXFP4, [field(given, 16), field(scales, 1)], 19, 96, run)
    assert found.tobytes() == panels(MXFP4, scales, expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float8_e8m0fnu], ids=str)
def test_shared_scales_are_widened_and_spread(dtype):
    codes, stored = noise(600, 3 * 128), noise(300, 2 * dtype.itemsize) | 1
    stored[0, dtype.itemsize - 1] = 1  # A subnormal, in f16.
    wide = torch.from_numpy(stored).view(dtype).float().numpy().repeat(2, 0).repeat(2, 1)[:, :3]
    scales = field(stored, dtype.itemsize, rows=2, groups=2, widen=dtype, xor=1 << 31)
    found = interleave_rows(FP8, [field(codes, 128, xor=0x80808080), scales], 600, 384)
    assert found.tobytes() == panels(FP8, (-wide).copy().view(np.uint8), codes ^ 0x80)


class Scattered:
    """Matrices of GGUF's blocks at odd offsets, each at the end of a file of its own."""

    def __init__(self, paths, format, rows, groups, order=None, drives=1):
        self.format, parts, self.expected = format, [], []
        weight = Weight("w", (rows, groups * format.group_columns), Role.PROJECTION, format, rows)
        self.rows = 0, rows, weight.size
        for number, path in enumerate(paths):
            count = rows if order is None else order.max() + 1
            scales, codes = random_groups(format, count * groups, RNG)
            data = np.concatenate([scales, codes], 1).reshape(count, -1)
            path.write_bytes(bytes(start := 4093 + number) + data.tobytes())
            fields = [(path, each) for each in gguf_fields(format, start, data.shape[1])]
            stored = StoredRows(fields, 0, order)
            parts.append(SimpleNamespace(format=format, weight=weight, stored_rows=stored._replace))
            wanted = (
                x.reshape(count, -1)[slice(rows) if order is None else order]
                for x in (scales, codes)
            )
            self.expected.append(panels(format, *wanted).ljust(weight.size, b"\0"))
        numbers = {path: number % drives for number, path in enumerate(paths)}
        self.index = SourceIndex(parts, lambda x: file_stamp(x)._replace(drive=numbers[x]))
        self.room = Arena(len(paths) * weight.size)

    def fetch(self, file, number):
        address = self.room.address + number * self.rows[2]
        return file.fetch_rows((number, *self.rows), address, "w")

    def read_all(self, file):
        self.room.view()[:] = b"\xff" * self.room.size
        for read in [self.fetch(file, number) for number in range(len(self.expected))]:
            read.result()
        assert self.room.view(len(self.expected) * self.rows[2]) == b"".join(self.expected)


@pytest.mark.parametrize("request_bytes", [4096, 1 << 19])
@pytest.mark.parametrize("order", ["plain", "shuffled", "sparse"])
@pytest.mark.parametrize(("format", "groups"), [(Q4_K, 9), (Q8_0, 75)], ids=str)
def test_rows_arrive_from_anywhere_in_a_file(format, groups, order, request_bytes, tmp_path):
    rows = 700
    order = {
        "plain": None,
        "shuffled": RNG.integers(900, size=rows),
        "sparse": np.arange(rows) * 3,
    }[order]
    matrices = Scattered([tmp_path / "a"], format, rows, groups, order)
    with closing(SourceFile(matrices.index, ReadPattern(request_bytes, 3))) as file:
        matrices.read_all(file)
        matrices.read_all(file)


def test_many_shards_on_two_drives_take_few_descriptors_and_threads(tmp_path):
    def count(kind):
        return len(list(Path("/proc/self", kind).iterdir()))

    matrices = Scattered([tmp_path / str(n) for n in range(163)], Q8_0, 16, 2, drives=2)
    descriptors, threads = count("fd"), count("task")
    with closing(SourceFile(matrices.index, ReadPattern())) as file:
        matrices.read_all(file)
        assert count("fd") - descriptors <= 64
        assert count("task") - threads <= 32
    assert count("fd") <= descriptors


def test_a_drive_that_hangs_holds_up_no_other(tmp_path):
    matrices = Scattered([tmp_path / "slow", tmp_path / "fast"], Q8_0, 16, 2, drives=2)
    (tmp_path / "slow").unlink()
    os.mkfifo(tmp_path / "slow")  # Opening it waits for a writer.
    with closing(SourceFile(matrices.index, ReadPattern(4096, 1))) as file:
        stuck = matrices.fetch(file, 0)
        threading.Event().wait(0.05)
        try:
            matrices.fetch(file, 1).result(20)
            assert not stuck.done()
        finally:
            writer = os.open(tmp_path / "slow", os.O_RDWR)
        assert "was changed" in str(stuck.exception(20))
        os.close(writer)


def test_a_forked_child_does_not_wait_for_its_parent_s_reads():
    """A reader that is dropped joins its queues."""
    queue, gate = _native.IoQueue(1), threading.Event()
    queue.submit(lambda: gate.wait(30))
    if not (child := os.fork()):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(10)
        queue.join()
        os._exit(0)
    gate.set()
    assert os.waitpid(child, 0)[1] == 0


def test_a_read_must_give_what_the_first_gave(tmp_path):
    matrices = Scattered([tmp_path / "a"], Q8_0, 16, 2)
    with closing(SourceFile(matrices.index, ReadPattern())) as file:
        matrices.read_all(file)
        (tmp_path / "a").touch()
        matrices.read_all(file)
        flip_byte(tmp_path / "a", 4200)
        with pytest.raises(DamagedError, match="was changed"):
            matrices.read_all(file)
    matrices = Scattered([tmp_path / "b"], Q8_0, 16, 2)
    matrices.index.check((0, *matrices.rows), matrices.room.address, "w")  # As if it read zeros.
    with (
        closing(SourceFile(matrices.index, ReadPattern())) as file,
        pytest.raises(DamagedError, match="w fails the checksum of its first read"),
    ):
        matrices.read_all(file)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    shape = {"hidden_size": 128, "num_attention_heads": 2, "moe_intermediate_size": 128}
    model = gguf_files.small_model("qwen3_moe", **shape, num_experts=24, norm_topk_prob=True)
    return gguf_files.write(model, tmp_path_factory.mktemp("gguf") / "model.gguf", ["Q8_0", "Q4_0"])


@pytest.fixture
def mixture(written, tmp_path):
    return Path(shutil.copy(written, tmp_path))


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


@pytest.mark.usefixtures("miniature")
def test_a_mixture_streams_with_no_copy_no_pass_over_it_and_no_python(
    mixture, cache_dir, monkeypatch
):
    expected = signature(mixture)
    before = bytes_read()
    with LLM(mixture, **TIGHT) as llm:
        assert bytes_read() - before < mixture.stat().st_size / 2
        read = SourceFile.read

        def no_experts(file, slab, address):
            assert ".experts." not in slab.name
            read(file, slab, address)

        monkeypatch.setattr(SourceFile, "read", no_experts)
        (output,) = llm.generate("Why?", greedy(ignore_eos=True))[0].outputs
    assert (output.token_ids, output.cumulative_logprob) == expected
    assert not (cache_dir / "models").exists()


def test_one_reply_reads_only_the_experts_that_it_chooses(mixture, call, monkeypatch):
    loads, close = [], Runner.close

    def counting(runner):
        loads.append(runner.store.experts.loads)
        close(runner)

    monkeypatch.setattr(Runner, "close", counting)
    with LLM(mixture) as llm:
        (output,) = llm.generate("Why?", greedy(2))[0].outputs
    reply = call("run", mixture, "Why?", "--raw", "--max-tokens", "2", "--temperature", "0")
    assert reply.code == 0
    assert reply.out.strip() == output.text.strip()
    assert 0 < loads[-1] < loads[0]


def rewrite(path):
    data, stat = path.read_bytes(), path.stat()
    with path.open("r+b") as file:
        file.write(data[:20_000] + bytes(len(data) - 20_000))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


def replace(path):
    rewrite(other := Path(shutil.copy2(path, path.with_name("other"))))
    other.replace(path)


@pytest.mark.usefixtures("miniature")
@pytest.mark.parametrize(
    "change", [rewrite, replace, Path.unlink, lambda x: os.truncate(x, 20_000)]
)
def test_a_file_that_changes_while_in_use_is_an_error(mixture, change):
    with LLM(mixture, **TIGHT) as llm:
        change(mixture)
        with pytest.raises(OutsizeError, match=r"model.gguf was changed.*Start again"):
            llm.generate("Why?", greedy())


def test_a_file_that_changes_after_its_header_is_read_is_an_error(mixture):
    files = ModelFiles(str(mixture), Options.parse())
    rewrite(mixture)
    with pytest.raises(OutsizeError, match="was changed"):
        files.contents()
    with pytest.raises(OutsizeError, match="was changed"):
        files.packed()


def test_prompts_on_disk_are_not_taken_for_another_file_s(mixture):
    def cached():
        with LLM(mixture, prompt_cache=True) as llm:
            return llm.generate("Why? " * 20, greedy(1))[0].num_cached_tokens

    assert cached() == 0 < cached()
    stat = mixture.stat()
    flip_byte(mixture, stat.st_size - 1000)
    os.utime(mixture, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert cached() == 0


@pytest.mark.parametrize("weights", ["original", "q8"])
def test_a_scale_that_is_not_finite_is_named(mixture, weights):
    tensors = gguf.GGUFReader(mixture, "r+").tensors
    tensor = next(each for each in tensors if each.name == "blk.1.ffn_up_exps.weight")
    tensor.data[2, 100, :2] = 0x00, 0x7C
    tensor.data.flush()
    with pytest.raises(OutsizeError, match=r"(experts.2|up_exps).* not finite"):
        LLM(mixture, weights=weights)


@pytest.mark.usefixtures("miniature")
@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3", "granitemoe"])
def test_slabs_in_place_are_those_of_a_packed_copy(family, save):
    (model := tiny.random_model(family)).saved_as = torch.bfloat16
    files = ModelFiles(str(save(model)), Options.parse())
    assert files.contents() == files.packed().contents()
    assert BF16.name in {format for format, _ in files.contents().values()}


@pytest.mark.usefixtures("miniature")
def test_what_python_would_convert_is_packed_only_if_it_streams(save, cache_dir):
    folder = save(tiny.random_model("gpt_oss"))
    expected = signature(folder)
    assert signature(folder, **TIGHT, disk="10KiB") == expected
    assert not (cache_dir / "models").exists()
    planner = ModelPlanner.open(str(folder), Options.parse(**TIGHT))
    planner.plan()
    assert planner.files.bytes_to_pack()
    assert signature(folder, **TIGHT) == expected
    assert (cache_dir / "models").exists()


@pytest.mark.usefixtures("miniature")
@pytest.mark.skipif(not os.access("/dev/shm", os.W_OK), reason="There is no tmpfs.")
def test_a_model_on_tmpfs_streams_from_a_copy(written, cache_dir):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        expected = signature(path := shutil.copy(written, folder))
        assert not (cache_dir / "models").exists()
        assert signature(path, **TIGHT) == expected
        assert (cache_dir / "models").exists()


def test_bounce_buffers_are_in_the_budget(tiny_folder):
    own, packed = (
        ModelFiles(str(tiny_folder), Options.parse(weights=x)) for x in ("original", "q8")
    )
    assert own.budget().reserve - packed.budget().reserve == in_place.BOUNCE_BYTES > 0
