"""Files and folders that other people's tools write with their default settings."""

import csv
import json

import datasets
import openpyxl
import pandas
import pytest
from support import tiny, tuning
from support.reading import read_fixture  # noqa: F401
from trl import pack_dataset

from outsize import OutsizeError
from outsize.training.data import text_files

# Shows every tool and call as it is given, and no ids.
TEMPLATE = (
    "{{ tools | tojson if tools }}{% for m in messages %}{{ m.role }}: {{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
HARD = 'It\'s "é",\n\\n; \t日本 nan None array(['


def chat(*texts):
    return [{"role": ["user", "assistant"][n % 2], "content": x} for n, x in enumerate(texts)]


def calling(name, **arguments):
    properties = {key: {"type": "string"} for key in arguments}
    function = {"name": name, "parameters": {"type": "object", "properties": properties}}
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {
        "messages": [*chat("Q"), {"role": "assistant", "content": "", "tool_calls": [call]}],
        "tools": [{"type": "function", "function": function}],
    }


DATA = {
    "messages": [{"messages": chat(HARD, "A", "B", HARD)}, {"messages": chat("Q", "A")}],
    "prompts": [{"prompt": chat(x), "completion": chat("", x)[1:]} for x in (HARD, "Q")],
    "alpaca": [
        {"instruction": HARD, "input": "I", "output": "A", "history": [["a", HARD], ["c", "d"]]},
        {"instruction": "Q", "input": None, "output": "12", "history": []},
        {"instruction": "Q", "input": None, "output": None, "history": []},
        {"instruction": None, "input": None, "output": "A", "history": []},
    ],
    "tools": [calling("f", x=HARD), calling("g", y="Y")],
    "kto": [{"prompt": "Q", "completion": x, "label": x != "b"} for x in "abc"],
    "text": [{"text": HARD}, {"text": "b"}],
}


def frame(rows):
    return pandas.DataFrame(rows)


def data_set(rows):
    return datasets.Dataset.from_list(rows)


def mixed(rows):
    """Objects that differ in their keys are then stored as JSON."""
    return datasets.Dataset.from_list(rows, on_mixed_types="use_json")


WRITERS = {
    "pandas.csv": lambda rows, path: frame(rows).to_csv(path),
    "pandas.tsv": lambda rows, path: frame(rows).to_csv(path, sep="\t"),
    "pandas.json": lambda rows, path: frame(rows).to_json(path),
    **{
        f"{orient}.json": lambda rows, path, orient=orient: frame(rows).to_json(path, orient=orient)
        for orient in ("records", "split", "table", "index")
    },
    "indented.json": lambda rows, path: path.write_text(
        json.dumps(frame(rows).to_dict(), indent=2)
    ),
    "dumped.json": lambda rows, path: path.write_text(json.dumps(frame(rows).to_dict("records"))),
    "pandas.parquet": lambda rows, path: frame(rows).to_parquet(path),
    "pandas.feather": lambda rows, path: frame(rows).to_feather(path),
    "pandas.xlsx": lambda rows, path: frame(rows).to_excel(path),
    "pandas.ods": lambda rows, path: frame(rows).to_excel(path),
    "datasets.csv": lambda rows, path: data_set(rows).to_csv(path),
    "datasets.json": lambda rows, path: data_set(rows).to_json(path),
    "datasets.parquet": lambda rows, path: data_set(rows).to_parquet(path),
    "datasets-to-pandas.csv": lambda rows, path: data_set(rows).to_pandas().to_csv(path),
    "saved": lambda rows, path: data_set(rows).save_to_disk(path, num_shards=2),
    "mixed.csv": lambda rows, path: mixed(rows).to_csv(path),
    "mixed": lambda rows, path: mixed(rows).save_to_disk(path),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", WRITERS)
def test_every_shape_from_every_writer(name, read, tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "_CHUNK_CHARS", 7)
    for shape, rows in DATA.items():
        if name.endswith(".ods"):  # pandas writes a tab there as space that has no meaning.
            rows = json.loads(json.dumps(rows).replace("\\t", ""))
        WRITERS[name](rows, path := tmp_path / f"{shape}-{name}")
        assert read(path, template=TEMPLATE) == read(rows, template=TEMPLATE), shape


def test_tables_in_python(read):
    for rows in DATA.values():
        expected = read(rows, template=TEMPLATE)
        for table in frame(rows), data_set(rows), data_set(rows).to_pandas():
            assert read(table, template=TEMPLATE) == expected


def test_one_row_of_json_is_not_a_table(read, tmp_path):
    for rows in DATA.values():
        (path := tmp_path / "a.json").write_text(json.dumps(rows[0]))
        assert read(path, template=TEMPLATE) == read(rows[:1], template=TEMPLATE)
    for whole in data_set(DATA["alpaca"]).to_dict(), {"version": 1, "data": DATA["alpaca"]}:
        path.write_text(json.dumps(whole))
        assert read(path) == read(DATA["alpaca"])


PAIRS = [{"prompt": "a", "completion": "b"}, {"prompt": "c, d", "completion": "12"}]
BODY = 'prompt,completion\na,b\n"c, d",12\n'
AROUND = {
    "a title": "Training rows, March; final\n,\n" + BODY,
    "a title that is a column's name": "Text,\n" + BODY,
    "details": "Exported,2024-01-31\n# By: someone\n" + BODY.replace(",", ";").replace("c;", "c,"),
    "units and totals": BODY.replace("\n", "\n,(text)\n", 1) + "Total,12\n",
    "a fence": f"```csv\n{BODY}```\n",
    "two files joined": BODY.replace("b\n", "b\n\ufeffprompt,completion\n"),
}


@pytest.mark.parametrize("case", AROUND)
def test_what_lies_around_a_table_is_not_data(case, read, tmp_path):
    (path := tmp_path / "a.csv").write_text(AROUND[case])
    assert read(path) == read(PAIRS)


def test_values_that_spell_names_are_not_a_header(read, tmp_path):
    (path := tmp_path / "a.csv").write_text("text,from,to\na,user,assistant\n")
    assert read(path) == read([{"text": "a"}])


def test_comments_and_fences_around_json(read, tmp_path):
    lines = "".join(f"{json.dumps(row)},\n// A note\n" for row in PAIRS)
    (path := tmp_path / "a.jsonl").write_text(f"```json\n{lines}```")
    assert read(path) == read(PAIRS)


@pytest.mark.parametrize(
    "cells",
    [
        [('"Hello," she said', "b"), ('"whole"', "c")],
        [('"opens', "b"), ("c", 'is 5"')],
        [("a", '"opens'), ("c", "d")],
    ],
)
def test_a_tsv_with_bare_quotes_or_with_quoted_cells(cells, read, tmp_path):
    table = [("prompt", "completion"), *cells]
    expected = read([dict(zip(table[0], row, strict=True)) for row in cells])
    (bare := tmp_path / "bare.tsv").write_text("".join("\t".join(row) + "\n" for row in table))
    with (quoted := tmp_path / "excel.txt").open("w", encoding="utf-16", newline="") as file:
        csv.writer(file, "excel-tab").writerows(table)
    assert read(bare) == read(quoted) == expected


def test_plain_text_has_a_row_for_each_line(read, tmp_path):
    (tmp_path / "a.txt").write_text("a, b\n\ntext\n")
    (tmp_path / "a.tsv").write_text("text\na, b\ntext\n")
    assert (
        read(tmp_path / "a.txt") == read(tmp_path / "a.tsv") == ["<s>[a, b</s>]", "<s>[text</s>]"]
    )


def test_a_workbook_s_sheets(read, tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "a.xlsx"
    book.active["A1"] = "Notes"
    rows = book.create_sheet("rows")
    for row in [], [None, "A title"], [None, "Prompt", "Completion"], [None, "a", "b"]:
        rows.append(row)
    rows.append([None, "c, d", 12.0])
    book.save(path)
    assert read(path) == read(PAIRS)
    book.copy_worksheet(rows).title = "more"
    book["more"]["C5"] = None
    book["more"]["C6"] = "e"
    book.save(path)
    with pytest.raises(OutsizeError, match=r"several sheets: rows, more.*a\.xlsx:rows"):
        read(path)
    assert read(PAIRS[:1]) == read(f"{path}:more")
    assert read.dataset.drops[1].endswith("a.xlsx:more, row 6: its prompt is missing")
    rows["XFD1048576"] = "far"
    book.save(path)
    with pytest.raises(OutsizeError, match="far-off cells"):
        read(path)


def test_a_folder_of_data_files(read, tmp_path, caplog):
    (folder := tmp_path / "rows [1]" / "more").mkdir(parents=True)
    frame(PAIRS).to_excel(folder / "c.xlsx")
    folder = folder.parent
    tuning.write_jsonl(folder / "a.jsonl", DATA["messages"])
    frame(DATA["alpaca"]).to_csv(folder / "b.csv")
    tuning.write_jsonl(folder / "test.jsonl", DATA["text"])
    (folder / "tuned").mkdir()
    tuning.write_jsonl(folder / "tuned/completions.jsonl", PAIRS)
    (folder / "tuned/outsize-run.json").touch()
    for name in "stats.json", ".hidden.json", "notes.txt", "~$c.xlsx":
        (folder / name).write_text('{"rows": 3}')
    assert read(folder) == read(DATA["messages"] + DATA["alpaca"] + PAIRS)
    assert "stats.json is left out" in caplog.text
    assert "not of the split train: " in caplog.text
    assert read(f"{folder}::test") == read(f"{tmp_path}/*/t*.jsonl") == read(DATA["text"])
    assert read([folder / "test.jsonl", str(folder / "more")]) == read(DATA["text"] + PAIRS)
    (folder / "empty.csv").touch()
    with pytest.raises(OutsizeError, match=r"empty\.csv has no rows"):
        read([folder / "a.jsonl", folder / "empty.csv"])


def test_the_splits_of_a_saved_data_set(read, tmp_path):
    splits = {"train": data_set(PAIRS), "held_out": data_set(PAIRS[1:])}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "set")
    datasets.load_from_disk(tmp_path / "set").map(lambda _: {"prompt": "x"})  # It leaves a cache.
    assert read(tmp_path / "set") == read(PAIRS)
    assert read(f"{tmp_path}/set::held_out") == read(tmp_path / "set/held_out") == read(PAIRS[1:])


def test_llama_factory_s_folder(read, tmp_path):
    tags = {"role_tag": "who", "content_tag": "said", "user_tag": "me", "assistant_tag": "you"}
    index = {
        "remote": {"hf_hub_url": "someone/else"},
        "pairs": {"file_name": "a.json", "columns": {"prompt": "Q", "response": "a"}},
        "typo": {"file_name": "a.json", "columns": {"prompt": "qq", "response": "a"}},
        "chats": {
            "file_name": "b.json",
            "formatting": "sharegpt",
            "columns": {"messages": "talk"},
            "tags": tags,
        },
    }
    talk = [{"who": "me", "said": "Q"}, {"who": "you", "said": "A"}]
    files = {
        "dataset_info": index,
        "a": [{"q": "Q", "a": "A", "input": "?"}],
        "b": [{"talk": talk}],
    }
    for name, content in files.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(content))
    expected = read([{"messages": chat("Q", "A")}])
    assert read(f"{tmp_path}:pairs") == read(f"{tmp_path}:chats") == expected
    with pytest.raises(OutsizeError, match="describes pairs, typo, chats"):
        read(tmp_path)
    with pytest.raises(OutsizeError, match="line 1: there is no column qq"):
        read(f"{tmp_path}:typo")


def test_tokens_that_trl_has_packed(read, tmp_path):
    ids = [tiny.tokenizer().encode(text) for text in ("abc", "de")]
    rows = [{"input_ids": each, "labels": [-100, -100, *each[2:]]} for each in ids]
    pack_dataset(data_set(rows), 16).save_to_disk(tmp_path / "packed")
    assert read(tmp_path / "packed") == read(rows) == ["<s>a[bc]", "<s>d[e]"]
    assert read(rows, max_length=3) == ["<s>a[b]", "<s>d[e]"]


@pytest.mark.thorough
def test_the_data_set_that_trl_s_trainer_prepares(read, tiny_folder, tmp_path):
    from trl import SFTConfig, SFTTrainer

    settings = SFTConfig(tmp_path / "out", use_cpu=True, bf16=False, report_to=[])
    trainer = SFTTrainer(str(tiny_folder), settings, train_dataset=data_set(PAIRS))
    trainer.train_dataset.save_to_disk(tmp_path / "prepared")
    assert read(tmp_path / "prepared") == read(PAIRS)
    assert list(read.dataset.shapes) == ["prompt and completion"]
    read(tmp_path / "prepared")
    assert list(read.dataset.shapes) == ["tokens"]
