"""A GPU against cuBLAS, SDPA, `transformers` and its own bandwidths, on generated weights."""

import argparse
import json
import shutil
import tempfile
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedModel

import outsize
from benchmarks import ours, setting
from benchmarks.parity import divergence
from outsize.engine.engine import Engine
from outsize.formats.layouts import BF16, F16
from outsize.gpu import cuda
from outsize.gpu.device import Device
from outsize.gpu.interface import Matrix, Pages, Places
from outsize.measuring import speed
from outsize.memory.kv import KVCache
from outsize.planning.gpu_probe import probe_bus
from outsize.planning.probe import typical_seconds
from outsize.runtime.options import Options
from outsize.sizes import MIB
from outsize.training import loop
from tests.support import tiny

REPEATS = 20


def seconds(device: Device, work: Callable[[], object]) -> float:
    def repeated() -> None:
        for _ in range(REPEATS):
            work()
        device.compute.mark().wait()

    repeated()
    return typical_seconds(repeated) / REPEATS


def compare_kernels(device: Device, width: int) -> None:
    kernels, place = device.kernels(), device.allocate(1).device
    weight = torch.randn(4 * width, width, device=place).bfloat16()  # Its order does not matter.
    matrix = Matrix(BF16, 4 * width, width, 4 * width, [weight.data_ptr()])
    for tokens in 1, 16, width:
        x, out = (
            torch.randn(tokens, width, device=place),
            torch.empty(tokens, 4 * width, device=place),
        )
        own = seconds(device, partial(kernels.matmul, x, matrix, out))
        peer = seconds(device, partial(functional.linear, x.bfloat16(), weight))
        print(f"Matmul of {tokens}: {1e6 * own:.0f} us, {peer / own:.2f} of cuBLAS's speed")

    tokens, cache = width, KVCache(width // 128, 128)
    memory = device.allocate(tokens // 16 * cache.page_bytes(F16))
    buffers = [torch.randn(tokens, n, device=place) for n in (*[width] * 4, 2 * cache.kv_heads)]
    pages = Pages(cache, F16, memory.data_ptr(), cache.page_bytes(F16), 0, tokens)
    places = Places.of(
        np.arange(tokens, dtype=np.int32), np.zeros(tokens, np.int32), None, device.put
    )
    own = seconds(device, partial(kernels.attention, buffers, pages, places, 0.1, 0))
    heads = [x.view(1, tokens, -1, 128).transpose(1, 2).half() for x in buffers[:3]]
    peer = seconds(device, partial(functional.scaled_dot_product_attention, *heads, is_causal=True))
    print(f"Attention over {tokens}: {1e6 * own:.0f} us, {peer / own:.2f} of SDPA's speed")


def generated(folder: Path, place: torch.device, width: int, layers: int) -> PreTrainedModel:
    config = LlamaConfig(
        vocab_size=16 * width,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=width // 128,
        num_key_value_heads=max(1, width // 512),
        tie_word_embeddings=True,
    )
    with place:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return model


@torch.no_grad()
def compare_model(device: Device, folder: Path, width: int, layers: int) -> None:
    source, copy = device.allocate(width * MIB // 4), device.allocate(width * MIB // 4)
    bandwidth = 2 * len(source) / seconds(device, partial(copy.copy_, source))
    bus, place = probe_bus(device).bytes_per_second, source.device
    print(f"Memory: {bandwidth / 1e9:.0f} GB/s. Bus: {bus / 1e9:.1f} GB/s")
    model = generated(folder, place, width, layers)
    tokens = torch.randint(model.config.vocab_size, [1, 256], device=place)
    generate = partial(model.generate, tokens[:, :1], min_new_tokens=8, max_new_tokens=8)
    peer_rate, peer_logits = 8 / typical_seconds(generate), model(tokens).logits[0].float().cpu()
    expected: Tensor = model.float()(tokens).logits[0].cpu()
    del model, generate, source, copy

    def opened(vram: int | None) -> closing[Engine]:
        fixed = {"device": "cuda", "placement": "gpu", "speculation": "off", "compression": "off"}
        options = Options.parse(vram=vram, max_model_len=512, cache_dir=folder / "cache", **fixed)
        return closing(Engine.open(str(folder), options))

    with opened(None) as engine:
        speed.decode(engine, 1, 1, 4)
        rate, weights = speed.decode(engine, 1, 1, 32), engine.runner.plan.weights
        logprobs = ours.logprobs(engine, tokens[0].tolist(), range(256))
    share = rate * weights / bandwidth
    print(
        f"Resident decode: {rate:.1f}/s, {rate / peer_rate:.2f}x transformers, {share:.0%} "
        f"of the bandwidth. Aim 80%: {setting.verdict(share >= 0.8)}"
    )
    own, peer = (float(divergence(expected, x).mean()) for x in (logprobs, peer_logits))
    print(
        f"KL from fp32: {own:.1e}, against {peer:.1e} for transformers in bf16. "
        f"Aim 1.5x: {setting.verdict(own <= 1.5 * peer)}"
    )
    with opened(weights // 4 + 128 * MIB) as engine:
        speed.decode(engine, 1, 1, 2)
        share = speed.decode(engine, 1, 1, 16) * engine.runner.plan.streamed / bus
    print(f"Streaming: {share:.0%} of the bus. Aim 90%: {setting.verdict(share >= 0.9)}")


def compare_training(folder: Path, tokens: int) -> None:
    """The third step of a full fine-tune, with all on the GPU and with half of that."""
    rng = np.random.default_rng(0)
    rows = [{"text": "".join(rng.choice(list("abcdefgh"), 500))} for _ in range(tokens // 512)]
    options: dict[str, Any] = {"batch_size": len(rows), "max_steps": 3, "save_steps": 0}
    options |= {"cache_dir": folder / "cache", "device": "cuda", "save_dtype": "bf16"}

    def step_seconds(vram: int | None) -> float:
        out = outsize.train(folder, rows, folder / "out", vram=vram, **options)
        last = json.loads((out / "metrics.jsonl").read_text().splitlines()[-1])
        shutil.rmtree(out)
        return float(last["seconds"])

    with mock.patch.object(loop, "run", wraps=loop.run) as run:
        resident = step_seconds(None)
    share = resident / step_seconds(run.call_args.args[1].gpu.memory // 2)
    print(
        f"Training: {tokens / resident:,.0f} tokens/s resident, and {share:.0%} of that in half "
        f"the memory. Aim 90%: {setting.verdict(share >= 0.9)}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=4096)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=32768, help="in a step of training")
    arguments, device = parser.parse_args(), cuda.open_device()
    setting.print_machine()
    print(device.name, flush=True)
    compare_kernels(device, arguments.width)
    Path("build").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir="build") as scratch:
        compare_model(device, Path(scratch), arguments.width, arguments.layers)
        compare_training(Path(scratch), arguments.tokens)


if __name__ == "__main__":
    main()
