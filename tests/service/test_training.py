"""Several clients' adapters over an engine's base: their mathematics, bits and memory."""

import math
import re
from unittest import mock

import numpy as np
import pytest
import torch
from peft import PeftModel
from support import tiny
from support import training_service as clients
from support.driving import smallest_budget
from support.marks import thorough
from support.training_service import ADAM, SPECS, Chats, batch, opened

from outsize.errors import BudgetError, ContextError, InputError
from outsize.memory.ring import Ring
from outsize.service.client import AdamParams, AdapterSpec
from outsize.service.datum import Datum
from outsize.service.service import Work
from outsize.service.shared_state import BaseSwapper

pytestmark = pytest.mark.usefixtures("miniature")
MEMORY = 24 << 20


def least_ram(folder, **options):
    return smallest_budget(lambda ram: opened(folder, ram=ram, **options))


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", thorough("gpt_oss")])
def test_steps_follow_peft_and_pytorch(family, save, tmp_path):
    model = tiny.random_model(family, num_hidden_layers=2)
    steps = [ADAM, AdamParams(3e-3, 0.5, 0.7, 1e-3), AdamParams(1e-2, eps=1e-4, grad_clip_norm=1e9)]
    with opened(save(model), kv_cache="f32") as service:
        adapter = service.create(AdapterSpec(3, alpha=4))
        service.save(adapter, tmp_path / "start")
        model = PeftModel.from_pretrained(model, tmp_path / "start", is_trainable=True)
        trained = [each for each in model.parameters() if each.requires_grad]
        assert sum(map(torch.numel, trained)) == sum(w.parameters for w in adapter.weights)
        optimiser = torch.optim.AdamW(trained)
        for step, params in enumerate(steps):
            data = batch(step, 4)
            (found,) = service.forward_backward([Work(adapter, data[:1])])
            found += service.forward_backward([Work(adapter, data[1:])])[0]
            for number, (tokens, targets, weights, rows) in enumerate(clients.arrays(step, 4)):
                logprobs = (
                    model(torch.tensor(tokens)[None]).logits[0].log_softmax(-1)[rows, targets]
                )
                np.testing.assert_allclose(found[number], logprobs.detach(), atol=2e-3)
                terms = logprobs.exp() if number % 2 else logprobs
                (-torch.tensor(weights) * terms).sum().backward()
            norm = torch.nn.utils.clip_grad_norm_(trained, params.grad_clip_norm or math.inf)
            assert service.optim_step(adapter, params) == pytest.approx(float(norm), rel=1e-3)
            optimiser.param_groups[0] |= {
                "lr": params.learning_rate,
                "betas": (params.beta1, params.beta2),
                "eps": params.eps,
                "weight_decay": params.weight_decay,
            }
            optimiser.step()
            optimiser.zero_grad()
        service.save(adapter, tmp_path / "end")
    model.load_adapter(tmp_path / "end", "ours")
    values = dict(model.named_parameters())
    for name in (name for name in values if ".default." in name):
        ours = values[name.replace(".default.", ".ours.")]
        torch.testing.assert_close(ours, values[name], atol=3e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("granitemoe", {"weights": "q8"}),
        thorough("qwen3_next", {"weights": "q4", "kv_cache": "q8"}),
        thorough("gemma4_text", {}),
        thorough("deepseek_v3", {}),
        thorough("inkling2_loop_text", {}),
    ],
)
def test_each_client_gets_the_bits_that_it_would_alone(family, options, save):
    """Whatever the calls and the budget, and while chats move the weights about."""
    config = {"tie_word_embeddings": True} if family == "llama" else {}
    folder, options = save(tiny.random_model(family, **config)), options | {"speculation": False}
    with opened(folder, **options) as service:
        expected = [clients.train_alone(service, spec) for spec in SPECS]
        replies = Chats(service.engine).replies(3)
    options |= {"memory": MEMORY, "max_length": 48, "max_model_len": 160}
    with opened(folder, ram=least_ram(folder, **options), **options) as service:
        chats, cache = Chats(service.engine, 1), service.engine.runner.store.weights
        arrangements = set()

        def between():
            chats()
            arrangements.add((cache.size, cache.experts.loads))

        assert clients.train_together(service, SPECS, 0, between=between) == expected
        assert chats.replies(3)[:3] == replies
        assert len(arrangements) > 1


@pytest.mark.parametrize("family", ["llama", "olmoe"])
def test_a_streamed_base_is_prefetched_and_read_once_for_all(family, save, monkeypatch):
    folder = save(tiny.random_model(family))
    options = {"memory": MEMORY, "max_length": 32, "max_model_len": 32, "speculation": False}
    reads, surprises, fetch, take = [], [], BaseSwapper._fetch, Ring.take

    def counted(tier, partition, address):
        assert not tier.resident(partition)
        reads.append(partition.size)
        return fetch(tier, partition, address)

    monkeypatch.setattr(BaseSwapper, "_fetch", counted)
    monkeypatch.setattr(Ring, "take", lambda r, x: surprises.append(r.upcoming != x) or take(r, x))
    with opened(folder, ram=least_ram(folder, **options), **options) as service:
        spec = AdapterSpec(1)
        works = [Work(service.create(spec), batch(n, 1, 16)) for n in range(4)]
        clients.squeeze(service, spare=200 << 10)
        for work in works:
            service.forward_backward([work])
        in_turns = sum(reads)
        service.forward_backward(works)
        assert 0 < sum(reads) - in_turns < 0.4 * in_turns
        service.forward(works)
        assert set(surprises) == {False}


def test_a_base_in_memory_is_used_where_it_lies(save, monkeypatch):
    monkeypatch.setattr(BaseSwapper, "_fetch", None)
    with opened(save(tiny.random_model("olmoe"))) as service:
        clients.train_alone(service, SPECS[0], steps=1)


def test_the_smallest_budget_takes_the_longest_sequence(tiny_folder):
    ram = least_ram(tiny_folder, max_length=100)
    with opened(tiny_folder, max_length=100, ram=ram) as service:
        store, idle = service.engine.runner.store, service.engine.runner.store.weights.size
        adapter = service.create(AdapterSpec(1, mlp=False, head=False))
        assert store.weights.size < idle
        assert service.engine.runner.plan.process + store.pool.capacity <= ram + service.plan.memory
        longest = Datum([5] * 100, [7] * 100, [1] * 100)
        service.forward_backward([Work(adapter, [longest] * 2)], Chats(service.engine))
        with pytest.raises(ContextError, match=r"101 tokens.*100.*--train-max-length"):
            service.forward([Work(adapter, [Datum([5] * 101, [7] * 101)])])
        with pytest.raises(BudgetError, match=r"rank 1 .* others hold .*--train-memory"):
            service.create(adapter.spec)
        with pytest.raises(BudgetError, match="rank 64") as refusal:
            service.check_spec(AdapterSpec(64))
        Chats(service.engine).replies()
        service.drop(adapter)
        assert store.weights.size == idle
        with pytest.raises(InputError, match="dropped"):
            service.optim_step(adapter, ADAM)
    memory = int(re.search(r"--train-memory (\d+)MiB", str(refusal.value))[1]) << 20
    with opened(tiny_folder, memory, max_length=100) as service:
        service.check_spec(AdapterSpec(64))


def test_a_fault_harms_only_its_own_client(tiny_folder):
    interrupt = mock.Mock(side_effect=[*[None] * 7, KeyboardInterrupt])  # On the way back.
    with opened(tiny_folder) as service:
        expected = clients.train_alone(service, SPECS[0], steps=1)
        healthy, broken = service.create(SPECS[0]), service.create(SPECS[0])
        with pytest.raises(KeyboardInterrupt):
            service.forward_backward([Work(healthy, batch(9))], interrupt)
        with pytest.raises(InputError, match="Send the batch again"):
            service.optim_step(healthy, ADAM)
        broken.reset(lambda weight: np.full(weight.shape, np.nan, np.float32))
        service.forward_backward([Work(broken, batch(9, 6))])
        works = [Work(broken, batch(9)), Work(healthy, batch([1, 0])), Work(broken, batch(8))]
        scores = [each.tobytes() for each in service.forward_backward(works)[1]]
        assert [*scores, service.optim_step(healthy, ADAM), clients.weights(healthy)] == expected
        assert math.isnan(service.optim_step(broken, ADAM))
        assert (healthy.updates, broken.updates) == (1, 0)


def test_bad_input_is_refused(tiny_folder):
    for make, complaint in [
        (lambda: Datum([], []), "not an empty one"),
        (lambda: Datum([1.5], [1]), "integers"),
        (lambda: Datum([1, 2], [1]), "1 targets for 2 positions"),
        (lambda: Datum([1, 2], [1, 2], [1]), "1 weights for 2 targets"),
        (lambda: Datum([1], [1], [1e300]), "not finite"),
        (lambda: Datum([1, 2], [1, 2], rows=[1, 0]), "must ascend"),
        (lambda: AdapterSpec(0), "rank"),
        (lambda: AdamParams(math.nan), "learning_rate"),
        (lambda: AdamParams(1, beta2=1), "beta2"),
        (lambda: AdamParams(1, eps=0), "eps"),
        (lambda: opened(tiny_folder, max_length=641), "context is 640"),
    ]:
        with pytest.raises(InputError, match=complaint):
            make()
    with pytest.raises(BudgetError, match=r"--train-memory \d+MiB"):
        opened(tiny_folder, memory=1000)
    with opened(tiny_folder, max_length=16) as service:
        adapter = service.create(SPECS[0])
        assert service.forward([Work(adapter, [])]) == [[]]
        for datum, complaint in [
            (Datum([1], [275], [1]), "target 275"),
            (Datum([-1], [1], [1]), "token -1"),
            (Datum([1], [1] * 513, [1] * 513, [0] * 513), "limit of 512"),
            (Datum([1], [1]), "no loss"),
        ]:
            with pytest.raises(InputError, match=complaint):
                service.forward_backward([Work(adapter, [datum])])
        with pytest.raises(InputError, match="train nothing"):
            service.create(AdapterSpec(1, attention=False, mlp=False, head=False))
