"""What every benchmark shares: its model, its scratch folder and its way of reporting."""

import argparse
import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import psutil
from huggingface_hub import hf_hub_download

from outsize.checkpoint.cache import Cache
from outsize.checkpoint.hub import find_source
from outsize.planning.profile import processor_name
from outsize.system.processor import Processor
from outsize.system.sizes import format_size

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
Result = TypeVar("Result")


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
    source = find_source(model, Cache(None).root)
    for shard in source.shards():
        hf_hub_download(model, shard, revision=source.fingerprint())
    return source.folder


def print_machine() -> None:
    processor, memory = Processor.detect(), format_size(psutil.virtual_memory().total)
    print(f"{processor_name()}, {processor.threads} threads, {processor.isa}, {memory}", flush=True)


def undisturbed(measure: Callable[[], Result]) -> Result:
    """Measures again, twice at most, if the host took over 5% of a virtual machine's time. That is
    of no use on a host which always does, and there the share is only printed."""
    for _attempt in range(3):
        before, result = psutil.cpu_times(), measure()
        after = psutil.cpu_times()
        if (stolen := (after.steal - before.steal) / (sum(after) - sum(before))) <= 0.05:
            break
        print(f"  (The host took {stolen:.0%} of the time.)", flush=True)
        if after.steal > 0.1 * (after.user + after.system):
            break
    return result


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"
