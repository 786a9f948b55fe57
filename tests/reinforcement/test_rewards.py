"""Rewards and prompts, as users give them."""

import json
from pathlib import Path

import pandas
import pytest
import trl
from support import tiny, tuning
from support.rewarding import PROMPTS, STEPS, signature, varied
from trl.rewards import think_format_reward

import outsize
from outsize import OutsizeError
from outsize.reinforcement.builtin_rewards import number_reward, regex_reward

ONE_STEP = STEPS | {"max_steps": 1, "shuffle": False}
pytestmark = pytest.mark.usefixtures("fixed_rates")


def samples(out):
    return [json.loads(line) for line in (out / "completions.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(
    ("text", "answer", "reward"),
    [
        ("So 3 + 4 = 7.", "He has 2 more.\n#### 7", 1),
        ("It costs $1,234.50", 1234.5, 1),
        ("pages 3-5", 5, 1),
        ("it is \N{MINUS SIGN}5", "-5", 1),
        ("1,2,3", "3", 1),
        ("about .5", "0.50", 1),
        ("7, or 8", 7, 0),
        ("seven", 7, 0),
        ("7", None, None),
        ("7", float("nan"), None),
        ("0", "#DIV/0!", None),
        ("1,200", "1.20E+03", 1),
        ("12.5", "12,5", 1),
        ("12,5", "12,5", 1),
        ("5", "12,5", 0),
        ("1234.5", "1.234,5", 1),
        ("1234", "1\N{NO-BREAK SPACE}234", 1),
    ],
)
def test_the_final_number(text, answer, reward):
    assert number_reward("answer")([text], Answer=[answer]) == [reward]


def test_a_format():
    completions = [" <a>1\n2</a>\n", [{"content": "<a></a>"}], "<a>1</a> more"]
    assert regex_reward("<a>.*</a>")(completions) == [1, 1, 0]


def test_functions_get_trl_s_arguments_and_are_weighted(tiny_folder, tmp_path):
    seen = {}

    def noting(completions, log_metric, log_extra, **others):
        seen.update(others, completions=completions)
        log_metric("own", 4), log_extra("note", list("abcdef"))
        return [None, 1, 3, None, None, float("nan")]

    async def later(level, **_):
        return [None if n == 0 else x for n, x in enumerate(level)]

    rows = [PROMPTS[0] | {"level": 2}, PROMPTS[1] | {"extra": {"a": [1]}}]
    rewards = [noting, later]
    out = outsize.rl(tiny_folder, rows, rewards, tmp_path / "a", reward_weights=[1, -4], **ONE_STEP)
    assert seen["prompts"] == [row["prompt"] for row in rows for _ in range(3)]
    assert seen["extra"] == [None] * 3 + [{"a": [1]}] * 3
    texts = tiny.tokenizer().batch_decode(seen["completion_ids"], skip_special_tokens=True)
    for (turn,), text in zip(seen["completions"], texts, strict=True):  # A cut letter is left out.
        assert (turn["role"], turn["content"].rstrip("\ufffd")) == (
            "assistant",
            text.rstrip("\ufffd"),
        )
    logged, (figures,) = samples(out)[0]["completions"], tuning.metrics(out)
    assert [(each["reward"], each["note"]) for each in logged] == [
        (None, "a"),
        (-7, "b"),
        (-5, "c"),
    ]
    assert [each["advantage"] for each in logged] == pytest.approx([0, -0.707, 0.707], abs=1e-3)
    assert [figures[name] for name in ("reward", "rewards/noting", "own")] == [-6, 2, 4]
    assert "<svg" in (out / "reward.svg").read_text()
    out = outsize.rl(tiny_folder, rows, think_format_reward, tmp_path / "b", **ONE_STEP)
    assert tuning.metrics(out)[0]["rewards/think_format_reward"] == 0


@pytest.mark.parametrize("failing_call", [1, 3, 4], ids=["at step 0", "in a step", "in evaluation"])
def test_a_reward_that_raises_shows_its_traceback_and_loses_nothing(
    failing_call, tiny_folder, call, tmp_path
):
    source, data = tmp_path / "rewards.py", tuning.write_jsonl(tmp_path / "rows.jsonl", PROMPTS)
    code = """calls = []
def varied(completion_ids, **_):
    calls.append(1)
    if len(calls) == {}:
        open("no such file")
    return [sum(ids) % 11 for ids in completion_ids]
"""
    flags = [
        word for name, value in STEPS.items() for word in ("--" + name.replace("_", "-"), value)
    ]
    arguments = "rl", tiny_folder, "--data", data, "--eval-data", data, "--out", tmp_path / "out"
    arguments += "--reward", f"{source}:varied", *flags
    source.write_text(code.format(failing_call))
    failed = call(*arguments)
    assert failed.code == 1
    assert f'{source}", line 5, in varied' in failed.err
    assert f"resumes after step {max(0, failing_call - 2)}" in failed.err
    source.write_text(code.format(-1))
    assert call(*arguments).code == 0
    expected = outsize.rl(tiny_folder, PROMPTS, varied, tmp_path / "whole", **STEPS)
    assert signature(tmp_path / "out")[1:] == signature(expected)[1:]


def test_every_way_to_give_a_chat_agrees_and_has_one_bos(tiny_folder, call, tmp_path):
    turns = [{"role": "user", "content": "1 + 1?"}]
    (tmp_path / "a.csv").write_text("\ufeffQuestion;Answer\r\n1 + 1?;2\r\n\r\n")
    (tmp_path / "b.csv").write_text(
        'prompt,answer\n"[{""role"": ""user"", ""content"": ""1 + 1?""}]",2\n'
    )
    answered = [{"messages": [*turns, {"role": "assistant", "content": "2"}], "answer": 2}]
    ways = [(tmp_path / "a.csv", "user=question"), (tmp_path / "b.csv", None), (answered, None)]
    logs = [
        samples(
            outsize.rl(tiny_folder, data, "number", tmp_path / str(n), columns=named, **ONE_STEP)
        )
        for n, (data, named) in enumerate(ways)
    ]
    assert logs[0] == logs[1] == logs[2]
    assert logs[0][0]["prompt"] == turns
    data = tuning.write_jsonl(tmp_path / "c.jsonl", [{"prompt": turns}, {"prompt": "x" * 900}])
    shown = call(
        "rl",
        tiny_folder,
        "--data",
        data,
        "--reward",
        "regex:a",
        "--out",
        tmp_path / "out",
        "--dry-run",
    ).out
    assert (
        tiny.tokenizer()
        .apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
        .rstrip("\n")
        in shown
    )
    assert "line 2: its prompt has more than" in shown


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reward": "missing.py:f"}, "There is no file .*missing.py"),
        ({"reward": "json:nothing"}, "json has no function named nothing"),
        ({"reward": "no_such_module:f"}, "There is no module"),
        ({"reward": "correct"}, "--reward must be one of"),
        ({"reward": "regex:("}, "is not valid"),
        ({"reward": "number"}, "there is no column answer"),
        ({"reward": lambda completions: [1]}, "must give a list of 9 finite numbers"),
        ({"reward": lambda completions: ["1"] * 9}, "must give a list of 9 finite numbers"),
        ({"reward": lambda completions: [float("inf")] * 9}, "must give a list of 9 finite"),
        ({"reward_weights": "1,2"}, "must be 1 numbers"),
        ({"num_generations": 1}, "--num-generations must be a whole number from 2"),
        ({"temperature": 0}, "completions have to differ"),
        ({"max_completion_length": 640}, "leaves no room for a prompt"),
        ({"data": [{"question": "?"}]}, "row 1: the row has 'question'.* --columns user=question"),
        ({"data": [{"prompt": "x", "image": "cat.png"}]}, "only text can be trained"),
        ({"chat_template_kwargs": "thinking=no"}, "must be a JSON object"),
        ({"data": [{"prompt": "x" * 700}]}, "has no prompt to train on"),
    ],
)
def test_refusals(options, message, tiny_folder, tmp_path):
    given = ONE_STEP | {"data": PROMPTS, "reward": varied, "out": tmp_path / "out"} | options
    with pytest.raises(OutsizeError, match=message):
        outsize.rl(tiny_folder, **given)


@pytest.mark.parametrize(
    ("code", "complaint"),
    [
        ("def f(completions): sys.exit(0)", r"The reward f called sys.exit(0)"),
        ("async def f(completions): sys.exit()", r"The reward f called sys.exit()"),
        ("def f(completions): return map(sys.exit, [0])", r"The reward f called sys.exit(0)"),
        ("sys.exit(0)", "called sys.exit(0) while it was imported"),
    ],
)
def test_a_reward_that_exits_has_failed(code, complaint, tiny_folder, call, tmp_path):
    (tmp_path / "exits.py").write_text(f"import sys\n{code}\n")
    data = tuning.write_jsonl(tmp_path / "rows.jsonl", PROMPTS[:1])
    given = "--data", data, "--reward", f"{tmp_path}/exits.py:f", "--max-completion-length=1"
    run = call("rl", tiny_folder, *given, "--out", tmp_path / "out")
    assert run.code == 1
    assert complaint in run.err


def test_thinking_is_turned_off_for_the_run_or_for_a_row(save, call, tmp_path):
    folder = save(tiny.random_model())
    template = Path(trl.__file__).with_name("chat_templates") / "qwen3.jinja"
    (folder / "chat_template.jinja").write_text(template.read_text())
    rows = [{"user": "a"}, {"user": "b", "chat_template_kwargs": {"enable_thinking": False}}]
    rows.append({"user": "c", "chat_template_kwargs": {"enable_thinking": True}})
    data = tuning.write_jsonl(tmp_path / "rows.jsonl", rows)

    def closed(*flags):
        given = "--data", data, "--reward=regex:a", "--out", tmp_path / "out", "--dry-run"
        shown = call("rl", folder, *given, *flags).out
        return ["</think>" in prompt for prompt in shown.split("<|im_start|>user")[1:]]

    assert closed() == [False, True, False]
    flags = '--chat-template-kwargs={"enable_thinking": false}', '--chat-template-kwargs={"x": 1}'
    assert closed(*flags) == [True, True, False]


def test_prompts_as_pandas_saves_them(tiny_folder, tmp_path):
    turns = [{"role": role, "content": role} for role in ("user", "assistant", "user")]
    pandas.DataFrame({"prompt": [None, turns]}).to_csv(tmp_path / "a.csv")
    alpaca = [{"instruction": "user", "input": float("nan"), "history": [["user", "assistant"]]}]
    for n, data in enumerate([tmp_path / "a.csv", alpaca]):
        out = outsize.rl(tiny_folder, data, varied, tmp_path / str(n), **ONE_STEP)
        assert samples(out)[0]["prompt"] == turns
