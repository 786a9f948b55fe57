"""KV pages on disk."""

import os
import shutil
import stat
from contextlib import closing
from pathlib import Path

import pytest
from support import tiny
from support.driving import edit_json, flip_byte, greedy, ids

from outsize import LLM
from outsize.engine.engine import Engine
from outsize.memory import disk_pages
from outsize.memory.arena import Arena
from outsize.memory.page_file import PageFile
from outsize.runtime.options import Options
from outsize.system.sizes import KIB


def prompt(first=3, length=200):
    return [first, *(token % 250 + 3 for token in range(length - 1))]


def after_restart(model, tokens=None, **options):
    with LLM(model, **{"prompt_cache": True} | options) as llm:
        (result,) = llm.generate(ids(tokens or prompt()), greedy(logprobs=2))
    return result.num_cached_tokens, result.outputs


@pytest.fixture
def files(cache_dir):
    return lambda: sorted(cache_dir.glob("prompts/*"), key=lambda path: path.stat().st_mtime_ns)


def test_pages_are_found_again_and_are_private(tiny_folder, files):
    cached, expected = after_restart(tiny_folder, prompt_cache=False)
    assert (cached, files()) == (0, [])
    assert after_restart(tiny_folder) == (0, expected)
    assert after_restart(tiny_folder, threads=1) == (192, expected)
    assert after_restart(tiny_folder, prompt()[:100] + [9] * 50)[0] == 96
    assert len(files()) == 2
    assert {stat.S_IMODE(path.stat().st_mode) for path in files()} == {0o600}
    assert stat.S_IMODE(files()[0].parent.stat().st_mode) == 0o700


def test_pages_are_not_used_under_other_arithmetic(save):
    folder = save(tiny.random_model())
    after_restart(folder)
    assert after_restart(folder, weights="q8")[0] == 0
    assert after_restart(shutil.copytree(folder, folder.with_name("copy")), weights="q8")[0] == 192
    assert after_restart(folder, kv_cache="f32")[0] == 0
    edit_json(folder / "config.json", rms_norm_eps=0.01)
    assert after_restart(folder)[0] == 0
    shutil.copy(save(tiny.random_model(seed=1)) / "model.safetensors", folder)
    assert after_restart(folder)[0] == 0


@pytest.mark.parametrize(
    ("spoil", "cached"),
    [
        (lambda path: flip_byte(path, 4096 + 5 * 12288 + 7), 80),
        (lambda path: flip_byte(path, 24 + 2 * 40 + 3), 32),
        (lambda path: flip_byte(path, 8), 0),
        (lambda path: os.truncate(path, 50_000), 0),
        (lambda path: path.write_bytes(b""), 0),
    ],
    ids=["page", "key", "version", "cut", "empty"],
)
def test_a_damaged_file_is_a_miss(tiny_folder, files, spoil, cached):
    _, expected = after_restart(tiny_folder)
    spoil(*files())
    assert after_restart(tiny_folder) == (cached, expected)
    after_restart(tiny_folder)
    assert after_restart(tiny_folder) == (192, expected)


def test_a_cache_that_is_deleted_in_use_starts_again(tiny_folder, cache_dir, files):
    _, expected = after_restart(tiny_folder)
    with LLM(tiny_folder, prompt_cache=True) as llm:
        shutil.rmtree(cache_dir / "prompts")
        assert llm.generate(ids(prompt()), greedy(logprobs=2))[0].outputs == expected
    assert after_restart(tiny_folder) == (192, expected)


def test_a_full_disk_costs_only_the_cache(tiny_folder, files, monkeypatch, caplog):
    monkeypatch.setattr(os, "pwritev", lambda *arguments: 4096)
    assert after_restart(tiny_folder) == after_restart(tiny_folder)
    assert files() == []
    assert "The disk is full" in caplog.text


def test_the_least_recently_used_go_first_and_models_stay(tiny_folder, cache_dir, files, call):
    call("pack", tiny_folder)

    def cached(first):
        return after_restart(tiny_folder, prompt(first), prompt_cache="380KiB")[0]

    assert [cached(first) for first in (3, 4, 3, 5, 3, 5)] == [0, 0, 192, 0, 192, 192]
    assert sum(path.stat().st_size for path in files()) <= 380 * KIB
    assert cached(4) < 192
    assert len(list(cache_dir.glob("models/*/weights.outsize"))) == 1


def test_prompts_get_only_what_disk_leaves(tiny_folder, cache_dir, call):
    call("pack", tiny_folder)
    after_restart(tiny_folder, disk="1100KiB")
    assert (
        1040 * KIB
        < sum(p.stat().st_size for p in cache_dir.rglob("*") if p.is_file())
        <= 1100 * KIB
    )


@pytest.mark.thorough
@pytest.mark.usefixtures("miniature")
@pytest.mark.parametrize(("page_seconds", "swaps"), [(0, True), (10, False)])
def test_a_preempted_request_swaps_if_that_is_cheaper(
    tiny_folder, monkeypatch, page_seconds, swaps
):
    def run(**options):
        chosen = Options.parse(ram="600KiB", max_model_len=320, **options)
        with closing(Engine.open(str(tiny_folder), chosen)) as engine:
            params = greedy(60, ignore_eos=True)
            requests = [engine.submit(prompt(first, 100), params) for first in range(3, 8)]
            while engine.busy:
                engine.step()
            assert engine.scheduler.preemptions
            return [
                request.result.outputs for request in requests
            ], engine.runner.store.kv_store.disk

    fixed = property(lambda self: page_seconds, lambda self, value: None)
    monkeypatch.setattr(disk_pages.DiskPages, "page_seconds", fixed, raising=False)
    outputs, disk = run(prompt_cache=True)
    assert outputs == run()[0]
    assert bool(disk.read_bytes) == swaps


def test_a_version_1_file_is_read():
    file = PageFile.open(Path(__file__).parent / "fixtures/pages-v1.kv", 4096)
    assert [key for key, _ in file.entries] == [b"a" * 32, b"b" * 32]
    assert file.read(1, [page := Arena(4096).view(4096)]) == [True]
    assert page == b"2" * 4096
