"""A GGUF file with Qwen3.5-35B-A3B's shapes: all on the GPU, and then with half of it there."""

import sys
from functools import partial

import torch

from benchmarks import mixture_file, ours
from benchmarks.gpu.bench import Bench
from benchmarks.gpu.models import PROMPT, SCORED, opened, rate
from outsize.measuring import speed
from outsize.options.loading import PLACEMENTS
from outsize.system.sizes import MIB
from tests.support import tiny


def measure(bench: Bench) -> None:
    layers, prompt = bench.layers * 40 // 32, bench.sized(PROMPT)
    if bench.simulated:
        model = tiny.random_model("qwen3_5_moe_text", moe_intermediate_size=256, num_experts=32)
        tiny.save(model, bench.scratch / "model")
    else:
        tiny.tokenizer().save_pretrained(tokenizer := bench.scratch / "tokenizer")
        mixture_file.write(bench.scratch / "model.gguf", layers, tokenizer)
    scores = partial(ours.logprobs, tokens=list(range(SCORED)), positions=range(SCORED))
    with opened(bench, None) as engine:
        expected, own, plan = scores(engine), engine.runner.model, engine.runner.plan
        read = sum(weight.size * own.use(weight) for weight in own.weights)
        decode = rate(partial(speed.decode, engine, 1, 1, bench.sized(64)))
        bench.report.add(
            f"GGUF mixture of {layers} layers",
            resident=not plan.streamed,
            prefill=rate(partial(speed.prefill, engine, prompt)),
            decode=decode,
            of_bandwidth=decode * read / bench.bandwidth,
            decode_of_16=rate(partial(speed.decode, engine, 16, 1, bench.sized(32))),
        )
    vram, sound = plan.pinned // 2 + plan.workspace + 128 * MIB, True
    for placement in PLACEMENTS:
        with opened(bench, None, vram, placement) as engine:
            same = torch.equal(scores(engine), expected)
            bench.report.add(
                f"GGUF mixture, --placement {placement}",
                vram_mebibytes=vram // MIB,
                prefill=rate(partial(speed.prefill, engine, prompt)),
                decode=rate(partial(speed.decode, engine, 1, 1, bench.sized(32))),
                same_bits=same,
            )
        sound &= same or placement != "gpu"
    sys.exit(not sound)
