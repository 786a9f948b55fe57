"""Whole models through the engine: Llama 3.1 8B's shapes, and Qwen3.5-35B-A3B's."""

import statistics
import sys
from contextlib import closing
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from benchmarks import ours
from benchmarks.gpu.bench import Bench
from benchmarks.parity import divergence
from outsize.engine.engine import Engine
from outsize.measuring import speed
from outsize.memory.weight import Role
from outsize.models.model import Model
from outsize.planning.probe import probe_bus, typical_seconds
from outsize.runtime.options import Options
from outsize.system.sizes import MIB
from tests.support import tiny

MIXTURE_LAYERS = 4  # One period of the 40: three recurrent layers, and one of attention.
PROMPT, SCORED = 2048, 64


def generate(bench: Bench, family: str, layers: int, **sizes: Any) -> PreTrainedModel:
    """A model with random weights in bf16, which is also saved in the scratch folder."""
    sizes = {name: bench.sized(x) if "size" in name else x for name, x in sizes.items()}
    config = AutoConfig.for_model(
        family, num_hidden_layers=layers, max_position_embeddings=16384, **sizes
    )
    with torch.device(bench.place):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.save_pretrained(bench.scratch / "model", max_shard_size="2GB")
    tiny.tokenizer().save_pretrained(bench.scratch / "model")
    return model


def generate_dense(bench: Bench, layers: int, vocab_size: int = 128256) -> PreTrainedModel:
    heads = {
        "num_attention_heads": 4 if bench.simulated else 32,
        "num_key_value_heads": 4 if bench.simulated else 8,
    }
    widths = {"hidden_size": 4096, "intermediate_size": 14336}
    return generate(bench, "llama", layers, vocab_size=vocab_size, **widths, **heads)


def generate_mixture(bench: Bench) -> PreTrainedModel:
    few = 8 if bench.simulated else 1
    return generate(
        bench, "qwen3_5_moe_text", MIXTURE_LAYERS, vocab_size=248320, hidden_size=2048,
        num_experts=256 // few, num_experts_per_tok=8, moe_intermediate_size=512,
        shared_expert_intermediate_size=512, num_attention_heads=16 // few, num_key_value_heads=2,
        head_dim=256 // few, linear_num_key_heads=16 // few, linear_num_value_heads=32 // few,
        linear_key_head_dim=128 // few, linear_value_head_dim=128 // few,
    )  # fmt: skip


def opened(
    bench: Bench, weights: str | None, vram: int | None = None, placement: str = "gpu"
) -> closing[Engine]:
    """The model in the scratch folder."""
    fixed = {"device": "cuda", "speculation": "off", "compression": "off"}
    options = Options.parse(
        weights=weights, vram=vram, placement=placement, max_model_len=2 * bench.sized(PROMPT),
        cache_dir=bench.scratch / "cache", **fixed,
    )  # fmt: skip
    return closing(Engine.open(str(next(bench.scratch.glob("model*"))), options))


def cublas_seconds(bench: Bench, model: Model, tokens: int) -> float:
    """What cuBLAS takes in bf16 for the blocks' dense matmuls alone."""
    seconds = 0.0
    for weight, count in model.kinds:
        if weight.role is Role.PROJECTION:
            x, matrix = (
                torch.randn(rows, weight.shape[1], device=bench.place).bfloat16()
                for rows in (tokens, weight.shape[0])
            )
            seconds += count * bench.seconds(lambda _, x=x, w=matrix: functional.linear(x, w))
    return seconds


def rate(measure: partial[float]) -> float:
    measure()  # It compiles.
    return statistics.median(measure() for _ in range(3))


@torch.no_grad()
def measure_peer(bench: Bench, model: PreTrainedModel, tokens: Tensor) -> tuple[Tensor, float]:
    """Gives the logits in fp32, and how far from them `transformers` is in bf16."""
    prompt = torch.randint(100, [1, bench.sized(PROMPT)], device=bench.place)
    decode = partial(model.generate, prompt[:, :1], min_new_tokens=16, max_new_tokens=16)

    def prefill() -> float:
        return float(model(prompt, logits_to_keep=1).logits.sum())

    decode(), prefill()
    bench.report.add(
        f"{model.config.model_type} in transformers, {model.config.num_hidden_layers} layers",
        prefill=prompt.numel() / typical_seconds(prefill),
        decode=16 / typical_seconds(decode),
    )
    rounded = model(tokens).logits[0].float().cpu()
    if not bench.simulated and 4 * model.num_parameters() > torch.cuda.mem_get_info()[0]:
        return rounded, torch.inf  # The card has no room for fp32.
    expected = model.float()(tokens).logits[0].cpu()
    return expected, float(divergence(expected, rounded).mean())


def measure_model(bench: Bench, model: PreTrainedModel, precisions: tuple[str, ...]) -> bool:
    """Says whether it is as close to fp32 as `transformers` is, and the same at any budget."""
    family, bus = model.config.model_type, probe_bus(bench.device).bytes_per_second
    tokens = torch.randint(model.config.vocab_size, [1, SCORED], device=bench.place)
    (expected, peer_kl), sound = measure_peer(bench, model, tokens), True
    model.to("meta")
    bench.report.add("bus", gigabytes_per_second=bus / 1e9)
    scores = partial(ours.logprobs, tokens=tokens[0].tolist(), positions=range(SCORED))
    for weights in precisions:
        with opened(bench, weights) as engine:
            resident, own, size = scores(engine), engine.runner.model, engine.runner.plan.weights
            read = sum(weight.size * own.use(weight) for weight in own.weights)
            decode = rate(partial(speed.decode, engine, 1, 1, bench.sized(64)))
            kl = float(divergence(expected, resident).mean())
            prefill = rate(partial(speed.prefill, engine, prompt := bench.sized(PROMPT)))
            peer = {"of_cublas": prefill / prompt * cublas_seconds(bench, own, prompt)}
            bench.report.add(
                f"{family} {weights}, resident",
                prefill=prefill,
                **({} if own.moe_layers else peer),
                decode=decode,
                of_bandwidth=decode * read / bench.bandwidth,
                decode_of_16=rate(partial(speed.decode, engine, 16, 1, bench.sized(32))),
                kl_from_fp32=kl,
                kl_of_transformers_bf16=peer_kl,
            )
        sound &= weights != "original" or kl <= 1.5 * peer_kl
        if weights != precisions[0]:
            continue
        with opened(bench, weights, vram := size // 2 + 128 * MIB) as engine:
            same, plan = torch.equal(scores(engine), resident), engine.runner.plan
            decode = rate(partial(speed.decode, engine, 1, 1, 4))
            # Which experts cross the bus depends on the routing.
            share = {} if plan.experts else {"of_bus": decode * plan.streamed / bus}
            bench.report.add(
                f"{family} {weights}, streamed",
                vram_mebibytes=vram // MIB,
                prefill=rate(partial(speed.prefill, engine, bench.sized(PROMPT))),
                decode=decode,
                **share,
                same_bits=same,
            )
        sound &= same
    return sound


def measure_dense(bench: Bench) -> None:
    sys.exit(not measure_model(bench, generate_dense(bench, bench.layers), ("original", "q4")))


def measure_mixture(bench: Bench) -> None:
    sys.exit(not measure_model(bench, generate_mixture(bench), ("q4",)))
