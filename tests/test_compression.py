"""bf16 in fewer bytes, with no bit lost."""

import json
import random

import pytest
import torch
from support import tiny, tuning
from support.bench import ISAS, compress
from support.driving import signature

import outsize
from outsize import LLM, OutsizeError, _native
from outsize.checkpoint.cache import Cache
from outsize.checkpoint.manifest import Manifest
from outsize.formats.layouts import COMPRESSED
from outsize.formats.unpack import unpack
from outsize.memory.drive import checksum
from outsize.planning.probe import ComputeRates, DriveRate
from outsize.planning.profile import HardwareProfile
from outsize.runtime import model_planner

SHAPE = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 8,
    "head_dim": 16,
    "dtype": torch.bfloat16,
}
TIGHT = "1700KiB"


@pytest.fixture
def folder(save, miniature, monkeypatch):
    monkeypatch.setattr("outsize.memory.weight.SLAB_BYTES", 1 << 17)
    return save(tiny.random_model(**SHAPE))


def kinds(cache_dir):
    return sorted(entry.precision for entry in Cache(cache_dir).entries())


@pytest.mark.parametrize("seed", range(12))
def test_any_bits_come_back(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    rows, columns = rng.randint(1, 70), rng.randint(1, 700)
    usual = torch.randn(rows, columns) * torch.logspace(-40, 37, rows)[:, None]
    noise = torch.randint(-(2**15), 2**15, (rows, columns), dtype=torch.int16)
    odd = torch.rand(rows, columns) < [0, 0.05, 0.3, 1][seed % 4]
    matrix = torch.where(odd, noise, usual.bfloat16().view(torch.int16)).view(torch.bfloat16)
    packed, expected = compress(matrix), matrix.float().view(torch.int32)
    assert len(packed) <= _native.compressed_room(rows, columns)
    assert _native.is_well_formed(packed.data_ptr(), len(packed), rows, columns)
    assert not _native.is_well_formed(packed.data_ptr(), len(packed) - 64, rows, columns)
    assert torch.equal(unpack(packed, COMPRESSED, rows, columns).view(torch.int32), expected)
    for isa in ISAS:
        out = torch.zeros(rows, columns, dtype=torch.int32)
        _native.Cpu(isa, 2).unpack(
            COMPRESSED.code, packed.data_ptr(), 0, rows, columns, out.data_ptr()
        )
        assert torch.equal(out, expected)


def test_normal_weights_take_at_most_72_percent():
    matrix = (torch.randn(64, 2048) * torch.rand(64, 1)).bfloat16()
    assert len(compress(matrix)) <= 0.72 * matrix.nbytes


def test_only_a_model_that_would_stream_is_compressed(folder, cache_dir):
    expected = signature(folder)
    assert signature(folder, ram=TIGHT, compression="off") == expected
    assert kinds(cache_dir) == []
    assert signature(folder, ram=TIGHT) == expected
    assert kinds(cache_dir) == ["compressed"]


@pytest.mark.thorough
def test_it_can_make_a_model_fit(folder, call):
    def streamed(*options):
        report = json.loads(call("plan", folder, "--json", "--ram", "2700KiB", *options).out)
        return report["compressed"], report["bytes"]["streamed"] > 0

    assert streamed("--compression", "off") == (False, True)
    assert streamed() == (True, False)


@pytest.mark.parametrize(("drive", "compressed"), [(1e9, True), (1e11, False)])
def test_it_is_left_off_where_the_drive_outruns_it(folder, drive, compressed, call, monkeypatch):
    monkeypatch.setattr(model_planner, "PROBE_BYTES", 0)
    monkeypatch.setattr(HardwareProfile, "drive", lambda *_: DriveRate(drive, 4096, 1))
    monkeypatch.setattr(
        HardwareProfile,
        "compute",
        lambda _, __, format, size: ComputeRates(4e9 if format is COMPRESSED else 3e10, 1e12, 1),
    )
    assert (
        json.loads(call("plan", folder, "--json", "--ram", TIGHT).out)["compressed"] == compressed
    )


def test_a_copy_is_not_worth_a_refusal(folder, cache_dir):
    expected = signature(folder)
    assert signature(folder, ram=TIGHT, disk="1MiB") == expected
    assert kinds(cache_dir) == []


@pytest.mark.parametrize("lora_rank", [None, 4])
def test_a_compressed_folder_runs_and_trains(folder, lora_rank, call, tmp_path):
    call("pack", folder, "--ram", TIGHT, "--out", packed := tmp_path / "packed")
    assert signature(packed, weights="original") == signature(folder)
    with pytest.raises(OutsizeError, match="packed with compression"):
        LLM(packed, compression="off")
    first, second = (
        outsize.train(model, tuning.chats(3), tmp_path / name, max_steps=2, lora_rank=lora_rank)
        for model, name in ((folder, "a"), (packed, "b"))
    )
    assert tuning.signature(first) == tuning.signature(second)


def test_offsets_that_lead_out_of_a_slab_are_refused(folder, call, tmp_path):
    call("pack", folder, "--ram", TIGHT, "--out", packed := tmp_path / "packed")
    manifest = Manifest.read(packed / "outsize.json")
    head, data = (
        manifest.tensors["lm_head.weight"],
        bytearray((packed / "weights.outsize").read_bytes()),
    )
    data[head.offset + 3] = 0x7F
    head.checksums[0] = f"{checksum(bytes(data[head.offset :][: head.sizes[0]])):016x}"
    (packed / "weights.outsize").write_bytes(data)
    manifest.write(packed / "outsize.json")
    with pytest.raises(OutsizeError, match="not well formed"):
        signature(packed)
