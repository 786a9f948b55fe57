"""GGUF files named as REPOSITORY:TAG, through the real client and a local stand-in for the Hub."""

import json
import math
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from huggingface_hub import constants, hf_hub_download
from support import gguf_files, tuning
from support.driving import signature
from support.gguf_files import small_model
from support.hub import REPO, serving
from support.marks import thorough

from outsize import LLM, OutsizeError, train
from outsize.checkpoint.gguf.tags import choose
from outsize.checkpoint.hub import find_source
from outsize.checkpoint.repository import HubName
from outsize.runtime import loading
from outsize.runtime.model_files import ModelFiles
from outsize.runtime.options import Options

WHOLE, SPLIT = "tiny-Q4_0.gguf", "Q8_0/tiny-Q8_0-00001-of-00003.gguf"
LISTING = [
    "README.md",
    "imatrix_unsloth.gguf",
    "mmproj-F16.gguf",
    "mtp-Qwen3-Q8_0.gguf",
    "Qwen3-BF16.gguf",
    "Qwen3-IQ2_M.gguf",
    "Qwen3-Q2_K.gguf",
    "Qwen3-Q2_K_L.gguf",
    "Qwen3-Q4_K_M.gguf",
    "Qwen3-UD-Q4_K_M.gguf",
    "Qwen3-UD-Q4_K_XL.gguf",
    "Qwen3-Q6_K-imatrix.gguf",
    "Qwen3.q5_0.gguf",
    "Qwen3-mini.q5_0.gguf",
    "Q8_0/Qwen3-Q8_0-00002-of-00002.gguf",
    "Q8_0/Qwen3-Q8_0-00001-of-00002.gguf",
    "IQ1_S/model.gguf",
]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    (folder / "Q8_0").mkdir()
    (folder / "config.json").write_text("{}")
    factors = {"rope_freqs.weight": np.linspace(1, 8, 32, dtype=np.float32)}
    gguf_files.write(small_model(), folder / WHOLE, ["Q4_0"], factors)
    gguf_files.write(small_model(), folder / "Q8_0/tiny-Q8_0.gguf", split_max_tensors=8)
    return folder


@pytest.fixture
def hub(repository, tmp_path, monkeypatch):
    with serving(repository, tmp_path, monkeypatch) as hub:
        yield hub


@pytest.mark.parametrize(
    ("tag", "expected"),
    [
        (None, "Qwen3-Q4_K_M.gguf"),
        ("q4_k_m", "Qwen3-Q4_K_M.gguf"),
        ("UD-Q4_K_M", "Qwen3-UD-Q4_K_M.gguf"),
        ("Q4_K_XL", "Qwen3-UD-Q4_K_XL.gguf"),
        ("Q2_K", "Qwen3-Q2_K.gguf"),
        ("Q8_0", "Q8_0/Qwen3-Q8_0-00001-of-00002.gguf"),
        ("IQ1_S", "IQ1_S/model.gguf"),
        ("qwen3.Q5_0.GGUF", "Qwen3.q5_0.gguf"),
        ("Qwen3-Q6_K-imatrix", "Qwen3-Q6_K-imatrix.gguf"),
        ("Qwen3-Q8_0-00002-of-00002.gguf", "Q8_0/Qwen3-Q8_0-00001-of-00002.gguf"),
    ],
)
def test_a_tag_chooses_one_model(tag, expected):
    assert choose(REPO, LISTING, tag) == expected


@pytest.mark.parametrize(
    ("tag", "complaint", "count"),
    [
        *((x, "no GGUF files", 11) for x in ("F16", "Q4_K", "Q2_M", ".", "(")),
        ("Q5_0", "several", 2),
    ],
)
def test_any_other_tag_lists_choices_that_work(tag, complaint, count):
    with pytest.raises(OutsizeError, match=complaint) as refusal:
        choose(REPO, LISTING, tag)
    choices = str(refusal.value).partition("one of: ")[2].removesuffix(".").split(", ")
    assert len({choose(REPO, LISTING, each) for each in choices}) == len(choices) == count


def test_without_a_tag_only_a_default_or_a_sole_model_is_taken():
    assert choose(REPO, ["a-Q2_K.gguf", "mmproj-Q8_0.gguf"], None) == "a-Q2_K.gguf"
    with pytest.raises(OutsizeError, match="one of: Q2_K, Q3_K_S"):
        choose(REPO, ["a-Q2_K.gguf", "a-Q3_K_S.gguf"], None)
    with pytest.raises(OutsizeError, match=r"no GGUF files\. Leave out :Q8_0"):
        choose(REPO, ["model.safetensors"], "Q8_0")


@pytest.mark.parametrize(
    ("name", "tag", "revision"),
    [
        ("hf.co/a/b:Q4_0", "Q4_0", None),
        ("hf.co/a/b:latest", None, None),
        ("a/b:Q4_0@refs/pr/1", "Q4_0", "refs/pr/1"),
        ("a/b@v1:Q4_0", "Q4_0", "v1"),
        ("https://huggingface.co/a/b/resolve/v1/c/d.gguf?download=true", "c/d.gguf", "v1"),
    ],
)
def test_the_ways_to_write_a_name(name, tag, revision):
    assert HubName.parse(name) == ("a/b", tag, revision)


@pytest.mark.parametrize(("name", "file"), [(f"hf.co/{REPO}:q4_0", WHOLE), (REPO, SPLIT)])
def test_it_is_fetched_once_and_then_runs_offline(name, file, hub, monkeypatch):
    expected = signature(hub.folder / file)
    assert signature(name) == expected
    hub.sent = 0
    assert signature(name) == expected
    assert hub.sent == 0
    assert {Path(each).parent for each in hub.downloads} == {Path(file).parent}
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert signature(name) == expected
    assert Path(hf_hub_download(REPO, file)).read_bytes() == (hub.folder / file).read_bytes()
    with pytest.raises(OutsizeError, match="Unset HF_HUB_OFFLINE"):
        LLM(f"{REPO}:Q6_K")


def test_files_of_different_commits_are_all_found_offline(hub, monkeypatch, cache_dir):
    hf_hub_download(REPO, WHOLE)
    hub.commit = "b" * 40
    hf_hub_download(REPO, SPLIT)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert find_source(f"{REPO}:Q4_0", cache_dir).name == f"{REPO}:{WHOLE}"
    with pytest.raises(OutsizeError, match="has not been downloaded"):  # It has two more parts.
        find_source(f"{REPO}:Q8_0", cache_dir)


@pytest.mark.parametrize("file", [WHOLE, thorough(SPLIT)])
def test_a_plan_reads_only_headers(file, hub, call, tmp_path, fixed_rates):
    remote, local = (call("plan", x, "--json") for x in (f"{REPO}:{file}", hub.folder / file))
    assert json.loads(remote.out)["weights"] == json.loads(local.out)["weights"]
    assert json.loads(remote.out)["model"] == f"{REPO}:{file}"
    assert hub.sent <= 3 << 16
    assert not [*(tmp_path / "hub").rglob("blobs/*")]


@pytest.mark.parametrize("knows_ranges", [True, False])
def test_a_long_header_takes_few_requests(knows_ranges, hub, monkeypatch, cache_dir):
    monkeypatch.setattr("outsize.checkpoint.download.FIRST_READ_BYTES", 100)
    hub.knows_ranges = knows_ranges
    remote, local = (find_source(str(x), cache_dir) for x in (f"{REPO}:Q4_0", hub.folder / WHOLE))
    assert remote.config() == local.config()
    assert 3 < len(hub.downloads) < 10


def test_a_broken_download_is_carried_on(hub, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    hub.gone_after = 400_000
    with pytest.raises(OutsizeError, match="carries on"):
        LLM(f"{REPO}:Q4_0")
    hub.gone_after = math.inf
    assert signature(f"{REPO}:Q4_0") == signature(hub.folder / WHOLE)
    assert hub.sent < (hub.folder / WHOLE).stat().st_size + (4 << 16)


def test_refusals_come_before_the_download(hub, monkeypatch):
    with pytest.raises(OutsizeError, match="smallest budget"):
        LLM(f"{REPO}:Q4_0", ram="50MiB")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=100_000))
    with pytest.raises(OutsizeError, match="of disk"):
        LLM(f"{REPO}:Q4_0")
    assert hub.sent <= 4 << 16


def test_an_adapter_finds_its_file_and_revision_again(hub, tmp_path, monkeypatch, fixed_rates):
    hub.revisions["v1"] = "c" * 40, (older := tmp_path / "older")
    older.mkdir()
    gguf_files.write(small_model(seed=1), older / WHOLE, ["Q4_0"])
    rows, out = tuning.chats(2), tmp_path / "out"
    train(f"{REPO}:Q4_0@v1", rows, out, lora_rank=2, max_steps=1, lr=1e-30)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert signature(out)[0] == signature(older / WHOLE)[0] != signature(hub.folder / WHOLE)[0]


def test_pack_out_holds_one_part_at_a_time(hub, tmp_path):
    files, held = ModelFiles(f"{REPO}:Q8_0", Options.parse()), []
    hub.before_download = lambda name: held.extend(tmp_path.rglob("*.gguf"))
    out = loading.pack(files, tmp_path / "out")
    assert held == [*tmp_path.rglob("*.gguf")] == []
    assert signature(out) == signature(hub.folder / SPLIT)


def test_a_scale_is_read_from_a_part_that_is_not_at_hand(hub, tmp_path):
    hub.folder = tmp_path / "scaled"
    hub.folder.mkdir()
    scales = {"blk.0.attn_q.scale": np.float32([0.5]), "blk.0.attn_q.input_scale": np.float32([3])}
    gguf_files.write(small_model(), hub.folder / "a.gguf", ["NVFP4"], scales, split_max_tensors=8)
    plain = gguf_files.write(small_model(), tmp_path / "plain.gguf", ["NVFP4"])
    out = loading.pack(ModelFiles(REPO, Options.parse()), tmp_path / "out")
    assert signature(out) == signature(min(hub.folder.iterdir())) != signature(plain)


def test_a_missing_part_is_named(hub, tmp_path):
    hub.folder = shutil.copytree(hub.folder, tmp_path / "copy")
    (hub.folder / SPLIT.replace("00001", "00002")).unlink()
    with pytest.raises(OutsizeError, match="lacks Q8_0/tiny-Q8_0-00002"):
        LLM(REPO)
