"""Models named by Hub id, through the real client and a local stand-in for the Hub."""

import shutil
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, hf_api
from peft import PeftConfig
from support import tiny, tuning
from support.driving import edit_json, signature
from support.hub import REPO, Hub

from outsize import LLM, OutsizeError, train
from outsize.runtime.loader import Loader
from outsize.runtime.options import Options


@pytest.fixture
def hub(save, tmp_path, monkeypatch):
    with Hub(save(tiny.random_model(), max_shard_size="200KB")) as hub:
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
        yield hub
        hub.shutdown()


def shards(hub):
    return [name for name in hub.downloads if name.endswith(".safetensors")]


def test_a_model_is_fetched_once_and_then_runs_offline(hub, monkeypatch):
    expected = signature(hub.folder)
    assert signature(REPO) == signature(REPO) == expected
    assert sorted(shards(hub)) == sorted(path.name for path in hub.folder.glob("*.safetensors"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert signature(REPO) == expected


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
    Loader(REPO, Options.parse())  # It fetches all but the weights.
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for name in REPO, "someone/else":
        with pytest.raises(OutsizeError, match="Unset HF_HUB_OFFLINE"):
            LLM(name)


def test_pack_out_holds_one_shard_at_a_time(hub, tmp_path):
    def held():
        return [path for path in tmp_path.rglob("*.safetensors") if path.parent != hub.folder]

    held_before_each = []
    hub.before_download = lambda name: held_before_each.extend(held())
    out = Loader(REPO, Options.parse()).pack(tmp_path / "out")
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
        ({}, {"disk": "10KiB"}, "--disk"),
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
