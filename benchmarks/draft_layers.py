"""Decoding with a layer for multi-token prediction, against what its rate of acceptance predicts.

The model has the shape of Qwen3.5-0.8B, with an untied head. Its blocks are multiplied in full but
add nothing, and its head follows each token with the next of a fixed run. The layer is rigged by
its weights alone to be wrong, as confidently as it is right, after a known share of a run's tokens.

If each draft token is accepted with chance a, a step with k of them gives 1 + a + ... + a^k tokens.
With T(n) for a pass of the model over n tokens and D for drafting one, the speed-up should be

    the largest, over k, of (1 + a + ... + a^k) * T(1) / (T(k + 1) + k * D).

T and D are timed apart, with no engine, and the engine is told neither a nor k.
"""

import argparse
import random
import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from benchmarks import setting
from outsize import SamplingParams
from outsize.engine.engine import Engine
from outsize.ops.batch import Batch, Segment, State
from outsize.runtime.options import Options
from outsize.runtime.runner import Runner

SHAPE = {
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "tie_word_embeddings": False,
    "mtp_num_hidden_layers": 1,
}
MOST_DRAFTED = 10
TOLERANCE = 0.15


class Costs(NamedTuple):
    """In seconds."""

    passes: dict[int, float]  # By the number of tokens.
    draft: float

    def speed_up(self, rate: float, drafted: int) -> float:
        tokens = sum(rate**depth for depth in range(drafted + 1))
        return tokens * self.passes[1] / (self.passes[drafted + 1] + drafted * self.draft)


def write_model(folder: Path, arguments: argparse.Namespace) -> list[int]:
    """Gives the first token of each rate's run."""
    sizes = {"num_hidden_layers": arguments.layers, "vocab_size": arguments.vocabulary}
    config = AutoConfig.for_model("qwen3_5_text", **SHAPE | sizes, dtype="bfloat16")
    with torch.device("meta"):
        shapes = {
            n: p.shape for n, p in AutoModelForCausalLM.from_config(config).named_parameters()
        }
    block = f"model.layers.{config.layer_types.index('full_attention')}."
    shapes |= {n.replace(block, "mtp.layers.0."): x for n, x in shapes.items() if block in n}
    for name in "norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden":
        shapes[f"mtp.{name}.weight"] = shapes["model.norm.weight"]
    noise = torch.randn(1 << 20, generator=torch.manual_seed(0)).mul(0.02).bfloat16()
    tensors = {}
    for name, shape in shapes.items():
        is_zero = len(shape) == 1 or name.split(".")[-2] in ("o_proj", "out_proj", "down_proj")
        values = noise.repeat(-(-shape.numel() // len(noise)))[: shape.numel()].view(shape)
        tensors[name] = values.zero_() if is_zero else values
    starts = _rig(tensors, arguments.rates, arguments.tokens)
    config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors")
    words = Tokenizer(models.WordLevel({f"t{n}": n for n in range(arguments.vocabulary)}, "t0"))
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return starts


def _rig(tensors: dict[str, torch.Tensor], rates: list[float], length: int) -> list[int]:
    """The layer passes on the first half of an embedding, and negates the second. Each token that
    lies in the second has an opposite, which is followed by a token outside the run."""
    table, head = tensors["model.embed_tokens.weight"], tensors["lm_head.weight"].mul_(0.01)
    width, starts = table.shape[1], [2 * (length + 2) * n for n in range(len(rates))]
    signs = torch.ones(width).index_fill(0, torch.arange(width // 2, width), -1)
    tensors["mtp.fc.weight"] = torch.cat([signs.diag(), torch.zeros(width, width)], 1).bfloat16()
    for start, rate in zip(starts, rates, strict=True):
        right = random.Random(start).sample(range(length), round(rate * length))
        for place, token in enumerate(range(start, start + length)):
            row = torch.randn(width).sign() * ((signs > 0) == (place in right))
            table[token], head[token + 1] = row, row / 16
            head[token + length + 2] = -row / 16
    return starts


def time_costs(plain: Runner, drafting: Runner, repeats: int) -> Costs:
    layer = drafting.draft_layer
    assert layer
    row = torch.ones(layer.model.residual_size)

    def verify(batch: Batch) -> None:
        list(plain.run(batch, range(len(batch))))

    def draft(batch: Batch) -> None:
        drafting.make_room(1, 1)
        list(layer.finish(layer.extend(batch, [row])))

    works: dict[int, Callable[[], None]] = {0: partial(draft, next(_batches(drafting)))}
    for count, batch in zip(range(1, MOST_DRAFTED + 2), _batches(plain), strict=False):
        works[count] = partial(verify, batch)
    seconds = defaultdict(list)
    for _ in range(2 + repeats):  # A shape is recorded at its second pass.
        for count, work in works.items():
            started = time.perf_counter()
            work()
            seconds[count].append(time.perf_counter() - started)
    for runner in plain, drafting:
        runner.forget_sequences()
    passes = {count: median(each[2:]) for count, each in seconds.items()}
    return Costs(passes, passes.pop(0))


def _batches(runner: Runner) -> Iterator[Batch]:
    """Of one token, then two, and so on, each as a step that verifies all but its first."""
    store = runner.store.kv_store
    page, *state = (store.allocate(0) for _ in range(1 + store.groups.state_pages))
    list(runner.run(Batch([Segment([0], 0, [page], state=State(state, state, 0, 1))]), [0]))
    for count in range(1, 16):
        yield Batch([Segment(range(count), 1, [page], state=State(state, state, 1, 2))])


def measure(
    plain: Engine, drafting: Engine, start: int, arguments: argparse.Namespace
) -> tuple[Costs, float, bool]:
    """The costs, the speed-up, and whether the replies are the same. The engines take steps in
    turn, so a drift in the machine favours neither."""
    costs = time_costs(plain.runner, drafting.runner, arguments.repeats)
    params = SamplingParams(temperature=0, max_tokens=arguments.tokens, ignore_eos=True)
    engines, seconds = (plain, drafting), [0.0, 0.0]
    outputs = [engine.submit([start], params).result.outputs[0] for engine in engines]
    while busy := [side for side in (0, 1) if engines[side].busy]:
        side = min(busy, key=lambda side: len(outputs[side].token_ids))
        decoding, started = bool(outputs[side].token_ids), time.perf_counter()
        engines[side].step()
        seconds[side] += decoding * (time.perf_counter() - started)
    assert outputs[0].token_ids == list(range(start + 1, start + 1 + arguments.tokens))
    return costs, seconds[0] / seconds[1], outputs[0] == outputs[1]


def main() -> None:
    parser = setting.parser(__doc__, with_model=False)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("--rates", type=float, nargs="+", default=[0.5, 0.7, 0.9])
    parser.add_argument("--tokens", type=int, default=200, help="in each reply")
    parser.add_argument("--repeats", type=int, default=5, help="of each timing of T and D")
    parser.add_argument("--layers", type=int, default=24, help="at least 4")
    parser.add_argument("--vocabulary", type=int, default=248320)
    parser.add_argument("--weights")
    arguments = parser.parse_args()
    setting.print_machine()
    (folder := arguments.work / "draft-layers").mkdir(parents=True, exist_ok=True)

    def opened(speculation: str) -> closing[Engine]:
        options = Options.parse(
            speculation=speculation, weights=arguments.weights, cache_dir=folder / "cache",
            max_model_len=arguments.tokens + 16, device="cpu",
        )  # fmt: skip
        return closing(Engine.open(str(folder), options))

    try:
        for start, rate in zip(write_model(folder, arguments), arguments.rates, strict=True):
            # New engines, which have learnt nothing from another rate.
            with opened("off") as plain, opened("auto") as drafting:
                costs, measured, same = measure(plain, drafting, start, arguments)
                assert drafting.speculator
                counts = dict(drafting.speculator.draft_tokens)
            best = max(range(MOST_DRAFTED + 1), key=partial(costs.speed_up, rate))
            predicted, passes = costs.speed_up(rate, best), costs.passes
            close = abs(measured / predicted - 1) <= TOLERANCE
            print(
                f"a = {rate}: T(1) = {1e3 * passes[1]:.1f} ms, D = {1e3 * costs.draft:.1f} ms, "
                f"k = {best}, T(k + 1) = {1e3 * passes[best + 1]:.1f} ms. Draft tokens: {counts}\n"
                f"  {measured:.2f} times as fast, and {predicted:.2f} predicted. Within "
                f"{TOLERANCE:.0%}: {setting.verdict(close)}. Same tokens: {setting.verdict(same)}",
                flush=True,
            )
    finally:
        shutil.rmtree(folder)


if __name__ == "__main__":
    main()
