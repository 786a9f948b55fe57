"""`--config` gives a verb what the same flags would."""

import json

import pytest
import typer

import outsize
from outsize.cli.app import app

FLAGS = [
    *("model", "--data=a.jsonl", "--data=b.csv", "--out=tuned", "--lr=1e-4", "--max-steps=10"),
    *("--ram=2GiB", "--no-shuffle", "--dry-run", "--columns=user=question", "--report-to=wandb"),
    '--chat-template-kwargs={"enable_thinking": false}',
]
FILES = {
    "run.yaml": """# A comment
MODEL: model
data: [a.jsonl, b.csv]
out: tuned
lr: 1e-4
max-steps: 010
ram: 2GiB
shuffle: no
dry_run: true
tensorboard: false
lora_rank:
columns: {user: question}
report_to: wandb
chat_template_kwargs:
  enable_thinking: false
""",
    "run.TOML": """model = "model"
data = ["a.jsonl", "b.csv"]
out = "tuned"
lr = 1e-4
max_steps = 10
ram = "2GiB"
no-shuffle = true
dry-run = true
columns = "user=question"
report-to = ["wandb"]
[chat_template_kwargs]
enable_thinking = false
""",
    "run.json": json.dumps(
        {"model": "model", "data": ["a.jsonl", "b.csv"], "out": "tuned", "--lr": 1e-4}
        | {"max_steps": 10, "ram": "2GiB", "shuffle": False, "dry_run": True, "seed": None}
        | {"columns": ["user=question"], "report_to": "wandb", "cache_dir": ""}
        | {"chat_template_kwargs": {"enable_thinking": False}},
        indent=2,
    ),
}


@pytest.fixture
def given(call, monkeypatch, tmp_path):
    """What `outsize train` passes on to Python."""
    calls = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(vars(outsize), "train", lambda *a, **x: calls.append((a, x)) or tmp_path)

    def run(*words):
        result = call("train", *words)
        assert result.code == 0, result.err
        return calls.pop()

    return run


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", FILES)
def test_a_file_gives_what_its_flags_would(name, encoding, given, tmp_path):
    (tmp_path / name).write_text(FILES[name], encoding, newline="\r\n")
    assert given("--config", name) == given(*FLAGS)


def test_the_command_line_wins_and_then_a_later_file(given, tmp_path):
    (tmp_path / "a.yaml").write_text(FILES["run.yaml"])
    (tmp_path / "b.yml").write_text("lr: 3\nmax_steps: 4\ndry_run: false\n")
    (tmp_path / "empty.yaml").write_text("# Nothing yet\n")
    files = "--config=a.yaml", "--config=b.yml", "--config=empty.yaml"
    (model, data, out), options = given("other", "--lr=2", *files, "--data=c.txt", "--shuffle")
    assert (model, data, out.name) == ("other", ["c.txt"], "tuned")
    assert (options["lr"], options["max_steps"], options["shuffle"]) == (2, 4, True)
    assert "dry_run" not in options


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yaml", "max_step: 3", "train has no option 'max_step'. Did you mean max_steps?"),
        ("a.yaml", "config: b.yaml", "has no option 'config'"),
        ("a.toml", "[train]\nlr = 1", "has no option 'train'"),
        ("a.yaml", "max_steps: 3\nmax-steps: 4", "In a.yaml: max_steps is given twice"),
        ("a.json", '{"lr": 3, "lr": 4}', "lr is given twice"),
        ("a.yaml", "lr: fast", "Invalid value for '--lr'"),
        ("a.json", '{"max_steps": 2.5}', "Invalid value for '--max-steps'"),
        ("a.json", '{"max_steps": true}', "Invalid value for '--max-steps'"),
        ("a.yaml", "dry_run: perhaps", "dry_run must be true or false"),
        ("a.yaml", "lr: [1, 2]", "lr takes one value"),
        ("a.yaml", "data: {path: a}", "data takes a text or a number"),
        ("a.yaml", "batch_size: 0", "--batch-size must be a whole number from 1"),
        ("a.yaml", "- lr", "must map the names of options"),
        ("a.json", '[{"lr": 1}]', "must map the names of options"),
        ("a.yaml", "lr: 1\n\tseed: 2", "line 2 is not valid YAML"),
        ("a.yaml", "lr: \0", "Cannot read a.yaml"),
        ("a.yaml", "a: &a [1, 1]\nb: [*a, *a]", "it has an alias"),
        ("a.yaml", "columns: {a: !!python/name:len }", "line 1 is not valid YAML"),
        ("a.json", '{"lr": 1,\n}', "a comma after the last item"),
        ("a.toml", "lr = ", "Cannot read a.toml"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.yaml", "#" * (1 << 21), "over the limit of 1"),
        ("a.ini", "lr=1", "takes a .yaml, .toml or .json file"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_is_refused_with_its_cause(name, text, message, call, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_text(text)
    result = call("train", "model", "--data=a", "--out=b", "--config", name)
    assert (bool(result.code), message in result.err) == (True, True), result.err


def test_every_verb_takes_one(tiny_folder, call, tmp_path):
    verbs = typer.main.get_command(app).commands
    inner = [x for name in ("cache", "models") for x in verbs.pop(name).commands.values()]
    for verb in *inner, *verbs.values():
        assert "config" in [each.name for each in verb.params], verb.name
    path = tmp_path / "run.yaml"
    path.write_text(f"model: {tiny_folder}\nprompt: yes\nspeculation: off\nmax_tokens: 4\nseed: 1")
    flagged = call("run", tiny_folder, "yes", "--speculation=off", "--max-tokens=4", "--seed=1")
    result = call("run", "--config", path)
    assert (result.code, result.out) == (0, flagged.out)
    assert "No such file" in call("run", "--config", tmp_path / "none.yaml").err
