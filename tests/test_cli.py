import json
import re
import signal
import subprocess
import sys

import pytest
import typer
from support import tiny, tuning
from support.driving import COMMAND, greedy, outsize
from support.marks import thorough

from outsize import LLM, SamplingParams
from outsize.cli import plan_report
from outsize.cli.app import app


def reply(folder, params, *turns):
    roles = ["user", "assistant"] * len(turns)
    with LLM(folder) as llm:
        messages = [{"role": r, "content": turn} for r, turn in zip(roles, turns, strict=False)]
        return llm.chat(messages, params)[0].outputs[0].text


def test_run_prints_the_reply_alone(call, tiny_folder):
    run = call("run", tiny_folder, "Hi", "--max-tokens", 9)
    assert (run.code, run.out) == (0, reply(tiny_folder, greedy(9), "Hi") + "\n")
    assert re.search(r"Reply: 9 tokens at [\d.]+ tokens/s. It was cut off by --max-tokens", run.err)
    piped = call("run", tiny_folder, "-", "--max-tokens", 9, stdin=b"\xef\xbb\xbfHi\r\n")
    assert piped.out == run.out


def test_run_samples_as_python_does(call, tiny_folder):
    fields = {"temperature": 0.7, "top_k": 30, "top_p": 0.9, "min_p": 0.01, "seed": 3}
    fields |= {"repetition_penalty": 1.3, "max_tokens": 20}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in fields.items()]
    expected = reply(tiny_folder, SamplingParams(**fields), "Hi")
    assert call("run", tiny_folder, "Hi", *flags).out == expected + "\n"


def test_a_reply_cannot_drive_the_terminal(call, save, monkeypatch):
    folder = save(tiny.reciting_model([*tiny.word_ids("?", "\x1b", "[", "2", "J"), tiny.EOS]))
    assert call("run", folder, "?", "--raw").out == "\x1b[2J\n"
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert call("run", folder, "?", "--raw").out == "\\x1b[2J\n"


def test_chat_remembers_until_cleared(call, tiny_folder):
    first = reply(tiny_folder, greedy(6), "Hi")
    second = reply(tiny_folder, greedy(6), "Hi", first, "More")
    lines = b"Hi\n\nMore\n" + b"x" * 700 + b"\n/clear\nHi\n/exit\nUnread\n"
    run = call("chat", tiny_folder, "--max-tokens", 6, stdin=lines)
    assert (run.code, run.out) == (0, f"{first}\n{second}\n{first}\n")
    assert "the context holds 640" in run.err


@pytest.mark.usefixtures("miniature", "quick_probes")
def test_plan(call, tiny_folder, cache_dir, monkeypatch):
    monkeypatch.setattr(plan_report, "likely_bytes", lambda _: 0)
    roomy = json.loads(call("plan", tiny_folder, "--json").out)
    tight = json.loads(call("plan", tiny_folder, "--json", "--ram", "700KiB").out)
    assert roomy["parameters"] == tiny.random_model().num_parameters()
    assert roomy["bytes"]["streamed"] == 0 < tight["bytes"]["streamed"]
    assert roomy["decode"]["bottleneck"] != "disk"
    text = call("plan", tiny_folder, "--ram", "700KiB").out
    assert f"{tight['decode']['tokens_per_second']:,.0f} tokens/s, limited by" in text
    assert {path.name for path in cache_dir.iterdir()} == {"answers", "hardware.json"}


def test_cache_lists_and_removes(call, tiny_folder):
    for weights in "q8", "q4":
        call("pack", tiny_folder, "--weights", weights)
    assert re.findall(r"(q\d) .* ready", call("cache").out) == ["q4", "q8"]
    call("cache", "remove", tiny_folder, "--weights", "q4")
    assert re.findall(r"(q\d) .* ready", call("cache", "list").out) == ["q8"]
    assert call("cache", "remove", "someone/else").code == call("cache", "remove").code == 1
    assert "cannot go with" in call("cache", "remove", "--prompts", "--weights", "q8").err
    call("cache", "remove", "--all")
    assert call("cache").out == ""
    assert (tiny_folder / "model.safetensors").exists()


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--ram", "100MiB"], "The smallest budget that works is --ram"),
        (["--temperature", "-1"], "temperature must be"),
        (["--cache-dir", "/dev/null/cache", "--weights", "q8"], "Cannot pack into"),
        (["--raw", "--system", "Be brief"], "--system needs the chat template"),
    ],
    ids=str,
)
def test_errors_are_one_clear_line(call, tiny_folder, flags, complaint):
    run = call("run", tiny_folder, "Hi", *flags)
    assert (run.code, run.out) == (1, "")
    assert re.fullmatch(f"Error: .*{complaint}.*\n", run.err)


@pytest.mark.usefixtures("fixed_rates")
def test_a_repeated_option_adds_things_or_replaces_a_value(call, tiny_folder, tmp_path):
    files = [
        tuning.write_jsonl(tmp_path / f"{n}.jsonl", [{"q": "Q", "a": "A"}] * n) for n in (1, 2)
    ]
    given = [f"--{name}={file}" for name in ("data", "eval-data") for file in files]
    given += ["--columns=user=q", "--columns=assistant=a", "--max-steps=5", "--max-steps=7"]
    given += ["--dry-run", f"--out={tmp_path / 'out'}"]
    shown = call("train", tiny_folder, *given).out
    assert re.search(r"Data +3 rows.*\nEvaluation +3 rows.*\nSteps +7,", shown)
    given += ["--reward=regex:a", "--reward=number:a", "--reward-weights=2", "--reward-weights=3"]
    shown = call("rl", tiny_folder, *given).out
    assert re.search(r"3 prompts.*\n.* 3 prompts.*\nReward +2 x regex \+ 3 x number", shown)


def test_every_option_that_takes_a_list_may_be_repeated():
    for verb in typer.main.get_command(app).commands.values():
        for option in verb.params:
            repeats = option.multiple or option.nargs == -1
            assert repeats or "..." not in (option.metavar or ""), option.name


def test_help_does_not_import_torch(monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    run = outsize("run", "--help", text=True)
    assert "--ram" in run.stdout
    assert " typer" in run.stderr
    assert " torch" not in run.stderr


@pytest.mark.thorough
@pytest.mark.parametrize("ending", ["Ctrl-C", thorough("closed pipe")])
def test_leaving_mid_reply_is_quiet(save, ending):
    endless = tiny.reciting_model(tiny.word_ids("?", "Y", "?"), max_position_embeddings=1 << 20)
    command = [*COMMAND, "run", save(endless), "?", "--raw"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.read(4) == b"Y?Y?"
        if ending == "Ctrl-C":
            process.send_signal(signal.SIGINT)
        else:
            process.stdout.close()
        assert not process.stderr.read().strip()
    assert process.returncode in ((130,) if ending == "Ctrl-C" else (1, 141))
