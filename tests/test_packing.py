"""Packing through kills, full disks, rivals, changed sources and damage."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
from support import tiny
from support.driving import edit_json, flip_byte, outsize, signature

from outsize import LLM, OutsizeError
from outsize.checkpoint import packing
from outsize.checkpoint.manifest import VERSION, Manifest
from outsize.checkpoint.writer import SlabWriter
from outsize.runtime import loading
from outsize.runtime.model_files import ModelFiles
from outsize.runtime.options import Options

FIXTURES = Path(__file__).parent / "fixtures"
DIES_WHILE_PACKING = """
import itertools, os, signal, sys
import outsize
from outsize.checkpoint import packing, writer

packing.SYNC_BYTES, calls, append = 1, itertools.count(), writer.SlabWriter.append

def append_then_die(self, *arguments):
    packed = append(self, *arguments)
    if next(calls) == 12:
        self.sync()
        os.kill(os.getpid(), signal.SIGKILL)
    return packed

writer.SlabWriter.append = append_then_die
outsize.LLM(sys.argv[1], weights="q8")
"""


def pack(model, out=None, **options):
    return loading.pack(ModelFiles(str(model), Options.parse(**options)), out)


def weights_of(folder):
    return (folder / "weights.outsize").read_bytes()


@pytest.fixture
def clean(tiny_folder, tmp_path):
    return pack(tiny_folder, tmp_path / "clean")


@pytest.fixture
def appended(clean, monkeypatch):
    """The names of the tensors that get packed from here on."""
    names, append = [], SlabWriter.append

    def record(self, part, *arguments):
        packed = append(self, part, *arguments)
        names.append(part.tensor.name)
        return packed

    monkeypatch.setattr(SlabWriter, "append", record)
    return names


def test_a_model_is_packed_once(tiny_folder, appended):
    assert signature(tiny_folder, weights="q8") == signature(tiny_folder, weights="q8")
    assert len(appended) == len(set(appended)) == 30


@pytest.mark.thorough
def test_a_killed_packing_carries_on(tiny_folder, appended, tmp_path):
    clean = pack(tiny_folder, tmp_path / "q8", weights="q8")
    appended.clear()
    killed = subprocess.run([sys.executable, "-c", DIES_WHILE_PACKING, tiny_folder], check=False)
    assert killed.returncode == -signal.SIGKILL
    assert weights_of(pack(tiny_folder, weights="q8")) == weights_of(clean)
    assert 30 - 12 <= len(appended) <= 20


def test_a_disk_that_fills_up(tiny_folder, clean, appended, tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "SYNC_BYTES", 1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(weights_of(clean)) // 2, limits[1]))
    try:
        with pytest.raises(OutsizeError, match="Free some disk space"):
            pack(tiny_folder, tmp_path / "out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    with pytest.raises(OutsizeError, match="only partly packed"):
        LLM(tmp_path / "out")
    appended.clear()
    assert weights_of(pack(tiny_folder, tmp_path / "out")) == weights_of(clean)
    assert 0 < len(appended) < 30


@pytest.mark.parametrize(
    "left", ["a torn log", "a log with a gap", "no log, as before there was one"]
)
def test_packing_keeps_what_its_records_vouch_for(tiny_folder, clean, appended, left):
    manifest, log = Manifest.read(clean / "outsize.json"), clean / "outsize-partial.jsonl"
    tensors = list(manifest.tensors.items())

    def first(count):
        return replace(manifest, tensors=dict(tensors[:count]), size=tensors[count][1].offset)

    (clean / "outsize.json").unlink()
    first(20 if left.startswith("no") else 10).write(clean / "outsize-partial.json")
    if not left.startswith("no"):
        first(20).log(log, 10)
        first(25).log(log, 5 if "torn" in left else 4)
        os.truncate(log, log.stat().st_size - 9 * ("torn" in left))
    expected = weights_of(clean)
    assert weights_of(pack(tiny_folder, clean)) == expected
    assert (len(appended), list(clean.glob("*partial*"))) == (10, [])


def test_a_log_of_version_4_is_read():
    manifest = Manifest("model", "0123456789abcdef", "original")
    manifest.replay(FIXTURES / "packing-log-v4.jsonl")
    assert (list(manifest.tensors), manifest.size) == (["a.weight", "b.weight"], 8192)


@pytest.mark.thorough
def test_two_processes_at_once(tiny_folder, clean):
    with ThreadPoolExecutor() as pool:
        runs = list(pool.map(lambda _: outsize("pack", tiny_folder, text=True), range(2)))
    assert [run.returncode for run in runs] == [0, 0]
    assert sum("Packing" in run.stderr for run in runs) == 1
    assert weights_of(Path(runs[0].stdout.strip())) == weights_of(clean)


def test_rivals_wait_for_the_one_that_packs(tiny_folder, clean, appended):
    opened = [ModelFiles(str(tiny_folder), Options.parse()) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        (folder,) = set(pool.map(loading.pack, opened))
    assert weights_of(folder) == weights_of(clean)
    assert len(appended) == 30


def test_a_changed_source_is_noticed_even_with_its_size_and_time_kept(save):
    folder, other = save(tiny.random_model()), save(tiny.random_model(seed=1))
    copy = pack(folder)
    before, stat = signature(folder), (path := folder / "model.safetensors").stat()
    path.write_bytes((other / path.name).read_bytes())
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert signature(folder) == signature(other) != before
    assert not copy.exists()


@pytest.mark.parametrize(
    "spoil",
    [
        lambda folder: flip_byte(folder / "weights.outsize", 200_000),
        lambda folder: os.truncate(folder / "weights.outsize", 200_000),
        lambda folder: (folder / "weights.outsize").unlink(),
        lambda folder: flip_byte(folder / "outsize.json", 900),
        lambda folder: (folder / "outsize.json").write_text(""),
    ],
    ids=["flipped", "cut", "deleted", "manifest flipped", "manifest empty"],
)
def test_damage_is_mended_in_the_cache_and_named_elsewhere(tiny_folder, clean, spoil):
    expected = signature(tiny_folder)
    spoil(pack(tiny_folder))
    assert signature(tiny_folder) == expected
    spoil(clean)
    with pytest.raises(OutsizeError, match="pack the model again"):
        LLM(clean)


@pytest.mark.usefixtures("miniature")
def test_damage_that_strikes_while_streaming(tiny_folder):
    expected, path = signature(tiny_folder), pack(tiny_folder) / "weights.outsize"
    with LLM(tiny_folder, ram="500KiB") as llm:
        for offset in range(0, path.stat().st_size, 4096):
            flip_byte(path, offset)
        with pytest.raises(OutsizeError, match=r"fails its checksum.*read from its source"):
            llm.generate("Hi")
    assert signature(tiny_folder) == expected


@pytest.mark.parametrize("weights", ["original", "q8", "q4"])
def test_a_packed_model_runs_without_its_source(save, tmp_path, weights):
    source = save(tiny.random_model())
    expected = signature(source, weights=weights)
    moved = pack(source, tmp_path / "out", weights=weights).rename(tmp_path / "moved")
    shutil.rmtree(source)
    assert signature(moved) == expected
    with pytest.raises(OutsizeError, match=f"is packed as {weights}"):
        LLM(moved, weights="q4" if weights == "q8" else "q8")


def test_packing_never_overwrites_other_files(tiny_folder, clean):
    for out in tiny_folder, clean:
        with pytest.raises(OutsizeError, match="already holds something else"):
            pack(tiny_folder, out, weights="q4")


def test_a_newer_format_is_refused(clean):
    edit_json(clean / "outsize.json", version=VERSION + 1)
    with pytest.raises(OutsizeError, match="newer Outsize"):
        LLM(clean)


@pytest.mark.parametrize(
    ("version", "name"),
    [
        (1, "original"),
        (1, "q4"),
        (2, "compressed"),
        (2, "fp8"),
        (2, "mxfp4"),
        (3, "q4"),
        (4, "gguf"),
    ],
)
def test_models_packed_in_every_version_still_run(version, name, tmp_path):
    shutil.unpack_archive(FIXTURES / f"packed-v{version}.tar.xz", tmp_path, filter="data")
    tokens, logprob = json.loads((tmp_path / "expected.json").read_text())[name]
    then = {"activations": "fp32"} if name in ("mxfp4", "gguf") else {}
    assert signature(tmp_path / name, **then) == (tokens, pytest.approx(logprob, rel=1e-5))


def test_q4_keeps_a_few_tensors_wide_as_its_plan_foresees(save):
    folder = save(tiny.random_model(num_hidden_layers=8))
    files = ModelFiles(str(folder), Options.parse(weights="q4"))
    foreseen = {weight.name: weight.format.name for weight in files.model.weights}
    assert {name: tensor.format for name, tensor in files.packed().tensors.items()} == foreseen
    wide = {name for name, format in foreseen.items() if format == "q8" and "layers" in name}
    assert wide == {
        "model.layers.7.mlp.down_proj.weight",
        *(f"model.layers.{n}.self_attn.v_proj.weight" for n in (0, 1, 6, 7)),
    }
