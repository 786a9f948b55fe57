"""Rollouts of several turns train only the model's own tokens, and waste and change nothing."""

import json
import random
import signal
import threading
import time
from functools import wraps
from itertools import chain
from types import SimpleNamespace

import pytest
import torch
from support import calling, driving, ranked, templates, tuning
from support.calling import PROMPTS, STEPS, double, written
from support.marks import thorough
from support.rewarding import signature, varied

import outsize
from outsize.errors import InputError, RewardError
from outsize.reinforcement.policy_update import PolicyUpdate
from outsize.reinforcement.turns import TurnFormat
from outsize.runtime.runner import Runner
from outsize.text.chat import ChatTemplate
from outsize.text.tools import Tool

pytestmark = pytest.mark.usefixtures("miniature", "fixed_rates")
SOURCES = templates.trl_templates()
FEW = {"gemma4", "glm4moe", "gptoss", "olmo3_think", "qwen3", "smollm2"}


@pytest.fixture
def batches(monkeypatch):
    """Each step's groups of rollouts, and their advantages."""
    seen, init = [], PolicyUpdate.__init__

    def noting(update, trainer, settings, groups, advantages):
        seen.append((groups, advantages))
        init(update, trainer, settings, groups, advantages)

    monkeypatch.setattr(PolicyUpdate, "__init__", noting)
    return seen


def run(folder, out, tool=double, reward=varied, **options):
    outsize.rl(folder, PROMPTS, reward, out, tools=[tool], **STEPS | options)
    steps = tuning.metrics(out)
    assert {step["logprob_gap"] for step in steps} == {0}
    assert max(step["turns"] for step in steps) > 1
    return signature(out)


def test_only_sampled_tokens_are_trained_as_pytorch_would(batches, tmp_path):
    model, tokenizer = calling.save_caller(folder := tmp_path / "model")
    run(folder, out := tmp_path / "out", max_steps=1, kv_cache="f32")
    ((groups, advantages),), (step,) = batches, tuning.metrics(out)
    loss, count, resegmented = 0, 0, False
    for rollout, advantage in zip(chain(*groups), chain(*advantages), strict=True):
        own, ids = torch.tensor(rollout.sampled), torch.tensor(rollout.tokens)
        logits = model(torch.tensor([rollout.prompt + rollout.tokens])).logits[0]
        logprobs = logits[len(rollout.prompt) - 1 : -1].log_softmax(-1)[range(len(ids)), ids][own]
        torch.testing.assert_close(logprobs, torch.tensor(rollout.logprobs), atol=1e-4, rtol=0)
        loss, count = loss - advantage * logprobs.sum(), count + len(logprobs)
        between = "".join(
            f"\ntool: {2 * call['function']['arguments']['n']}<|end|>"
            + "\nassistant: <think></think>" * (call is message["tool_calls"][-1])
            for message in rollout.messages[:-1]
            for call in message.get("tool_calls", ())
        )
        assert tokenizer.decode(ids[~own]) == between
        resegmented |= tokenizer.encode(rollout.text)[1:] != rollout.tokens
    (loss / count).backward()
    norm = torch.cat([parameter.grad.flatten() for parameter in model.parameters()]).norm()
    assert step["grad_norm"] == pytest.approx(norm.item(), rel=1e-3)
    assert step["completion_length"] == count / 6
    assert resegmented  # So tokenizing the text again would have failed this test.


@pytest.mark.parametrize(
    "family", ["llama", "gemma3_text", "qwen3_5_text", thorough("nemotron_h"), thorough("olmoe")]
)
def test_no_token_is_computed_twice(family, batches, monkeypatch, tmp_path):
    calling.save_caller(folder := tmp_path / "model", family)
    computed, real = [], Runner.run
    monkeypatch.setattr(Runner, "run", lambda *x: computed.append(len(x[1])) or real(*x))
    monkeypatch.setattr("outsize.engine.speculation.Speculator.propose", lambda *given: {})
    run(folder, tmp_path / "out", max_steps=1, batch_size=1, num_generations=6)
    (((group,), _),) = batches
    assert max(rollout.counts["turns"] for rollout in group) > 2
    assert sum(computed) <= len(group[0].prompt) + sum(len(each.tokens) - 1 for each in group)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("family", "options"),
    [("llama", {"lora_rank": 2}), thorough("qwen3_5_text", {}), thorough("gemma3_text", {})],
)
def test_timing_budget_drafts_and_resuming_change_no_bit(family, options, request, tmp_path):
    calling.save_caller(folder := tmp_path / "model", family)
    options = options | {"eval_data": PROMPTS[:2]}
    expected, failures = run(folder, tmp_path / "plain", **options), [1]
    request.getfixturevalue("eager")

    @wraps(double)
    def erratic(n):
        time.sleep(random.random() / 50)
        return double(n)

    @wraps(varied)
    def failing_once(completion_ids, trainer_state):
        assert not (trainer_state.global_step == 1 and failures and failures.pop())
        return varied(completion_ids)

    del failing_once.__wrapped__
    given = folder, tmp_path / "tight", erratic, failing_once
    options["ram"] = driving.smallest_budget(lambda ram: run(*given, ram=ram, **options))
    with pytest.raises(RewardError):
        run(*given, **options)
    assert run(*given, **options) == expected
    with pytest.raises(InputError, match=r"holds another run: .*tools"):
        outsize.rl(folder, PROMPTS, varied, given[1], **STEPS | options)


def test_a_slow_tool_holds_up_only_its_own_rollout(monkeypatch, tmp_path):
    """The first rollout's first call returns only when the others have each made their third."""
    _, tokenizer = calling.save_caller(folder := tmp_path / "model", num_hidden_layers=1)
    others = threading.Semaphore(0)

    @wraps(double)
    def waiting(n):
        if n == 0:
            return all(others.acquire(timeout=20) for _ in range(2))
        if n in (12, 22):
            others.release()
        return n

    calling.script(
        monkeypatch, tokenizer, lambda i, turn: written("double", n=10 * i + turn) * (turn < 3)
    )
    options = {"max_steps": 1, "batch_size": 1, "max_completion_length": 400}
    record = json.loads(run(folder, tmp_path / "out", waiting, **options)[2])
    results = [[m["content"] for m in each["messages"][1::2]] for each in record["completions"]]
    assert results == [["True", "1", "2"], ["10", "11", "12"], ["20", "21", "22"]]


def test_ctrl_c_saves_and_stops_while_a_tool_hangs(tmp_path):
    calling.save_caller(folder := tmp_path / "model")
    out, first, released = tmp_path / "out", threading.Lock(), threading.Event()

    @wraps(double)
    def hanging(n):
        if tuning.metrics(out) and not released.is_set():
            if first.acquire(blocking=False):
                signal.raise_signal(signal.SIGINT)
            released.wait()
        return double(n)

    started = time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        run(folder, out, hanging)
    released.set()
    assert time.monotonic() - started < 50  # The tool's limit is 60 s.
    assert '"step": 1' in (out / "state/checkpoint.json").read_text()


@pytest.mark.thorough
def test_ranks_sample_and_score_as_one_process_does(tmp_path):
    calling.save_caller(folder := tmp_path / "model")
    options = STEPS | {"environment_factory": calling.Tally, "eval_data": PROMPTS, "max_steps": 1}
    expected = outsize.rl(folder, PROMPTS, varied, tmp_path / "alone", **options)
    given, options = (folder, PROMPTS, varied, tmp_path / "out"), options | {"parallel": "data"}
    ranked.succeed(ranked.learn, *[("rl", given, options)] * 2)
    names = "reward", "rewards/Tally", "turns", "trained_tokens", "logprob_gap", "eval_reward"
    found, wanted = (
        [[step.get(name) for name in names] for step in tuning.records(out)]
        for out in (given[3], expected)
    )
    assert found == wanted
    assert signature(given[3])[2] == signature(expected)[2]

    options |= {"environment_factory": calling.FailingTally, "shuffle": False, "eval_data": None}
    first, _ = ranked.outcomes(ranked.learn, *[("rl", (*given[:3], tmp_path / "b"), options)] * 2)
    assert isinstance(first, RewardError)
    assert "On rank 1: FailingTally.reset raised OSError" in str(first)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return templates.tokenizer_for(tmp_path_factory.mktemp("tags"), *SOURCES.values())


@pytest.mark.parametrize("name", [name if name in FEW else thorough(name) for name in SOURCES])
def test_what_is_put_between_turns_is_the_template_s_own(name, tokenizer):
    """Twice over, since a template may count calls. An unknown tool's call is read as one too."""
    tokenizer.backend.chat_template = SOURCES[name]
    template, asked = ChatTemplate(tokenizer), PROMPTS[0]["prompt"]
    schemas = [Tool("double", "Doubles", None).for_template()]
    form, since = TurnFormat(tokenizer, template, schemas, {}), []
    # OLMo's ends only a conversation's last reply with the tokenizer's EOS.
    end = "<|im_end|>" if "olmo" in name else template.format.end_marker(has_calls=True)
    (ending,) = tokenizer.ids_of([end])
    for tool in "double", "unknown":
        text = template.format.calls.write([(tool, {"n": "x"})])
        start = template.format.reply_start("<|start|>assistant", not template.is_harmony, False)
        message, calls = form.read(text, start)
        assert calls == [(tool, {"n": "x"})]
        since += [message, {"role": "tool", "name": tool, "content": f"a{end}b"}]
        tokens, thinking = form.between(asked, since, ending)
        whole = form.prompt([*asked, *since])
        assert whole.tokens[-len(tokens) :] == tokens
        assert thinking == whole.thinking
        assert f"a{end}b" in tokenizer.decode(tokens)
        before = tokenizer.decode(whole.tokens[: -len(tokens)])
        assert before.endswith(end)
        assert end not in before.rpartition(tool)[2].removesuffix(end)


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "glm4moe", "gptoss"])
def test_trl_puts_the_same_tokens_between_turns(name, tokenizer):
    from trl import GRPOTrainer

    backend = tokenizer.backend
    backend.chat_template = SOURCES[name]
    template = ChatTemplate(tokenizer)
    trainer = SimpleNamespace(
        processing_class=backend,
        _tokenizer=backend,
        _is_vlm=False,
        chat_template=None,
        chat_template_kwargs={},
        eos_token_ids=template.end_token_ids,
    )
    result = {"role": "tool", "name": "double", "content": "4"}
    call = {"type": "function", "function": {"name": "double", "arguments": {"n": 2}}}
    since = [{"role": "assistant", "content": "", "tool_calls": [call]}, result]
    form = TurnFormat(tokenizer, template, [Tool("double", "Doubles", None).for_template()], {})
    tokens, _ = form.between(PROMPTS[0]["prompt"], since, template.end_token_ids[-1])
    assert tokens == GRPOTrainer._get_tool_suffix_ids(trainer, [result])
