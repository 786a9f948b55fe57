"""Models named by Hub id, through the real client and a local stand-in for the Hub."""

import json
import math
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, snapshot_download
from peft import PeftConfig
from support import tiny, tuning
from support.driving import edit_json, signature
from support.hub import REPO, serving
from support.marks import thorough

from outsize import LLM, OutsizeError, train
from outsize.runtime import loading
from outsize.runtime.model_files import ModelFiles
from outsize.runtime.options import Options


@pytest.fixture
def hub(save, tmp_path, monkeypatch):
    with serving(save(tiny.random_model(), max_shard_size="200KB"), tmp_path, monkeypatch) as hub:
        yield hub


def shards(hub):
    return [name for name in hub.downloads if name.endswith(".safetensors")]


@pytest.mark.parametrize("mirror", [False, True])
def test_a_model_is_fetched_once_and_then_runs_offline(mirror, hub, monkeypatch):
    expected, hub.lists_trees = signature(hub.folder), not mirror
    assert signature(REPO) == signature(REPO) == expected
    assert sorted(shards(hub)) == sorted(path.name for path in hub.folder.glob("*.safetensors"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert signature(REPO) == expected


def weight_bytes(hub):
    return sum(path.stat().st_size for path in hub.folder.glob("*.safetensors"))


@pytest.fixture
def no_pauses(monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)


def test_connections_that_keep_breaking_cost_no_byte_twice(hub, no_pauses):
    hub.breaks_after = 30_001
    assert signature(REPO) == signature(hub.folder)
    assert hub.sent == weight_bytes(hub)


@pytest.mark.parametrize("packed_out", [False, True])
@pytest.mark.parametrize("knows_ranges", [True, thorough(False)])
def test_the_next_command_carries_on_a_broken_download(
    hub, no_pauses, tmp_path, packed_out, knows_ranges
):
    out = tmp_path / "out" if packed_out else None
    hub.gone_after, hub.knows_ranges = 250_000, knows_ranges
    with pytest.raises(OutsizeError, match=r"broke off after \d+ KiB of .*carries on"):
        loading.pack(ModelFiles(REPO, Options.parse()), out)
    hub.gone_after = math.inf
    folder = loading.pack(ModelFiles(REPO, Options.parse()), out)
    assert signature(folder) == signature(hub.folder)
    assert (hub.sent == weight_bytes(hub)) == knows_ranges
    assert not [*tmp_path.rglob("*.incomplete"), *folder.glob("download*")]


def test_a_file_too_large_for_one_reply_comes_in_ranges(hub, monkeypatch):
    """The Hub's limit of 50 GB, scaled down."""
    hub.largest_reply = 50_000
    monkeypatch.setattr(constants, "MAX_HTTP_DOWNLOAD_SIZE", hub.largest_reply)
    monkeypatch.setattr("outsize.checkpoint.download.RANGE_BYTES", 40_000)
    assert signature(REPO) == signature(hub.folder)
    cached = Path(snapshot_download(REPO, allow_patterns="*.safetensors"))
    assert hub.sent == weight_bytes(hub)  # Other programs find them in the cache.
    assert len([*cached.glob("*.safetensors")]) > 2


def test_a_download_that_arrives_damaged_is_dropped(hub):
    hub.spoil = lambda data: data[:-1] + bytes([data[-1] ^ 1])
    with pytest.raises(OutsizeError, match="arrived damaged"):
        LLM(REPO)
    hub.spoil = bytes
    assert signature(REPO) == signature(hub.folder)


def test_a_new_commit_is_packed_again(hub, save):
    before = signature(REPO)
    hub.folder, hub.commit = save(tiny.random_model(seed=1)), "b" * 40
    assert signature(REPO) == signature(hub.folder) != before


def test_a_revision_is_kept_to_also_by_an_adapter(hub, save, tmp_path, fixed_rates):
    hub.revisions["v1"] = "c" * 40, (older := save(tiny.random_model(seed=1)))
    assert signature(f"{REPO}@v1") == signature(older) != signature(REPO)
    out = train(f"{REPO}@v1", tuning.chats(2), tmp_path / "out", lora_rank=2, max_steps=1, lr=1e-30)
    config = PeftConfig.from_pretrained(out)
    assert (config.base_model_name_or_path, config.revision) == (REPO, "v1")
    assert signature(out)[0] == signature(older)[0]
    with pytest.raises(OutsizeError, match="names no branch"):
        LLM(f"{REPO}@v2")


def test_a_gate_and_being_offline_are_named(hub, monkeypatch):
    hub.gated = True
    with pytest.raises(OutsizeError, match="is gated"):
        LLM(REPO)
    hub.gated = False
    ModelFiles(REPO, Options.parse())  # It fetches all but the weights.
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for name in REPO, "someone/else":
        with pytest.raises(OutsizeError, match="Unset HF_HUB_OFFLINE"):
            LLM(name)


def test_pack_out_holds_one_shard_at_a_time(hub, tmp_path):
    def held():
        return [path for path in tmp_path.rglob("*.safetensors") if path.parent != hub.folder]

    held_before_each = []
    hub.before_download = lambda name: held_before_each.extend(held())
    out = loading.pack(ModelFiles(REPO, Options.parse()), tmp_path / "out")
    assert len(shards(hub)) > 2
    assert held_before_each == held() == []
    assert signature(out) == signature(hub.folder)


@pytest.mark.parametrize(
    ("changes", "options", "complaint"),
    [
        ({"model_type": "mamba"}, {}, "mamba"),
        ({"quantization_config": {"quant_method": "gptq"}}, {}, "gptq"),
        ({"num_hidden_layers": 4}, {}, "lacks model.layers.3"),
        ({}, {"ram": "50MiB"}, "smallest budget"),
        ({}, {"disk": "10KiB", "weights": "q8"}, "--disk"),
    ],
    ids=["architecture", "quantisation", "tensor", "ram", "disk"],
)
def test_refusals_come_before_the_weights_are_fetched(hub, changes, options, complaint):
    edit_json(hub.folder / "config.json", **changes)
    with pytest.raises(OutsizeError, match=complaint):
        LLM(REPO, **options)
    assert shards(hub) == []


def test_disk_need_is_checked_before_the_weights_are_fetched(hub, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=500_000))
    with pytest.raises(OutsizeError, match=r"needs 65 MiB of disk.*488 KiB is free"):
        LLM(REPO)
    assert shards(hub) == []


@pytest.mark.parametrize(
    ("name", "complaint"),
    [("someone/else", "could not be found"), ("./no/such/folder", "neither a folder nor")],
)
def test_an_unknown_name(hub, name, complaint):
    with pytest.raises(OutsizeError, match=complaint):
        LLM(name)


def test_a_repository_without_safetensors(hub):
    for path in hub.folder.glob("model*"):
        path.unlink()
    with pytest.raises(OutsizeError, match="no safetensors weights"):
        LLM(REPO)


def test_the_less_usual_small_files_are_fetched_too(hub):
    names = {"tekken.json", "tiktoken.model", "chat_template.json", "hf_quant_config.json"}
    for name in *names, "modeling_own.py":
        (hub.folder / name).write_text(json.dumps({name: 1, "quantization": {"quant_algo": "FP8"}}))
    assert "quantization_config" in ModelFiles(REPO, Options.parse()).source.config()
    assert names <= {*hub.downloads}
    assert not [name for name in hub.downloads if name.endswith((".py", ".safetensors"))]
