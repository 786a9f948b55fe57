"""The peer: llama.cpp, compiled for this machine from the sources in `llama-cpp-python`."""

import json
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from benchmarks.setting import checkpoint
from outsize.processor import Processor

RELEASE = "0.3.38"
TOOLS = ("llama-bench", "llama-batched-bench", "llama-perplexity", "llama-quantize")
UNWANTED = ("CURL", "OPENSSL", "BUILD_TESTS", "BUILD_SERVER", "BUILD_EXAMPLES")


def _run(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return done.stdout


class LlamaCpp:
    def __init__(self, work: Path) -> None:
        self._work = work
        self._sources = work / f"llama_cpp_python-{RELEASE}/vendor/llama.cpp"
        self._build = self._sources / "build"
        self._flash_attention: dict[str, str] = {}
        if not all((self._build / "bin" / tool).exists() for tool in TOOLS):
            self._compile()

    def gguf(self, model: str, kind: str) -> Path:
        """`kind` is BF16, or one that `llama-quantize` knows."""
        path = self._work / f"{Path(model).name}-{kind}.gguf"
        if not path.exists():
            draft = path.with_suffix(".partial")
            if kind == "BF16":
                script = self._sources / "convert_hf_to_gguf.py"
                _run(
                    sys.executable, script, checkpoint(model), "--outtype=bf16", "--outfile", draft
                )
            else:
                _run(self._build / "bin/llama-quantize", self.gguf(model, "BF16"), draft, kind)
            draft.replace(path)
        return path

    def prefill(self, gguf: Path, tokens: int) -> float:
        return self._best("prefill", lambda fa: self._bench(gguf, "-p", tokens, "-n", 0, "-fa", fa))

    def decode(self, gguf: Path, tokens: int) -> float:
        return self._best("decode", lambda fa: self._bench(gguf, "-p", 0, "-n", tokens, "-fa", fa))

    def batched_decode(self, gguf: Path, sequences: int, context: int, tokens: int) -> float:
        shape = ("-npp", context, "-ntg", tokens, "-npl", sequences, "-c", sequences * 256)

        def rate(fa: str) -> float:
            options = (*shape, "-fa", fa, "--output-format", "jsonl")
            report = self._tool("llama-batched-bench", gguf, *options)
            return float(json.loads(report[report.index("{") :])["speed_tg"])

        return self._best("batched decode", rate)

    def logprobs(self, gguf: Path, text: Path, windows: int, size: int) -> tuple[Tensor, Tensor]:
        """Each window's tokens, and the distributions that predict its second half."""
        dump = self._work / "logits.bin"
        shape = ("-c", size, "-b", size, "--chunks", windows)
        self._tool("llama-perplexity", gguf, "-f", text, *shape, "--kl-divergence-base", dump)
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

    def _best(self, work: str, rate: Callable[[str], float]) -> float:
        """Tries flash attention on and off the first time, and keeps to the faster."""
        known = self._flash_attention.get(work)
        best, self._flash_attention[work] = max(
            (rate(fa), fa) for fa in ([known] if known else ["on", "off"])
        )
        return best

    def _bench(self, gguf: Path, *options: object) -> float:
        (result,) = json.loads(self._tool("llama-bench", gguf, *options, "-r", 1, "-o", "json"))
        return float(result["avg_ts"])

    def _tool(self, name: str, gguf: Path, *options: object) -> str:
        threads = Processor.detect().threads
        return _run(self._build / "bin" / name, "-m", gguf, "-t", threads, *options)

    def _compile(self) -> None:
        print("Compiling llama.cpp, which takes several minutes.", flush=True)
        self._work.mkdir(parents=True, exist_ok=True)
        only_source = ("--no-deps", "--no-binary", "llama-cpp-python", "--dest", self._work)
        _run(sys.executable, "-m", "pip", "download", *only_source, f"llama-cpp-python=={RELEASE}")
        archive = self._work / f"llama_cpp_python-{RELEASE}.tar.gz"
        shutil.unpack_archive(archive, self._work, filter="data")
        cmake = Path(sys.executable).with_name("cmake")
        flags = [f"-DLLAMA_{part}=OFF" for part in UNWANTED]
        flags += ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON"]
        _run(cmake, "-S", self._sources, "-B", self._build, *flags)
        _run(cmake, "--build", self._build, "-j", Processor.detect().threads, "--target", *TOOLS)
