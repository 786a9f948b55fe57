"""Log-probabilities and sampling at real vocabularies, and their tokens beside the CPU's."""

import sys
import time
from functools import cache
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor

from benchmarks.gpu.bench import Bench
from outsize import SamplingParams, _native
from outsize.engine.sampler import make_rule
from outsize.kernels.draws import Draw
from outsize.kernels.interface import Kernels

VOCABULARIES, BATCH, TURNS = (128_256, 248_320), 64, 8
RULES: dict[str, dict[str, float]] = {
    "greedy": {"temperature": 0},
    "plain": {},
    "min_p": {"min_p": 0.05},
    "top_p": {"top_p": 0.9},
    "top_k, top_p": {"top_k": 20, "top_p": 0.95},
    "top_k 1000": {"top_k": 1000},
    "top_p 0.2": {"top_p": 0.2},
}
# Standard deviations of logits: a few tokens hold the mass, or, as with random weights, all do.
SPREADS = {"peaked": 4.0, "flat": 0.5}


def recordable_kernels(bench: Bench) -> Kernels:
    """They copy each table once, since a graph cannot hold the copy."""
    put = bench.device.put
    once = cache(lambda data, kind: put(np.frombuffer(data, kind).copy()))
    with patch.object(bench.device, "put", lambda values: once(values.tobytes(), values.dtype)):
        return bench.device.kernels()


def fetched(bench: Bench, x: Tensor) -> Tensor:
    bench.device.compute.mark().wait()
    return x.cpu().clone()


def measure_log_softmax(bench: Bench, kernels: Kernels, columns: int) -> bool:
    x = 4 * torch.randn(BATCH, columns, device=bench.place)
    out = torch.empty_like(x)
    peer = bench.seconds(lambda _: torch.log_softmax(x[:1], 1))
    one = bench.seconds(lambda _: kernels.log_softmax(x[-1:], out[-1:]))
    alone = fetched(bench, out[-1])
    many = bench.seconds(lambda _: kernels.log_softmax(x, out))
    exact = torch.equal(alone, fetched(bench, out[-1]))
    bench.report.add(
        f"log_softmax over {columns}",
        microseconds_at_1=one * 1e6,
        microseconds_at_64=many * 1e6,
        torch_microseconds_at_1=peer * 1e6,
        same_bits=exact,
    )
    return exact


def measure_sample(bench: Bench, kernels: Kernels, logits: Tensor, name: str, rule: str) -> bool:
    params = SamplingParams(**{"temperature": 0.8, "seed": 1} | RULES[rule])
    limits = max(0, params.top_k), params.top_p, params.min_p
    draws = [Draw(params.temperature, 1, 0, row, *limits) for row in range(BATCH)]
    out, rows = logits.new_empty(BATCH, 2), logits.cpu()

    def one_row(row: int, kernels: Kernels = kernels) -> None:
        own = slice(row, row + 1)
        kernels.sample(logits[own], logits[own], draws[own], out[own])

    one, alone = bench.seconds(one_row, TURNS), fetched(bench, out[:TURNS])
    many = bench.seconds(lambda _: kernels.sample(logits, logits, draws, out), 1)
    together, eager, started = fetched(bench, out), bench.device.kernels(), time.perf_counter()
    for row in range(BATCH):
        one_row(row, eager)
    host = (time.perf_counter() - started) / BATCH
    bench.device.compute.mark().wait()
    cpu, native = _native.Cpu(_native.supported_isas()[0], 1), make_rule(params)
    expected = [cpu.sample(x.data_ptr(), len(x), native, 0, n, (), 0) for n, x in enumerate(rows)]
    exact, agrees = torch.equal(alone, together[:TURNS]), together[:, 0].tolist() == expected
    bench.report.add(
        f"sample {rule}, {name} over {logits.shape[1]}",
        microseconds_at_1=one * 1e6,
        microseconds_at_64=many * 1e6,
        host_microseconds=host * 1e6,
        same_bits=exact,
        same_as_cpu=agrees,
    )
    return exact and agrees


def measure(bench: Bench) -> None:
    kernels, sizes = recordable_kernels(bench), [bench.sized(n) for n in VOCABULARIES]
    exact = [measure_log_softmax(bench, kernels, columns) for columns in sizes]
    for name, spread in SPREADS.items():
        logits = spread * torch.randn(BATCH, sizes[-1], device=bench.place)
        exact += [measure_sample(bench, kernels, logits, name, rule) for rule in RULES]
    sys.exit(not all(exact))
