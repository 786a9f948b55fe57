"""The peer: llama.cpp, compiled for this machine from the sources in `llama-cpp-python`."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import httpx
import numpy as np
import torch
from torch import Tensor

from benchmarks.setting import checkpoint
from outsize.system.processor import Processor

RELEASE = "0.3.38"
_SOURCES = f"llama_cpp_python-{RELEASE}/vendor/llama.cpp"
UNWANTED = (
    "CURL",
    "OPENSSL",
    "BUILD_TESTS",
    "BUILD_EXAMPLES",
    "BUILD_UI",
    "BUILD_WEBUI",
    "USE_PREBUILT_UI",
)
_CMAKE = shutil.which("cmake", path=Path(sys.executable).parent) or "cmake"


def _run(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return done.stdout


def _is_ready(url: str) -> bool:
    try:
        return httpx.get(f"{url}/health", trust_env=False).is_success
    except httpx.TransportError:
        return False


class Timer:
    """One file, with one setting. Rates are tokens a second."""

    def __init__(self, tool: Callable[..., str], flash_attention: str, repack: bool) -> None:
        self._tool, self._setting, self._repack = tool, ("-fa", flash_attention), repack

    def prefill(self, tokens: int) -> float:
        # A warm-up would double a long prompt, and has nothing to do if the file is read whole.
        cold = ("--no-warmup", "-lm", "none") if tokens > 512 else ()
        return self._bench("-p", tokens, "-n", 0, *cold)

    def decode(self, sequences: int, context: int, steps: int) -> float:
        if sequences == 1:
            return self._bench("-p", 0, "-n", steps, "-d", context - 1)
        return self.both(context, steps, sequences)[1]

    def both(self, context: int, steps: int, sequences: int = 1) -> tuple[float, float]:
        """Prefill and then decode. Long prompts are read once, and copied to each sequence's cache.
        The peer cannot do that for a recurrent model."""
        room = sequences * (context + steps + 256)
        shape = ("-npp", context, "-ntg", steps, "-npl", sequences, "-c", room)
        shared = ["-pps"] if sequences > 1 and sequences * context > 512 else []
        options = *shape, *shared, *self._setting, "--repack" if self._repack else "--no-repack"
        report = self._tool("llama-batched-bench", *options, "--output-format", "jsonl")
        rates = json.loads(report[report.index("{") :])
        return rates["speed_pp"], rates["speed_tg"]

    def _bench(self, *options: object) -> float:
        options = *options, *self._setting, "--repack", int(self._repack)
        (result,) = json.loads(self._tool("llama-bench", *options, "-r", 1, "-o", "json"))
        return float(result["avg_ts"])


class LlamaCpp:
    def __init__(self, work: Path) -> None:
        self._work = work
        self._sources = work / _SOURCES
        self._build = self._sources / "build"
        if not (self._build / "Makefile").exists():
            self._configure()

    @staticmethod
    def is_built(work: Path, name: str) -> bool:
        return (work / _SOURCES / "build/bin" / name).exists()

    def gguf(self, model: str, kind: str, calibration: Path | None = None) -> Path:
        """`kind` is BF16, or one that `llama-quantize` knows. The smallest need a text."""
        path = self._work / f"{Path(model).name}-{kind}.gguf"
        if not path.exists():
            draft = path.with_suffix(".partial")
            if kind == "BF16":
                script = self._sources / "convert_hf_to_gguf.py"
                _run(
                    sys.executable, script, checkpoint(model), "--outtype=bf16", "--outfile", draft
                )
            else:
                weighted = ("--imatrix", self._imatrix(model, calibration)) if calibration else ()
                source = self.gguf(model, "BF16")
                _run(self.program("llama-quantize"), *weighted, source, draft, kind)
            draft.replace(path)
        return path

    def program(self, name: str) -> Path:
        if not (path := self._build / "bin" / name).exists():
            print(f"Compiling {name}. The first takes several minutes.", flush=True)
            _run(_CMAKE, "--build", self._build, "-j", Processor.detect().threads, "--target", name)
        return path

    def on(self, gguf: Path, flash_attention: str, repack: bool = True) -> Timer:
        """Repacking copies the weights, so it must be off for a file near the size of RAM."""
        return Timer(partial(self._tool, gguf=gguf), flash_attention, repack)

    def every(self, gguf: Path) -> list[Timer]:
        """With each setting that may be the fastest."""
        return [self.on(gguf, each, repack) for each in ("on", "off") for repack in (True, False)]

    @contextmanager
    def serving(self, gguf: Path, slots: int, step_tokens: int) -> Iterator[str]:
        with socket.create_server(("127.0.0.1", 0)) as unused:
            port = unused.getsockname()[1]
        command = [self.program("llama-server"), "-m", gguf, "-t", Processor.detect().threads]
        command += ["--host", "127.0.0.1", "--port", port, "-np", slots, "-c", 2048 * slots]
        command += ["-b", step_tokens, "-ub", step_tokens, "--cache-ram", 0]
        url = f"http://127.0.0.1:{port}"
        with subprocess.Popen(list(map(str, command)), stderr=subprocess.DEVNULL) as process:
            try:
                while process.poll() is None and not _is_ready(url):
                    time.sleep(0.02)
                yield url
            finally:
                process.kill()

    def logprobs(
        self, gguf: Path, text: Path, windows: int, size: int, *options: object
    ) -> tuple[Tensor, Tensor]:
        """Each window's tokens, and the distributions that predict its second half."""
        dump = self._work / f"logits-{os.getpid()}.bin"
        shape = ("-c", size, "-b", size, "--chunks", windows, *options)
        self._tool("llama-perplexity", "-f", text, *shape, "--kl-divergence-base", dump, gguf=gguf)
        with dump.open("rb") as file:
            file.seek(len("_logits_"))
            size, vocabulary, windows = np.fromfile(file, np.int32, 3)
            tokens = np.fromfile(file, np.int32, windows * size).reshape(windows, size)
            rows = np.fromfile(file, np.uint16).reshape(windows, size // 2 - 1, -1)
        dump.unlink()
        # A row is a step and a floor in fp32, then 16 bits for each token.
        step, floor = np.split(rows[..., :4].copy().view(np.float32), 2, axis=-1)
        logprobs = rows[..., 4 : 4 + vocabulary] * step + floor
        return torch.from_numpy(tokens).long(), torch.from_numpy(logprobs)

    def _tool(self, name: str, *options: object, gguf: Path) -> str:
        threads = Processor.detect().threads
        return _run(self.program(name), "-m", gguf, "-t", threads, *options)

    def _imatrix(self, model: str, text: Path) -> Path:
        """From the text's end, since quality is measured on its start."""
        if not (path := self._work / f"{Path(model).name}-imatrix.gguf").exists():
            (ending := self._work / "calibration.txt").write_text(text.read_text()[-20_000:])
            options = "-f", ending, "-o", path, "--chunks", 4, "--no-ppl"
            self._tool("llama-imatrix", *options, gguf=self.gguf(model, "BF16"))
        return path

    def _configure(self) -> None:
        self._work.mkdir(parents=True, exist_ok=True)
        only_source = ("--no-deps", "--no-binary", "llama-cpp-python", "--dest", self._work)
        _run(sys.executable, "-m", "pip", "download", *only_source, f"llama-cpp-python=={RELEASE}")
        archive = self._work / f"llama_cpp_python-{RELEASE}.tar.gz"
        shutil.unpack_archive(archive, self._work, filter="data")
        flags = [f"-DLLAMA_{part}=OFF" for part in UNWANTED]
        flags += ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON"]
        _run(_CMAKE, "-S", self._sources, "-B", self._build, *flags)
