"""Files as people save them, the shapes of rows, and which tokens are trained."""

import csv
import gzip
import io
import json
import random
import re
import tracemalloc

import pandas
import pyarrow
import pytest
from pyarrow import parquet
from support import tiny, tuning
from support.reading import read_fixture  # noqa: F401
from support.templates import HERMES

import outsize
from outsize.options.training import Settings
from outsize.text.tokenizer import Tokenizer
from outsize.training.data import text_files
from outsize.training.data.dataset import TokenizedDataset
from outsize.training.data.masks import RowTokenizer
from outsize.training.schedule import Schedule

PAIRS = [{"user": 'Say "é",\nplease; 日本', "assistant": "é\t😀"}, {"user": "b", "assistant": "c"}]
CHAT = [
    {"role": role, "content": text}
    for role, text in zip(["system", *["user", "assistant"] * 2], "SQAQB", strict=True)
]


def as_csv(rows, **dialect):
    writer = csv.DictWriter(text := io.StringIO(), rows[0], **{"lineterminator": "\n"} | dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in PAIRS)
SAVED = {
    "a.jsonl": LINES.encode(),
    "bom.JSONL": ("\n" + LINES + " \n\n").replace("\n", "\r\n").encode("utf-8-sig"),
    "wide.jsonl": LINES.rstrip().encode("utf-16"),
    "a.jsonl.gz": gzip.compress(LINES.encode()),
    "lines.json": LINES.encode(),
    "array.json": json.dumps(PAIRS, indent=2).encode(),
    "a.csv": as_csv(PAIRS).encode(),
    "excel.csv": ("sep=;\n" + as_csv(PAIRS, delimiter=";") + ";\n")
    .replace("\n", "\r\n")
    .encode("utf-8-sig"),
    "a.tsv": as_csv(PAIRS, delimiter="\t").encode("utf-16"),
    "capitals.csv": ("\n" + as_csv(PAIRS, quoting=csv.QUOTE_ALL).replace("user", "User ")).encode(),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_gives_the_same_rows_however_it_was_saved(name, read, tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "_CHUNK_CHARS", 7)
    (tmp_path / name).write_bytes(SAVED[name])
    assert read(tmp_path / name) == read(PAIRS)


def test_parquet_data_sets_and_lists_in_cells(read, tmp_path):
    rows = [{"messages": CHAT}, {"messages": CHAT[1:3]}]
    (folder := tmp_path / "set").mkdir()
    for split, part in ("train", rows), ("test", rows[1:]):
        parquet.write_table(pyarrow.Table.from_pylist(part), folder / f"{split}.parquet")
    (tmp_path / "a.csv").write_text(as_csv([{"messages": json.dumps(r["messages"])} for r in rows]))
    assert read(folder / "train.parquet") == read(folder) == read(tmp_path / "a.csv") == read(rows)
    assert read(f"{folder}::test") == read(rows[1:])
    with pytest.raises(outsize.OutsizeError, match=r"cannot be read as a data set.*validation"):
        read(f"{folder}::validation")


ONE_TURN = "<s>user: Q<|end|>\nassistant: [A<|end|>]\n"
SHAPES = [
    (
        {"messages": CHAT},
        "<s>system: S<|end|>\nuser: Q<|end|>\nassistant: [A<|end|>]\nuser: Q<|end|>\n"
        "assistant: [B<|end|>]\n",
    ),
    (
        {"messages": [CHAT[1], CHAT[2] | {"weight": 0}, *CHAT[3:], CHAT[1]]},
        "<s>user: Q<|end|>\nassistant: A<|end|>\nuser: Q<|end|>\nassistant: [B<|end|>]\n",
    ),
    ({"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]}, ONE_TURN),
    ({"instruction": "Q", "input": "", "output": "A", "text": "else"}, ONE_TURN),
    ({"instruction": "Q", "input": "I", "output": "A"}, ONE_TURN.replace("Q", "Q\n\nI")),
    ({"prompt": CHAT[1:2], "completion": CHAT[2:3]}, ONE_TURN),
    ({"prompt": "Q=", "completion": 12}, "<s>Q=[12</s>]"),
    ({"text": "abc"}, "<s>[abc</s>]"),
    ({"text": "<s>abc</s>"}, "<s>[abc</s>]"),
]


@pytest.mark.parametrize(("row", "expected"), SHAPES)
def test_only_replies_and_their_end_tokens_are_trained(row, expected, read):
    read.tokenizer.backend.pad_token = "<|end|>"
    assert read([row]) == [expected]


def test_other_columns(read):
    rows = [{"Question": "Q", "answer": "A", "text": "else"}]
    assert read(rows, "user=question, assistant=answer") == [ONE_TURN]
    assert read(rows, {"prompt": "question", "completion": "answer"}) == ["<s>Q[A</s>]"]
    assert read(rows, "user=question,assistant=answer", template=None) == ["<s>Q\n\n[A</s>]"]
    with pytest.raises(outsize.OutsizeError, match="row 1: there is no column q, only 'Question'"):
        read(rows, "user=q,assistant=answer")
    with pytest.raises(outsize.OutsizeError, match="needs one of: user and assistant"):
        read(rows, "user=question")


def test_a_template_that_rewrites_earlier_turns(read):
    forgetful = tiny.TEMPLATE.replace(
        "m.content", "m.content if loop.last else m.content.split('</think>')[-1]"
    )
    turns = [CHAT[1], CHAT[2] | {"content": "<think>x</think>A"}, *CHAT[3:], *CHAT[1:3]]
    assert read([{"messages": turns}], template=forgetful) == [
        "<s>user: Q<|end|>\nassistant: [<think>x</think>A<|end|>]\n",
        "<s>user: Q<|end|>\nassistant: A<|end|>\nuser: Q<|end|>\nassistant: [B<|end|>]\n"
        "user: Q<|end|>\nassistant: [A<|end|>]\n",
    ]


def test_a_template_whose_prompt_is_not_how_replies_are_written(read):
    call = {"function": {"name": "f", "arguments": '{"x": 1}'}}
    turns = [CHAT[1], {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "R"}]
    (text,) = read([{"messages": [*turns, CHAT[2]]}], template=HERMES)
    assert re.findall(r"\[(.*?)\]", text, re.DOTALL) == [
        '<tool_call>\n{"name": "f", "arguments": {"x": 1}}\n</tool_call><|end|>',
        "A<|end|>",
    ]


def test_rows_left_without_labels_are_dropped_and_counted(read):
    long = {"user": "Q" * 50, "assistant": "A"}
    rows = [long, {"user": "Q", "assistant": "A" * 50}, {"user": "Q", "assistant": ""}]
    assert read(rows, max_length=24) == ["<s>user: Q<|end|>\nassistant: [AAA]"]
    assert (read.dataset.dropped, read.dataset.truncated) == (2, 1)
    assert read.dataset.drops[0] == "The data, row 1: no reply within --max-length"
    with pytest.raises(outsize.OutsizeError, match=r"No row .* has a token to train"):
        read([long], max_length=24)


GOOD = b'{"text": "a"}\n'
BAD_FILES = [
    ("a.jsonl", GOOD + b"\n\n" + b'{"text": "b"\n' + GOOD, "line 4: this row is not valid JSON"),
    ("a.jsonl", GOOD * 2 + b'{"text": "b', "line 3: this row is not valid JSON"),
    ("a.jsonl", GOOD + b'{"text": "caf\xe9"}\n', "line 2: this row is not UTF-8"),
    ("a.jsonl", GOOD + b'{"words": "b"}', "line 2: the row has 'words', but needs"),
    ("a.jsonl", GOOD + b'{"text": ["b"]}', "line 2: text must be text"),
    ("a.jsonl", GOOD + b"7\n", "line 2: each row must be an object"),
    ("a.jsonl", GOOD + b'{"text": ' + b"[" * 9999, "line 2: this row's JSON is too deep"),
    ("a.jsonl", b'{"messages": [{"role": "pirate", "content": ""}]}', "line 1: .* not 'pirate'"),
    ("a.jsonl", b'{"text": "a", "Text": "b"}', "line 1: two columns are named text"),
    ("a.jsonl", b'{"text": "' + b"a" * 9_000_000 + b'"}', "line 1: this row is over the limit"),
    ("a.jsonl", b"\n", "It is empty"),
    ("a.json", b'[\n{\n"text": "a"\n},\n{"words": null}]', "line 5: the row has no values"),
    ("a.json", b'[\n{"text": "a"},\n', "line 3: the file ends inside its array"),
    ("a.csv", b'text,n\n"a\nb",1\n\nc,d,e\n', "line 5: the row has 3 cells"),
    ("a.csv", b'text\na\n"b\nc\n', "line 3: this is not valid CSV"),
    ("a.parquet", b"PAR1", "as Parquet"),
    ("a.jsonl.gz", gzip.compress(GOOD * 99)[:-9], "cut short"),
    ("a.xlsx", b"", "as a spreadsheet"),
    ("a.arrow", b"ARROW1", "as Arrow"),
    ("a.csv", "user,assistant\ncafé,b\n".encode("cp1252"), "line 2: .*UTF-8"),
    ("a.jsonl", b'{"user": "a", "assistant": "b", "tools": [1]}', "line 1: tools must be a list"),
    ("a.docx", b"", "must be named for its kind"),
    ("a.jsonl", b'{"text": "a",}', "line 1: .* a comma after the last item"),
    ("a.json", b'{"text": {"0": "a"}, "n": {"1": 2}}', "columns that differ in their rows"),
    ("a.csv", b"type,body\ntext,hello\ntext,world\n", "line 2: the row has 'type', 'body'"),
    ("a.csv", b"messages\n[{'role': 'user'} ... {'role': 'user'}]", "line 2: .* cut short"),
]


@pytest.mark.parametrize("case", range(len(BAD_FILES)))
def test_a_bad_row_is_named_by_file_and_line(case, read, tmp_path):
    name, data, message = BAD_FILES[case]
    (tmp_path / name).write_bytes(data)
    with pytest.raises(outsize.OutsizeError, match=f"{re.escape(name)}.*{message}"):
        read(tmp_path / name)


@pytest.mark.thorough
@pytest.mark.parametrize("orient", ["records", pytest.param("columns", marks=pytest.mark.thorough)])
def test_memory_does_not_grow_with_the_data(orient, tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "_CHUNK_CHARS", 4096)
    row_tokenizer, peaks = (
        RowTokenizer(Tokenizer(tiny_folder, list(tiny_folder.iterdir())), 300),
        [],
    )
    for count in 200, 2000:
        table = pandas.DataFrame([{"text": "a" * 200, "n": 1}] * count)
        table.to_json(path := tmp_path / "a.json", orient=orient)
        tracemalloc.start()
        with TokenizedDataset(tmp_path) as dataset:
            dataset.read(path, {}, row_tokenizer, tiny.VOCAB_SIZE)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert dataset.rows == count
    assert peaks[1] < peaks[0] + 100_000  # The file is 380 kB longer.


def test_each_epoch_has_every_row_once_in_a_new_order():
    rng = random.Random(0)
    for _ in range(30):
        rows, size = rng.randint(12, 300), rng.randint(1, 20)
        orders = []
        for seed, epoch in (0, 0), (0, 1), (1, 0):
            schedule = Schedule(Settings(batch_size=size, seed=seed), rows)
            steps = range(epoch * schedule.steps, (epoch + 1) * schedule.steps)
            orders.append(tuple(row for step in steps for row in schedule.rows(step)))
            assert sorted(orders[-1]) == list(range(rows))
        assert len({*orders, tuple(range(rows))}) == 4


@pytest.mark.parametrize(
    ("limits", "steps"),
    [({}, 10), ({"epochs": 0.7}, 7), ({"max_steps": 25}, 25), ({"epochs": 2, "max_steps": 25}, 20)],
)
def test_the_length_of_a_run(limits, steps):
    assert Schedule(Settings(**limits), len(tuning.chats(75))).steps == steps
