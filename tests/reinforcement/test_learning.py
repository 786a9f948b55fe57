"""Whole runs: against plain PyTorch, and the same bits under any plan."""

import copy
import json
import random
import signal
from contextlib import suppress
from itertools import chain

import pytest
import torch
from support import driving, tiny, tuning
from support.marks import thorough
from support.rewarding import PROMPTS, STEPS, signature, varied
from support.tuning import with_adapter

import outsize
from outsize.planning import training
from outsize.reinforcement import policy_update
from outsize.reinforcement.grpo import Grpo
from outsize.reinforcement.rollouts import RolloutEngine
from outsize.runtime.runner import Runner
from outsize.training.step import Step

pytestmark = pytest.mark.usefixtures("fixed_rates")


def smallest_budget(*arguments, **options):
    return driving.smallest_budget(lambda ram: outsize.rl(*arguments, **options | {"ram": ram}))


def stopping_often(save, family, **config):
    """One token in eight ends a completion."""
    folder = save(model := tiny.random_model(family, **config))
    ends = {"eos_token_id": list(range(0, tiny.VOCAB_SIZE, 8)), "top_k": 1, "temperature": 0.1}
    (folder / "generation_config.json").write_text(json.dumps(ends))
    return model, folder


@pytest.mark.parametrize(
    ("family", "lora"),
    [
        ("mistral", None),
        ("gpt_oss", 4),
        thorough("deepseek_v3", None),
        thorough("deepseek_v4", None),
        thorough("qwen3_5_text", None),
    ],
)
def test_it_learns_as_plain_pytorch_does(family, lora, save, tmp_path):
    """The oracle is given our completions, and computes each with its own copy of the prompt."""
    (model, folder), batches = stopping_often(save, family, sliding_window=12), []

    def noting(prompts, completion_ids):
        batches.append((prompts, completion_ids))
        return varied(completion_ids)

    options = STEPS | {"temperature": 0.8, "beta": 0.5, "num_iterations": 2, "loss": "grpo"}
    options |= {"lr": 1e-3, "lr_scheduler": "constant", "kv_cache": "f32", "lora_rank": lora}
    out = outsize.rl(folder, PROMPTS, noting, tmp_path / "out", **options)

    reference, tokenizer = copy.deepcopy(model), tiny.tokenizer()
    model = with_adapter(model, lora, 2 * lora) if lora else model
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimiser = torch.optim.AdamW(trained, 1e-3, weight_decay=0)

    def logprobs(network, prompt, ids):
        if isinstance(prompt, str):
            prompt = tokenizer.encode(prompt)
        else:
            prompt = tokenizer.apply_chat_template(
                prompt, add_generation_prompt=True, return_dict=False
            )
        logits = network(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1]
        return (logits / 0.8).log_softmax(-1)[range(len(ids)), ids]

    for figures, batch in zip(tuning.metrics(out), batches, strict=True):
        rewards, rows = (
            torch.tensor(varied(batch[1])).float().view(-1, 3),
            list(zip(*batch, strict=True)),
        )
        gains = (rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-4)
        with torch.no_grad():
            fixed = [(logprobs(model, *row), logprobs(reference, *row)) for row in rows]
        losses, norms = 0, 0
        for _ in range(2):
            for row, gain, (old, other) in zip(rows, gains.flatten(), fixed, strict=True):
                ratio, gap = ((now := logprobs(model, *row)) - old).exp(), other - now
                loss = -torch.minimum(ratio * gain, ratio.clamp(0.8, 1.2) * gain)
                loss = (loss + 0.5 * ratio * (gap.exp() - gap - 1)).mean() / len(rows)
                loss.backward()
                losses += loss.item() / 2
            norms += float(torch.nn.utils.clip_grad_norm_(trained, 1)) / 2
            optimiser.step()
            optimiser.zero_grad()
        assert figures["loss"] == pytest.approx(losses, abs=2e-4)
        assert figures["grad_norm"] == pytest.approx(norms, rel=2e-3)
        assert figures["reward_std"] == pytest.approx(float(rewards.std(1).mean()))
        assert figures["logprob_gap"] == 0
    assert figures["kl"] > 0
    assert len({len(ids) for _, batch in batches for ids in batch}) > 3


@pytest.mark.parametrize(
    "lora", [thorough({}), {"lora_rank": 3, "weights": "q8"}], ids=["full", "lora"]
)
@pytest.mark.parametrize("family", ["llama", thorough("olmoe")])
def test_any_plan_and_any_interruption_give_the_same_bits(
    family, lora, save, miniature, plans, monkeypatch, tmp_path
):
    rng, tied = random.Random(0), family == "llama"
    _, folder = stopping_often(save, family, num_hidden_layers=2, tie_word_embeddings=tied)
    monkeypatch.setattr(policy_update, "MAX_GROUP_TOKENS", 16)
    options = STEPS | lora | {"top_p": 0.9, "temperature": 1.3, "eval_data": PROMPTS[:2]}
    options |= {"beta": 0.1, "num_iterations": 2, "loss": "gspo"} if tied else {}
    expected = signature(outsize.rl(folder, PROMPTS, varied, tmp_path / "whole", **options))
    least = smallest_budget(folder, PROMPTS, varied, tmp_path / "none", **options)
    assert (
        signature(outsize.rl(folder, PROMPTS, varied, tmp_path / "least", ram=least, **options))
        == expected
    )
    assert plans[-1].sampled > 0 == plans[0].sampled
    assert [step["logprob_gap"] for step in tuning.metrics(tmp_path / "least")] == [0] * 3

    monkeypatch.setattr(training, "step_seconds", lambda *_: rng.random() * 1e9)
    step, left, ample = Grpo.step, [0], plans[0].memory

    def interrupted(grpo, number, lr, progress):
        def counting(share):
            left[0] -= 1
            if left[0] == 0:
                if rng.random() < 0.5:
                    raise KeyboardInterrupt  # As if killed: nothing more is saved.
                signal.raise_signal(signal.SIGINT)
            progress(share)

        return step(grpo, number, lr, counting)

    monkeypatch.setattr(Grpo, "step", interrupted)
    for turn in range(1, 30):
        left[0], given = 17 * turn, {"ram": rng.randint(least, ample), "threads": rng.randint(1, 3)}
        with suppress(KeyboardInterrupt):
            outsize.rl(
                folder, PROMPTS, varied, tmp_path / "broken", save_steps=1, **options | given
            )
            break
    assert turn > 1
    assert signature(tmp_path / "broken") == expected


def test_the_gap_shows_a_sampler_that_disagrees(tiny_folder, monkeypatch, tmp_path):
    def disagreeing(engine, groups, *rest, sample=RolloutEngine.sample):
        sample(engine, groups, *rest)
        for episode in chain.from_iterable(groups.values()):
            episode.rollout.logprobs[-1] -= 0.25

    monkeypatch.setattr(RolloutEngine, "sample", disagreeing)
    out = outsize.rl(tiny_folder, PROMPTS, varied, tmp_path / "out", **STEPS)
    assert [step["logprob_gap"] for step in tuning.metrics(out)] == pytest.approx([0.25] * 3)


def test_a_prompt_is_computed_once_and_an_idle_group_has_no_backward_pass(
    tiny_folder, monkeypatch, tmp_path
):
    computed, trained, run, train = [], [], Runner.run, Step.accumulate

    def noting(runner, batch, *rest):
        computed.append(len(batch))
        return run(runner, batch, *rest)

    def first_group(completion_ids, trainer_state):
        sampled.append(sum(computed))
        return [n * (n < 3 and trainer_state.global_step == 0) * (n + 1) for n in range(6)]

    def training_(step, passes, *rest):
        trained.append(sum(len(each.batch) for each in passes))
        return train(step, passes, *rest)

    rows, sampled = [{"prompt": letter * 21} for letter in "ab"], []
    length = len(tiny.tokenizer().encode(rows[0]["prompt"]))
    monkeypatch.setattr(Runner, "run", noting)
    monkeypatch.setattr("outsize.engine.speculation.Speculator.propose", lambda *given: {})
    monkeypatch.setattr(
        Grpo, "step", lambda *given, real=Grpo.step: (computed.clear(), real(*given))[1]
    )
    monkeypatch.setattr(Step, "accumulate", training_)
    out = outsize.rl(tiny_folder, rows, first_group, tmp_path / "out", **STEPS | {"max_steps": 2})
    first, second = tuning.metrics(out)
    assert first["completion_length"] == 7
    assert sampled[0] == 2 * (length + 3 * 6)
    assert trained[-1] == length - 1 + 3 * 7
    assert (first["idle_groups"], second["idle_groups"], second["trained_tokens"]) == (0.5, 1, 0)
