"""KV pages that another engine has computed give the bits of one engine."""

import random
from contextlib import ExitStack, closing

import pytest
from support import tiny
from support.driving import greedy, smallest_budget
from support.jumbling import alone, outcome
from support.marks import thorough
from support.simulator import Simulator

from outsize import LLM
from outsize.engine import page_export
from outsize.engine.engine import Engine
from outsize.engine.page_export import PageExport
from outsize.engine.prefix import keys_between, last_boundary
from outsize.fleet.kv_transfer import Link, transfer_pays
from outsize.gpu import cuda
from outsize.memory.incoming_pages import IncomingPages
from outsize.planning import gpu
from outsize.runtime import accelerator
from outsize.runtime.options import Options
from outsize.system.sizes import KIB

pytestmark = pytest.mark.usefixtures("miniature")
PROMPT = random.Random(0).choices(range(tiny.VOCAB_SIZE), k=700)
PARAMS = greedy(6, logprobs=1)


@pytest.fixture
def opened():
    with ExitStack() as stack:
        yield lambda folder, **own: stack.enter_context(
            closing(Engine.open(str(folder), Options.parse(**own)))
        )


def sequence(engine, params):
    (seq,) = engine.sequences(engine.input_processor.prepare(PROMPT, params))
    return seq


def exported(engine, known=0, computes=True, on_part=lambda: None):
    """The position that it offers, and its parts."""
    seq, parts, groups = sequence(engine, greedy(0)), [], engine.runner.plan.kv_groups
    position = (
        last_boundary(groups, seq)
        if computes
        else engine.scheduler.manager_of(seq).cached_tokens(seq)
    )
    keys = keys_between(groups, seq, known, position)
    seq.request.export = PageExport(keys, computes, lambda x: (on_part(), parts.append(x)))
    engine.scheduler.add(seq)
    while None not in parts[-1:]:
        engine.step()
    engine.cancel(seq.request)
    return position, parts[:-1]


def received(engine, position, parts, known=0):
    seq, store = sequence(engine, PARAMS), engine.runner.store
    keys = keys_between(store.kv_store.groups, seq, known, position)
    seq.incoming = incoming = IncomingPages(store.kv.layout, keys, was_cached=False)
    engine.scheduler.add(seq)
    while not incoming.opened.done():
        engine.step()
    for part in parts:
        incoming.write(part)
    incoming.finish()
    before = engine.step_time.tokens
    while engine.busy:
        engine.step()
    assert not engine.scheduler.cache.in_use
    return outcome(seq.request), engine.step_time.tokens - before


@pytest.mark.parametrize(
    "family",
    [
        "llama",
        "gemma3_text",
        "qwen3_5_text",
        *map(thorough, ["gemma4_text", "deepseek_v4", "inkling2_loop_text", "nemotron_h"]),
    ],
)
@pytest.mark.parametrize("computes", [True, False])
def test_only_the_last_tokens_are_left_to_compute(family, computes, save, opened):
    folder = save(tiny.random_model(family, max_position_embeddings=1024))
    source, target = (opened(folder, speculation="off") for _ in range(2))
    if not computes:
        source.submit(PROMPT, greedy(1))
        while source.busy:
            source.step()
    position, parts = exported(source, computes=computes)
    assert position == 688
    assert received(target, position, parts) == (alone(folder, {}, PROMPT, PARAMS), 12 + 5)
    assert target.scheduler.cache.prompt_tokens["replica"] == 688


def test_layers_leave_while_later_ones_are_computed(save, opened, monkeypatch):
    engine = opened(save(tiny.random_model(num_hidden_layers=4, max_position_embeddings=1024)))
    monkeypatch.setattr(page_export, "PART_BYTES", 1 << 30)
    events, kind = [], type(engine.runner.model.blocks[0])
    monkeypatch.setattr(kind, "mix", counting(kind.mix, events))
    exported(engine, on_part=lambda: events.append("send"))
    assert events == ["block", "send"] * 8 + ["send"]


def counting(mix, events):
    return lambda *arguments: (events.append("block"), mix(*arguments))[1]


def test_what_is_known_is_not_sent_and_what_is_lost_is_computed(save, opened):
    folder = save(tiny.random_model(max_position_embeddings=1024))
    source, target, other = (opened(folder, speculation="off") for _ in range(3))
    expected = alone(folder, {}, PROMPT, PARAMS)
    target.submit(PROMPT[:330], greedy(1))
    while target.busy:
        target.step()
    position, parts = exported(source, known=320)
    assert min(slot for part in parts for slot in part.slots) == 20
    assert received(target, position, parts, known=320) == (expected, 17)

    position, parts = exported(opened(folder))
    assert received(other, position, parts[:-1]) == (expected, 700 - 512 + 5)


def test_a_request_that_is_cancelled_takes_no_more(save, opened):
    folder = save(tiny.random_model(max_position_embeddings=1024))
    (position, parts), target = exported(opened(folder)), opened(folder)
    seq, store = sequence(target, PARAMS), target.runner.store
    keys = keys_between(store.kv_store.groups, seq, 0, position)
    seq.incoming = incoming = IncomingPages(store.kv.layout, keys, was_cached=False)
    target.scheduler.add(seq)
    short = [target.submit([n] * 9, greedy(2)) for n in range(3)]
    while not all(each.result.finished for each in short):
        target.step()
    target.cancel(seq.request)
    assert incoming.arrival.cancelled()
    used = store.kv.size
    incoming.write(parts[0])
    assert (store.kv.size, target.busy) == (used, False)


@pytest.mark.parametrize("place", ["spilled", "gpu"])
def test_pages_that_are_not_in_ram(place, save, opened, monkeypatch):
    folder = save(tiny.random_model(num_hidden_layers=4, max_position_embeddings=1024))
    options = {"max_model_len": 1024, "speculation": "off"}
    if place == "spilled":
        options["ram"] = smallest_budget(lambda ram: LLM(folder, ram=ram, **options)) + 150 * KIB
    else:
        options |= {"device": "cuda", "placement": "gpu"}
        monkeypatch.setattr(cuda, "open_device", Simulator)
        monkeypatch.setattr(gpu, "VRAM_RESERVE_BYTES", 0)
        for name in "cases", "model_cases":
            monkeypatch.setattr(accelerator, name, lambda *_: [])
    source, target = (opened(folder, **options) for _ in range(2))
    assert received(target, *exported(source)) == (alone(folder, {}, PROMPT, PARAMS), 17)
    assert place == "gpu" or target.runner.store.spilled.read_bytes


def test_pages_move_only_where_that_beats_computing_them(tiny_folder, opened):
    engine = opened(tiny_folder)
    engine.step_time.token_seconds, size = 1e-3, 10 * engine.runner.plan.kv_page
    assert transfer_pays(engine, 0, 160, Link(0.01, size / 0.1, 0))
    assert not transfer_pays(engine, 0, 160, Link(0.01, size / 0.2, 0))
    assert not transfer_pays(engine, 144, 160, Link(0.02, 1e12, 0))
