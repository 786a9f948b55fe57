"""One declaration gives an option its flag, its keyword, its check and its help."""

import inspect
import pydoc
import re
import subprocess
import sys
import typing
from dataclasses import FrozenInstanceError, asdict, dataclass, field, replace
from pathlib import Path

import pytest
import typer
from support.surface import surface

import outsize
from outsize.cli.app import app
from outsize.cli.options import Given, command
from outsize.errors import InputError
from outsize.options import kinds
from outsize.options.declaring import Default, agreed, declared, function_of, option, part
from outsize.options.loading import LlmOptions
from outsize.options.measuring import SpeedOptions, TraceOptions
from outsize.options.rl import RlOptions, RlSettings
from outsize.options.serving import ServerOptions
from outsize.options.training import Outputs, Settings, TrainOptions

ROOT = Path(__file__).parent.parent


class Patient(Settings):
    patience: int = option(
        Default("a tenth of the steps", lambda o: o.max_steps // 10),
        kinds.integer(0, 9),
        "Steps to wait.",
        advice="Be less patient.",
        agreed=True,
    )


def test_a_new_field_is_a_flag_and_a_keyword(capsys):
    def verb(given: Given[Patient]) -> None:
        print(sorted(given), given.parsed.patience)

    @function_of(Patient)
    def function(given):
        """Waits."""
        return given

    (one := typer.Typer(rich_markup_mode=None)).command()(command(verb))
    for words in ["--max-steps=50"], ["--patience=3"], ["--help"]:
        one(words, standalone_mode=False)
    derived, given, *shown = capsys.readouterr().out.splitlines()
    assert (derived, given) == ("['max_steps'] 5", "['patience'] 3")
    stated = "Steps to wait. [default: a tenth of the steps]"
    assert f"--patience N {stated}" in " ".join(" ".join(shown).split())

    assert f"patience: {stated}" in pydoc.render_doc(function)
    assert inspect.signature(function).parameters["patience"].default is None
    assert asdict(function(max_steps=50))["patience"] == 5
    assert agreed(function(patience=3)) == {"--patience": 3}
    with pytest.raises(InputError, match=r"--patience must be .* 0 to 9, not 10\. Be less patient"):
        function(patience=10)


@pytest.mark.parametrize("name", ["train", "rl"])
def test_python_and_the_command_line_take_the_same_options(name):
    flags = {each.name for each in typer.main.get_command(app).commands[name].params}
    assert flags - {"profile", "config"} == typing.get_type_hints(getattr(outsize, name)).keys() - {
        "return"
    }
    with pytest.raises(TypeError, match=f"{name} takes no max_step. Did you mean max_steps?"):
        getattr(outsize, name)("model", max_step=1)


def test_defaults_that_follow_from_other_options():
    def values(group, *names, **given):
        return tuple(getattr(group(**given), name) for name in names)

    names = "lr", "lora_alpha", "epochs"
    assert values(TrainOptions, *names) == (2e-5, None, 1)
    assert values(TrainOptions, *names, lora_rank=4, max_steps=9) == (2e-4, 8, None)
    assert part(Settings, RlOptions(lora_rank=4)).lr == 1e-5
    names = "epsilon", "epsilon_high"
    assert values(RlSettings, *names) == (0.2, 0.28)
    assert values(RlSettings, *names, epsilon=0) == (0, 0)
    assert values(RlSettings, *names, loss=" GSPO", epsilon_high=1) == (3e-4, 1)
    assert [LlmOptions(dtype=x).kv_cache for x in ("float", "auto")] == ["f32", "f16"]


@pytest.mark.parametrize(
    "group", [LlmOptions, RlOptions, ServerOptions, SpeedOptions, TraceOptions]
)
def test_a_copy_is_the_same_and_neither_changes(group):
    given = {"ram": "1GiB", "compression": "off", "rate": ["0.5,2", "3"], "columns": ["a=b", "c=d"]}
    options = group(**{name: given[name] for name in given.keys() & declared(group)})
    assert vars(replace(options)) == vars(options)
    with pytest.raises(FrozenInstanceError):
        options.ram = 1


@pytest.mark.parametrize("value", [None, True, "8", 8.0, 0, 10**400, [8]], ids=lambda x: str(x)[:9])
def test_a_count_is_a_whole_number_in_its_range(value):
    with pytest.raises(InputError, match="--batch-size must be a whole number from 1 to 65,536"):
        Settings(batch_size=value)


def test_sampling_params_compare_print_and_change_as_in_vllm():
    params = outsize.SamplingParams(top_k=3)
    params.top_k = 4
    assert params == outsize.SamplingParams(top_k=4) != outsize.SamplingParams()
    assert "top_k=4" in repr(params)


def test_sampling_params_may_be_subclassed():
    @dataclass
    class Tagged(outsize.SamplingParams):
        tags: list[str] = field(default_factory=list)

    assert (Tagged(["a"], n=2).tags, Tagged().tags) == (["a"], [])
    with pytest.raises(InputError, match=r"^n must be"):
        Tagged(n=0)


def test_the_command_line_imports_nothing_heavy():
    code = "import sys, outsize.cli.app; print({'torch', 'numpy', 'leather'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_every_option_is_read_somewhere():
    source = "".join(path.read_text() for path in (ROOT / "src").rglob("*.py"))
    for group in LlmOptions, Outputs, RlOptions, ServerOptions, SpeedOptions, TraceOptions:
        assert [name for name in declared(group) if not re.search(rf"\.{name}\b", source)] == []


def test_the_tables_of_options_in_the_docs_are_true():
    """They may leave an option to --help, but what they name exists, with the default stated."""
    offered, rows = {}, []
    for name, facts in surface().items():
        if match := re.search(r" (--.*)", name):
            for flag in match[1], *facts.get("opposite", ()):
                default = facts.get("default")
                # A method's page gives its own part of one like "0.1, or 0.5 for distill".
                parts = re.fullmatch(r"([\d.]+), or ([\d.]+) for \w+", default or "")
                offered.setdefault(flag, set()).update(parts.groups() if parts else [default])
    for page in (ROOT / "docs").glob("*.md"):
        for table in re.findall(r"^\| Option \|.*\n.*\n((?:\|.*\n)+)", page.read_text(), re.M):
            rows += [re.split(r" ?(?<!\\)\| ?", line)[1:-1] for line in table.splitlines()]
    assert len(rows) > 40
    for named, *rest in rows:
        flags = re.findall(r"`(--[\w-]+)(?: (\w+(?:\\\|\w+)+))?", named)
        for flag, choices in flags:
            assert flag in offered
            assert {f"{flag} {x}" for x in choices.split("\\|") if x} <= offered.keys()
        if len(flags) == 1 and len(rest) == 2 and re.fullmatch(r"`\w+`|[\d.]+", rest[1]):
            assert rest[1].strip("`") in offered[flags[0][0]], named


@pytest.mark.thorough
def test_a_type_checker_sees_every_keyword(tmp_path):
    from mypy import api

    lines = [
        "from outsize import LLM, SamplingParams, rl, train",
        'LLM(model="m", ram="1GiB", kv_cache=None, seed=1).close()',
        'train("m", "d", out="o", ram=1 << 30, lr=None, lora_rank=8).exists()',
        'rl("m", [{"prompt": "p"}], "number", "o", beta=0.1)',
        'LLM("m", ram=1.5)',
        'train("m", "d", "o", num_generations=4)',
        'rl("m", "d", "o")',
        'SamplingParams(temperature="0")',
    ]
    (user := tmp_path / "user.py").write_text("\n".join(lines))
    report, *_ = api.run([str(user), "--config-file", str(ROOT / "pyproject.toml")])
    assert re.findall(r"user.py:(\d+): error", report) == ["5", "6", "7", "8"], report
