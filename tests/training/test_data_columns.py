"""Columns and fields that change what a row means, and the ways that calls are written."""

import json
import math
from pathlib import Path

import pytest
import trl
from support import tiny
from support.reading import read_fixture  # noqa: F401

from outsize import OutsizeError

Q, A = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
B = A | {"content": "B"}
ONE_TURN = "<s>user: Q<|end|>\nassistant: [A<|end|>]\n"
GOOD = {"messages": [Q, A]}


def template_of(name):
    """TRL's, with the end token that the tiny tokenizer has."""
    path = Path(trl.__file__).with_name("chat_templates") / f"{name}.jinja"
    return path.read_text().replace("<|im_end|>", "<|end|>")


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"messages": [Q, B], "label": False}, "its label is false"),
        ({"prompt": [Q], "completion": [B], "label": "FALSE"}, "its label is false"),
        ({"instruction": "Q", "output": "B", "kto_tag": 0}, "its kto_tag is false"),
        ({"text": "B", "weight": 0.0}, "its weight is 0"),
        ({"prompt": "Q", "completion": math.nan}, "its completion is missing"),
        ({"user": math.nan, "assistant": "B"}, "its user is missing"),
        ({"text": math.nan}, "its text is missing"),
    ],
)
def test_a_row_that_must_not_be_trained_is_dropped_aloud(row, reason, read, caplog):
    assert read([GOOD | {"label": True, "weight": 1}, row]) == [ONE_TURN]
    assert read.dataset.drops == [f"The data, row 2: {reason}"]
    assert reason in caplog.text


def test_nan_is_not_text(read, tmp_path):
    (tmp_path / "a.csv").write_text("instruction,input,output,system\nQ,nan,A,NaN\nQ,,#N/A,\n")
    row = {"instruction": "Q", "input": math.nan, "output": "A", "system": math.nan}
    assert read([row]) == read(tmp_path / "a.csv") == [ONE_TURN]
    assert read([{"text": "nan"}]) == ["<s>[nan</s>]"]


@pytest.mark.parametrize(
    "row",
    [
        GOOD | {"chosen": [Q, A], "rejected": [Q, B], "prompt": "Q"},
        {"chosen": [Q, A], "rejected": [Q, B]},
        {"prompt": [Q], "chosen": [A], "rejected": [B]},
        {"prompt": [Q], "chosen": [Q, A], "rejected": [Q, B]},
        {"instruction": "Q", "chosen": "A", "rejected": "B"},
        {"conversations": [Q], "chosen": {"from": "gpt", "value": "A"}, "rejected": B},
    ],
)
def test_preference_data_is_refused_with_a_mend_that_works(row, read):
    with pytest.raises(OutsizeError, match="preference data") as refusal:
        read([row])
    assert read([row], str(refusal.value).split("--columns ")[1].split(".")[0]) == [ONE_TURN]


@pytest.mark.parametrize(
    "extra",
    [
        {"rejected_response": "B"},
        {"images": ["cat.png"]},
        {"audio": {"bytes": b"1"}},
        {"sample_weight": 0.5},
        {"kto_tag": "perhaps"},
        {"loss_mask": [0, 1]},
        {"label": 0},
        {"system": "S"},
        {"history": [["a", "b"]]},
    ],
    ids=str,
)
def test_a_column_that_cannot_be_honoured_is_refused_until_it_is_ignored(extra, read):
    (name,), row = extra, {"prompt": "Q", "completion": "A"}
    with pytest.raises(OutsizeError, match=f"row 1: .*--columns {name}=$"):
        read([row | extra])
    assert read([row | extra], f"{name}=") == read([row])


def test_columns_that_change_nothing(read):
    idle = {"images": [], "rejected": False, "label": 0, "weight": "3 kg", "labels": ["x"]}
    assert read([GOOD | idle | {"history": [["Q", "A"]], "input_ids": [5, 6]}]) == [ONE_TURN]
    assert read([{"user": "Q", "assistant": "A", "history": "None known"}]) == [ONE_TURN]
    assert read([{"text": "a", "label": False}]) == ["<s>[a</s>]"]
    assert read([{"user": "Q", "label": "false"}], "user=user,assistant=label")


@pytest.mark.parametrize(
    "off", [{"weight": "0"}, {"train": False}, {"loss_weight": 0.0}, {"loss": False}, {"masked": 1}]
)
def test_a_message_that_is_not_to_be_trained(off, read):
    (text,) = read([{"messages": [Q, B | off, Q, A]}])
    assert text == "<s>user: Q<|end|>\nassistant: B<|end|>\n" + ONE_TURN.removeprefix("<s>")


@pytest.mark.parametrize(
    ("turns", "complaint"),
    [
        ([Q, A | {"weight": 0.5}], "weight must be 0 or 1"),
        ([Q | {"train": True}, A], "only the assistant's can be trained"),
        ([Q, A | {"train_detail": [{"begin_offset": 0}]}], "whole or not at all"),
        ([Q | {"images": ["cat.png"]}, A], "only text can be trained"),
        ([Q | {"content": [{"type": "image", "text": ""}]}, A], r"not text \(image\)"),
        ([Q, A | {"tool_calls": [{"name": "f", "arguments": '{"x'}]}], "arguments of f must be"),
    ],
)
def test_a_message_that_cannot_be_honoured(turns, complaint, read):
    with pytest.raises(OutsizeError, match=complaint):
        read([{"messages": turns}])


def test_alpaca_s_history_comes_first_and_is_trained(read):
    row = {"instruction": "Q", "output": "A", "history": [["Q", "B"]], "system": "S"}
    assert read([row]) == read([{"messages": [Q, B, Q, A], "system": "S"}])
    assert read([row], template=None) == ["<s>S\n\nQ\n\nB\n\nQ\n\n[A</s>]"]


def test_messages_in_a_cell_and_json_that_is_only_text(read, tmp_path):
    def cell(value):
        return '"' + json.dumps(value).replace('"', '""') + '"'

    lines = f"{cell([Q])},{cell([A])}", f"{cell([Q])},A", f"Q,{cell([A])}"
    (tmp_path / "a.csv").write_text(
        "\n".join(["prompt,completion", *lines, f"Q,{cell([{'x': 1}])}"])
    )
    assert read(tmp_path / "a.csv") == [ONE_TURN] * 3 + ['<s>Q[[{"x": 1}]</s>]']
    assert read([{"prompt": "Q", "completion": json.dumps([A])}]) == [
        f"<s>Q[{json.dumps([A])}</s>]"
    ]


def test_masks_over_tokens(read):
    ids = tiny.tokenizer().encode("abc")
    assert read([{"text": "abc", "input_ids": ids, "completion_mask": [0, 0, 1, 0]}]) == [
        "<s>a[b]c"
    ]
    packed = {"input_ids": [*ids, *ids, 0], "attention_mask": [1] * 4 + [2] * 4 + [0]}
    assert read([packed]) == ["<s>[abc]"] * 2
    with pytest.raises(OutsizeError, match="must be its own token"):
        read([{"input_ids": ids, "labels": [*ids[1:], -100]}])
    with pytest.raises(OutsizeError, match="vocabulary lacks"):
        read([{"input_ids": [5, tiny.VOCAB_SIZE]}])


FUNCTION = {"name": "f", "description": "D", "parameters": {"type": "object", "properties": {}}}
CALLS = [{"name": "f", "arguments": {"x": "é", "y": None}}, {"name": "f", "arguments": {"x": 2}}]
FUNCTION["parameters"]["properties"] = {"x": {"type": "string"}, "y": {"default": None}}
TWICE = [call | {"arguments": json.dumps(json.dumps(call["arguments"]))} for call in CALLS]
RESULT = {"role": "tool", "content": '{"r": 1}'}


def sharegpt(*calls):
    turns = ("human", "Q"), *(("function_call", x) for x in calls), ("observation", '{"r": 1}')
    listed = [{"from": who, "value": value} for who, value in (*turns, ("gpt", "A"))]
    return {"conversations": listed, "tools": json.dumps([FUNCTION])}


def parts(role, kind, *values):
    return {"role": role, "content": [{"type": kind, "value": value} for value in values]}


WITH_CALLS = {
    "ShareGPT": sharegpt(json.dumps(CALLS)),
    "a turn for each call": sharegpt(*map(json.dumps, CALLS)),
    "between tags": sharegpt("".join(f"<tool_call>{json.dumps(x)}</tool_call>" for x in CALLS)),
    "ShareGPT, encoded twice": sharegpt(json.dumps(TWICE)),
    "encoded twice": {
        "messages": [
            Q,
            {"role": "assistant", "tool_calls": [{"function": call} for call in TWICE]},
            RESULT | {"content": {"r": 1}},
            A,
        ],
        "functions": [FUNCTION],
    },
    "parts keyed value": {
        "messages": [
            parts("user", "text", "Q"),
            parts("assistant", "tool_call", *map(json.dumps, CALLS)),
            parts("tool", "text", '{"r":', " 1}"),
            parts("assistant", "text", "A") | {"loss_weight": 1.0},
        ],
        "tools": json.dumps([FUNCTION]),
    },
}


@pytest.mark.parametrize("form", WITH_CALLS)
def test_calls_in_any_form_are_trained_as_transformers_renders_them(form, read):
    template = template_of("qwen2_5")
    turns = [Q, {"role": "assistant", "tool_calls": [{"function": x} for x in CALLS]}, RESULT, A]
    tools = [{"type": "function", "function": FUNCTION}]
    expected = tiny.tokenizer().apply_chat_template(
        turns, tools, chat_template=template, tokenize=False
    )
    (text,) = read([WITH_CALLS[form]], template=template, max_length=2000)
    assert [text] == read([{"messages": turns, "tools": tools}], template=template, max_length=2000)
    assert text.replace("[", "").replace("]", "").strip() == expected.strip()


def test_reasoning_as_a_part(read):
    reply = parts("assistant", "reasoning", "R")
    reply["content"].append({"type": "text", "value": "A"})
    template = template_of("qwen3")
    (text,) = read([{"messages": [Q, reply]}], template=template)
    assert "<think>\nR\n</think>\n\nA" in text


def test_chat_template_kwargs_of_the_run_and_of_a_row(read):
    template = "{{ mood }}{{ tone }}" + tiny.TEMPLATE
    rows = [GOOD, GOOD | {"chat_template_kwargs": {"mood": "c", "tone": None}}]
    rows.append(GOOD | {"chat_template_kwargs": '{"tone": "d"}'})
    texts = read(rows, template=template, variables={"mood": "a", "tone": "b"})
    assert texts == [start + ONE_TURN for start in ("ab", "cb", "ad")]
    with pytest.raises(OutsizeError, match="would do nothing"):
        read([{"text": "a"}], variables={"mood": "a"})
