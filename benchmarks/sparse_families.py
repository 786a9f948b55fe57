"""Decoding after a long prompt, at the real widths of Qwen 4 and DeepSeek V4, with random weights.

The vocabulary shrinks with the layers, or the head's one large matmul would flatter the result.
"""

import json
import re
import tempfile
import time
from collections import Counter
from contextlib import closing
from pathlib import Path
from statistics import median

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from benchmarks import setting
from outsize.engine.engine import Engine
from outsize.engine.params import SamplingParams
from outsize.measuring.profile import profiling
from outsize.planning.limits import READ_BYTES, probe_bandwidth
from outsize.runtime.options import Options
from outsize.system.processor import Processor

STEPS, MATMULS = 24, ("matmul", "experts", "heads")
CONFIGS = {
    "qwen4_exp": {  # Of 48 layers, 512 experts and 20 million rows for each head of n-grams.
        "model_type": "qwen4_exp_text",
        "num_hidden_layers": 8,
        "num_experts": 48,
        "ngram_vocab_size_base": 200_000,
        "vocab_size": 41_408,
        "hidden_size": 2560,
        "num_attention_heads": 24,
        "linear_num_value_heads": 48,
        "moe_intermediate_size": 640,
        "shared_expert_intermediate_size": 640,
        "output_gate_type": "sigmoid",
        "partial_rotary_factor": 0.25,
        "indexer_n_heads": 4,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 128,
        "indexer_budget": 2048,
        "indexer_compress_ratio": 4,
        "ple_layer_ids": [2],
        "ple_embed_dim": 2560,
        "eos_token_id": 1,
    },
    "deepseek_v4": {  # Of 43 layers and 256 experts.
        "model_type": "deepseek_v4",
        "num_hidden_layers": 4,
        "n_routed_experts": 12,
        "vocab_size": 12_032,
        "layer_types": ["heavily_compressed_attention", "compressed_sparse_attention"] * 2,
        "mlp_layer_types": ["hash_moe", "moe", "moe", "moe"],
        "num_nextn_predict_layers": 0,
    },
}


def write(family: str, folder: Path) -> None:
    """The tensors that `transformers` would hold, each in a file of its own."""
    config = AutoConfig.for_model(**CONFIGS[family])
    with torch.device("meta"):
        tensors = AutoModelForCausalLM.from_config(config).state_dict()
    torch.manual_seed(0)
    noise, files = torch.randn(10_000_019).bfloat16(), {}
    for number, (name, like) in enumerate(tensors.items()):
        if name.endswith("tid2eid"):
            values = torch.rand(len(like), config.n_routed_experts).argsort()[:, : like.shape[1]]
        elif like.is_floating_point():
            values = noise.repeat(like.numel() // len(noise) + 1)[: like.numel()].view(like.shape)
            values = values * like.shape[-1] ** -0.5 + ("norm" in name)
        else:
            continue
        files[name] = f"model-{number}.safetensors"
        save_file({name: values.contiguous()}, folder / files[name])
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    config.dtype = torch.bfloat16
    config.save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"t{n}": n for n in range(config.vocab_size)}, "t0"))
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)


def shares(engine: Engine, trace: Path) -> Counter[str]:
    """Each kind of kernel's share of a step, and what is left."""
    with profiling(trace, None, lambda summary: None):
        start = time.perf_counter()
        for _ in range(STEPS):
            engine.step()
        seconds = time.perf_counter() - start
    found = Counter[str]()
    for event in json.loads(trace.read_text())["traceEvents"]:
        if event.get("cat") in ("kernel", "wait"):
            name = "matmul" if re.match("|".join(MATMULS), event["name"]) else event["name"]
            found[name] += event["dur"] / 1e6 / seconds
    found["host"] = 1 - found.total()
    return found


def measure(folder: Path, weights: str, context: int, rounds: int) -> None:
    options = Options.parse(
        speculation="off", weights=weights, cache_dir=folder / "cache", max_model_len=context + 999
    )
    with closing(Engine.open(str(folder), options)) as engine:
        model, start = engine.runner.model, time.perf_counter()
        size = model.total(lambda weight: round(weight.size * model.use(weight)))
        tokens = torch.randint(model.vocab_size, [context]).tolist()
        engine.submit(tokens, SamplingParams(seed=0, max_tokens=900, ignore_eos=True))
        while not engine.step():
            pass
        prefill = context / (time.perf_counter() - start)

        def decode() -> float:
            start = time.perf_counter()
            return sum(len(engine.step()) for _ in range(STEPS)) / (time.perf_counter() - start)

        decode()  # It is recorded.
        pairs = [
            (setting.undisturbed(decode), probe_bandwidth(Processor.detect(), READ_BYTES))
            for _ in range(rounds)
        ]
        parts = shares(engine, folder / "trace.json")
    share = median(rate * size / bandwidth for rate, bandwidth in pairs)
    rate, bandwidth = map(median, zip(*pairs, strict=True))
    largest = max(each for name, each in parts.items() if name != "matmul")
    print(
        f"  {weights}: prefill {prefill:.0f} tokens/s. Decode {rate:.1f} tokens/s with "
        f"{size / 1e6:.0f} MB of weights each, {share:.0%} of {bandwidth / 1e9:.1f} GB/s; "
        f"target 60%: {setting.verdict(share >= 0.6)}\n"
        f"    {', '.join(f'{name} {each:.1%}' for name, each in parts.most_common(9))}; "
        f"target 15%: {setting.verdict(largest <= 0.15)}",
        flush=True,
    )


def main() -> None:
    parser = setting.parser(__doc__, with_model=False)
    parser.add_argument("--family", action="append", choices=CONFIGS, help="default: both")
    parser.add_argument("--weights", action="append", help="default: q8 and q4")
    parser.add_argument("--context", type=int, default=8192)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    setting.print_machine()
    arguments.work.mkdir(parents=True, exist_ok=True)
    for family in arguments.family or CONFIGS:
        print(f"{family}, after {arguments.context:,} tokens", flush=True)
        with tempfile.TemporaryDirectory(dir=arguments.work) as folder:
            write(family, Path(folder))
            for weights in arguments.weights or ["q8", "q4"]:
                measure(Path(folder), weights, arguments.context, arguments.rounds)


if __name__ == "__main__":
    main()
