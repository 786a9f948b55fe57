"""What Python costs at a large model's size: planning, packing, opening and streaming experts.

Each measurement has a process of its own, and starts once that has done its imports.
"""

import contextlib
import io
import random
import re
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import outsize
from benchmarks import setting
from outsize import _native
from outsize.cli import app, cluster_report, plan_report, training_report  # noqa: F401
from outsize.engine.engine import Engine
from outsize.memory import io_threads
from outsize.runtime import loading
from outsize.runtime.model_files import ModelFiles
from outsize.runtime.options import Options
from outsize.runtime.runner import Runner
from outsize.system.sizes import MIB, format_size
from outsize.training.trainer import Trainer

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
PLAN_SECONDS, OPEN_SECONDS, PYTHON_SECONDS = 2, 3, 0.015
LAYERS, EXPERTS, TOP_K, TOKENS = 60, 256, 8, 32


class Time(NamedTuple):
    wall: float
    processor: float

    def __str__(self) -> str:
        return f"{self.wall:.2f} s ({self.processor:.2f} s of processor time)"


@contextlib.contextmanager
def timing(times: list[Time]) -> Iterator[None]:
    wall, processor = time.perf_counter(), time.process_time()
    try:
        yield
    finally:
        times.append(Time(time.perf_counter() - wall, time.process_time() - processor))


@contextlib.contextmanager
def timing_calls(owner: type, name: str) -> Iterator[list[Time]]:
    times: list[Time] = []
    with mock.patch.object(owner, name, timing(times)(getattr(owner, name))):
        yield times


@contextlib.contextmanager
def thread_time(spent: list[float]) -> Iterator[None]:
    started = time.thread_time()
    try:
        yield
    finally:
        spent.append(time.thread_time() - started)


@contextlib.contextmanager
def python_time(spent: list[float]) -> Iterator[None]:
    """The processor time of all Python's threads and of its jobs on the I/O threads, less that of
    native replays. It is an upper bound: a step that is not replayed counts whole."""

    def of_threads() -> float:
        clocks = (time.pthread_getcpuclockid(t.ident) for t in threading.enumerate() if t.ident)
        return sum(map(time.clock_gettime, clocks))

    jobs, replays, started = list[float](), list[float](), of_threads()
    with (
        mock.patch.object(io_threads, "fulfil", thread_time(jobs)(io_threads.fulfil)),
        mock.patch.object(_native.Cpu, "replay", thread_time(replays)(_native.Cpu.replay)),
    ):
        yield
    spent.append(of_threads() - started + sum(jobs) - sum(replays))


def apart(work: Callable[..., setting.Result], *arguments: Any) -> setting.Result:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def peak_bytes() -> int:
    """Unlike `ru_maxrss`, it is not inherited."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10


def plan(folder: Path, cache: Path, flags: list[str]) -> Time | None:
    """None if the model is refused."""
    sys.argv = ["outsize", "plan", str(folder), f"--cache-dir={cache}", *flags]
    times, out = list[Time](), io.StringIO()
    with (
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(io.StringIO()),
        contextlib.suppress(SystemExit),
        timing(times),
    ):
        app.main()
    return times[0] if out.getvalue() else None


def plans(folders: list[Path], cache: Path, flags: list[str]) -> None:
    """The median of three, after one that probes the machine and imports the family's config."""
    cache.mkdir(parents=True, exist_ok=True)
    slowest = 0.0
    for folder in folders:
        times = (apart(plan, folder, cache, flags) for _ in range(4))
        taken = next(times) and sorted(filter(None, times))[1]
        slowest = max(slowest, taken.wall if taken else 0)
        print(f"  {folder.name}: {taken or 'refused'}", flush=True)
    met = setting.verdict(slowest < PLAN_SECONDS)
    print(f"Planning: {slowest:.2f} s at most." + f" Target {PLAN_SECONDS} s: {met}" * (not flags))


def pack(model: Path, cache: Path, ram: str) -> str:
    files, times = ModelFiles(str(model), Options.parse(cache_dir=cache, ram=ram)), list[Time]()
    files.always_copies = True
    if not (size := files.bytes_to_pack()):
        return "it was packed already"
    with timing(times):
        loading.pack(files)
    layers, rate = len(files.model.blocks), size / times[0].wall / 1e6
    return f"{layers} layers, {format_size(size)}, in {times[0]}: {rate:.0f} MB/s"


def reopen(model: Path, cache: Path, ram: str) -> tuple[Time, Time]:
    """The time beyond reading the weights, and then that."""
    options, whole = Options.parse(cache_dir=cache, ram=ram), list[Time]()
    with timing_calls(Runner, "load") as reading, timing(whole):
        engine = Engine.open(str(model), options)
    engine.close()
    return Time(*(a - b for a, b in zip(whole[0], reading[0], strict=True))), reading[0]


def models(paths: list[Path], cache: Path, ram: str) -> None:
    for path in paths:
        print(f"Packing {path.name}: {apart(pack, path, cache, ram)}", flush=True)
        apart(reopen, path, cache, ram)  # It probes the drive, and converts the tokenizer.
        rest, reading = sorted(apart(reopen, path, cache, ram) for _ in range(3))[1]
        print(
            f"Opening it again: {rest}, and {reading.wall:.2f} s to read the weights. "
            f"Target {OPEN_SECONDS} s: {setting.verdict(rest.wall < OPEN_SECONDS)}"
        )


def make_mixture(folder: Path) -> None:
    """Its experts are so small that arithmetic hides nothing."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        "qwen3_moe", vocab_size=49152, hidden_size=64, head_dim=16, num_attention_heads=4,
        num_key_value_heads=2, num_hidden_layers=LAYERS, num_experts=EXPERTS,
        num_experts_per_tok=TOP_K, moe_intermediate_size=32, max_position_embeddings=256,
    )  # fmt: skip
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder)


def decode(folder: Path, ram: int) -> tuple[str, int]:
    params = outsize.SamplingParams(seed=0, max_tokens=TOKENS, ignore_eos=True)
    times, python = list[Time](), list[float]()
    with outsize.LLM(folder, ram=ram, cache_dir=folder / "cache") as llm:
        loaded = llm._engine.runner.store.experts.loads
        with timing(times), python_time(python):
            llm.generate({"prompt_token_ids": [5]}, params)
        reads = llm._engine.runner.store.experts.loads - loaded
    token, met = python[0] / TOKENS, setting.verdict(python[0] / TOKENS < PYTHON_SECONDS)
    cost = f"A token reads {reads / TOKENS:.0f} experts, with {1000 * token:.1f} ms of Python"
    return f"{times[0]}. {cost}. Target {1000 * PYTHON_SECONDS:.0f} ms: {met}", peak_bytes()


def train(folder: Path, ram: int, lora_rank: int | None) -> tuple[Time, int]:
    """The second step, which also applies the first one's update."""
    rng = random.Random(0)
    rows = [{"text": " ".join(str(rng.randrange(10)) for _ in range(TOKENS // 4))}] * 4
    with timing_calls(Trainer, "step") as steps:
        outsize.train(
            folder, rows, folder / "out", ram=ram, cache_dir=folder / "cache", batch_size=2,
            max_steps=2, lora_rank=lora_rank,
        )  # fmt: skip
    shutil.rmtree(folder / "out")
    return steps[1], peak_bytes()


def at_the_smallest_budget(name: str, work: Callable[..., tuple[object, int]], *given: Any) -> None:
    folder, *others = given
    try:
        apart(work, folder, MIB, *others)
    except outsize.OutsizeError as refusal:
        ram = int(re.findall(r"--ram (\d+)MiB", str(refusal))[0]) * MIB
    taken, peak = apart(work, folder, ram, *others)
    held = f"{format_size(peak)} of {format_size(ram)}: {setting.verdict(peak <= ram)}"
    print(f"  {name}: {taken}. Peak memory {held}", flush=True)


def experts(work: Path) -> None:
    print(f"{LAYERS} layers of {EXPERTS} tiny experts, in the smallest budget that is named:")
    with tempfile.TemporaryDirectory(dir=work) as name:
        apart(make_mixture, folder := Path(name))
        at_the_smallest_budget(f"Decoding {TOKENS} tokens, after packing", decode, folder)
        at_the_smallest_budget("The same, packed already", decode, folder)
        at_the_smallest_budget(f"A LoRA step of {TOKENS} tokens", train, folder, 4)
        at_the_smallest_budget("A full step", train, folder, None)


def main() -> None:
    parser = setting.parser(__doc__, with_model=False)
    several: dict[str, Any] = {"nargs": "+", "type": Path, "default": []}
    parser.add_argument("--configs", **several, help="folders with a config.json, to plan")
    parser.add_argument("--plan", default="", help="more flags for that, like --plan=--train")
    parser.add_argument("--models", **several, help="GGUF files or folders, to pack and open")
    parser.add_argument("--ram", default="4GiB", help="for those (default: %(default)s)")
    parser.add_argument("--experts", action="store_true", help="stream a mixture of tiny experts")
    arguments = parser.parse_args()
    if not (arguments.configs or arguments.models or arguments.experts):
        parser.error("give --configs, --models or --experts")
    setting.print_machine()
    arguments.work.mkdir(parents=True, exist_ok=True)
    if arguments.configs:
        plans(arguments.configs, arguments.work / "cache", arguments.plan.split())
    models(arguments.models, arguments.work / "cache", arguments.ram)
    if arguments.experts:
        experts(arguments.work)


if __name__ == "__main__":
    main()
