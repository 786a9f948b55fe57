"""What every benchmark shares: its model, its scratch folder and its way of reporting."""

import argparse
import os
from pathlib import Path

import psutil
from huggingface_hub import snapshot_download

from outsize.checkpoint.source import SIDE_FILES
from outsize.planning.profile import processor_name
from outsize.processor import Processor
from outsize.sizes import format_size

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


def parser(description: str | None, with_model: bool = True) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description)
    if with_model:
        result.add_argument(
            "--model", default=MODEL, help="a Hugging Face id (default: %(default)s)"
        )
    result.add_argument(
        "--work",
        type=lambda text: Path(text).absolute(),
        default=os.environ.get("OUTSIZE_BENCHMARKS", "build/benchmarks"),
        help="where the peer and its models are kept (default: %(default)s)",
    )
    return result


def checkpoint(model: str) -> Path:
    return Path(snapshot_download(model, allow_patterns=[*SIDE_FILES, "model*.safetensors*"]))


def print_machine() -> None:
    processor, memory = Processor.detect(), format_size(psutil.virtual_memory().total)
    print(f"{processor_name()}, {processor.threads} threads, {processor.isa}, {memory}", flush=True)


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"
