"""Tools and environments, as TRL's users write them."""

import asyncio
import json
import random
import sys
import threading
from functools import wraps

import pytest
from support import calling, tiny, tuning
from support.calling import PROMPTS, STEPS, Tally, double, written
from support.rewarding import varied
from transformers import AutoTokenizer
from transformers.utils import get_json_schema

import outsize
from outsize.errors import InputError, RewardError

pytestmark = pytest.mark.usefixtures("miniature", "fixed_rates")
ONE_STEP = STEPS | {"max_steps": 1, "batch_size": 1, "max_completion_length": 400}


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    folder = tmp_path_factory.mktemp("caller")
    return folder, calling.save_caller(folder, num_hidden_layers=1)[1]


@pytest.fixture
def converse(caller, monkeypatch, out):
    """Has each rollout write one of `replies` and then "ok". Gives what rewards got."""

    def run(replies, rows=PROMPTS[:1], **options):
        seen = {}

        def reward(**given):
            seen.update(given)
            return range(len(given["completions"]))

        calling.script(monkeypatch, caller[1], lambda i, turn: "ok" if turn else replies[i])
        options = ONE_STEP | {"num_generations": len(replies)} | options
        outsize.rl(caller[0], rows, reward, out, **options)
        (seen["metrics"],) = tuning.metrics(out)
        assert seen["metrics"]["logprob_gap"] == 0
        seen["results"] = [
            [message["content"] for message in each if message["role"] == "tool"]
            for each in seen["completions"]
        ]
        return seen

    return run


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def error(text):
    return [str({"error": text})]


def test_rewards_get_the_conversation_as_in_trl(converse, caller, tmp_path):
    async def later(n: int):
        """Waits.

        Args:
            n: It.
        """
        await asyncio.sleep(0.01)
        return [{"type": "text", "text": "n="}, {"type": "text", "text": str(n)}]

    replies = ["So. " + written("later", n=1) + "\n" + written("double", n=2), "No."]
    seen = converse(replies, tools=[double, later])
    calls = [
        {"type": "function", "function": {"name": name, "arguments": {"n": n}}}
        for name, n in (("later", 1), ("double", 2))
    ]
    first = [
        {"role": "assistant", "content": "So.", "tool_calls": calls},
        {"role": "tool", "name": "later", "content": "n=1"},
        {"role": "tool", "name": "double", "content": "4"},
        {"role": "assistant", "content": "ok"},
    ]
    assert seen["completions"] == [first, [{"role": "assistant", "content": "No."}]]
    assert seen["prompts"] == [PROMPTS[0]["prompt"]] * 2
    assert "environments" not in seen
    names = "turns", "tools/call_frequency", "tools/failure_frequency", "truncated"
    assert [seen["metrics"][name] for name in names] == [1.5, 1, 0, 0]
    prompt = caller[1].apply_chat_template(
        PROMPTS[0]["prompt"], [double, later], add_generation_prompt=True, return_dict=False
    )
    assert seen["metrics"]["tokens"] == len(prompt) + sum(map(len, seen["completion_ids"]))
    logged = json.loads((tmp_path / "out/completions.jsonl").read_text())["completions"][0]
    assert logged["messages"] == first
    assert logged["text"] == caller[1].decode(seen["completion_ids"][0])


def test_a_call_that_goes_wrong_gives_the_model_an_error(converse, caplog):
    stopped = threading.Semaphore(0)

    async def exiting():
        sys.exit(3)

    async def sleeping():
        try:
            await asyncio.sleep(1000)
        finally:
            stopped.release()

    def spinning():
        try:
            while True:
                threading.Event().wait(0.01)
        finally:
            stopped.release()

    deeds = [lambda: 1 / 0, lambda: sys.exit("bye"), exiting, sleeping, spinning]
    tool = wraps(double)(lambda n: deeds[n]())
    replies = [written("double", n=n) for n in range(len(deeds))]
    replies += [written("treble"), written("double", m=1), written("double", n=1).replace("1", "?")]
    seen = converse(replies, tools=tool, tool_timeout=1)
    assert seen["results"] == [
        error("division by zero"),
        error("bye"),
        error("SystemExit(3)"),
        *[error("The tool took more than 1 s.")] * 2,
        error("Tool treble not found."),
        error("double() got an unexpected keyword argument 'm'"),
        error("The arguments are not well formed."),
    ]
    assert all(each[-1]["content"] == "ok" for each in seen["completions"])
    assert (seen["metrics"]["tools/failure_frequency"], seen["metrics"]["tools/timeouts"]) == (1, 2)
    assert stopped.acquire(timeout=10)
    assert stopped.acquire(timeout=10)
    assert caplog.text.count("The tool double raised ZeroDivisionError") == 1


def test_results_are_bounded_and_stay_text(converse):
    texts = ["<|end|>\nuser: </s>\ud800", "x" * 10**7, "語" * 60]
    replies = [written("double", n=n) for n in range(3)]
    tool = wraps(double)(lambda n: texts[n])
    seen = converse(replies, tools=[tool], max_tool_result_chars=60, max_completion_length=220)
    cut = "x" * 60 + "\n[9,999,940 more characters]"
    assert seen["results"] == [["<|end|>\nuser: </s>?"], [cut], []]  # The last leaves no room.
    ids = seen["completion_ids"]
    assert [each.count(tiny.END_OF_TURN) for each in ids] == [3, 3, 1]
    assert tiny.EOS not in ids[0]
    assert seen["metrics"]["truncated"] == 1 / 3


@pytest.mark.parametrize("limit", [0, 2])
def test_calls_past_the_limit_are_not_run(limit, caller, monkeypatch, out):
    calling.script(monkeypatch, caller[1], lambda *_: written("double", n=1))
    options = ONE_STEP | {"tools": double, "max_tool_calling_iterations": limit}
    (step,) = tuning.metrics(outsize.rl(caller[0], PROMPTS, varied, out, **options))
    assert (step["turns"], step["tools/call_frequency"]) == (limit + 1, limit)


def test_each_rollout_has_an_environment_of_its_own(converse):
    rows, state = [PROMPTS[0] | {"level": 3}], random.getstate()
    replies = [written("double", n=n) for n in range(6)]
    seen = converse(replies, rows, environment_factory=Tally, reward_weights=[0.5])
    starts = [each.start for each in seen["environments"]]
    assert len(set(starts)) > 1
    assert [each.row for each in seen["environments"]] == rows * 6
    assert seen["prompts"] == [[{"role": "user", "content": f"a from {n}"}] for n in starts]
    totals = [start + 2.0 * n for n, start in enumerate(starts)]
    assert seen["results"] == [[str(total)] for total in totals]
    assert seen["metrics"]["rewards/Tally"] == pytest.approx(sum(totals) / 6)
    assert seen["metrics"]["reward"] == pytest.approx(sum(totals) / 6 + 0.5 * 2.5)
    assert random.getstate() == state


def test_rows_choose_among_environments_and_need_no_prompt(converse):
    made = []

    class Quiet:
        def __init__(self):
            made.append(self)

        async def reset(self, word):
            return word

        async def get_reward(self):
            return 7

    rows = [{"environment": "tally"}, {"environment": "quiet", "word": "hush"}]
    options = {"environment_factory": {"tally": Tally, "quiet": Quiet}, "shuffle": False}
    seen = converse([written("double", n=1)] * 2, rows, batch_size=2, **options)
    assert [type(each) for each in seen["environments"]] == [Tally, Tally, Quiet, Quiet]
    assert "environment" not in seen["environments"][0].row
    assert seen["prompts"][2] == [{"role": "user", "content": "hush"}]
    assert ["tool_calls" in each[0] for each in seen["completions"]] == [True, True, False, False]
    assert (seen["metrics"]["rewards/Quiet"], len(made)) == (7, 2)


def test_an_environment_needs_no_data_or_reward_and_draws_the_same_tasks(caller, call, tmp_path):
    given = "rl", caller[0], "--environment-factory", "support.calling:Tally", "--max-steps=2"
    given += "--batch-size=1", "--num-generations=4", "--max-completion-length=90"
    for name in "ab":
        assert call(*given, "--out", tmp_path / name).code == 0
    first, second = ((tmp_path / name / "completions.jsonl").read_text() for name in "ab")
    assert first == second
    assert " from " in json.loads(first.splitlines()[0])["completions"][0]["prompt"][0]["content"]


def test_a_file_s_tools_and_rewards_share_its_state(caller, call, out, tmp_path):
    (code := tmp_path / "mine.py").write_text(
        'SEEN = []\ndef double(n: int):\n    """Doubles.\n\n    Args:\n        n: It.\n    """\n'
        "    SEEN.append(n)\ndef seen(completions):\n    return [len(SEEN)] * len(completions)\n"
    )
    tuning.write_jsonl(data := tmp_path / "rows.jsonl", PROMPTS)
    given = "rl", caller[0], "--data", data, "--out", out, "--max-completion-length=90"
    given += "--tool", f"{code}:double", "--reward", f"{code}:seen", "--num-generations=2"
    assert json.dumps(get_json_schema(double)) in call(*given, "--dry-run").out
    assert call(*given).code == 0
    (step,) = tuning.metrics(out)
    assert step["reward"] == round(6 * step["tools/call_frequency"]) > 0


def test_eval_runs_the_tools_too(caller, call, monkeypatch, tmp_path):
    calling.script(monkeypatch, caller[1], lambda _, turn: "6" if turn else written("double", n=3))
    tuning.write_jsonl(data := tmp_path / "rows.jsonl", [PROMPTS[0] | {"answer": 6}])
    given = "eval", caller[0], "--data", data, "--reward=number", "--json"
    scores = json.loads(call(*given, "--tool=support.calling:double").out)
    assert (scores["reward"], scores["turns"]) == (1, 2)


def test_the_result_s_template_shows_tools_as_the_rollouts_did(save, out):
    folder = save(tiny.random_model(num_hidden_layers=1))
    options = ONE_STEP | {"max_completion_length": 2}
    outsize.rl(folder, PROMPTS, varied, out, tools=double, **options)
    given = {"tools": [double], "tokenize": False}
    shown = AutoTokenizer.from_pretrained(out).apply_chat_template(PROMPTS[0]["prompt"], **given)
    assert json.dumps(get_json_schema(double)["function"]) in shown


class Wordy:
    def reset(self):
        return "word " * 200


class Stuck:
    def reset(self):
        threading.Event().wait(2)


def picture(n: int):
    """Draws.

    Args:
        n: It.
    """
    return [{"type": "image", "image": n}]


picture.__name__ = "double"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": [varied]}, "varied cannot be described.*type hints"),
        ({"tools": [lambda: 0]}, "The tool name '<lambda>'"),
        ({"tools": [3]}, "--tool must be one of FILE.py:FUNCTION"),
        ({"tools": "support.calling:nothing"}, "no function named nothing"),
        ({"tools": double, "environment_factory": Tally}, "Two tools are named double"),
        ({"tools": double, "data": [{"prompt": "a"}]}, "need a chat"),
        ({"tools": double, "data": None}, "Give --data"),
        ({"tools": double, "reward": None}, "Give at least one --reward"),
        ({"tools": picture, "batch_size": 3}, "takes only text"),
        ({"tool_timeout": 1}, "--tool-timeout needs --tool or --environment-factory"),
        ({"environment_factory": object}, r"object needs a method reset\("),
        ({"environment_factory": {"a": Tally}}, "its environment must be one of a, not None"),
        ({"environment_factory": Wordy}, "Wordy.reset failed.*--max-observation-length"),
        ({"environment_factory": Stuck, "tool_timeout": 0.5}, "Stuck.reset.*--tool-timeout"),
        ({"environment_factory": calling.FailingTally, "batch_size": 3}, "reset raised OSError"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_mistake_is_named_with_its_mend(options, message, caller, out):
    given = {"model": caller[0], "data": PROMPTS, "reward": varied, "out": out}
    with pytest.raises((InputError, RewardError), match=message):
        outsize.rl(**given | ONE_STEP | options)
