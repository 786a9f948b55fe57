"""Rows of preferences, in the shapes that people have them."""

import csv
import json

import pandas
import pytest
from support import tiny
from support.reading import read_fixture  # noqa: F401
from trl.data_utils import extract_prompt

from outsize import OutsizeError
from outsize.training.data.masks import RowTokenizer
from outsize.training.data.preference_dataset import PreferenceDataset
from outsize.training.data.shapes import parse_columns

S, Q = {"role": "system", "content": "S"}, {"role": "user", "content": "Q"}
A, B = ({"role": "assistant", "content": text} for text in "AB")
HUMAN, GPT_A = {"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}
GPT_B = GPT_A | {"value": "B"}
ASKED, REPLY_A, REPLY_B = "<s>user: Q<|end|>\nassistant: ", "[A<|end|>]\n", "[B<|end|>]\n"
PAIR, GOOD, BAD = (ASKED, REPLY_A, REPLY_B), (ASKED, REPLY_A, ""), (ASKED, "", REPLY_B)
CHATS = {
    "explicit": {"prompt": [Q], "chosen": [A], "rejected": [B]},
    "implicit": {"chosen": [Q, A], "rejected": [Q, B]},
    "repeated": {"prompt": [Q], "chosen": [Q, A], "rejected": [Q, B]},
    "UltraFeedback": {"prompt": "Q", "chosen": [Q, A], "rejected": [Q, B], "messages": [Q, A]},
    "replies alone": {"prompt": "Q", "chosen": [A], "rejected": [B]},
    "prompt alone": {"prompt": [Q], "chosen": "A", "rejected": "B"},
    "Alpaca": {"instruction": "Q", "input": "", "chosen": "A", "rejected": "B"},
    "ShareGPT": {"conversations": [HUMAN], "chosen": GPT_A, "rejected": GPT_B},
    "Orca": {"system": "", "question": "Q", "chosen": "A", "rejected": "B"},
    "distilabel": {"input": "Q", "chosen": "A", "rejected": "B"},
    "Argilla": {"instruction": "Q", "chosen_response": "A", "rejected_response": "B"},
    "ms-swift": {"messages": [Q, A], "rejected_response": "B"},
    "older ms-swift": {"query": "Q", "response": "A", "rejected_response": "B"},
}


@pytest.fixture
def rated(read, tmp_path):
    """Reads rows as their prompt, chosen reply and rejected reply, with labels in brackets."""
    tokenizer = read.tokenizer

    def marked(tokens, trained):
        pieces = [tokenizer.decode([token]) for token in tokens.tolist()]
        text = "".join(f"[{x}]" if on else x for x, on in zip(pieces, trained, strict=True))
        return text.replace("][", "")

    def shown(group):
        replies = list(map(marked, group.completions, group.trained))
        sides = replies[: group.chosen], replies[group.chosen :]
        return (tokenizer.decode(group.prompt.tolist()), *map(" & ".join, sides))

    def rated(data, columns=None, unpaired=False, template=tiny.TEMPLATE, max_length=300):
        tokenizer.backend.chat_template = template
        with PreferenceDataset(tmp_path, unpaired=unpaired) as rated.dataset:
            rows = RowTokenizer(tokenizer, max_length)
            rated.dataset.read(data, parse_columns(columns), rows, tiny.VOCAB_SIZE)
            return list(map(shown, rated.dataset.groups(range(rated.dataset.rows))))

    return rated


@pytest.mark.parametrize("row", CHATS.values(), ids=CHATS)
def test_each_shape_of_pair_in_each_kind_of_file(row, rated, read, tmp_path):
    frame = pandas.DataFrame([row])
    frame.to_csv(tmp_path / "a.csv")
    frame.to_parquet(tmp_path / "a.parquet")
    for data in [row], frame, tmp_path / "a.csv", tmp_path / "a.parquet":
        assert rated(data) == [PAIR]
    assert rated([row], unpaired=True) == [GOOD, BAD]
    with pytest.raises(OutsizeError, match=r"preference data.*--method dpo, orpo or kto"):
        read([row])


def test_openai_s_rows_with_tools(rated):
    tools = [{"type": "function", "function": {"name": "f", "parameters": {}}}]
    call = A | {"content": "", "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]}
    reply = [call, {"role": "tool", "content": "R"}, A]
    row = {"input": {"messages": [Q], "tools": tools}}
    ((prompt, chosen, rejected),) = rated(
        [row | {"preferred_output": reply, "non_preferred_output": [B]}], max_length=600
    )
    assert '"name": "f"' in prompt
    assert chosen.startswith("[")
    assert "R" in chosen.partition("<|end|>]")[2].partition("[")[0]
    assert (chosen.endswith(REPLY_A), rejected) == (True, REPLY_B)
    assert rated.dataset.has_tools


@pytest.mark.parametrize(
    "row",
    [
        {"chosen": [S, Q, B, Q, A], "rejected": [S, Q, B, Q, B]},
        {"prompt": "Q", "chosen": [S, Q, B, Q, A], "rejected": [S, Q, B, Q, B]},
        {
            "system": "S",
            "instruction": "Q",
            "history": [["Q", "B"]],
            "chosen": "A",
            "rejected": "B",
        },
    ],
)
def test_earlier_turns_are_not_trained(row, rated):
    before = "<s>system: S<|end|>\nuser: Q<|end|>\nassistant: B<|end|>\n"
    assert rated([row]) == [(before + ASKED.removeprefix("<s>"), REPLY_A, REPLY_B)]


@pytest.mark.parametrize(
    ("chosen", "rejected"),
    [
        ("\n\nHuman: Hi\n\nAssistant: Hello.", "\n\nHuman: Hi\n\nAssistant: Go away."),
        ("The sky is blue.", "The sky is black."),
        ("It is 12", "It is 123"),
    ],
)
def test_plain_texts_part_where_trl_parts_them(chosen, rejected, rated):
    theirs = extract_prompt(row := {"chosen": chosen, "rejected": rejected})
    replies = (f"[{theirs[side]}</s>]" for side in row)
    assert rated([row]) == rated([theirs]) == [(f"<s>{theirs['prompt']}", *replies)]


def test_replies_start_together_where_a_token_joins_one_to_the_prompt(rated, read):
    read.tokenizer.backend.add_tokens([" A"])
    rows = [{"prompt": "Q ", "chosen": "A", "rejected": "B"}]
    assert rated(rows) == [("<s>Q", "[ A</s>]", "[ B</s>]")]


def test_a_reply_that_the_template_rewrites_is_several_completions(rated):
    forgetful = tiny.TEMPLATE.replace(
        "{{ m.content }}", "{{ m.content if loop.last or m.role == 'user' else '-' }}"
    )
    row = {"prompt": [Q], "chosen": [B, Q, A], "rejected": [B]}
    later = "-<|end|>\nuser: Q<|end|>\nassistant: " + REPLY_A
    assert rated([row], template=forgetful) == [(ASKED, f"{REPLY_B} & {later}", REPLY_B)]


@pytest.mark.parametrize(("good", "bad"), [(True, False), (1, 0), ("TRUE", "False"), (1.0, "0")])
@pytest.mark.parametrize(
    "make",
    [
        lambda reply, label: {"prompt": [Q], "completion": [reply], "label": label},
        lambda reply, label: {"messages": [Q, reply], "label": label},
        lambda reply, label: {"instruction": "Q", "output": reply["content"], "kto_tag": label},
        lambda reply, label: {"conversations": [HUMAN, reply], "kto_tag": label, "rejected": None},
    ],
)
def test_labelled_replies(make, good, bad, rated):
    rows = [make(A, good), make(B, bad)]
    assert rated(rows, unpaired=True) == [GOOD, BAD]
    assert rated.dataset.desirable == 1


def test_sft_still_drops_bad_replies_and_names_kto(read, caplog):
    rows = [{"messages": [Q, A], "label": True}, {"messages": [Q, B], "label": False}]
    assert len(read(rows)) == 1
    assert "--method kto" in caplog.text


def test_named_columns(rated, tmp_path):
    with (path := tmp_path / "a.csv").open("w", encoding="utf-8-sig", newline="") as file:
        rows = [["My ratings"], [], ["Ask", "Good", "Bad", "Liked"], ["Q", "A", "B", "yes"]]
        csv.writer(file, delimiter=";").writerows(rows)
    assert rated(path, "user=ask,chosen=good,rejected=bad") == [PAIR]
    assert rated(path, "user=ask,completion=good,label=liked", unpaired=True) == [GOOD]
    plain = {"prompt": "Q", "chosen": "A", "rejected": "B"}
    assert rated([plain]) == [("<s>Q", "[A</s>]", "[B</s>]")]
    assert rated([plain], "user=prompt") == [PAIR]
    assert rated([plain], "user=prompt,chosen=rejected,rejected=chosen") == [(ASKED, *PAIR[:0:-1])]
    assert rated([CHATS["Orca"]], template=None) == [("<s>Q\n\n", "[A</s>]", "[B</s>]")]


def test_llama_factory_s_index(rated, tmp_path):
    def said(who, text):
        return {"who": who, "says": text}

    row = {"chat": [said("me", "Q")], "up": said("it", "A"), "down": said("it", "B")}
    entry = {
        "file_name": "rows.json",
        "formatting": "sharegpt",
        "ranking": True,
        "columns": {"messages": "chat", "chosen": "up", "rejected": "down"},
        "tags": {"role_tag": "who", "content_tag": "says", "user_tag": "me", "assistant_tag": "it"},
    }
    (tmp_path / "rows.json").write_text(json.dumps([row]))
    (tmp_path / "dataset_info.json").write_text(json.dumps({"mine": entry}))
    assert rated(tmp_path) == [PAIR]


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"rejected": None}, "its rejected is missing"),
        ({"question": None}, "its question is missing"),
        ({"chosen": ""}, "a reply is empty"),
        ({"rejected": "A"}, "its replies are the same"),
        ({"weight": 0}, "its weight is 0"),
        ({"question": "Q" * 30}, "no reply within --max-length"),
        (
            {"chosen": "x" * 30 + "A", "rejected": "x" * 30 + "B"},
            "its replies are the same within --max-length",
        ),
    ],
)
def test_a_pair_that_teaches_nothing_is_dropped_aloud(changes, reason, rated):
    assert rated([CHATS["Orca"], CHATS["Orca"] | changes], max_length=30) == [PAIR]
    assert rated.dataset.drops == [f"The data, row 2: {reason}"]


def test_each_reply_is_cut_at_the_length(rated):
    rows = [{"prompt": "Q", "chosen": "abcdef", "rejected": "g"}]
    assert rated(rows, max_length=5) == [("<s>Q", "[abc]", "[g</s>]")]
    assert rated.dataset.truncated == 1


@pytest.mark.parametrize(
    ("row", "unpaired", "complaint"),
    [
        ({"messages": [Q, A]}, False, "needs chosen and rejected"),
        ({"messages": [Q, A]}, True, "or a reply with a label"),
        ({"messages": [Q, A], "label": True}, False, "--method kto"),
        ({"messages": [Q, A], "label": 3}, True, "label must be true, false, 1 or 0, not '3'"),
        ({"prompt": "Q", "good": "A", "rejected": "B"}, False, "no chosen"),
        ({"ask": "Q", "chosen": [A], "rejected": [B]}, False, "needs a prompt"),
        ({"ask": "Q", "chosen": "Yes.", "rejected": "No."}, False, "needs a prompt"),
        ({"ask": "Q", "output": "Yes.", "label": 1}, True, "needs a prompt"),
        ({"system": "S", "prompt": "Q", "chosen": "A", "rejected": "B"}, False, "user=prompt\\."),
        (CHATS["Orca"] | {"images": ["cat.png"]}, False, "only text can be trained"),
    ],
)
def test_refusals(row, unpaired, complaint, rated):
    with pytest.raises(OutsizeError, match=f"row 1: .*{complaint}"):
        rated([row], unpaired=unpaired)
