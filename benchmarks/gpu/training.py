"""A step of fine-tuning at an 8B's shapes, beside `transformers`, and in half the memory."""

import json
import shutil
import sys
from typing import Any
from unittest import mock

import numpy as np
import torch
from transformers import PreTrainedModel

import outsize
from benchmarks.gpu.bench import Bench
from benchmarks.gpu.models import generate_dense
from outsize.planning.probe import typical_seconds
from outsize.training import loop

LAYERS, VOCAB_SIZE, ROWS, ROW_TOKENS = 2, 32768, 32, 1024


def peer_rate(bench: Bench, model: PreTrainedModel, rows: int, length: int) -> float:
    """Weights and AdamW in fp32 and matmuls in bf16, as ours are, but all on the GPU."""
    optimiser = torch.optim.AdamW(model.float().train().parameters(), fused=True)
    batches = torch.randint(100, [rows, length], device=bench.place).split(4)

    def step() -> float:
        for batch in batches:
            with torch.autocast(bench.place, torch.bfloat16):
                loss = model(batch, labels=batch).loss
            loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        return loss.item()

    step()
    return rows * length / typical_seconds(step)


def measure(bench: Bench) -> None:
    count, length, rng = bench.sized(ROWS), bench.sized(ROW_TOKENS), np.random.default_rng(0)
    peer = peer_rate(bench, generate_dense(bench, LAYERS, VOCAB_SIZE), count, length)
    rows = [{"text": "".join(rng.choice(list("abcdefgh"), length - 2))} for _ in range(count)]
    options: dict[str, Any] = {"batch_size": count, "max_steps": 3, "save_steps": 0}
    options |= {"cache_dir": bench.scratch / "cache", "device": "cuda", "save_dtype": "bf16"}

    def third_step(vram: int | None) -> dict[str, float]:
        out = outsize.train(
            bench.scratch / "model", rows, bench.scratch / "out", vram=vram, **options
        )
        last: dict[str, float] = json.loads((out / "metrics.jsonl").read_text().splitlines()[-1])
        shutil.rmtree(out)
        return last

    with mock.patch.object(loop, "run", wraps=loop.run) as run:
        resident = third_step(None)
    memory = run.call_args.args[1].gpu.memory
    halved = third_step(memory // 2 + bench.simulated * memory)
    rate, same = resident["tokens"] / resident["seconds"], halved["loss"] == resident["loss"]
    bench.report.add(
        f"full fine-tuning, {LAYERS} layers",
        tokens_per_second=rate,
        of_transformers=rate / peer,
        speed_in_half_the_memory=resident["seconds"] / halved["seconds"],
        same_bits=same,
    )
    sys.exit(not same)
