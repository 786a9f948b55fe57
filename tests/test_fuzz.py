"""Our own parsers, on sound input that has been spoilt at random. Each must work, or raise an
OutsizeError. $FUZZ_ROUNDS tries more."""

import json
import os
import random
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
from support import gguf_files, tiny, tuning
from support.adapters import save_adapter

from outsize import OutsizeError
from outsize.checkpoint.adapters import AdapterFolder, base_model
from outsize.checkpoint.records import digest
from outsize.measuring.traces import read_trace
from outsize.memory.page_file import PageFile
from outsize.planning.hardware import read_cluster, read_hardware
from outsize.runtime.loading import load, pack
from outsize.runtime.model_files import ModelFiles
from outsize.runtime.model_planner import ModelPlanner
from outsize.runtime.options import Options
from outsize.system.sizes import parse_duration, parse_size
from outsize.text.grammar import Phase, Thinking
from outsize.text.harmony.parts import HarmonyParser
from outsize.text.parts import MarkerParser
from outsize.training.data.sources import read_rows

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "60"))
ROOT = Path(__file__).parents[1]
ODD = [
    None,
    True,
    0,
    -1,
    1,
    3,
    2**31,
    10**30,
    0.5,
    1e308,
    float("nan"),
    "",
    "x",
    [],
    [0],
    [[]],
    {},
    {"a": 1},
]
PIECES = [
    b"\0",
    b"\xff" * 8,
    b'"',
    b"[",
    b"{",
    b",",
    b"\n",
    b"\r",
    b"-",
    b"9" * 30,
    b"e999",
    b"nan",
    b"\\ud800",
]


def spoilt_bytes(data, rng, reach=None):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 3])):
        at, piece = (
            rng.randrange(min(reach or len(data), len(data)) or 1),
            rng.choice([*PIECES, rng.randbytes(1)]),
        )
        data[at : at + rng.choice([len(piece)] * 5 + [0, 9, len(data)])] = piece
    return bytes(data)


def spoilt_value(value, rng):
    if not (isinstance(value, dict | list) and value) or rng.random() < 0.1:
        return rng.choice(ODD)
    value = value.copy()
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.1:
        del value[key]
    else:
        value[key] = spoilt_value(value[key], rng)
    return value


def spoilt_json(data, rng):
    return json.dumps(spoilt_value(json.loads(data), rng)).encode()


def spoilt_safetensors(data, rng):
    end = 8 + int.from_bytes(data[:8], "little")
    if rng.random() < 0.3:
        return spoilt_bytes(data, rng, end)
    header = spoilt_json(data[8:end], rng)
    return len(header).to_bytes(8, "little") + header + data[end:]


def spoilt_manifest(data, rng):
    """With a checksum to match, since a packed model may come from anyone."""
    stored = json.loads(data)
    body = spoilt_value(stored["model"], rng)
    return json.dumps(stored | {"model": body, "checksum": digest(body)}).encode()


def survive(path, spoil, parse, rounds=ROUNDS):
    sound, refusals = path.read_bytes(), 0
    parse()
    for seed in range(rounds):
        path.write_bytes(spoil(sound, random.Random(seed)))
        try:
            parse()
        except OutsizeError:
            refusals += 1
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    path.write_bytes(sound)
    assert refusals


def opening(model):
    return lambda: load(ModelPlanner.open(str(model), Options.parse(threads=1))).close()


@pytest.mark.parametrize(
    "family", ["llama", "deepseek_v3", "gemma3_text", "phi3", "qwen3_5_moe_text"]
)
def test_configs(family, save):
    folder = save(tiny.random_model(family))
    survive(
        folder / "config.json",
        spoilt_json,
        lambda: ModelPlanner.open(str(folder), Options.parse()).plan(),
    )


def test_safetensors_and_their_index(save):
    folder = save(tiny.random_model(num_hidden_layers=1), max_shard_size="200KB")
    survive(min(folder.glob("*.safetensors")), spoilt_safetensors, opening(folder))
    survive(folder / "model.safetensors.index.json", spoilt_json, opening(folder))


def test_gguf(tmp_path):
    model = tiny.random_model(**gguf_files.SHAPE | {"num_hidden_layers": 1})
    path = gguf_files.write(model, tmp_path / "model.gguf", ["Q4_0", "Q6_K"])
    data = path.read_bytes()
    keys, tensors = data.index(b"tokenizer.ggml.tokens") + 99, data.index(b"token_embd")

    def spoil(data, rng):
        if rng.random() < 0.5:
            return spoilt_bytes(data, rng, keys)
        return data[: tensors - 500] + spoilt_bytes(data[tensors - 500 :], rng, 1200)

    survive(path, spoil, opening(path), 2 * ROUNDS)


def test_manifests(tiny_folder, tmp_path):
    packed = pack(ModelFiles(str(tiny_folder), Options.parse()), tmp_path / "packed")
    survive(packed / "outsize.json", spoilt_manifest, opening(packed))


def test_adapters(tiny_folder, tmp_path):
    save_adapter(tiny.random_model(), tmp_path)
    weights = ModelFiles(str(tiny_folder), Options.parse()).model.weights

    def parse():
        AdapterFolder(tmp_path, weights, "portable").current()
        with suppress(OutsizeError):
            base_model(tmp_path)

    survive(tmp_path / "adapter_config.json", spoilt_json, parse, 4 * ROUNDS)
    survive(tmp_path / "adapter_model.safetensors", spoilt_safetensors, parse)


@pytest.mark.parametrize(
    ("name", "text", "parse"),
    [
        ("a.jsonl", "\n".join(map(json.dumps, tuning.chats(3))), lambda p: list(read_rows(p))),
        ("a.json", json.dumps(tuning.chats(3)), lambda path: list(read_rows(path))),
        ("a.csv", 'prompt,completion\na,"b\nc"\nd,e\n', lambda path: list(read_rows(path))),
        (
            "a.csv",
            "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 18:15:46.68,374,44\n"
            "2023-11-16 18:15:50.99,396,109\n",
            lambda path: read_trace(path, None, 1),
        ),
        ("a.toml", (ROOT / "examples/workstation.toml").read_text(), read_hardware),
        ("a.toml", (ROOT / "examples/cluster.toml").read_text(), read_cluster),
        ("size", "1.5GiB", lambda path: parse_size(path.read_text(errors="replace"), "--ram")),
        ("time", "90ms", lambda path: parse_duration(path.read_text(errors="replace"), "--tpot")),
    ],
    ids=["jsonl", "json", "csv", "trace", "hardware", "cluster", "size", "duration"],
)
def test_text_files(name, text, parse, tmp_path):
    (path := tmp_path / name).write_text(text)
    survive(path, spoilt_bytes, lambda: parse(path), 8 * ROUNDS)


def test_page_files(tmp_path):
    path = Path(shutil.copy(ROOT / "tests/fixtures/pages-v1.kv", tmp_path))
    size = int.from_bytes(path.read_bytes()[16:24], "little")

    def parse():
        if not PageFile.open(path, size).entries:
            raise OutsizeError("a miss")

    survive(path, lambda data, rng: spoilt_bytes(data, rng, 100), parse, 4 * ROUNDS)


@pytest.mark.parametrize("splitter", [MarkerParser, HarmonyParser])
def test_a_reply_s_parts_do_not_depend_on_how_it_is_cut(splitter):
    words = ["<think>", "</think>", "<|channel|>", "<|message|>", "<|end|>", "<|start|>", "final"]
    words += ["analysis", " to=", "assistant", "<", "|", "\n", " ", "a", "{"]

    def parts(pieces):
        own = splitter(Thinking(Phase.MAYBE), None)
        found = [part for piece in pieces for part in own.add(piece)] + own.add("", last=True)
        return [(part[0], letter) for part in found for letter in part[1]]

    for seed in range(8 * ROUNDS):
        text = "".join(random.Random(seed).choices(words, k=12))
        assert parts(text) == parts([text]), text
